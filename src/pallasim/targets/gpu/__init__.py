"""NVIDIA's Hopper and Blackwell GPUs, as Mosaic GPU programs them."""

from pallasim.targets import common
from pallasim.targets.gpu import (
    atomics,
    barriers,
    copies,
    fences,
    grid,
    scopes,
    semaphores,
    tcgen05,
    tmem_fences,
    wgmma,
)
from pallasim.targets.gpu.launch import run
from pallasim.targets.target import Target

TARGET = Target(
    common.OPERATIONS
    | atomics.OPERATIONS
    | barriers.OPERATIONS
    | copies.OPERATIONS
    | fences.OPERATIONS
    | grid.OPERATIONS
    | scopes.OPERATIONS
    | semaphores.OPERATIONS
    | tcgen05.OPERATIONS
    | tmem_fences.OPERATIONS
    | wgmma.OPERATIONS,
    run,
)
