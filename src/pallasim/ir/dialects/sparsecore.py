"""The operations of a SparseCore."""

from dataclasses import dataclass
from typing import Literal

from pallasim.findings import Location
from pallasim.ir.signature import Flag, Signature


@dataclass(frozen=True)
class DirectAccess:
    """How a load or store was written, which decides whether it lowers. It is their `written_as` attribute."""

    stores: bool
    form: Literal["plain", "masked", "atomic", "indexed"]
    space: str  # as messages spell it
    reachable: bool  # whether the running core can load and store in that space
    indexed_shape: tuple[int | None, ...]  # of the ref that the last subscript applies to
    sizes: tuple[int | None, ...] = ()  # of the subscript's slices, with 0 for an integer index
    starts: tuple[int | None, ...] = ()  # None where known only at run time
    strides: tuple[int, ...] = ()


_INDIRECT_COPY = Signature(
    "source target indices semaphore", writes=("target",), attributes={"add": Flag, "ignored": int | None}
)

SIGNATURES = {
    # Inclusive, along the last axis.
    "scan": Signature("x", "pure", attributes={"operation": Literal["sum", "max", "min"]}),
    # It is atomic, and an element that `ref` names twice gets both terms.
    "store_add": Signature("ref value", writes=("ref",), data=("value",), optional={"written_as": DirectAccess}),
    "fetch_and_add": Signature("ref value peer", writes=("ref",)),
    "subcore_barrier": Signature(),
    # `indices`, an array or a ref, picks rows of the source or of the target.
    "gather_start": _INDIRECT_COPY,
    "scatter_start": _INDIRECT_COPY,
    "scatter_read": Signature("semaphore"),  # precedes a `dma_wait` that proves only the reads of scatters done
    # Copies out of VMEM that have no semaphore of their own.
    "streams_read": Signature("source"),  # waits until all that read `source` have done so
    "streams_written": Signature("semaphore"),  # waits for all, which are counted on a hidden semaphore
    # A `parallel_loop` is a `for` in which each access that could meet another iteration's follows a `claim`.
    # `lines` has the site of each claim, and `number` is a place in it.
    "claims": Signature(attributes={"lines": tuple[Location, ...]}),
    "claim": Signature(
        "claims iteration index ref value",
        ignores_garbage=True,
        attributes={"kind": Literal["reads", "writes", "updates"], "number": int},
    ),
}
