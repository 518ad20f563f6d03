"""The only package that knows JAX's internals: it hooks launches, answers for the chip and translates jaxprs."""
