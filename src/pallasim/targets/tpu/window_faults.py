"""What a window leaves to Python: blocks that lie outside their array, that come again, or that overlap."""

import numpy as np

from pallasim.dtypes import raw_bits
from pallasim.findings import Finding, Kind, Location, Severity
from pallasim.garbage import causes
from pallasim.garbage.marks import codes_of
from pallasim.ir import Allocation
from pallasim.machine import access, bounds
from pallasim.machine.views import View
from pallasim.targets.memory import ChipThread
from pallasim.targets.tpu.written_blocks import WrittenBlocks, box_of, intersection, key_of


class WindowFaults:
    def __init__(self, block: Allocation, launch: Location, cores: int) -> None:
        self._block = block
        self._name = block.name
        self._launch = launch
        self._cores = cores

    def _report(
        self, core: ChipThread, kind: Kind, code: str, message: str, label: str, help: str, severity: Severity = "error"
    ) -> None:
        locations = [self._block.site.labelled(label)]
        if self._launch != self._block.site:
            locations.append(self._launch.labelled("in this launch"))
        core.machine.report(Finding(kind, code, message, tuple(locations), help, severity=severity), core)

    def outside(self, core: ChipThread, site: Location, array: View, *indices: int) -> None:
        core.machine.garbage.missed.update([self._name, array.buffer.name])
        if array.size:
            self._report(
                core,
                "out-of-bounds",
                "block-out-of-bounds",
                f"block {indices} of `{self._name}` lies outside its array of shape {array.shape}",
                f"asks for block {indices}, with blocks of shape {self._block.details.sizes}",
                "an index map counts blocks, not elements; keep it in range, also on steps that the kernel skips",
            )

    def explain_padding(self, core: ChipThread, site: Location, block: View, array: View, *indices: int) -> None:
        shape, extents = self._block.details, array.shape
        starts = [index * step - low for index, step, (low, _) in zip(indices, shape.steps, shape.padding, strict=True)]
        spans = [(start, start + size) for start, size in zip(starts, shape.sizes, strict=True)]
        block.buffer.cause = lambda _: causes.past_the_end(self._name, extents, spans)

    def explain_other_index(self, core: ChipThread, site: Location, block: View) -> None:
        block.buffer.cause = lambda _: causes.other_index(self._name, self._cores)

    def revisited(self, core: ChipThread, site: Location, *both: int) -> None:
        indices, previous = both[: len(both) // 2], both[len(both) // 2 :]
        self._report(
            core,
            "broken-contract",
            "output-block-revisited",
            f"block {indices} of `{self._name}` is visited again after it was written back",
            f"comes back to block {indices} from block {previous}",
            "what the block held is lost: order the grid so that the axes which its index ignores come last",
        )

    def compare(self, core: ChipThread, site: Location, part: View, target: View, *indices: int) -> None:
        """For a block that the last parallel index has written back too."""
        found = access.read(core, site, part, bounds.PIPELINE)
        if part.buffer.varies or np.any(
            (raw_bits(target.array) != raw_bits(found.value)) & (codes_of(found.marks) == 0)
        ):
            leave = "may leave" if part.buffer.is_blank else "leave"
            self._report(
                core,
                "broken-contract",
                "false-parallel-axis",
                f"two indices of a parallel axis {leave} different values in one block of `{self._name}`",
                f"block {indices} belongs to more than one index",
                'declare the axis "arbitrary", or give each index a block of its own',
            )

    def find_overlaps(self, core: ChipThread, site: Location, place: View) -> int:
        """For a block at its first visit. Gives a one if it has to be reloaded."""
        notes, key = core.buffers.notes, place.step or (...,)
        written = notes.setdefault((self, core.place), WrittenBlocks())
        overlaps = [intersection(box_of(key), earlier) for earlier in written.add(key)]
        notes[self, core.place, "overlaps"] = [] if self._block.details.reloads else overlaps
        return int(bool(overlaps) and self._block.details.reloads)

    def write_back_over_others(self, core: ChipThread, site: Location, part: View, target: View, *indices: int) -> None:
        """With the same bytes, every order of two write-backs gives the same result."""
        boxes = core.buffers.notes.pop((self, core.place, "overlaps"), ())
        overlaps = [target.buffer.view().index(key_of(box)) for box in boxes]
        earlier = [raw_bits(each.array).copy() for each in overlaps]
        access.copy(core, site, part, target, bounds.PIPELINE)
        if overlaps:
            same = all(np.array_equal(raw_bits(new.array), old) for new, old in zip(overlaps, earlier, strict=True))
            values = f"write {'the same' if same else 'different'} values"
            values = "a dry run cannot tell whether they agree" if part.buffer.is_blank else values
            self._report(
                core,
                "broken-contract",
                "output-blocks-overlap",
                f"two blocks of `{self._name}` overlap, and {values}",
                f"block {indices} covers {overlaps[0]}, which an earlier block has written",
                "a whole block is written back, in no promised order: step by at least the size of a block",
                severity="warning" if same else "error",
            )
