"""Emits a region's operations in order: control flow, decisions, and the escapes to Python."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from pallasim.codegen import costs, dataflow
from pallasim.codegen.native import arrays, bindings, forms, refs
from pallasim.codegen.native.accesses import Access
from pallasim.codegen.native.arrays import BUFFER, Array
from pallasim.codegen.native.assembly import Assembly
from pallasim.codegen.native.bindings import Binding, Clearance
from pallasim.codegen.native.frame import ENTRIES, FUEL, RECORDING, RESUME, Frame, Slot
from pallasim.codegen.native.lanes import WORD, Lanes
from pallasim.codegen.native.refs import Ref
from pallasim.codegen.regions import Region
from pallasim.findings import Location
from pallasim.ir import Block, Op, RefType, Value
from pallasim.machine.shadow import READ, WRITE
from pallasim.machine.threads import Thread

FULL_TANK = 1 << 26  # elements of work between looks at `machine.stop`: some tens of milliseconds
_LONGEST_CHAIN = 24  # of fused operations


@dataclass
class Escape:
    """Python that native code calls. It is compiled when first needed, as most never is."""

    function: Callable[[], Callable[..., Any]]  # gives a function from the thread and the inputs to the outputs
    inputs: Sequence[Slot | Binding] = ()
    outputs: Sequence[Slot] = ()
    clearance: Clearance | None = None  # of a load or store, whose function also gives its view, last


class Lowering:
    def __init__(self, region: Region, callback: int, owner: int) -> None:
        """Native code escapes by calling the C function `callback` with `owner` and the escape's number."""
        self.region = region
        self.assembly = Assembly()
        self.frame = Frame(self.assembly, lambda: (each for value in self.values.values() for each in value.holds))
        self.values: dict[Value, Any] = {}  # the arrays and refs that are still to be used
        self.escapes: list[Escape] = []
        self._call_back = partial(self.assembly.call, callback, owner)
        self._exit = self.assembly.label()
        entries = self.frame.word(ENTRIES)
        entries.store(entries.load() + 1)
        self.inputs = [self._receive(value) for value in region.inputs]
        self.outputs = [self.frame.permanent(value.type) for value in region.outputs]
        self.block(Block([], region.ops, region.outputs), self.outputs)
        self.assembly.jump(self._exit)
        self.assembly.start(self._exit)

    def _receive(self, value: Value) -> Slot | Binding:
        if isinstance(value.type, RefType):
            binding = Binding(self.frame.reserve(8 * bindings.WORDS) // 8, value.type)
            self.values[value] = refs.given(self.frame, binding)
            return binding
        slot = self.frame.permanent(value.type)
        self.values[value] = self.frame.get(slot)
        return slot

    def array(self, value: Value) -> Array:
        return self.values[value] if value.constant is None else self.frame.constant(value.constant, value.type)

    def scalar(self, value: Value) -> Lanes:
        return self.array(value).at()

    def block(self, block: Block, results: Sequence[Slot]) -> None:
        """Leaves the block's results in the slots."""
        last_use, own = dataflow.last_uses(block), set(block.arguments)
        uses = Counter(value for op in block.ops for value in op.operands) + Counter(block.results)
        nested = {value for op in block.ops if op.regions for value in dataflow.free_values([op])}
        for position, op in enumerate(block.ops):
            if dataflow.is_folded(op):
                continue
            self.frame.reserved.clear()
            if any(inner.signature.writes for inner in Block(ops=[op]).walk()):
                self._let_go_of_buffers()
            self._decide(op)
            self.op(op)
            for value in op.results:
                result = self.values[value]
                if isinstance(result, Array):
                    chain = _LONGEST_CHAIN if uses[value] == 1 and value not in nested else 0
                    if result.pending > chain or arrays.fits_registers(value.type.shape):
                        self.values[value] = self.frame.settled(result)
            own.update(op.results)
            for value in [value for value in own if last_use.get(value, -1) <= position]:
                own.remove(value)
                del self.values[value]
        self._assign(results, block.results)
        for value in own:
            del self.values[value]

    def _let_go_of_buffers(self) -> None:
        """A loaded value does not change when its buffer does."""
        for value, array in self.values.items():
            if BUFFER in array.holds:
                self.values[value] = self.frame.settled(array)

    def _assign(self, slots: Sequence[Slot], values: Sequence[Value]) -> None:
        overwritten = {slot.offset for slot in slots}
        sources = [self.array(value) for value in values]
        sources = [self.frame.settled(each) if each.holds & overwritten else each for each in sources]
        for slot, source in zip(slots, sources, strict=True):
            self.frame.put(slot, source)

    def _bind(self, values: Sequence[Value], slots: Sequence[Slot]) -> None:
        self.values.update(zip(values, map(self.frame.get, slots), strict=True))

    def op(self, op: Op) -> None:
        match op.name:
            case "load" | "store" | "store_add":
                self._access(op)
            case "for":
                self._counted_loop(op)
            case "while":
                self._while_loop(op)
            case "switch":
                self._switch(op)
            case "multiple_of" if not op.result.type.shape and op.result.type.dtype.kind in "iu":
                self._multiple_of(op)
            case "undefined":
                self._once(op)
            case "assert":
                with self.assembly.when(self.scalar(op.operands[0])):
                    self._in_python(op)
            case _ if op.signature.effect == "view":
                self._view(op)
            case _ if forms.has_form(op):
                self.values[op.result] = forms.emit(self.frame, op, [self.array(each) for each in op.operands])
            case _:
                self._bind(op.results, self._in_python(op))

    def _escape(self, escape: Escape) -> None:
        resume = self.frame.word(RESUME)
        resume.store(0)
        self._call_back(len(self.escapes))
        self.escapes.append(escape)
        self.assembly.require(resume.load() != 0, self._exit)

    def _send(self, array: Array) -> Slot:
        return self.frame.put(self.frame.temporary(array.type), array)

    def _once(self, op: Op) -> None:
        """For an operation that gives the same value throughout a run, and has its effect the first time."""
        done, slot = self.frame.word(self.frame.reserve(8) // 8), self.frame.permanent(op.result.type)
        entries = self.frame.word(ENTRIES).load()
        with self.assembly.when(done.load() != entries):
            done.store(entries)
            self._in_python(op, [slot])
        self._bind(op.results, [slot])

    def _in_python(self, op: Op, outputs: Sequence[Slot] = ()) -> Sequence[Slot]:
        inputs, outputs = (
            dataflow.free_values([op]),
            outputs or [self.frame.temporary(each.type) for each in op.results],
        )
        function = cache(partial(self.region.program.fragment, [op], inputs, op.results))
        self._escape(Escape(function, [self._send(self.array(value)) for value in inputs], outputs))
        return outputs

    def _decide(self, op: Op, decisions: Sequence[tuple[str, Value]] | None = None) -> None:
        for role, value in self.region.program.decisions(op) if decisions is None else decisions:
            with self.assembly.when(self.frame.word(RECORDING).load() != 0):
                self._escape(Escape(partial(partial, _decide, op.site, role), [self._send(self.array(value))]))

    def _multiple_of(self, op: Op) -> None:
        value = self.values[op.result] = self.array(op.operands[0])
        number, exact = value.at().convert(WORD), self.assembly.constant(1) != 0
        for divisor in op.attributes["divisors"]:
            exact &= number.binary("srem", divisor) == 0 if divisor > 0 else False
        with self.assembly.when(~exact):
            self._in_python(op)

    def _view(self, op: Op) -> None:
        operands = {value: self.array(value) for value in op.operands[1:]}
        for value, array in operands.items():
            if array.pending or BUFFER in array.holds:
                operands[value] = self.frame.settled(array)
        self.values[op.result] = refs.derive(op, self.values[op.operands[0]], operands)

    def _access(self, op: Op) -> None:
        ref: Ref = self.values[op.operands[0]]
        loads = op.name == "load"
        direct = ref.element is not None and (op.name != "store_add" or forms.is_native(op.operands[0].type.dtype))
        slot = self.frame.temporary((op.result if loads else op.operands[0 if direct else 1]).type)
        in_python = partial(self._access_in_python, op, ref, slot)
        if not direct:
            if not loads:
                self.frame.put(slot, self.array(op.operands[1]))
            in_python(None)
            self._bind(op.results, [slot] * loads)
        elif loads:
            changes = not self.region.program.writable.isdisjoint(op.operands[0].roots)
            access = Access(self.frame, ref, READ, slot, in_python)
            self.values[op.result] = access.load(frozenset([BUFFER] * changes))
        else:
            access = Access(self.frame, ref, WRITE, slot, in_python)
            (access.store if op.name == "store" else access.add)(self.array(op.operands[1]))

    def _access_in_python(self, op: Op, ref: Ref, slot: Slot, clearance: Clearance | None) -> None:
        view = op.operands[0]
        positions = {value: array for value, array in (ref.positions or {}).items() if value.constant is None}
        inputs = [ref.steps[0].operands[0] if ref.steps else view, *positions]
        sources: list[Slot | Binding] = [ref.binding, *map(self._send, positions.values())]
        if not op.results:
            op = replace(op, operands=[view, Value(slot.type)])
            inputs.append(op.operands[1])
            sources.append(slot)
        function = cache(partial(self.region.program.fragment, [*ref.steps, op], inputs, [*op.results, view]))
        self._escape(Escape(function, sources, [slot] * len(op.results), clearance))

    def _burn_fuel(self, op: Op) -> None:
        fuel = self.frame.word(FUEL)
        fuel.store(left := fuel.load() - sum(costs.work(region) for region in op.regions))
        with self.assembly.when(left < 0):
            fuel.store(FULL_TANK)
            self._escape(Escape(partial(partial, _poll, op.site)))

    def _carry(self, initial: Sequence[Value]) -> list[Slot]:
        slots = [self.frame.permanent(value.type) for value in initial]
        self._assign(slots, initial)
        return slots

    def _counted_loop(self, op: Op) -> None:
        (lower, upper, *initial), [body] = op.operands, op.regions
        slots = self._carry(initial)
        with self.assembly.counting(self.scalar(lower).convert(WORD), self.scalar(upper).convert(WORD)) as counter:
            if not costs.is_brief(op):
                self._burn_fuel(op)
            self.values[body.arguments[0]] = arrays.in_registers(counter.convert(body.arguments[0].type.dtype))
            self._bind(body.arguments[1:], slots)
            self.block(body, slots)
        self._bind(op.results, slots)

    def _while_loop(self, op: Op) -> None:
        (condition, body), assembly = op.regions, self.assembly
        slots, holds = self._carry(op.operands), self.frame.permanent(condition.results[0].type)
        head, after = assembly.label(), assembly.label()
        assembly.jump(head)
        assembly.start(head)
        self._bind(condition.arguments, slots)
        self.block(condition, [holds])
        for role, _ in self.region.program.condition_decisions(op):
            stand_in = Value(holds.type)
            self._bind([stand_in], [holds])
            self._decide(op, [(role, stand_in)])
            del self.values[stand_in]
        assembly.require(self.frame.get(holds).at(), after, likely=False)
        self._burn_fuel(op)
        self._bind(body.arguments, slots)
        self.block(body, slots)
        assembly.jump(head)
        assembly.start(after)
        self._bind(op.results, slots)

    def _switch(self, op: Op) -> None:
        which, assembly = self.scalar(op.operands[0]).convert(WORD), self.assembly
        slots, after = [self.frame.permanent(value.type) for value in op.results], assembly.label()
        for number, region in enumerate(op.regions):
            following = after if region is op.regions[-1] else assembly.label()
            assembly.require(following == after or which <= number, following, likely=False)
            self.block(region, slots)
            assembly.jump(after)
            assembly.start(following)
        self._bind(op.results, slots)


def _decide(site: Location, role: str, thread: Thread, value: Any) -> tuple[()]:
    thread.machine.garbage.decide(site, role, value)
    return ()


def _poll(site: Location, thread: Thread) -> tuple[()]:
    if thread.machine.stop:
        thread.machine.interrupt(thread, site)
    return ()
