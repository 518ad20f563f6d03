"""A simulation from start to end: `simulate` for users, and `observe`, on which the command and pytest build too."""

import linecache
import re
from collections.abc import Iterable, Iterator
from contextlib import _GeneratorContextManager, contextmanager
from typing import TYPE_CHECKING

from pallasim import errors
from pallasim.chips import Chip
from pallasim.findings import Finding, FindingSet, KernelError
from pallasim.interrupts import on_interrupt
from pallasim.report import terminal
from pallasim.settings import DEFAULT_TIMEOUT, Settings, split_names

if TYPE_CHECKING:
    from pallasim.launch.simulation import Simulation

_IGNORE_COMMENT = re.compile(r"#\s*pallasim:\s*ignore\[([^\]]*)\]")


class Run:
    """What a simulation has seen so far."""

    def __init__(self, simulation: "Simulation") -> None:
        self._simulation = simulation
        self._nested_launches = 0

    @property
    def chip(self) -> Chip:
        return self._simulation.chip

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self._simulation.findings if not _silenced(finding)]

    @property
    def failures(self) -> list[Finding]:
        """The findings that fail the run: the errors, and with `strict` the warnings too."""
        strict = self._simulation.options.strict
        return [finding for finding in self.findings if strict or finding.severity == "error"]

    @property
    def launch_count(self) -> int:
        """Launches simulated, with those of simulations nested in this one."""
        return self._simulation.launch_count + self._nested_launches

    @property
    def unwritten_outputs(self) -> int:
        """Launches that left part of an output unwritten, or only passed garbage through to it."""
        return self._simulation.unwritten_outputs

    def cancel(self) -> None:
        """Asks a running launch to stop. Any thread may call this."""
        self._simulation.cancel()


_open_runs: list[Run] = []


def simulate(
    device: str,
    *,
    devices: int | None = None,
    seed: int = 0,
    schedules: int = 1,
    timeout: float | None = DEFAULT_TIMEOUT,
    strict: bool = False,
    ignore: str | Iterable[str] = (),
) -> "_GeneratorContextManager[Run]":
    """Runs the Pallas kernels of a `with` block, or of a decorated function, as `device` would.

    Args:
        device: the chip, such as "tpu-v6e" or "h100".
        devices: how many devices the program sees; by default one for each of JAX's CPU devices.
        seed: picks the order in which threads run.
        schedules: how many orders to try for each launch.
        timeout: the seconds that one launch may take, or None for no limit.
        strict: whether warnings fail the run too.
        ignore: codes of findings to drop.

    Raises:
        KernelError: on leaving the block, if there was an error finding. Otherwise warnings go to standard error.
        UsageError: for an unknown device or a bad option.
    """
    return _simulate(Settings(device, devices, seed, schedules, timeout, strict, ignore))


@contextmanager
def _simulate(settings: Settings) -> Iterator[Run]:
    with observe(settings) as run:
        try:
            yield run
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            # The fault is the likely cause of whatever else went wrong, such as an assertion on its garbage.
            _conclude(run, error)
            raise
        _conclude(run, None)


def _conclude(run: Run, cause: BaseException | None) -> None:
    run._simulation.finish(completed=cause is None)
    if run.failures:
        earlier = cause.findings if isinstance(cause, KernelError) else []
        raise errors.kernel_error(list(FindingSet([*run.findings, *earlier]))) from cause
    terminal.print_findings(run.findings)


@contextmanager
def observe(settings: Settings, counts_in_outer: bool = True) -> Iterator[Run]:
    """Simulates the launches of a block, and leaves it to the caller to act on the findings."""
    # The version check in `devices` has to come before anything else touches JAX's internals.
    from pallasim.frontend import devices

    chip = devices.find_chip(settings.device)

    from pallasim.frontend.hooks import intercept
    from pallasim.launch.options import Options
    from pallasim.launch.simulation import Simulation

    options = Options(
        seed=int(settings.seed),
        schedules=int(settings.schedules),
        timeout=settings.timeout,
        strict=settings.strict,
        ignore=frozenset(settings.ignore),
    )
    simulation = Simulation(chip, options)
    simulation.raise_refusal = errors.raise_refusal
    run = Run(simulation)
    _open_runs.append(run)
    try:
        with on_interrupt(_cancel_launches), devices.impersonate(chip, settings.devices), intercept(simulation):
            try:
                yield run
            except KeyboardInterrupt:
                simulation.cancel()
                raise
            simulation.finish()
    finally:
        _open_runs.remove(run)
        if _open_runs and counts_in_outer:
            _open_runs[-1]._nested_launches += run.launch_count


def _cancel_launches() -> None:
    for run in _open_runs[-1:]:
        run.cancel()


def _silenced(finding: Finding) -> bool:
    """Whether a line of the finding carries `# pallasim: ignore[code]`."""
    return any(
        finding.code in split_names("ignore", _IGNORE_COMMENT.findall(linecache.getline(at.file, line)))
        for at in finding.locations
        for line in {at.line, at.end_line or at.line}
    )
