"""The operations that all cores of a TPU share, and the TensorCore's own. Comments list attributes."""

from pallasim.ir.signature import Signature

SIGNATURES = {
    # Another core, of this device or another. None stands for the running core's own index.
    "peer": Signature("core subcore *device", addresses=("core", "subcore", "device")),  # kind; logical
    "joint_index": Signature("index", addresses=("index",)),  # axes; size. Checks an index over several mesh axes
    # add; pipelined: whether `emit_pipeline` starts it; output: the `pipeline_start` whose block it writes back
    "dma_start": Signature("source target semaphore source_semaphore peer", writes=("target",)),
    "dma_wait": Signature("ref semaphore"),
    "semaphore_signal": Signature("semaphore amount peer", addresses=("amount",)),
    "semaphore_wait": Signature("semaphore amount", addresses=("amount",)),  # decrement
    "semaphore_read": Signature("semaphore"),
    "barrier_semaphore": Signature(),  # allocation
    # The pipeline of `pallas_call`.
    "input_window": Signature("array"),  # allocation, whose details are a BlockShape
    "output_window": Signature("array", writes=("array",)),  # allocation
    "window_move": Signature("window *indices", addresses=("indices",)),
    "grid": Signature("*bounds_and_state", region="loop"),  # parallel: a flag for each axis
    "pipeline_start": Signature(),  # output: a number. An `emit_pipeline` has yet to write any block of that output
    # Precedes an access to a member of a `RefUnion`. `others` are the members of its other groups. member; writes
    "use_member": Signature("ref peer *others", writes=("others",)),
    # `annotate` lasts only until the front end has replaced it with the checks below.
    "annotate": Signature("ref", "view"),  # no_store; no_deps
    "check_no_store": Signature("ref"),  # stores: whether it stands for a store, or else for the annotation
    "reorderable_accesses": Signature(),  # lines: the site of each access until the next memory barrier
    "check_order": Signature("accesses ref"),  # number: in `lines`; stores; annotated; after: the loads that it needs
    "prng_seed": Signature("*seeds"),
    "prng_bits": Signature(),  # shape
    "mxu_push": Signature("right", data=("right",)),  # mxu; register
    # mxu; register; product
    "mxu_multiply": Signature("left accumulator", writes=("accumulator",), data=("left",)),
    "mxu_pop": Signature("accumulator", writes=("accumulator",), gives_garbage=True),  # mxu; rows
}
