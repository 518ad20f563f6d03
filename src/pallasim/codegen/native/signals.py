"""Emits counts, waits and the records of the log."""

from ctypes import c_int64

from pallasim.codegen.native.arrays import in_registers
from pallasim.codegen.native.context import Context, Escape
from pallasim.codegen.native.frame import LOG_END, LOG_LIMIT
from pallasim.codegen.native.memory import attempt
from pallasim.ir import ArrayType, Op
from pallasim.llvm.assembly import Require
from pallasim.llvm.lanes import WORD
from pallasim.machine.threads import Thread


def record(context: Context, op: Op) -> None:
    """Records collect in the frame. Any escape hands them over."""
    frame, end = context.frame, context.frame.word(LOG_END)
    frame.longest_record = max(frame.longest_record, len(op.operands))
    start = context.assembly.frame + (offset := end.load())
    for position, word in enumerate(op.operands):
        (start + 8 * position).store(context.scalar(word).convert(WORD))
    end.store(offset := offset + 8 * len(op.operands))
    with context.assembly.when(offset > frame.word(LOG_LIMIT).load()):
        context.escape(Escape(lambda: _do_nothing))


def _do_nothing(thread: Thread) -> None:
    pass


def count(context: Context, op: Op) -> None:
    ref, slot = context.values[op.operands[0]], context.frame.temporary(op.result.type)

    def usual(require: Require) -> None:
        require(ref.first.inside)
        ref.first.address.store(total := ref.first.address.load() + context.scalar(op.operands[1]))
        context.frame.put(slot, in_registers(total))

    if ref.strided:
        context.assembly.attempt(usual, lambda: context.in_python(op, [slot]))
    else:
        context.in_python(op, [slot])
    context.define(op.results, [slot])


def wait(context: Context, op: Op) -> None:
    """Threads that work in step wait at every turn, so this escape makes no view."""
    ref, frame = context.values[op.operands[0]], context.frame

    def usual(require: Require) -> None:
        require(ref.first.inside)
        with context.assembly.when(ref.first.address.load() < context.scalar(op.operands[1])):
            words = [ref.first.address, *(context.scalar(each).convert(WORD) for each in op.operands[1:])]
            slots = [frame.put(frame.temporary(ArrayType((), WORD)), in_registers(word)) for word in words]
            context.escape(Escape(lambda: _wait, slots))

    attempt(context, op, ref.strided, usual)


def _wait(thread: Thread, address: int, amount: int, *record: int) -> None:
    thread.scheduler.wait(thread, c_int64.from_address(address), amount, record)
