"""TPUs: TensorCores and SparseCores, on any number of devices."""

from pallasim.targets import common
from pallasim.targets.target import Target
from pallasim.targets.tpu import (
    annotations,
    copies,
    cores,
    matrix_units,
    pipeline,
    prng,
    sparsecore,
    unions,
    written_blocks,
)
from pallasim.targets.tpu.launch import run

TARGET = Target(
    common.OPERATIONS
    | cores.OPERATIONS
    | copies.OPERATIONS
    | pipeline.OPERATIONS
    | written_blocks.OPERATIONS
    | unions.OPERATIONS
    | annotations.OPERATIONS
    | prng.OPERATIONS
    | matrix_units.OPERATIONS
    | sparsecore.OPERATIONS,
    run,
)
