"""The only package that knows JAX's internals: it hooks launches, answers for the chip and translates jaxprs."""

from pallasim.frontend.versions import require_jax

# The modules of this package import JAX's private names, and would fail obscurely without one.
require_jax()
