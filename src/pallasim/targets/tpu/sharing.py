"""Works out from a kernel's IR which buffers more than one thread can reach."""

import math
from functools import cached_property
from weakref import WeakKeyDictionary

from pallasim.ir import Allocation, Kernel


class Sharing:
    def __init__(self, kernel: Kernel) -> None:
        senders = ("dma_start", "fetch_and_add", "use_member")
        remote = [op for op in kernel.walk() if op.name in senders and op.named("peer")]
        self.remote = frozenset(root for op in remote for ref in op.named(*op.signature.writes) for root in ref.roots)
        self.signalled = frozenset(
            root
            for op in kernel.walk()
            if op.name in ("dma_start", "semaphore_signal") and op.named("peer")
            for root in op.named("semaphore")[0].roots
        )
        self.remote_inputs = self.remote & {
            op.attributes["allocation"] for op in kernel.walk() if op.name == "input_window"
        }
        self.reusers = _reusers(kernel, self.remote) if self.remote else {}
        barriers = [op.attributes["allocation"] for op in kernel.walk() if op.name == "barrier_semaphore"]
        self.barrier: Allocation | None = barriers[0] if barriers else None
        self.has_default_barrier = (
            kernel.communicates and not barriers and not kernel.options.get("skip_device_barrier")
        )
        self.collective_id = kernel.options.get("collective_id")
        semaphores = [each for each in (*kernel.inputs, *kernel.outputs) if each.type.holds != "data"]
        self.lasting = frozenset([*semaphores, *barriers])  # the semaphores that outlive the launch
        self._waits = [op.operands for op in kernel.walk() if op.name == "dma_wait"]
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

    def awaited_with(self, semaphore: Allocation) -> set[Allocation]:
        """The buffers that waits on this semaphore name."""
        return {root for ref, awaited in self._waits if semaphore in awaited.roots for root in ref.roots}

    def is_shared(self, allocation: Allocation) -> bool:
        return allocation in self.remote or (self.cores > 1 and allocation.type.space in ("hbm", "vmem_shared"))


def _reusers(kernel: Kernel, remote: frozenset[Allocation]) -> dict[Allocation, list[Allocation]]:
    """For each scoped buffer, those of `remote` that can lie in its memory, since the two never live together."""
    reusers = {}
    for program in kernel.programs:
        live: set[Allocation] = set()
        neighbours: dict[Allocation, set[Allocation]] = {}
        for op in program.body.walk():
            if op.name == "alloc" and op.attributes["allocation"].type.space in ("vmem", "smem"):
                live.update(op.result.roots)
                for each in live:
                    neighbours.setdefault(each, set()).update(live)
            elif op.name == "free":
                live.difference_update(*(ref.roots for ref in op.operands))
        for buffer, together in neighbours.items():
            apart = (each for each in neighbours if each in remote and each not in together)
            reusers[buffer] = [each for each in apart if each.type.space == buffer.type.space]
    return reusers


_KNOWN: WeakKeyDictionary[Kernel, Sharing] = WeakKeyDictionary()


def sharing_of(kernel: Kernel) -> Sharing:
    if kernel not in _KNOWN:
        _KNOWN[kernel] = Sharing(kernel)
    return _KNOWN[kernel]
