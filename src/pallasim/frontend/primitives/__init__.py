"""The translation of each primitive. Importing a module registers its rules."""

from pallasim.frontend.primitives import (
    arithmetic,
    casts,
    control,
    debugging,
    pipelines,
    products,
    random,
    refs,
    selections,
    shapes,
    sparsecore,
    tpu,
    tpu_values,
)

__all__ = [
    "arithmetic",
    "casts",
    "control",
    "debugging",
    "pipelines",
    "products",
    "random",
    "refs",
    "selections",
    "shapes",
    "sparsecore",
    "tpu",
    "tpu_values",
]
