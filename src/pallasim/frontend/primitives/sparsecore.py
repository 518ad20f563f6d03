"""The primitives of `jax.experimental.pallas.tpu_sc`."""
