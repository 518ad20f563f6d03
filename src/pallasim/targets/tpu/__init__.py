"""TPUs: TensorCores and SparseCores, on any number of devices."""

from pallasim.targets import common
from pallasim.targets.target import Target
from pallasim.targets.tpu import copies, cores, pipeline, sparsecore, tensorcore
from pallasim.targets.tpu.launch import run

TARGET = Target(
    common.OPERATIONS
    | cores.OPERATIONS
    | copies.OPERATIONS
    | pipeline.OPERATIONS
    | tensorcore.OPERATIONS
    | sparsecore.OPERATIONS,
    run,
)
