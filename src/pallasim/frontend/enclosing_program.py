"""What the XLA program around a launch does with its operands, and which launches it can follow.

JAX does not tell a lowering rule which program it is in, but its frames hold the jaxprs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from jax._src import core, state

from pallasim.frontend import avals
from pallasim.frontend.source_lines import lowering_frames, site_of
from pallasim.frontend.translator import LAUNCHES, kernel_jaxprs, opened
from pallasim.ir.kernel import Surroundings

_COLLECTIVES = ("psum", "pmax", "pmin", "ppermute", "all_", "ragged_all_", "reduce_scatter", "unreduced_", "reshard")
# Each result of these is the operand at its position, and XLA need not touch its memory.
_PASS_ON = frozenset(
    """broadcast_in_dim name optimization_barrier pcast pin pvary reshape sharding_constraint squeeze unpin
    with_memory_space_constraint""".split()  # noqa: SIM905
)
_EMPTY = "made by lax.empty"


@dataclass(eq=False)
class _Call:
    """One launch of a kernel. It is `pending` while it has returned semaphores that no later launch has taken."""

    kernel: Any
    pending: bool


class _Output(NamedTuple):
    call: _Call
    position: int


_Origin = _Output | str | None


def _kernel_of(eqn: Any) -> Any:
    return kernel_jaxprs(eqn.params)[0]


def _touched(eqn: Any) -> tuple[set[int], set[int]]:
    """The positions of the inputs that a launch uses, and of those that it changes through an alias."""
    grid = eqn.params.get("grid_mapping")
    offset = grid.num_dynamic_grid_bounds if grid else 0
    used, written = set(), set()
    for jaxpr, _ in map(opened, kernel_jaxprs(eqn.params)):
        for effect in jaxpr.effects:
            if isinstance(effect, state.RefEffect) and effect.input in jaxpr.invars:
                index = jaxpr.invars.index(effect.input)
                used.add(index + offset)
                if not isinstance(effect, state.ReadEffect):
                    written.add(index + offset)
    aliases = dict(eqn.params["input_output_aliases"]).items()
    changed = {given + offset for given, output in aliases if written & {given + offset, len(eqn.invars) + output}}
    return used | changed, changed


class _Program:
    """Follows values through a jaxpr in program order."""

    def __init__(self, jaxpr: Any) -> None:
        self.kernels: dict[Any, Surroundings] = {}
        self._since_collective: frozenset[object] = frozenset()
        self._pending: list[_Call] = []
        self._walk(jaxpr, [])

    def _walk(self, jaxpr: Any, operands: Sequence[_Origin]) -> list[_Origin]:
        """Calls, branches and loops all pass the last of their operands to their jaxprs."""
        origins = dict(zip(reversed(jaxpr.invars), reversed(operands), strict=False))

        def origin_of(atom: Any) -> _Origin:
            return None if isinstance(atom, core.Literal) else origins.get(atom)

        for eqn in jaxpr.eqns:
            origins.update(zip(eqn.outvars, self._equation(eqn, [*map(origin_of, eqn.invars)]), strict=False))
        return [*map(origin_of, jaxpr.outvars)]

    def _equation(self, eqn: Any, operands: list[_Origin]) -> Sequence[_Origin]:
        name = eqn.primitive.name
        if name in LAUNCHES:
            return self._launch(eqn, operands)
        if name in ("empty", "empty2", "create_linear"):
            return [_EMPTY]
        if name in _PASS_ON:
            return operands
        if name.startswith(_COLLECTIVES):
            self._since_collective = frozenset()
        inner = [eqn.params["body_jaxpr"]] if name == "while" else [*core.jaxprs_in_params(eqn.params)]
        if not inner:
            for origin in operands:
                self._note_use(origin, eqn, writes=False)
            return []
        # A loop's first launch also follows its last, and one branch does not follow another.
        before, after, results = self._since_collective, frozenset[object](), []
        for jaxpr, _ in map(opened, inner):
            self._since_collective = before
            results = self._walk(jaxpr, operands)
            if name == "while" or (name == "scan" and eqn.params["length"] > 1):
                self._walk(jaxpr, [origin if origin is _EMPTY else None for origin in operands])
            after |= self._since_collective
        self._since_collective = after
        return results if len(inner) == 1 else []

    def _launch(self, eqn: Any, operands: list[_Origin]) -> list[_Origin]:
        semaphores = [
            origin for atom, origin in zip(eqn.invars, operands, strict=True) if avals.is_semaphore(atom.aval)
        ]
        for origin in semaphores:
            for call in [origin.call] if isinstance(origin, _Output) else self._pending:
                call.pending = False
        self._pending = [call for call in self._pending if call.pending]
        # A wait has the same effects as a copy, so those of a kernel that takes semaphores do not show what it uses.
        if self._pending and not semaphores:
            used, changed = _touched(eqn)
            for position, origin in enumerate(operands):
                if position in used:
                    self._note_use(origin, eqn, writes=position in changed)
        kernel = _kernel_of(eqn)
        empty = frozenset(position for position, origin in enumerate(operands) if origin is _EMPTY)
        known = self.kernels.get(kernel) or Surroundings(empty_inputs=empty)
        follows = known.follows | self._since_collective
        self.kernels[kernel] = replace(known, empty_inputs=known.empty_inputs & empty, follows=follows)
        self._since_collective |= {known.key}
        call = _Call(kernel, pending=any(avals.is_semaphore(var.aval) for var in eqn.outvars))
        self._pending.append(call)
        return [_Output(call, position) for position in range(len(eqn.outvars))]

    def _note_use(self, origin: _Origin, eqn: Any, writes: bool) -> None:
        if isinstance(origin, _Output) and origin.call.pending and (site := site_of(eqn.source_info.traceback)):
            known = self.kernels[origin.call.kernel]
            (known.early_writes if writes else known.early_reads).setdefault(origin.position, site)


_PROGRAMS: WeakKeyDictionary[Any, dict[Any, Surroundings]] = WeakKeyDictionary()


def surroundings() -> Surroundings:
    """Of the launch that JAX is lowering. Some rules trace a new jaxpr, and then the program is that one alone."""
    frames = lowering_frames()
    if frames and frames[0]["eqn"].primitive.name in LAUNCHES:
        for jaxpr in (frame["jaxpr"] for frame in reversed(frames)):
            if jaxpr not in _PROGRAMS:
                _PROGRAMS[jaxpr] = _Program(jaxpr).kernels
            if found := _PROGRAMS[jaxpr].get(_kernel_of(frames[0]["eqn"])):
                return found
    return Surroundings()
