"""Surrounds each call of an XLA program that holds a launch.

The call returns only once the program has finished, or a launch whose result is never read could outlive its
simulation. XLA runs launches on threads of its own and turns what they raise into text, so the call also tells them
which simulation they belong to, and raises for them.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

from jax._src.interpreters import mlir, pxla

from pallasim.chips import Chip
from pallasim.frontend.devices.patches import Patches
from pallasim.frontend.program.programs import Judge, Program, equations


class Launcher(Judge, Protocol):
    def calling(self) -> AbstractContextManager[None]: ...

    def launch(self, prepared: Any, devices: Mapping[int, Any], call: Any) -> bool:
        """Whether Ctrl-C cut the launch short."""


class Calls:
    """The calls of one program that are under way. Those from different simulations take turns."""

    def __init__(self, chip: Chip, find_launcher: Callable[[Chip], Launcher]) -> None:
        self._chip = chip
        self._find_launcher = find_launcher
        self._launcher: Launcher | None = None
        self._count = 0
        self.current: Any = None  # the launcher's record of the call that is under way
        self.program = Program(chip)
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    @staticmethod
    def of_module(module_context: Any, chip: Chip, find_launcher: Callable[[Chip], Launcher]) -> "Calls":
        """JAX hands what a module keeps alive to its executable, which is how a call finds this again."""
        if (calls := _calls_in(module_context.keepalives)) is None:
            module_context.add_keepalive(calls := Calls(chip, find_launcher))
        return calls

    def launch(self, prepared: Any, devices: Mapping[int, Any]) -> None:
        """A call is seen only while a simulation is open, and only if the program was compiled in one."""
        try:
            launcher = self._launcher or self._find_launcher(self._chip)
            if launcher.launch(prepared, devices, self.current or launcher.begin_call()):
                self._error = KeyboardInterrupt()
        except BaseException as error:
            self._error = error
            raise

    @contextmanager
    def calling(self) -> Iterator[Launcher]:
        launcher = self._find_launcher(self._chip)
        with launcher.calling():
            with self._changed:
                self._changed.wait_for(lambda: self._launcher in (None, launcher))
                if not self._count:
                    self._launcher, self._error, self.current = launcher, None, launcher.begin_call()
                self._count += 1
            try:
                yield launcher
            finally:
                with self._changed:
                    error = self._error
                    self._count -= 1
                    if not self._count:
                        self._launcher = self._error = self.current = None
                        self._changed.notify_all()
                if error:
                    raise error from None


def surround_calls(
    patches: Patches, find_launcher: Callable[[Chip], Launcher], simulated: Callable[[], Chip | None]
) -> None:
    """`simulated` gives the chip on which launches run now, if they do."""
    patches.wrap(mlir, "lower_jaxpr_to_module", partial(_lower_program, find_launcher, simulated))
    patches.wrap(pxla.ExecuteReplicated, "__init__", _stay_off_the_fast_path)
    patches.wrap(pxla.ExecuteReplicated, "__call__", _call)
    patches.wrap(pxla.ExecuteReplicated, "_handle_token_bufs", _await_completion)


def _calls_in(keepalives: Any) -> Calls | None:
    return next((each for each in keepalives or () if isinstance(each, Calls)), None)


def _lower_program(
    find_launcher: Callable[[Chip], Launcher],
    simulated: Callable[[], Chip | None],
    lower: Any,
    name: str,
    jaxpr: Any,
    **options: Any,
) -> Any:
    """A program with no launch is surrounded too if it makes an empty array, which a later launch may get."""
    lowered = lower(name, jaxpr, **options)
    calls, chip = _calls_in(lowered.keepalive), simulated()
    makes_empty_arrays = chip is not None and any(eqn.primitive.name == "empty" for eqn in equations(jaxpr))
    if chip and makes_empty_arrays and not calls:
        lowered.keepalive.append(calls := Calls(chip, find_launcher))
    if calls:
        calls.program.describe(jaxpr, options.get("result_names"), options["donated_args"], makes_empty_arrays)
    return lowered


def _stay_off_the_fast_path(initialize: Any, executable: Any, *arguments: Any, **keywords: Any) -> None:
    """JAX's dispatch in C++ cannot be surrounded."""
    initialize(executable, *arguments, **keywords)
    executable.has_unordered_effects |= bool(_calls_in(executable.keepalive))


def _call(call: Any, executable: Any, *arguments: Any) -> Any:
    if (calls := _calls_in(executable.keepalive)) is None:
        return call(executable, *arguments)
    with calls.calling() as launcher:
        return calls.program.call(launcher, calls.current, executable, arguments, partial(call, executable))


def _await_completion(handle: Any, executable: Any, buffers: Any, token: Any) -> None:
    if _calls_in(executable.keepalive):
        token.block_until_ready()
    handle(executable, buffers, token)
