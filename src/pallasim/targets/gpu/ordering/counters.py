"""A GPU's semaphore."""

from typing import Any

from pallasim.findings import Location
from pallasim.ordering.semaphores import Semaphore
from pallasim.targets.gpu.leftovers import RemoteSignal


class Counter(Semaphore):
    watched = False  # whether the kernel looks at the count without consuming it
    last_signal: Location | None = None
    unacquired: Location | None = None  # a signal from another device that no wait with the system's scope has seen

    def __init__(self, name: str, device: int, key: Any) -> None:
        super().__init__(name, (device, key, name), counts_bytes=False)
        self.device = device
        self.senders: dict[int, RemoteSignal] = {}  # the first signal from each other device
