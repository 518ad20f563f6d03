"""What a kernel's IR says about its threads and their buffers, worked out once for all its runs."""

import math
from weakref import WeakKeyDictionary

from pallasim.chips import Chip
from pallasim.dtypes import is_float
from pallasim.ir import Allocation, Kernel
from pallasim.ir.dialects.gpu import ASYNCHRONOUS, BARRIER_SEMAPHORES
from pallasim.ir.gpu_resources import smem_bytes, smem_peak, tmem_columns, tmem_peak

# The limits of one multiprocessor, from the CUDA programming guide's table of compute capabilities.
_BLOCKS, _WARPGROUPS, _SMEM_RESERVED_FOR_A_BLOCK = 32, 16, 1024


_PASSIVE = {"index", "transpose_ref", "reshape_ref", "copy_in", "copy_in_together", "wgmma", "tcgen05_mma", "free"}


class Plan:
    def __init__(self, kernel: Kernel, chip: Chip) -> None:
        self.grid: tuple[int, ...] = kernel.options["grid"]
        self.cluster: tuple[int, ...] = kernel.options["cluster"]
        self.threads: int = kernel.programs[0].shape[-1]
        self.cluster_size = math.prod(self.cluster)
        self.has_warps = "each_warp" in kernel.operations
        self.solo = self.threads == self.cluster_size == 1 and not self.has_warps
        reaching = [op for op in kernel.walk() if op.name == "in_block" or op.attributes.get("axes")]
        reaching += [op for op in kernel.walk() if op.attributes.get("paired") or op.name == "try_cancel"]
        refs = [ref for op in reaching for ref in op.operands if ref and self.cluster_size > 1]
        self.reached_by_other_blocks = frozenset(root for ref in refs for root in ref.roots)
        self._recorded = {each for each, uses in kernel.uses.items() if not uses.isdisjoint(ASYNCHRONOUS)}
        self.has_collective_tmem = any(each.details.collective for each in tmem_peak(kernel))
        self.widened = _only_multiplied(kernel)
        self.resident_clusters = max(1, chip.cores * self._blocks_per_core(kernel, chip) // self.cluster_size)
        allocated = [op.attributes["allocation"] for op in kernel.walk() if op.name == "alloc"]
        waits = not kernel.operations.isdisjoint(["semaphore_wait", "semaphore_read"])
        self.can_form_long_chains = waits and math.prod(self.grid) > self.resident_clusters
        self.barrier_semaphores = next((each for each in allocated if each.details == BARRIER_SEMAPHORES), None)
        self.skips_device_barrier = bool(kernel.options.get("skip_device_barrier"))
        self.tracks_entry = self.skips_device_barrier or self.barrier_semaphores is not None
        self.shares_data = any("on_device" in uses for each, uses in kernel.uses.items() if each.type.holds == "data")

    def is_shared(self, allocation: Allocation) -> bool:
        """Whether anything but one thread can touch an on-chip buffer."""
        return not self.solo or allocation in self._recorded

    def _blocks_per_core(self, kernel: Kernel, chip: Chip) -> int:
        """An upper bound, since registers are not counted. So a deadlock for want of room is certain."""
        smem = smem_bytes(smem_peak(kernel)) + _SMEM_RESERVED_FOR_A_BLOCK
        limits = [_BLOCKS, _WARPGROUPS // self.threads, (chip.smem_bytes + _SMEM_RESERVED_FOR_A_BLOCK) // smem]
        if columns := tmem_columns(tmem_peak(kernel)):
            limits.append(chip.tmem_columns // columns)
        return max(1, min(limits))


def _only_multiplied(kernel: Kernel) -> frozenset[Allocation]:
    """The narrow floats that are only copied in and multiplied, which are kept in the float32 that BLAS needs.

    Widening a tile costs as much as multiplying it. This way an input is widened once, however often it is fetched.
    """
    narrow = {each for each in kernel.uses if is_float(each.type.dtype) and each.type.dtype.itemsize < 4}
    passive = {each for each in narrow if kernel.uses[each] <= _PASSIVE and each not in kernel.outputs}
    tiles = {each for each in passive if each.type.space == "smem"}
    inputs = passive.intersection(kernel.inputs) - {kernel.inputs[position] for position in kernel.aliases}
    for op in kernel.walk():
        if op.name.startswith("copy_in") and not op.operands[1].roots <= tiles:
            inputs -= op.operands[0].roots
    return frozenset(tiles | inputs)


_KNOWN: WeakKeyDictionary[Kernel, Plan] = WeakKeyDictionary()


def plan_of(kernel: Kernel, chip: Chip) -> Plan:
    if kernel not in _KNOWN:
        _KNOWN[kernel] = Plan(kernel, chip)
    return _KNOWN[kernel]
