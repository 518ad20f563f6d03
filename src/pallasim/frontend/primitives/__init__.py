"""The translation of each primitive. Importing a module registers its rules."""

from pallasim.frontend.primitives import (
    arithmetic,
    control,
    debugging,
    pipelines,
    random,
    refs,
    shapes,
    sparsecore,
    tpu,
    tpu_values,
)

__all__ = [
    "arithmetic",
    "control",
    "debugging",
    "pipelines",
    "random",
    "refs",
    "shapes",
    "sparsecore",
    "tpu",
    "tpu_values",
]
