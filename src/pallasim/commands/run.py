"""`pallasim run`: a whole program with its kernels simulated."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from pallasim.findings import Finding, FindingSet, KernelError, UsageError
from pallasim.settings import DEFAULT_TIMEOUT, PRECISION_HELP, Settings

if TYPE_CHECKING:
    from pallasim.commands.program import Program
    from pallasim.session import Run

FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130


def run(
    words: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="The program and its arguments.")],
    device: Annotated[list[str], typer.Option(metavar="NAME", help="The chip, such as tpu-v6e, tpu-7x or h100.")],
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT names a module, as with python -m.")] = False,
    devices: Annotated[int | None, typer.Option(metavar="N", help="How many devices the program sees.")] = None,
    precision: Annotated[str, typer.Option(metavar="MODE", help=PRECISION_HELP)] = "chip",
    seed: Annotated[int, typer.Option(metavar="N", help="Picks the order in which threads run.")] = 0,
    schedules: Annotated[int, typer.Option(metavar="N", help="How many orders to try for each launch.")] = 1,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The limit for one launch; 0 for none.")
    ] = DEFAULT_TIMEOUT,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    ignore: Annotated[list[str] | None, typer.Option(metavar="CODE", help="Drop findings with this code.")] = None,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Write an HTML page about the run.")] = None,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Write a trace that Perfetto opens.")] = None,
    nans: Annotated[bool, typer.Option("--nans", help="Name the lines that make a NaN.")] = False,
    tag_prints: Annotated[
        bool, typer.Option("--tag-prints", help="Start a kernel's prints with their thread and grid step.")
    ] = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="Debug the kernel's buffers at the first error.")] = False,
) -> None:
    """Run a Python program with its Pallas kernels simulated.

    Exits 0 if it is clean, 1 on an error finding and 2 on wrong usage. The program's own failure passes through.
    """
    from pallasim.commands.program import Program
    from pallasim.report import terminal

    try:
        if len(device) > 1:
            raise UsageError("a run simulates one chip: give --device once")
        settings = Settings(
            device[0], devices, seed, schedules, timeout or None, strict, ignore or (), precision=precision
        )
        settings = replace(settings, report=report, trace=trace, nans=nans, tag_prints=tag_prints, pdb=pdb)
        status = _simulate(Program(words[0], words[1:], module), settings)
    except UsageError as error:
        terminal.print_problem(str(error))
        status = BAD_USAGE
    except KeyboardInterrupt:
        status = INTERRUPTED
    raise typer.Exit(status)


def _simulate(program: "Program", settings: Settings) -> int:
    from pallasim import session
    from pallasim.report import terminal

    program.prepare()

    from pallasim.frontend.devices import dedicate_process

    simulation = None
    raised: list[Finding] = []
    try:
        with dedicate_process(), session.observe(settings) as simulation:
            status, raised = _execute(program, simulation)
    except KeyboardInterrupt:
        if simulation is None:
            raise
        status = FAILED if simulation.quit_in_debugger else INTERRUPTED
        terminal.print_problem("interrupted", "warning")
    sys.stdout.flush()
    terminal.print_findings(simulation.findings)
    findings = list(FindingSet([*simulation.findings, *raised]))
    summary = terminal.summary(simulation.chip.name, simulation.launch_count, simulation.unwritten_outputs, findings)
    typer.echo(summary, err=True)
    for what, file in (("report", settings.report), ("trace", settings.trace)):
        if file:
            typer.echo(f"pallasim: wrote the {what} to {file}", err=True)
    proved_nothing = settings.strict and not simulation.launch_count
    return status or (FAILED if simulation.failures or proved_nothing else 0)


def _execute(program: "Program", simulation: "Run") -> tuple[int, list[Finding]]:
    """The program's own exit status, and the findings of a KernelError that ended it."""
    from pallasim import errors
    from pallasim.commands.program import exit_status, own_frames
    from pallasim.report import terminal

    try:
        try:
            program.execute()
        except BaseException as error:
            simulation.note_ending(error)
            raise
    except SystemExit as exit:
        return exit_status(exit), []
    except KernelError as error:
        terminal.print_findings(error.findings)
        return FAILED, error.findings
    except UsageError:
        raise
    except Exception as error:
        errors.add_known_fix(error)
        sys.excepthook(type(error), error.with_traceback(own_frames(error)), error.__traceback__)
        return FAILED, []
    return 0, []
