"""A TensorCore's random number generator, and its matrix units where a kernel drives them by hand."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.machine import access
from pallasim.machine.views import View
from pallasim.products import Product
from pallasim.targets.tpu.cores import Core


def _seed(core: Core, site: Location, *seeds: Any) -> None:
    """The bits are a function of the seed, as on the chip, but they are not the chip's bits."""
    words = [int(word) & 0xFFFFFFFF for seed in seeds for word in np.ravel(seed)]
    core.units["prng"] = np.random.default_rng([len(words), *words])


def _bits(core: Core, site: Location, shape: tuple[int, ...]) -> np.ndarray:
    if "prng" not in core.units:
        _missing(core, site, "prng-not-seeded", "random bits are drawn before a seed is set", "`pltpu.prng_seed`")
        _seed(core, site)
    return core.units["prng"].integers(-(1 << 31), 1 << 31, shape, np.int32)


def _missing(core: Core, site: Location, code: str, message: str, call: str, halts: bool = False) -> None:
    finding = Finding(
        kind="uninitialized",
        code=code,
        message=message,
        locations=(site.labelled("uses whatever an earlier kernel left"),),
        help=f"call {call} first",
        severity="error" if halts else "warning",
    )
    (core.machine.halt if halts else core.machine.report)(finding, core)


def _state(core: Core, site: Location, key: tuple[Any, ...], message: str, call: str) -> Any:
    if key not in core.units:
        _missing(core, site, code="matrix-unit-empty", message=message, call=call, halts=True)
    return core.units[key]


def _push(core: Core, site: Location, right: np.ndarray, mxu: int, register: int) -> None:
    core.units["staged", mxu, register] = right.copy()


def _multiply(
    core: Core,
    site: Location,
    left: np.ndarray,
    accumulator: View | None,
    mxu: int,
    register: int | None,
    product: Product,
) -> None:
    if register is not None:
        message = f"staging register {register} of MXU {mxu} is loaded while it is empty"
        core.units["loaded", mxu] = _state(core, site, ("staged", mxu, register), message, "`matmul_push_rhs`")
    message = f"MXU {mxu} multiplies before it has loaded a right-hand side"
    right = _state(core, site, ("loaded", mxu), message, "this with `load_staged_rhs`")
    if accumulator is None:
        queued, rows = core.units.get(("results", mxu)), product(left, right)
        core.units["results", mxu] = rows if queued is None else np.concatenate([queued, rows])
    else:
        access.store(core, site, accumulator, product(left, right, _accumulated(core, site, accumulator)))


def _accumulated(core: Core, site: Location, accumulator: View) -> np.ndarray:
    """Accumulators are zero when a kernel starts, and popping one leaves it zero."""
    if accumulator.buffer.missing:
        access.store(core, site, accumulator.buffer.view(), 0)
    return access.load(core, site, accumulator).copy()


def _pop(core: Core, site: Location, accumulator: View | None, mxu: int, rows: int) -> np.ndarray:
    if accumulator is not None:
        value = _accumulated(core, site, accumulator)
        access.store(core, site, accumulator, 0)
        return value
    if len(core.units.get(("results", mxu), ())) < rows:
        core.units.pop(("results", mxu), None)
    queued = _state(core, site, ("results", mxu), f"MXU {mxu} holds fewer than {rows} rows", "`matmul_lhs_fifo`")
    core.units["results", mxu] = queued[rows:]
    return queued[:rows]


OPERATIONS: dict[str, Callable[..., Any]] = {
    "prng_seed": _seed,
    "prng_bits": _bits,
    "mxu_push": _push,
    "mxu_multiply": _multiply,
    "mxu_pop": _pop,
}
