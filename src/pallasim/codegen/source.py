"""Python source under construction, with the names of its values and the objects that it refers to."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pallasim.codegen import numerics
from pallasim.dtypes import BOOL, bit_width, is_integer, is_signed
from pallasim.ir import ArrayType, Type, Value
from pallasim.machine.access import load, load_marked, store


def is_python_scalar(type: Type) -> bool:
    return isinstance(type, ArrayType) and not type.shape and (type.dtype == BOOL or is_integer(type.dtype))


def wrapped(expression: str, dtype: np.dtype) -> str:
    """A Python integer, brought into the range of `dtype`."""
    size = 1 << bit_width(dtype)
    if is_signed(dtype):
        return f"(({expression}) + {size // 2} & {size - 1}) - {size // 2}"
    return f"({expression}) & {size - 1}"


def from_numpy(expression: str, type: Type) -> str:
    """A NumPy result, as values of its type are kept."""
    if is_python_scalar(type):
        return f"{'bool' if type.dtype == BOOL else 'int'}({expression})"
    return expression if type.shape else f"({expression})[()]"


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"np": np, "numerics": numerics, "load": load, "store": store}
        self.namespace["load_marked"] = load_marked
        self._names: dict[Value, str] = {}
        self._objects: dict[int, str] = {}
        self._numbers = itertools.count()
        self._indent = ""
        self._functions: list[str] = []

    @property
    def depth(self) -> int:
        return len(self._indent)

    @contextmanager
    def top_level(self) -> Iterator[None]:
        """Lines written here stand apart from whatever is being written."""
        outer, self.lines, self._indent = (self.lines, self._indent), [], ""
        yield
        self._functions += self.lines
        self.lines, self._indent = outer

    def compiled(self, title: str, function: str) -> Callable[..., Any]:
        exec(compile("\n".join([*self._functions, *self.lines]), f"<pallasim {title}>", "exec"), self.namespace)
        return self.namespace[function]

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._indent += " "
        count = len(self.lines)
        yield
        if len(self.lines) == count:
            self.line("pass")
        self._indent = self._indent[:-1]

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def object(self, value: Any) -> str:
        if id(value) not in self._objects:
            self._objects[id(value)] = self.fresh("k")
            self.namespace[self._objects[id(value)]] = value
        return self._objects[id(value)]

    def name(self, value: Value | None) -> str:
        if value is None:
            return "None"
        if value.constant is not None:
            return f"({value.constant})" if is_python_scalar(value.type) else self.object(value.constant)
        if value not in self._names:
            self._names[value] = self.fresh("v")
        return self._names[value]

    def names(self, values: list[Value]) -> str:
        """A tuple display without its brackets."""
        return "".join(f"{self.name(value)}, " for value in values)

    def as_numpy(self, value: Value) -> str:
        if not is_python_scalar(value.type):
            return self.name(value)
        if value.constant is not None:
            return self.object(value.type.dtype.type(value.constant))
        return f"{self.object(value.type.dtype.type)}({self.name(value)})"

    def evaluate(self, expression: str) -> Any:
        with np.errstate(all="ignore"):
            return eval(expression, self.namespace)
