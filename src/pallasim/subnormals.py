"""Whether this thread's arithmetic treats subnormal floats as zero.

A TPU does and a GPU does not. XLA sets the processor's flag on some of its threads and not on others, so a launch has
to set it itself.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Which 32-bit word of C's `fenv_t` holds the flags, and their bits: FTZ and DAZ of MXCSR, or FZ of FPCR.
_FLAGS = {
    ("Linux", "x86_64"): (7, 0x8040),
    ("Linux", "aarch64"): (0, 1 << 24),
    ("Darwin", "x86_64"): (1, 0x8040),
    ("Darwin", "arm64"): (2, 1 << 24),
}.get((platform.system(), platform.machine()))
_Environment = ctypes.c_uint32 * 8
_C = ctypes.pythonapi


@contextmanager
def subnormals(flushed: bool) -> Iterator[None]:
    if _FLAGS is None:
        yield
        return
    (word, bits), before = _FLAGS, _Environment()
    _C.fegetenv(before)
    during = _Environment(*before)
    during[word] = before[word] | bits if flushed else before[word] & ~bits
    _C.fesetenv(during)
    try:
        yield
    finally:
        _C.fesetenv(before)
