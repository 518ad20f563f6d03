"""The operations of a GPU. Semaphores and `peer` are spelled as on a TPU."""

from dataclasses import dataclass
from typing import Literal

from pallasim.findings import Location
from pallasim.ir.signature import Flag, Signature
from pallasim.products import Product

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


_ClusterAxes = tuple[int, ...]
_COPY_IN = {
    "outside": Literal["zeros", "undefined", "promise_in_bounds"],  # what lies beyond the array
    "by_hand": bool,  # false if `emit_pipeline` starts it, behind the automatic barrier
}

SIGNATURES = {
    "enter_scope": Signature(),  # the threads of the block meet
    "each_warp": Signature(region="function"),  # the region takes the warp's index
    "in_block": Signature("ref *coordinates", "view", addresses=("coordinates",), attributes={"axes": _ClusterAxes}),
    "on_device": Signature("ref peer", "view"),
    # Barriers.
    "barrier_arrive": Signature("barrier"),
    "barrier_wait": Signature("barrier"),
    "barrier_test": Signature("barrier"),
    "named_barrier": Signature("number lanes", addresses=("number", "lanes"), attributes={"waits": bool}),
    # Fences. `note_access` stands beside each load and store of SMEM that an engine also uses, and `note_gmem_store`
    # beside each store to GMEM that a copy also uses.
    "note_access": Signature("ref", attributes={"writes": bool}),
    "commit_smem": Signature(),
    "note_gmem_store": Signature("ref", attributes={"atomic": bool}),
    "fence_gmem": Signature(),
    "commit_tmem": Signature(),
    "wait_load_tmem": Signature(),
    "order_tensor_core": Signature(),  # before an arrival
    "follow_tensor_core": Signature(),  # after a wait
    # Under `unsafe_no_auto_barriers`: beside loads and stores, before a signal, and after a barrier.
    "note_lanes_access": Signature("ref", attributes={"writes": bool}),
    "check_lanes_done": Signature(),
    "lanes_meet": Signature(),
    # Beside each use of a union. `writer` is its place among `writers`, counted from 1, or 0 if it reads.
    "note_member": Signature(
        "ref",
        attributes={
            "member": UnionMember,
            "writer": int,
            "writers": list[tuple[UnionMember, Location]],
            "paired": bool,
        },
    ),
    # Programmatic dependent launch. `note_input` stands beside each use of an input by a kernel that waits.
    "launch_dependents": Signature(),
    "wait_for_last_launch": Signature(),
    "note_input": Signature("ref"),
    # `count` is that of the named scopes that start here.
    "profile": Signature(attributes={"count": int, "space": int, "traces_warps": bool}),
    # The TMA engine. `split` is the dimension that the blocks divide between them.
    "copy_in": Signature("source target barrier", writes=("target",), attributes=_COPY_IN),
    "copy_in_together": Signature(
        "source target barrier",
        writes=("target",),
        attributes={**_COPY_IN, "axes": _ClusterAxes, "leader_tracked": bool, "split": int | None},
    ),
    "copy_out": Signature("source target", writes=("target",), attributes={"reduction": str | None}),
    "check_start": Signature(
        "start", addresses=("start",), attributes={"divisor": int, "of": Literal["row", "window", "slice"]}
    ),
    "commit_copies": Signature(),
    "wait_copies": Signature(attributes={"pending": int, "read_only": Flag}),
    "store_in_block": Signature(
        "value target barrier", writes=("target",), data=("value",), attributes={"reduction": str | None}
    ),
    "atomic": Signature("ref value", writes=("ref",), data=("value",), attributes={"reduction": str}),
    # Hopper's tensor cores.
    "wgmma": Signature(
        "accumulator left right", writes=("accumulator",), data=("left",), attributes={"product": Product}
    ),
    "wgmma_wait": Signature(attributes={"pending": int}),
    "wgmma_result": Signature("accumulator", gives_garbage=True),
    # Blackwell's. With `paired`, the first block of a pair acts for both.
    "tcgen05_mma": Signature(
        "accumulator left right accumulate left_scales right_scales metadata",
        writes=("accumulator",),
        attributes={"paired": bool, "product": Product},
    ),
    "tcgen05_commit": Signature("barrier", attributes={"paired": bool}),
    "tmem_copy": Signature(
        "source target", writes=("target",), attributes={"paired": bool, "form": Literal["plain", "scales", "metadata"]}
    ),
    # `carried` is whether a loop carries something computed from it.
    "tmem_load": Signature("ref", gives_garbage=True, attributes={"number": int, "carried": bool}),
    "tmem_store": Signature(
        "ref value", writes=("ref",), data=("value",), attributes={"computed_from": frozenset[LoadedPart]}
    ),
    "use_loaded": Signature(attributes={"numbers": tuple[int, ...]}),  # of the loads that the next operation needs
    # Cluster launch control. The answer is the number of the cancelled cluster, or -1.
    "try_cancel": Signature(
        "answer barrier", writes=("answer",), attributes={"all_threads": bool, "axes": _ClusterAxes}
    ),
    "cancelled": Signature("answer"),
}
