"""Emits the operations that take a ref."""

from dataclasses import replace

from pallasim.codegen.native import claims, forms, refs
from pallasim.codegen.native.accesses import Access
from pallasim.codegen.native.arrays import BUFFER
from pallasim.codegen.native.bindings import Clearance, Handle
from pallasim.codegen.native.context import Context
from pallasim.ir import Op, Value
from pallasim.llvm.assembly import Require
from pallasim.llvm.lanes import WORD
from pallasim.machine.shadow import READ, WRITE


def view(context: Context, op: Op) -> None:
    operands = {value: context.array(value) for value in op.operands[1:]}
    for value, array in operands.items():
        if array.pending or BUFFER in array.holds:
            operands[value] = context.frame.settled(array)
    context.values[op.result] = refs.derive(op, context.values[op.operands[0]], operands)


def load(context: Context, op: Op) -> None:
    """Only Python reads garbage, so the usual path gives no marks."""
    frame, ref = context.frame, context.values[op.operands[0]]
    slots = slot, *marks = [frame.temporary(value.type) for value in op.results]
    if ref.element is None:
        context.in_python(op, slots)
        context.define(op.results, slots)
        return
    for each in marks:
        frame.put(each, frame.constant(0, each.type))
    access = Access(frame, ref, READ, slot, lambda clearance: context.in_python(op, slots, {}, clearance))
    can_change = not context.program.writable.isdisjoint(op.operands[0].roots)
    context.values[op.results[0]] = access.load(frozenset([BUFFER] * can_change))
    context.define(op.results[1:], marks)


def store(context: Context, op: Op) -> None:
    """Also `store_add`."""
    (target, value), adds = op.operands, op.name == "store_add"
    ref = context.values[target]
    if ref.element is None or (adds and not forms.is_native(target.type.dtype)):
        context.in_python(op)
        return
    slot = context.frame.temporary(target.type)

    def in_python(clearance: Clearance) -> None:
        whole = Value(slot.type)
        context.in_python(replace(op, operands=[target, whole]), (), {whole: slot}, clearance)

    access = Access(context.frame, ref, WRITE, slot, in_python)
    (access.add if adds else access.store)(context.array(value))


def claim(context: Context, op: Op) -> None:
    tables, iteration, _, target, _ = op.operands
    ref, handle = context.values[target], context.inputs[tables]
    assert isinstance(handle, Handle)
    claim = claims.Claim(context.frame.new_words(claims.WORDS), handle, ref.binding, op.attributes["kind"])
    context.claims.append(claim)  # also if Python is to make it, since its table is a rival of others
    if ref.element is None:
        context.in_python(op)
        return

    def usual(require: Require) -> None:
        counter = context.scalar(iteration).convert(WORD)
        claim.emit(context.frame, ref, target.type.shape, counter, op.attributes["number"], require)

    context.assembly.attempt(usual, lambda: context.in_python(op))
