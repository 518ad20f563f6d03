"""A region in machine code: entering it, and serving its escapes."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from pallasim.codegen.native.bindings import Binding, Handle
from pallasim.codegen.native.context import Context, Source
from pallasim.codegen.native.frame import ALIGNMENT, FUEL, RESUME, Slot
from pallasim.codegen.native.held_marks import HeldMarks
from pallasim.codegen.native.lowering import FULL_TANK, lower
from pallasim.codegen.regions import Region
from pallasim.codegen.source import is_python_scalar
from pallasim.llvm import jit
from pallasim.machine.threads import Thread

Writer = Callable[[Any], None]


class CompiledRegion:
    def __init__(self, region: Region, optimized: bool) -> None:
        context = Context(region, ctypes.cast(_call_back, ctypes.c_void_p).value or 0, id(self))
        outputs = lower(context, region)
        resources = ExitStack()
        weakref.finalize(self, resources.close).atexit = False
        self._function = jit.compile_function(context.assembly, optimized, resources)
        self._escapes = context.escapes
        self._tolerates_escapes = region.tolerates_escapes

        memory = np.zeros(context.frame.size + ALIGNMENT, np.uint8)
        self._memory = memory[-memory.ctypes.data % ALIGNMENT :][: context.frame.size]
        self._address = self._memory.ctypes.data
        self._words = self._memory.data.cast("q")
        self._words[FUEL] = FULL_TANK
        for slot, constant in context.frame.constants.items():
            slot.within(self._memory)[...] = constant
        inputs = list(enumerate(context.inputs.values()))
        self._refs = [(position, each) for position, each in inputs if isinstance(each, Binding)]
        self._handles = [(position, each) for position, each in inputs if isinstance(each, Handle)]
        self._claims = context.claims
        self._marks = HeldMarks(context.frame.marks, self._words)
        self._arrays = [(position, self._writer(each)) for position, each in inputs if isinstance(each, Slot)]
        self._outputs = [self._reader(slot) for slot in outputs]
        self._prepared: dict[int, tuple[Callable[..., Any], list[Callable[[], Any]], list[Writer]]] = {}
        self._in_use = threading.Lock()  # there is one frame
        self._thread: Any = None
        self._error: BaseException | None = None

    def _reader(self, source: Source) -> Callable[[], Any]:
        """A function that gives the value as the Python tier keeps it."""
        if not isinstance(source, Slot):
            return lambda: source.value
        if source in self._marks.slots:
            return partial(self._marks.get, source)
        array = source.within(self._memory)
        return array.item if is_python_scalar(source.type) else array.copy if array.ndim else lambda: array[()]

    def _writer(self, slot: Slot) -> Writer:
        if slot in self._marks.slots:
            return partial(self._marks.put, slot)
        return partial(slot.within(self._memory).__setitem__, ...)

    def run(self, thread: Thread, inputs: Sequence[Any]) -> list[Any] | None:
        """The region's outputs, or None if it is Python's to run this time."""
        if not self._in_use.acquire(blocking=False):
            return None
        words = self._words
        try:
            for position, binding in self._refs:
                if not binding.bind(words, inputs[position]) and not self._tolerates_escapes:
                    return None
            for position, write in self._arrays:
                write(inputs[position])
            if self._handles:
                self._prepare_claims(inputs)
            self._thread = thread
            words[RESUME] = 1
            self._function(self._address)
            if not words[RESUME]:
                # Python's own report of an interrupt cannot always be caught on its way into an escape.
                raise self._error or KeyboardInterrupt
            return [read() for read in self._outputs]
        finally:
            for _, binding in self._refs:
                binding.settle(words)
                binding.value = None
            for _, handle in self._handles:
                handle.value = None
            self._marks.held.clear()
            self._thread = self._error = None
            self._in_use.release()

    def _prepare_claims(self, inputs: Sequence[Any]) -> None:
        for position, handle in self._handles:
            handle.value = inputs[position]
        for claim in self._claims:
            claim.create_table()
        for claim in self._claims:
            claim.prepare(self._words)

    def serve(self, number: int) -> None:
        """An exception cannot pass through native code, which returns instead; `run` then raises it."""
        escape, words, thread = self._escapes[number], self._words, self._thread
        try:
            if number not in self._prepared:
                outputs = [*map(self._writer, escape.outputs)]
                self._prepared[number] = escape.compile(), [*map(self._reader, escape.inputs)], outputs
            function, inputs, outputs = self._prepared[number]
            refs = self._refs if escape.takes_refs else ()
            for _, binding in refs:
                binding.settle(words)
            results = function(thread, *[read() for read in inputs])
            for write, result in zip(outputs, results, strict=False):
                write(result)
            for _, binding in refs:
                binding.refresh(words)
            if escape.clearance and results[-1].buffer.in_flight and not escape.clearance.hopeless:
                escape.clearance.open(words, thread, results[-1])
            if thread.machine.stop:
                words[FUEL] = 0
            words[RESUME] = 1
        except BaseException as error:
            self._error = error


_call_back = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64)(CompiledRegion.serve)
