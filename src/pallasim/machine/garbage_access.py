"""Garbage on its way between memory and a thread, and what the thread may not do with it."""

from functools import partial
from typing import Any

import numpy as np

from pallasim.findings import Location
from pallasim.garbage import causes, findings
from pallasim.garbage.marks import (
    CLEAN,
    Marked,
    Marks,
    MaybeMarks,
    codes_of,
    marks_of,
    merged,
    whole,
)
from pallasim.garbage.products import of_product
from pallasim.garbage.roles import BRANCH
from pallasim.garbage.trails import Cause
from pallasim.machine import bounds, stored_marks
from pallasim.machine.threads import Thread
from pallasim.machine.views import View


def start(thread: Thread, site: Location, dtype: np.dtype, cause: Cause, label: str) -> np.ndarray:
    """The code of garbage that comes from no buffer."""
    return thread.machine.garbage.start(site, None, dtype, cause, lambda: (label, thread.machine.where(thread)))


def _start_in(
    thread: Thread, site: Location, view: View, dtype: np.dtype, cause: Cause, verb: str = "reads"
) -> np.ndarray:
    def words() -> tuple[str, str]:
        return f"{verb} {view}", thread.machine.where(thread)

    return thread.machine.garbage.start(site, view.buffer.name, dtype, cause, words)


def _unwritten(thread: Thread, site: Location, view: View, engine: str | None = None) -> np.ndarray:
    cause = view.buffer.why_unwritten()
    writes_back = engine == bounds.PIPELINE and view.buffer.on_chip
    return _start_in(thread, site, view, view.buffer.array.dtype, cause, "writes back" if writes_back else "reads")


def marks_in(thread: Thread, site: Location, view: View, engine: str | None = None) -> MaybeMarks:
    """Those of what `access.read` gives."""
    buffer, outside = view.buffer, view.outside
    if not buffer.missing and outside is None:
        return 0
    codes = stored_marks.read(view, partial(_unwritten, thread, site, view, engine)) if buffer.missing else CLEAN
    if outside is not None:
        if bounds.only_padding(view, is_copy=engine is not None):
            cause = causes.past_the_end(buffer.name, *bounds.overhanging_spans(view))
            codes = np.where(outside, _start_in(thread, site, view, view.dtype, cause), codes)
        elif buffer.on_chip and not engine:  # any other has been reported
            cause = causes.out_of_range(f"this load leaves a ref of shape {bounds.indexed_shape(view)}")
            codes = np.where(outside, _start_in(thread, site, view, view.dtype, cause), codes)
    return marks_of(codes)


def loaded(thread: Thread, site: Location, view: View) -> MaybeMarks:
    """Like `marks_in`, for a load into registers, which a finding points at."""
    marks = marks_in(thread, site, view)
    return marks and Marks(thread.machine.garbage.trails.read_at(marks.codes, site))


def mark(thread: Thread, site: Location, view: View, marks: MaybeMarks) -> None:
    """For the elements that were just stored."""
    stored_marks.write(view, codes_of(marks), partial(_unwritten, thread, site, view))


def mark_stored(thread: Thread, site: Location, marks: MaybeMarks, view: View) -> tuple[()]:
    """As the operation `mark` calls it."""
    mark(thread, site, view, marks)
    return ()


def mark_added(thread: Thread, site: Location, marks: MaybeMarks, view: View) -> tuple[()]:
    add_marks(thread, site, view, marks)
    return ()


def add_marks(thread: Thread, site: Location, view: View, marks: MaybeMarks) -> None:
    """For the elements that were just computed from what they held, and from a value with these marks."""
    held = marks_of(stored_marks.read(view, partial(_unwritten, thread, site, view))) if view.buffer.missing else 0
    if codes := computed(thread, site, view.dtype, held, marks):
        stored_marks.add(view, codes.codes, partial(_unwritten, thread, site, view))


def computed(thread: Thread, site: Location, dtype: np.dtype, *marks: MaybeMarks) -> MaybeMarks:
    """Of a result of `dtype` whose elements each depend on those of all these."""
    trails = thread.machine.garbage.trails
    codes = [trails.computed_at(each.codes, site) for each in marks if each]
    return marks_of(whole(merged(*codes), dtype)) if codes else 0


def multiplied(thread: Thread, site: Location, dtype: np.dtype, left: Marked, right: Marked) -> MaybeMarks:
    """Of `left @ right`."""
    if not (left.marks or right.marks):
        return 0
    codes = of_product(left.codes, right.codes, lambda: (left.value, right.value))
    return computed(thread, site, dtype, marks_of(codes))


def undefined_unless(
    cause: Cause, dtype: np.dtype, thread: Thread, site: Location, own: MaybeMarks, doubt: MaybeMarks, valid: Any
) -> MaybeMarks:
    """Of a value with the marks `own` that means nothing where `valid`, whose marks are `doubt`, is false."""
    codes = merged(codes_of(own), codes_of(computed(thread, site, dtype, doubt)))
    undefined = np.logical_not(valid) & (codes_of(doubt) == 0)
    if undefined.any():
        fresh = start(thread, site, dtype, cause, "gives garbage")
        if cause.reason == "arithmetic":
            fresh = thread.machine.garbage.trails.computed_at(fresh, site)
        codes = np.where(undefined, fresh, codes)
    return marks_of(codes)


def decide(role: str, thread: Thread, site: Location, marks: Marks, value: Any) -> Any:
    """Reports that garbage decides something, and gives the value to go on with.

    A zero stands in for it, where it would otherwise stray out of range or keep a loop going.
    """
    garbage = thread.machine.garbage
    garbage.deciding.update(trail.origin.labelled("") for trail, *_ in garbage.trails.among(marks.codes))
    for finding in findings.deciding(garbage.trails, marks, site, role):
        thread.machine.report(finding)
    if role == BRANCH or not findings.is_certain(marks.codes):
        return value
    return np.where(marks.codes != 0, value.dtype.type(0), value) if np.ndim(value) else type(value)(0)
