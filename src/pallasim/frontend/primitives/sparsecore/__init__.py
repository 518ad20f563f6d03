"""The primitives of `jax.experimental.pallas.tpu_sc`, and those of other modules that mean more on a SparseCore."""

from pallasim.frontend.primitives.sparsecore import accesses, control, copies, lanes

__all__ = ["accesses", "control", "copies", "lanes"]
