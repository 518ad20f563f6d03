"""The operations that all cores of a TPU share, and the TensorCore's own."""

from typing import Literal

from pallasim.findings import Location
from pallasim.garbage.roles import AMOUNT, LOOP_BOUND
from pallasim.ir.signature import Flag, Signature
from pallasim.ir.types import Allocation
from pallasim.products import Product

SIGNATURES = {
    # Another core, of this device or another. None stands for the running core's own index. A GPU's has no attributes.
    "peer": Signature(
        "core subcore *device", addresses=("core", "subcore", "device"), optional={"kind": str, "logical": bool}
    ),
    # Checks an index over several mesh axes.
    "joint_index": Signature("index", addresses=("index",), attributes={"axes": tuple, "size": int}),
    "dma_start": Signature(
        "source target semaphore source_semaphore peer",
        writes=("target",),
        optional={
            "add": bool,
            "pipelined": bool,  # whether `emit_pipeline` starts it
            "writes_back": Literal[True],  # it writes a step's block back. The front end replaces this with `output`
            "output": int,  # that of the `pipeline_start` whose block it writes back
        },
    ),
    "dma_wait": Signature("ref semaphore"),
    "semaphore_signal": Signature("semaphore amount peer", roles={"amount": AMOUNT}),
    # On a GPU, `local` is whether it orders the accesses of its own GPU only.
    "semaphore_wait": Signature(
        "semaphore amount", roles={"amount": AMOUNT}, attributes={"decrement": Flag}, optional={"local": bool}
    ),
    "semaphore_read": Signature("semaphore"),
    "barrier_semaphore": Signature(attributes={"allocation": Allocation}),
    # The pipeline of `pallas_call`. The details of a window's allocation are a BlockShape.
    "input_window": Signature("array", attributes={"allocation": Allocation}),
    "output_window": Signature("array", writes=("array",), attributes={"allocation": Allocation}),
    "window_move": Signature("window *indices", addresses=("indices",)),
    "grid": Signature(
        "*bounds_and_state",
        region="loop",
        roles={"bounds_and_state": LOOP_BOUND},
        attributes={"parallel": tuple[bool, ...]},
    ),
    # An `emit_pipeline` has yet to write any block of that output.
    "pipeline_start": Signature(attributes={"output": int}),
    # Precedes an access to a member of a `RefUnion`. `others` are the members of its other groups.
    "use_member": Signature("ref peer *others", writes=("others",), attributes={"member": Allocation, "writes": bool}),
    # `annotate` lasts only until the front end has replaced it with the checks below.
    "annotate": Signature("ref", "view", attributes={"no_store": Flag, "no_deps": Flag}),
    "check_no_store": Signature("ref", attributes={"stores": bool}),  # it stands for a store, or for the annotation
    # `lines` has the site of each access until the next memory barrier.
    "reorderable_accesses": Signature(attributes={"lines": tuple[Location, ...]}),
    # `number` is its place in `lines`, and `after` has those of the loads that it needs.
    "check_order": Signature(
        "accesses ref", attributes={"number": int, "stores": bool, "annotated": bool, "after": frozenset[int]}
    ),
    "prng_seed": Signature("*seeds"),
    "prng_bits": Signature(attributes={"shape": tuple[int, ...]}),
    "mxu_push": Signature("right", data=("right",), attributes={"mxu": int, "register": int}),
    "mxu_multiply": Signature(
        "left accumulator",
        writes=("accumulator",),
        data=("left",),
        attributes={"mxu": int, "register": int | None, "product": Product},
    ),
    "mxu_pop": Signature(
        "accumulator", writes=("accumulator",), gives_garbage=True, attributes={"mxu": int, "rows": int}
    ),
}
