"""What one run knows of garbage."""

from collections.abc import Callable

import numpy as np

from pallasim.findings import Location
from pallasim.garbage.marks import MaybeMarks
from pallasim.garbage.trails import Cause, Trail, Trails


class Garbage:
    def __init__(self, trails: Trails) -> None:
        self.trails = trails
        self.out_of_range: dict[Location, Trail] = {}  # the reads that left their buffer, by their site
        self.deciding: set[Location] = set()  # the origins of the garbage that decided a branch or an address
        self.raced: set[str] = set()  # the names of buffers
        self.missed: set[str] = set()  # the names of buffers that a write out of range was meant for
        self.outputs: list[list[MaybeMarks]] = []  # of each device, once the run has ended
        self.on_origin: list[Callable[[Location], None]] = []  # told of the first garbage at each site
        self._origins: set[Location] = set()

    def follows_from_a_fault(self, trail: Trail) -> bool:
        """Whether the elements may be unwritten only because of a fault that has its own finding."""
        missed = trail.buffer in self.missed and not trail.computed
        return trail.cause.reason == "unwritten" and (missed or trail.buffer in self.raced)

    def start(
        self, site: Location, buffer: str | None, dtype: np.dtype, cause: Cause, words: Callable[[], tuple[str, str]]
    ) -> np.ndarray:
        """The code of garbage that turns up at `site`, where `buffer` tells apart those that one line meets.

        `words` gives the site's label and the thread's place. Only the first of a kind is put into words.
        """

        def describe() -> Trail:
            label, where = words()
            return Trail(cause, site.labelled(label), where, buffer)

        if site not in self._origins:
            self._origins.add(site)
            for listener in self.on_origin:
                listener(site)
        if cause.reason == "out-of-range" and site not in self.out_of_range:
            if self.trails.before_new:
                self.trails.before_new(lambda: site in self.out_of_range)
            self.out_of_range.setdefault(site, describe())
        return self.trails.start((site, buffer, cause), dtype, describe)
