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
        # The names of the buffers with a race or a stray write. What is unwritten in them follows from that fault.
        self.faulted: set[str] = set()
        self.outputs: list[list[MaybeMarks]] = []  # of each device, once the run has ended
        self.on_origin: list[Callable[[Location], None]] = []  # told of the first garbage at each site
        self._origins: set[Location] = set()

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
            self.out_of_range[site] = describe()
        return self.trails.start((site, buffer, cause), dtype, describe)
