"""NVIDIA's Hopper and Blackwell GPUs, as Mosaic GPU programs them."""

from pallasim.targets import common
from pallasim.targets.gpu import (
    atomics,
    barriers,
    copies,
    dependent_launches,
    fences,
    gmem_fences,
    grid,
    lanes,
    profiler,
    scopes,
    semaphores,
    tcgen05,
    tmem_fences,
    unions,
    wgmma,
)
from pallasim.targets.gpu.launch import run
from pallasim.targets.target import Target

TARGET = Target(
    common.OPERATIONS
    | atomics.OPERATIONS
    | barriers.OPERATIONS
    | copies.OPERATIONS
    | dependent_launches.OPERATIONS
    | fences.OPERATIONS
    | gmem_fences.OPERATIONS
    | grid.OPERATIONS
    | lanes.OPERATIONS
    | profiler.OPERATIONS
    | scopes.OPERATIONS
    | semaphores.OPERATIONS
    | tcgen05.OPERATIONS
    | tmem_fences.OPERATIONS
    | unions.OPERATIONS
    | wgmma.OPERATIONS,
    run,
)
