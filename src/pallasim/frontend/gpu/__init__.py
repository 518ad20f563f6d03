"""Translates Mosaic GPU kernels. Importing a module registers its rules."""

from pallasim.frontend.gpu import copies, inline, scopes, synchronisation, tensor_cores, values
from pallasim.frontend.gpu.launches import is_triton, translate_launch

__all__ = ["copies", "inline", "is_triton", "scopes", "synchronisation", "tensor_cores", "translate_launch", "values"]
