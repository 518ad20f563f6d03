"""The operations of a SparseCore. Comments list attributes."""

from dataclasses import dataclass
from typing import Literal

from pallasim.ir.signature import Signature

SIGNATURES = {
    "scan": Signature("x", "pure"),  # operation: sum, max or min; inclusive, along the last axis
    # It is atomic, and an element that `ref` names twice gets both terms.
    "store_add": Signature("ref value", writes=("ref",), data=("value",)),
    "fetch_and_add": Signature("ref value peer", writes=("ref",)),
    "subcore_barrier": Signature(),
    # Indirect copies: `indices`, an array or a ref, picks rows of the source or of the target. add; ignored
    "gather_start": Signature("source target indices semaphore", writes=("target",)),
    "scatter_start": Signature("source target indices semaphore", writes=("target",)),
    "scatter_read": Signature("semaphore"),  # precedes a `dma_wait` that proves only the reads of scatters done
    # Copies out of VMEM that have no semaphore of their own.
    "streams_read": Signature("source"),  # waits until all that read `source` have done so
    "streams_written": Signature("semaphore"),  # waits for all, which are counted on a hidden semaphore
    # A `parallel_loop` is a `for` in which each access that could meet another iteration's follows a `claim`.
    "claims": Signature(),  # lines: the site of each claim
    # kind: reads, writes or updates; number: in `lines`
    "claim": Signature("claims iteration index ref value", ignores_garbage=True),
}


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
