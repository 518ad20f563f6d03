"""The operations of XLA's part of a program, which runs only to follow garbage. Comments list attributes."""

from pallasim.ir.signature import Signature

# One that gives garbage may have `only_passes_garbage`: its results are clean if its operands are.
SIGNATURES = {
    "argument": Signature(gives_garbage=True),  # position
    "result": Signature("value", data=("value",)),  # position; name; shape
    "new_array": Signature(),  # allocation
    "as_ref": Signature("value", data=("value",)),  # allocation
    "launch": Signature("*operands", data=("operands",), gives_garbage=True),  # kernel; results: their types
    "each_device": Signature(region="function"),  # axes: the size of each; the region takes an index along each
    "exchange": Signature("value", data=("value",), gives_garbage=True),  # axes; dtype. It stacks all values
}
