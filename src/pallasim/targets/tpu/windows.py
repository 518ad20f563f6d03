"""The window that a `pallas_call` keeps on each operand, and moves from block to block.

An input block is fetched when its index changes. An output block starts as garbage and is written back when its
index changes (docs/pallas/tpu/details.rst and pipelining.md in JAX).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pallasim.dtypes import raw_bits
from pallasim.findings import Finding, Kind, Location, Severity
from pallasim.garbage import causes
from pallasim.garbage.marks import codes_of
from pallasim.garbage.trails import Cause
from pallasim.ir import Allocation
from pallasim.ir.kernel import BlockShape
from pallasim.machine import access, bounds
from pallasim.machine.buffers import Buffer
from pallasim.machine.garbage_access import marks_in
from pallasim.machine.steps import Key
from pallasim.machine.views import View
from pallasim.targets.tpu.cores import Core
from pallasim.targets.tpu.transfers import Transfers
from pallasim.targets.tpu.written_blocks import Box, WrittenBlocks, box_of, intersection, key_of


class Window:
    def __init__(self, core: Core, site: Location, array: View, allocation: Allocation) -> None:
        self.core = core
        self.array = array
        self.allocation = allocation
        self.shape: BlockShape = allocation.details
        self.site = allocation.site
        self.indices: tuple[int, ...] | None = None
        self.block: Any = None
        self._axes = [
            (size, step, low, extent + high, extent, squeezed)
            for size, step, (low, high), extent, squeezed in zip(
                self.shape.sizes, self.shape.steps, self.shape.padding, array.shape, self.shape.squeezed, strict=True
            )
        ]
        self._keys: tuple[Key, Key | None] | None = None
        kernel = core.device.job.kernel
        sharers = [operand for operand, buffer in core.device.operands.items() if buffer is array.buffer]
        self.aliased = len(sharers) > 1
        self._alias_is_used = sum(operand in kernel.uses for operand in sharers) > 1
        self.transfers: Transfers | None = None

    def locate(self, indices: tuple[int, ...]) -> tuple[Key, Key | None] | None:
        """The block's place in the array, and the part of it that exists if that is not all."""
        in_array: list[Any] = []
        in_block: list[Any] = []
        is_partial = False
        for index, (size, step, low, limit, extent, squeezed) in zip(indices, self._axes, strict=True):
            start = index * step - low
            if index < 0 or start >= limit:
                self._report_out_of_range(indices)
                return None
            if squeezed:
                in_array.append(start)
            elif start >= 0 and start + size <= extent:
                in_array.append(slice(start, start + size))
                in_block.append(slice(0, size))
            else:
                first, stop = min(max(start, 0), extent), max(min(start + size, extent), 0)
                in_array.append(slice(first, stop))
                in_block.append(slice(first - start, stop - start) if first < stop else slice(0, 0))
                is_partial = True
        return (*in_array, ...), (*in_block, ...) if is_partial else None

    def _report_out_of_range(self, indices: tuple[int, ...]) -> None:
        self.core.machine.garbage.missed.update([self.allocation.name, self.array.buffer.name])
        if self.array.size:
            self.report(
                "out-of-bounds",
                "block-out-of-bounds",
                f"block {indices} of `{self.allocation.name}` lies outside its array of shape {self.array.shape}",
                f"asks for block {indices}, with blocks of shape {self.shape.sizes}",
                "an index map counts blocks, not elements; keep it in range, also on steps that the kernel skips",
            )

    def report(self, kind: Kind, code: str, message: str, label: str, help: str, severity: Severity = "error") -> None:
        kernel = self.core.device.job.kernel
        locations = [self.site.labelled(label)]
        if kernel.site != self.site:
            locations.append(kernel.site.labelled("in this launch"))
        finding = Finding(kind, code, message, tuple(locations), help, severity=severity)
        self.core.machine.report(finding, self.core)

    def empty_block(self, cause: Callable[[], Cause] | None = None) -> View:
        view = self.core.view_of(self.allocation)
        buffer = view.buffer
        if self.block is not None and (buffer.in_flight or buffer.shared):
            access.occupy(self.core, self.site, view, f"the pipeline reuses `{buffer.name}` for the next block")
            if not buffer.shared:  # the copies have been reported, and would race with all that follows
                access.complete(list(buffer.shadow.accesses()) if buffer.shadow else [], self.core.slot, 0)
        if self.block is not None or not buffer.shared:  # another device may have filled the first block already
            buffer.forget(cause)
        return view

    def _past_the_end(self, indices: tuple[int, ...]) -> Cause:
        starts = [index * step - low for index, (_, step, low, *_) in zip(indices, self._axes, strict=True)]
        spans = [(start, start + size) for start, size in zip(starts, self.shape.sizes, strict=True)]
        return causes.past_the_end(self.allocation.name, self.array.shape, spans)

    def fill(self, block: View) -> None:
        if self._keys is not None:
            in_array, in_block = self._keys
            source = self.array.index(in_array)
            value, marks = access.load(self.core, self.site, source), marks_in(self.core, self.site, source)
            access.put(self.core, self.site, block if in_block is None else block.index(in_block), value, None, marks)
        else:  # already reported; garbage would only bring further findings
            access.put(self.core, self.site, block, 0)

    def move(self, indices: tuple[int, ...]) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        """Ends the steps of one core."""
        raise NotImplementedError


class InputWindow(Window):
    def __init__(self, core: Core, site: Location, array: View, allocation: Allocation) -> None:
        super().__init__(core, site, array, allocation)
        uses = core.device.job.kernel.uses.get(allocation, set())
        self._borrows = (
            array.buffer.frozen and not array.buffer.missing and uses <= {"window_move", "grid", "index", "load"}
        )

    def move(self, indices: tuple[int, ...]) -> None:
        self.indices, self._keys = indices, self.locate(indices)
        if self._borrows and self._keys is not None and self._keys[1] is None:
            self.block = Buffer(
                self.allocation.name, self.array.array[self._keys[0]], initialized=True, frozen=True
            ).view()
        else:
            self.block = self.empty_block(partial(self._past_the_end, indices))
            self.fill(self.block)
            if self.transfers and self._keys is not None:
                self.transfers.add_block(
                    self.core, self.allocation, indices, self.array.array[self._keys[0]], fetch=True
                )

    def leave(self) -> None:
        if not self._borrows:
            self.indices = None


class OutputWindow(Window):
    def __init__(self, core: Core, site: Location, array: View, allocation: Allocation) -> None:
        super().__init__(core, site, array, allocation)
        self._visited: set[tuple[int, ...]] = set()
        self._handed_over: tuple[int, ...] | None = None  # the block that the last parallel index ended on
        self._compares = False
        # Only blocks that start at any element, as `pl.Element` has them, can overlap without being the same.
        unaligned = self.shape.steps != self.shape.sizes and not self._alias_is_used
        self._written = WrittenBlocks() if unaligned else None
        self._overlapped: list[Box] = []  # the parts of this block that earlier ones have written

    def move(self, indices: tuple[int, ...]) -> None:
        previous = self.indices or self._handed_over
        self._write_back()
        self._compares, self._handed_over = indices == self._handed_over, None
        self.indices, self._keys = indices, self.locate(indices)
        self.block = self.empty_block(self._why_unwritten())
        if indices not in self._visited:
            self._visited.add(indices)
            self._find_overlaps()
        elif self.shape.reloads and not self._compares:
            self.fill(self.block)
        elif not self._compares and not self._alias_is_used:  # through its alias, a kernel can reload a block itself
            self.report(
                "broken-contract",
                "output-block-revisited",
                f"block {indices} of `{self.allocation.name}` is visited again after it was written back",
                f"comes back to block {indices} from block {previous}",
                "what the block held is lost: order the grid so that the axes which its index ignores come last",
            )
            self.fill(self.block)

    def _find_overlaps(self) -> None:
        if self._written and self._keys is not None:
            box = box_of(self._keys[0])
            self._overlapped = [intersection(box, earlier) for earlier in self._written.add(self._keys[0])]
            if self._overlapped and self.shape.reloads:
                self._overlapped = []
                self.fill(self.block)

    def _why_unwritten(self) -> Callable[[], Cause] | None:
        if self._compares:
            return partial(causes.other_index, self.allocation.name, self.core.device.job.chip.cores)
        return partial(causes.lost_input, self.allocation.name) if self.aliased else None

    def leave(self) -> None:
        self._write_back()
        self._handed_over, self.indices = self.indices, None

    def _write_back(self) -> None:
        if self.indices is None or self._keys is None:
            return
        (in_array, in_block), core, buffer = self._keys, self.core, self.block.buffer
        part = self.block if in_block is None else self.block.index(in_block)
        if marks := marks_in(core, self.site, part, bounds.PIPELINE):
            buffer.poison_unwritten(part)
        if buffer.shared or buffer.in_flight:
            access.check(access.Access(core, self.site, part, access.READ))
        target = self.array.index(in_array)
        if self._compares and np.any((raw_bits(target.array) != raw_bits(part.array)) & (codes_of(marks) == 0)):
            self.report(
                "broken-contract",
                "false-parallel-axis",
                f"two indices of a parallel axis leave different values in one block of `{self.allocation.name}`",
                f"block {self.indices} belongs to more than one index",
                'declare the axis "arbitrary", or give each index a block of its own',
            )
        overlaps = [self.array.index(key_of(box)) for box in self._overlapped]
        earlier, self._overlapped = [raw_bits(each.array).copy() for each in overlaps], []
        access.store(core, self.site, target, part.array, marks)
        if overlaps:
            same = all(np.array_equal(raw_bits(new.array), old) for new, old in zip(overlaps, earlier, strict=True))
            self._report_overlap(overlaps[0], same)
        if self.transfers:
            self.transfers.add_block(core, self.allocation, self.indices, target.array, fetch=False)

    def _report_overlap(self, part: View, same: bool) -> None:
        """With the same bytes, every order of the two write-backs gives the same result."""
        self.report(
            "broken-contract",
            "output-blocks-overlap",
            f"two blocks of `{self.allocation.name}` overlap, and write {'the same' if same else 'different'} values",
            f"block {self.indices} covers {part}, which an earlier block has written",
            "a whole block is written back, in no promised order: step by at least the size of a block",
            severity="warning" if same else "error",
        )
