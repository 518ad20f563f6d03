"""Every operation that exists, by name."""

from pallasim.ir.dialects import common, gpu, runtime, sparsecore, tpu, xla

SIGNATURES = (
    common.SIGNATURES | tpu.SIGNATURES | xla.SIGNATURES | sparsecore.SIGNATURES | gpu.SIGNATURES | runtime.SIGNATURES
)
