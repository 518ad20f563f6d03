"""What a user may choose about a simulation, checked once for the library, the command and pytest."""

import difflib
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pallasim.findings import UsageError

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Settings:
    device: str
    devices: int | None = None
    seed: int = 0
    schedules: int = 1
    timeout: float | None = DEFAULT_TIMEOUT
    strict: bool = False
    ignore: str | Iterable[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise UsageError(f'device must be a name such as "tpu-v6e", not {self.device!r}')
        if self.devices is not None:
            _require_integer("devices", self.devices, least=1)
        _require_integer("seed", self.seed, least=0)
        _require_integer("schedules", self.schedules, least=1)
        if self.timeout is not None and not (isinstance(self.timeout, numbers.Real) and self.timeout > 0):
            raise UsageError(f"timeout must be a positive number of seconds, not {self.timeout!r}")
        if not isinstance(self.strict, bool):
            raise UsageError(f"strict must be True or False, not {self.strict!r}")
        object.__setattr__(self, "ignore", split_names("ignore", self.ignore))
        for code in self.ignore:
            _require_code(code)


def split_names(option: str, given: object) -> tuple[str, ...]:
    """The names in a string or in several, where commas separate names too."""
    texts: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{option} must be a name or a list of names, not {given!r}")
    return tuple(dict.fromkeys(name.strip() for text in texts for name in text.split(",") if name.strip()))


def _require_code(code: str) -> None:
    from pallasim import catalog

    if catalog.lookup(code) is None:
        near = difflib.get_close_matches(code, [entry.code for entry in catalog.entries()])
        hint = f"did you mean {' or '.join(near)}?" if near else "`pallasim catalog list` shows the codes"
        raise UsageError(f"cannot ignore {code!r}, which is not the code of a finding; {hint}")


def _require_integer(option: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{option} must be a whole number of at least {least}, not {value!r}")
