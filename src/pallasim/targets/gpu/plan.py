"""What a kernel's IR says about its threads and their buffers, worked out once for all its runs."""

import math
from weakref import WeakKeyDictionary

from pallasim.chips import Chip
from pallasim.ir import Allocation, Kernel
from pallasim.ir.dialects.gpu import ASYNCHRONOUS
from pallasim.ir.gpu_resources import smem_bytes, smem_peak, tmem_columns, tmem_peak

# The limits of one multiprocessor, from the CUDA programming guide's table of compute capabilities.
_BLOCKS, _WARPGROUPS, _SMEM_RESERVED_FOR_A_BLOCK = 32, 16, 1024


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
        self.resident_clusters = max(1, chip.cores * self._blocks_per_core(kernel, chip) // self.cluster_size)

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


_KNOWN: WeakKeyDictionary[Kernel, Plan] = WeakKeyDictionary()


def plan_of(kernel: Kernel, chip: Chip) -> Plan:
    if kernel not in _KNOWN:
        _KNOWN[kernel] = Plan(kernel, chip)
    return _KNOWN[kernel]
