"""Runs JAX Pallas kernels on a CPU as a TPU or GPU would, and finds their faults."""

from pallasim.findings import Finding, KernelError, Location

__all__ = ["Finding", "KernelError", "Location"]
