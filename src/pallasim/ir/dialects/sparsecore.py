"""The operations of a SparseCore. Comments list attributes."""

from pallasim.ir.signature import Signature

SIGNATURES: dict[str, Signature] = {}
