"""A simulation from start to end: `simulate` for users, and `observe`, on which the command and pytest build too."""

import linecache
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import _GeneratorContextManager, contextmanager
from typing import TYPE_CHECKING

from pallasim import errors
from pallasim.chips import Chip, Precision
from pallasim.events import Launch, Snapshot
from pallasim.findings import Finding, FindingSet, KernelError, UsageError
from pallasim.interrupts import on_interrupt
from pallasim.report import terminal
from pallasim.report.progress import ProgressBar
from pallasim.report.reports import Report
from pallasim.settings import DEFAULT_TIMEOUT, FileName, Files, Settings, split_names

if TYPE_CHECKING:
    from pallasim.launch.simulation import Simulation

_IGNORE_COMMENT = re.compile(r"#\s*pallasim:\s*ignore\[([^\]]*)\]")


class Run:
    """What a simulation has seen so far."""

    def __init__(self, simulation: "Simulation") -> None:
        self._simulation = simulation
        self._nested_launches = 0
        self._raised = FindingSet()  # findings that reached the program as exceptions, or belong to nested runs
        self._ending = ""
        self._broken_off = False
        self.quit_in_debugger = False

    @property
    def chip(self) -> Chip:
        return self._simulation.chip

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self._simulation.findings if not silenced(finding)]

    @property
    def failures(self) -> list[Finding]:
        """The findings that fail the run: the errors, and with `strict` the warnings too."""
        return list(filter(self._fails, self._simulation.findings))

    def _fails(self, finding: Finding) -> bool:
        options = self._simulation.options
        serious = options.strict or finding.severity == "error"
        return serious and finding.code not in options.ignore and not silenced(finding)

    @property
    def launches(self) -> list[Launch]:
        """Each kernel's figures, in the order of first launch, with those of simulations nested in this one."""
        if not self.records:
            raise UsageError("figures are counted only on request: pass record=True to pallasim.simulate")
        return list(self._simulation.observer.ledger)

    @property
    def launch_count(self) -> int:
        """Launches simulated, with those of simulations nested in this one."""
        return self._simulation.launch_count + self._nested_launches

    @property
    def unwritten_outputs(self) -> int:
        """Launches that left part of an output unwritten, or only passed garbage through to it."""
        return self._simulation.unwritten_outputs

    @property
    def records(self) -> bool:
        return bool(self._simulation.options.events)

    def cancel(self) -> None:
        """Asks a running launch to stop. Any thread may call this."""
        self._simulation.cancel()

    def note_ending(self, error: BaseException) -> None:
        """For the report: the exception that ended the program."""
        if isinstance(error, KernelError):
            known = {finding.identity for finding in (*self.findings, *self._raised)}
            self._raised.extend(finding for finding in error.findings if finding.identity not in known)
        elif isinstance(error, KeyboardInterrupt):
            self._ending = "The run was interrupted."
        elif not isinstance(error, SystemExit) or error.code:
            self._ending = f"The program ended with {type(error).__name__}: {error}"

    def _report(self) -> Report:
        findings = list(FindingSet([*self.findings, *self._raised]))
        return Report(
            [self.chip.name], self.launch_count, findings, list(self._simulation.observer.ledger), self._ending
        )

    def _repr_html_(self) -> str:
        return self._report().as_frame()

    def _debug(self, snapshot: Snapshot) -> None:
        from pallasim.report.debugger import debug

        if not debug(snapshot):
            self.quit_in_debugger = True
            signal.raise_signal(signal.SIGINT)


_open_runs: list[Run] = []


def simulate(
    device: str,
    *,
    devices: int | None = None,
    precision: Precision = "chip",
    seed: int = 0,
    schedules: int = 1,
    timeout: float | None = DEFAULT_TIMEOUT,
    strict: bool = False,
    ignore: str | Iterable[str] = (),
    report: FileName | None = None,
    trace: FileName | None = None,
    record: bool | None = None,
    nans: bool = False,
    tag_prints: bool = False,
    pdb: bool = False,
) -> "_GeneratorContextManager[Run]":
    """Runs the Pallas kernels of a `with` block, or of a decorated function, as `device` would.

    Args:
        device: the chip, such as "tpu-v6e" or "h100".
        devices: how many devices the program sees; by default one for each of JAX's CPU devices.
        precision: "chip" rounds products as the chip does, "full" computes them in float32, and "bitwise" also adds
            their terms as a GPU's tensor cores do.
        seed: picks the order in which threads run.
        schedules: how many orders to try for each launch.
        timeout: the seconds that one launch may take, or None for no limit.
        strict: whether warnings fail the run too.
        ignore: codes of findings to drop.
        report: where to write an HTML page about the run, however it ends.
        trace: where to write its timeline in the Trace Event format.
        record: whether to count figures for `run.launches` and keep timelines. By default only in a notebook, or
            for a report or a trace.
        nans: whether to name the lines that make a NaN.
        tag_prints: whether a kernel's prints start with their thread and grid step.
        pdb: whether to open the debugger on the kernel's buffers at the first error.

    Raises:
        KernelError: on leaving the block, if there was an error finding. Otherwise warnings go to standard error.
        UsageError: for an unknown device or a bad option.
    """
    record = "ipykernel" in sys.modules if record is None else record
    return _simulate(
        Settings(
            device,
            devices,
            seed,
            schedules,
            timeout,
            strict,
            ignore,
            report,
            trace,
            record,
            nans,
            tag_prints,
            pdb,
            precision,
        )
    )


@contextmanager
def _simulate(settings: Settings) -> Iterator[Run]:
    with observe(settings) as run:
        try:
            yield run
        except GeneratorExit:
            raise
        except KeyboardInterrupt:
            _break_off(run)
            terminal.print_findings(run.findings)
            raise
        except BaseException as error:
            # The fault is the likely cause of whatever else went wrong, such as an assertion on its garbage.
            _conclude(run, error)
            raise
        _conclude(run, None)
        if not run.launch_count and _open_runs == [run]:
            terminal.print_problem(f"pallasim: {terminal.NOTHING_LAUNCHED}", "warning")


def _break_off(run: Run) -> None:
    """Stops the launches that XLA has yet to make too, and waits until the running one has said where it was."""
    run._broken_off = True
    run._simulation.observer.watchdog.hold(True)
    run._simulation.finish(completed=False)


def _conclude(run: Run, cause: BaseException | None) -> None:
    run._simulation.finish(completed=cause is None)
    if run.failures:
        earlier = cause.findings if isinstance(cause, KernelError) else []
        raise errors.kernel_error(list(FindingSet([*run.findings, *earlier]))) from cause
    terminal.print_findings(run.findings)


@contextmanager
def observe(settings: Settings, counts_in_outer: bool = True, gathered_for: Files | None = None) -> Iterator[Run]:
    """Simulates the launches of a block, and leaves it to the caller to act on the findings.

    `gathered_for` names files that the caller will write itself, from the launches of many runs.
    """
    files = Files.checked(settings.report, settings.trace)
    # The version check in `devices` has to come before anything else touches JAX's internals.
    from pallasim.frontend import devices

    chip = devices.find_chip(settings.device, settings.precision)

    from pallasim.frontend.hooks import intercept
    from pallasim.launch.options import Options
    from pallasim.launch.simulation import Simulation

    outer = _open_runs[-1] if _open_runs and counts_in_outer else None
    own_events = (gathered_for or files).events_to_keep(settings.record)
    options = Options(
        seed=int(settings.seed),
        schedules=int(settings.schedules),
        timeout=settings.timeout,
        strict=settings.strict,
        ignore=frozenset(settings.ignore),
        events=max(own_events, outer._simulation.options.events if outer else 0),
        nans=settings.nans or bool(outer and outer._simulation.options.nans),
        tag_prints=settings.tag_prints or bool(outer and outer._simulation.options.tag_prints),
    )
    simulation = Simulation(chip, options)
    simulation.raise_refusal = errors.raise_refusal
    run = Run(simulation)
    observer = simulation.observer
    observer.watchdog.show = ProgressBar.on_terminal()
    if settings.pdb or (outer and outer._simulation.observer.debug):
        observer.stops_at, observer.debug = run._fails, (outer or run)._debug
    _open_runs.append(run)
    try:
        with on_interrupt(_hold_launches), devices.impersonate(chip, settings.devices), intercept(simulation):
            try:
                yield run
            except KeyboardInterrupt:
                _break_off(run)
                raise
            simulation.finish()
    except BaseException as error:
        run.note_ending(error)
        raise
    finally:
        _open_runs.remove(run)
        if outer:
            outer._nested_launches += run.launch_count
            if outer.records:
                outer._simulation.observer.ledger.extend(observer.ledger)
                outer._raised.extend([*run.findings, *run._raised])
        if files.report or files.trace:
            run._report().write(files.report, files.trace)


def _hold_launches(holds: bool) -> None:
    for run in _open_runs:
        run._simulation.observer.watchdog.hold(holds or run._broken_off)


def silenced(finding: Finding) -> bool:
    """Whether a line of the finding carries `# pallasim: ignore[code]`."""
    return any(
        finding.code in split_names("ignore", _IGNORE_COMMENT.findall(linecache.getline(at.file, line)))
        for at in finding.locations
        for line in {at.line, at.end_line or at.line}
    )
