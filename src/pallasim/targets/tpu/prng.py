"""A TensorCore's random number generator."""

from typing import Any

import numpy as np

from pallasim.findings import Finding, Location
from pallasim.targets.memory import ChipThread


def _seed(core: ChipThread, site: Location, *seeds: Any) -> None:
    """The bits are a function of the seed, as on the chip, but they are not the chip's bits."""
    words = [int(word) & 0xFFFFFFFF for seed in seeds for word in np.ravel(seed)]
    core.units["prng"] = np.random.default_rng([len(words), *words])


def _bits(core: ChipThread, site: Location, shape: tuple[int, ...]) -> np.ndarray:
    if "prng" not in core.units:
        finding = Finding(
            kind="uninitialized",
            code="prng-not-seeded",
            message="random bits are drawn before a seed is set",
            locations=(site.labelled("uses whatever an earlier kernel left"),),
            help="call `pltpu.prng_seed` first",
            severity="warning",
        )
        core.machine.report(finding, core)
        _seed(core, site)
    return core.units["prng"].integers(-(1 << 31), 1 << 31, shape, np.int32)


OPERATIONS = {"prng_seed": _seed, "prng_bits": _bits}
