"""The operations of a GPU. Comments list attributes. Semaphores and `peer` are spelled as on a TPU.

A `semaphore_wait` also has `local`: whether it orders the accesses of its own GPU only.
"""

from dataclasses import dataclass

from pallasim.ir.signature import Signature

# Those that reach memory through an engine of their own, while the thread goes on.
ASYNCHRONOUS = frozenset(
    ["copy_in", "copy_in_together", "copy_out", "store_in_block", "wgmma", "tcgen05_mma", "tmem_copy", "try_cancel"]
)
GLOBAL = "global"  # the details of an allocation that all blocks share
BARRIER_SEMAPHORES = "barrier semaphores"  # the details of the one that launches share too


@dataclass(frozen=True)
class BarrierKind:
    """The details of an allocation of barriers. An arrival goes to each block along each group of cluster axes."""

    arrivals: int
    orders_tensor_core: bool
    groups: tuple[tuple[int, ...], ...] = ()
    leader_tracked: bool = False


@dataclass(frozen=True)
class TensorMemory:
    """The details of an allocation in TMEM."""

    columns: int
    collective: bool


@dataclass(frozen=True)
class LoadedPart:
    """What a value needs of a `tmem_load`. The key has a slice's bounds; it is empty for all, and None if unknown."""

    number: int
    key: tuple[tuple[int, int, int | None], ...] | None = ()


@dataclass(frozen=True)
class UnionMember:
    """A member of a `RefUnion`. Two with the same `order` of elements show each other's values truly."""

    place: tuple[int, int]  # its group, and its offset
    order: tuple[object, ...] = ()  # empty if it is row-major


SIGNATURES = {
    # A scope's `free` has the attribute `last` when the kernel does nothing but wait after it.
    "enter_scope": Signature(),  # the threads of the block meet
    "each_warp": Signature(region="function"),  # the region takes the warp's index
    "in_block": Signature("ref *coordinates", "view", addresses=("coordinates",)),  # axes: of the cluster
    "on_device": Signature("ref peer", "view"),
    # Barriers.
    "barrier_arrive": Signature("barrier"),
    "barrier_wait": Signature("barrier"),
    "barrier_test": Signature("barrier"),
    "named_barrier": Signature("number lanes", addresses=("number", "lanes")),  # waits
    # Fences. `note_access` stands beside each load and store of SMEM that an engine also uses.
    "note_access": Signature("ref"),  # writes
    "commit_smem": Signature(),
    "note_gmem_store": Signature("ref"),  # atomic; beside each store to GMEM that a copy also uses
    "fence_gmem": Signature(),
    "commit_tmem": Signature(),
    "wait_load_tmem": Signature(),
    "order_tensor_core": Signature(),  # before an arrival
    "follow_tensor_core": Signature(),  # after a wait
    # Under `unsafe_no_auto_barriers`: beside loads and stores, before a signal, and after a barrier.
    "note_lanes_access": Signature("ref"),  # writes
    "check_lanes_done": Signature(),
    "lanes_meet": Signature(),
    # Beside each use of a union. `writer` is its place among `writers`, counted from 1, or 0 if it reads.
    "note_member": Signature("ref"),  # member; writer; writers; paired
    # Programmatic dependent launch. `note_input` stands beside each use of an input by a kernel that waits.
    "launch_dependents": Signature(),
    "wait_for_last_launch": Signature(),
    "note_input": Signature("ref"),
    "profile": Signature(),  # count: of the named scopes that start here; space; traces_warps
    # The TMA engine. `axes` are the cluster's, `split` is the dimension that the blocks divide between them, and
    # `outside` is what lies beyond the array: "zeros", "undefined" or "promise_in_bounds".
    "copy_in": Signature("source target barrier", writes=("target",)),  # outside; by_hand
    "copy_in_together": Signature("source target barrier", writes=("target",)),  # those, axes; leader_tracked; split
    "copy_out": Signature("source target", writes=("target",)),  # reduction
    "check_start": Signature("start", addresses=("start",)),  # divisor; of: a "row", "window" or "slice"
    "commit_copies": Signature(),
    "wait_copies": Signature(),  # pending; read_only
    "store_in_block": Signature("value target barrier", writes=("target",), data=("value",)),  # reduction
    "atomic": Signature("ref value", writes=("ref",), data=("value",)),  # reduction
    # Hopper's tensor cores.
    "wgmma": Signature("accumulator left right", writes=("accumulator",), data=("left",)),  # product
    "wgmma_wait": Signature(),  # pending
    "wgmma_result": Signature("accumulator", gives_garbage=True),
    # Blackwell's. With `paired`, the first block of a pair acts for both.
    "tcgen05_mma": Signature(  # paired; product
        "accumulator left right accumulate left_scales right_scales metadata", writes=("accumulator",)
    ),
    "tcgen05_commit": Signature("barrier"),  # paired
    "tmem_copy": Signature("source target", writes=("target",)),  # paired; form: "plain", "scales" or "metadata"
    # number; carried: whether a loop carries something computed from it
    "tmem_load": Signature("ref", gives_garbage=True),
    "tmem_store": Signature("ref value", writes=("ref",), data=("value",)),  # computed_from: loaded parts
    "use_loaded": Signature(),  # numbers: of the loads whose values the next operation needs
    # Cluster launch control. The answer is the number of the cancelled cluster, or -1.
    "try_cancel": Signature("answer barrier", writes=("answer",)),  # all_threads; axes
    "cancelled": Signature("answer"),
}
