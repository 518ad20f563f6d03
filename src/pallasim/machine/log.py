"""The log of what some threads did, in the order they did it.

A record is a number that says what happened, and a fixed count of integers. Anything else that a record needs is kept
in `objects`, and named by its position there.
"""

from array import array

# The records that the machine writes itself. The numbers from `FIRST_OPERATION` on stand for places in the program.
THREAD = 0  # number: the thread that the next records are of
FINDING = 1  # object: a fault that showed in executing
GARBAGE = 2  # object: the site at which garbage has first turned up
CHANGED = 3  # object: which elements got other bits from the write whose record comes next
STOPPED = 4  # the run cannot go on, and the waits that follow did not pass
DEADLOCK = 5  # what follows would have happened, had those waits passed
INTERRUPTED = 6  # object: the reason, the site and the grid step
FIRST_OPERATION = 7

# A log of up to so many words is analysed at its end, or not at all if an equal one has been.
CHUNK = 1 << 17


class Log:
    def __init__(self) -> None:
        self.words = array("q")
        self.objects: list[object] = []
        self.limit = CHUNK
        self._thread = -1

    def write(self, *words: int) -> None:
        self.words.extend(words)
        if len(self.words) > self.limit:
            self.consume()

    def consume(self) -> None:
        """Takes the words whenever there are more than `limit`. A log that nobody reads just drops them."""
        self.take()

    def keep(self, kept: object) -> int:
        self.objects.append(kept)
        return len(self.objects) - 1

    def switch_to(self, thread: int) -> None:
        if thread != self._thread:
            self._thread = thread
            self.words.extend((THREAD, thread))

    def take(self) -> array:
        words, self.words = self.words, array("q")
        return words
