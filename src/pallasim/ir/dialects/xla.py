"""The operations of XLA's part of a program, which runs only to follow garbage."""

from typing import Any, Literal

import numpy as np

from pallasim.ir.signature import Signature
from pallasim.ir.types import Allocation, ArrayType

_REMOVABLE = {"removable": Literal[True]}  # it does not happen unless a result is used
_GIVES_GARBAGE = {**_REMOVABLE, "only_passes_garbage": bool}  # whether its results are clean if its operands are

SIGNATURES = {
    "argument": Signature(gives_garbage=True, attributes={"position": int}, optional=_GIVES_GARBAGE),
    "result": Signature(
        "value", data=("value",), attributes={"position": int, "name": str | None, "shape": tuple[int, ...]}
    ),
    "new_array": Signature(attributes={"allocation": Allocation}, optional=_REMOVABLE),
    "as_ref": Signature("value", data=("value",), attributes={"allocation": Allocation}, optional=_REMOVABLE),
    # Nothing is known of how an `unknown` one ran.
    "launch": Signature(
        "*operands",
        data=("operands",),
        gives_garbage=True,
        attributes={"kernel": Any, "results": tuple[ArrayType, ...]},
        optional={**_GIVES_GARBAGE, "unknown": Literal[True]},
    ),
    # `axes` has the size of each, and the region takes an index along each.
    "each_device": Signature(region="function", attributes={"axes": dict[Any, int]}),
    # It stacks the values of all devices.
    "exchange": Signature(
        "value",
        data=("value",),
        gives_garbage=True,
        attributes={"axes": tuple, "dtype": np.dtype},
        optional=_GIVES_GARBAGE,
    ),
}
