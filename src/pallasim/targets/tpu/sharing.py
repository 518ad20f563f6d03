"""Works out from a kernel's IR which buffers more than one thread can reach."""

import math
from functools import cached_property
from weakref import WeakKeyDictionary

from pallasim.ir import Allocation, Kernel


class Sharing:
    def __init__(self, kernel: Kernel) -> None:
        remote_copies = [op for op in kernel.walk() if op.name == "dma_start" and op.named("peer")]
        self.remote = frozenset(root for op in remote_copies for ref in op.named("target") for root in ref.roots)
        self.cores = sum(math.prod(program.shape) for program in kernel.programs)
        self.operands = frozenset([*kernel.inputs, *kernel.outputs])
        # An operand that only a pipeline touches has its own checks.
        self._direct = frozenset(
            each for each in self.operands if kernel.uses.get(each, set()) - {"input_window", "output_window"}
        )
        self._aliased = frozenset(
            each
            for position, output in kernel.aliases.items()
            for each in (kernel.inputs[position], kernel.outputs[output])
        )

    @cached_property
    def _among_parallel_indices(self) -> frozenset[Allocation]:
        return self._direct | self._aliased

    def shared_operands(self, isolate: bool) -> frozenset[Allocation]:
        if self.cores > 1:
            return self.operands
        return self.remote | self._among_parallel_indices if isolate else self.remote

    def is_shared(self, allocation: Allocation) -> bool:
        return allocation in self.remote or (self.cores > 1 and allocation.type.space in ("hbm", "vmem_shared"))


_KNOWN: WeakKeyDictionary[Kernel, Sharing] = WeakKeyDictionary()


def sharing_of(kernel: Kernel) -> Sharing:
    if kernel not in _KNOWN:
        _KNOWN[kernel] = Sharing(kernel)
    return _KNOWN[kernel]
