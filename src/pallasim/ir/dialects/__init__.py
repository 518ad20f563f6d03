"""Every operation that exists, by name."""

from pallasim.ir.dialects import common, gpu, sparsecore, tpu

SIGNATURES = common.SIGNATURES | tpu.SIGNATURES | sparsecore.SIGNATURES | gpu.SIGNATURES
