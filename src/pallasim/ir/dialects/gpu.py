"""The operations of a GPU. Comments list attributes."""

from pallasim.ir.signature import Signature

SIGNATURES: dict[str, Signature] = {}
