"""A small closed set of typed operations in structured SSA form, each with the user's source line."""

from pallasim.ir.builder import Builder, constant
from pallasim.ir.kernel import DeviceMesh, Kernel, Program
from pallasim.ir.nodes import Block, Op, Value
from pallasim.ir.types import INDEX, MARKS, PREDICATE, Allocation, ArrayType, HandleType, RefType, Type

__all__ = [
    "INDEX",
    "MARKS",
    "PREDICATE",
    "Allocation",
    "ArrayType",
    "Block",
    "Builder",
    "DeviceMesh",
    "HandleType",
    "Kernel",
    "Op",
    "Program",
    "RefType",
    "Type",
    "Value",
    "constant",
]
