"""Finds every equation that JAX's lowering refuses, where JAX stops at the first.

The kernel is lowered again with rules that note an error, hand on a placeholder for the result and carry on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jax._src import core, source_info_util
from jax._src.lib.mlir import ir

from pallasim.findings import Finding, Location
from pallasim.frontend import legality
from pallasim.frontend.devices.patches import Patches
from pallasim.frontend.launches import TracedLaunch
from pallasim.frontend.own_failures import call_jax, own_failure
from pallasim.frontend.source_lines import definition_of, site_of
from pallasim.frontend.translator import opened

Rule = Callable[..., Any]
_MISSING = object()


@dataclass(frozen=True)
class Refusal:
    finding: Finding
    error: Exception


def every_refusal(first: Exception, launch: TracedLaunch, primitive: Any, ctx: Any, operands: Any) -> list[Refusal]:
    """`first` is the one at which JAX's own lowering has stopped."""
    tolerant = _TolerantLowering(launch)
    with Patches() as patches:
        (tolerant.patch_gpu if launch.chip.platform == "gpu" else tolerant.patch_tpu)(patches)
        try:
            legality.lower(launch, primitive, ctx, operands)
        except Exception:
            # This may be a placeholder's fault, so it is no refusal. With no placeholder, it is the first error again.
            tolerant.note_early_end()
    return tolerant.refusals or [Refusal(legality.refusal_finding(launch, first), first)]


class _Rules(dict[Any, Rule]):
    """A table of lowering rules that wraps each, and claims to have one for every primitive."""

    def __init__(self, rules: dict[Any, Rule], wrap: Callable[..., Any]) -> None:
        super().__init__(rules)
        self._wrap = wrap

    def __contains__(self, primitive: object) -> bool:
        return True

    def __getitem__(self, primitive: Any) -> Rule:
        return partial(self._wrap, primitive, self.get(primitive))


class _TolerantLowering:
    def __init__(self, launch: TracedLaunch) -> None:
        self.refusals: list[Refusal] = []
        self._launch = launch
        self._inside_helper = False

    def patch_tpu(self, patches: Patches) -> None:
        from jax._src.pallas.mosaic import lowering

        def uncached(*_: Any, **__: Any) -> None:
            """A cached placeholder would hide the next line with the same fault."""
            raise lowering.UncacheablePrimitiveError

        def placeholder(ctx: Any, aval: Any) -> Any:
            return _undefined(ctx.aval_to_ir_type(aval))

        patches.set(lowering, "_emit_pallas_lowering_rule_as_fun", uncached)
        patches.wrap(lowering, "_check_block_mappings", self._check_each_block)
        for kind, rules in list(lowering.lowering_rules.items()):
            wording = f"Pallas TPU lowering for {kind}: {{}}."
            patches.set_item(lowering.lowering_rules, kind, _Rules(rules, partial(self._apply, placeholder, wording)))

    def patch_gpu(self, patches: Patches) -> None:
        from jax._src.pallas.mosaic_gpu import lowering

        def placeholder(ctx: Any, aval: Any) -> Any:
            """Where values carry layouts, which a placeholder could only guess, what uses one is passed over."""
            if ctx.module_ctx.lowering_semantics.name != "Warpgroup" or not isinstance(aval, core.ShapedArray):
                return _MISSING
            element = lowering.mgpu_utils.dtype_to_ir_type(aval.dtype)
            return _undefined(ir.VectorType.get(aval.shape, element) if aval.shape else element)

        for semantics, rules in list(lowering.mosaic_lowering_rules.items()):
            wording = (
                f"Pallas Mosaic GPU lowering: {{}} for lowering semantics {semantics[0]} "
                f"and user thread semantics {semantics[1]}."
            )
            apply = partial(self._apply, placeholder, wording)
            patches.set_item(lowering.mosaic_lowering_rules, semantics, _Rules(rules, apply))

    def note_early_end(self) -> None:
        if self.refusals:
            last = self.refusals[-1]
            notes = (*last.finding.notes, "JAX's lowering could not finish without this, so it may refuse more")
            self.refusals[-1] = replace(last, finding=replace(last.finding, notes=notes))

    def _check_each_block(self, check: Rule, mappings: Any, *arguments: Any, **keywords: Any) -> None:
        for mapping in mappings:
            try:
                check((mapping,), *arguments, **keywords)
            except Exception as error:
                self._note(error, definition_of(opened(mapping.index_map_jaxpr)[0]), self._launch.site)

    def _apply(
        self,
        placeholder: Rule,
        wording: str,
        primitive: Any,
        rule: Rule | None,
        /,
        ctx: Any,
        *values: Any,
        **params: Any,
    ) -> Any:
        rule = rule or partial(_unimplemented, wording.format(primitive.name))
        if self._inside_helper:
            return call_jax(rule, ctx, *values, **params)
        site, known = site_of(source_info_util.current().traceback), len(self.refusals)
        # What JAX's own helpers expand to is blamed on the line that calls them.
        self._inside_helper = not _holds_users_code(primitive, params)
        try:
            if not any(value is _MISSING for value in values):
                return call_jax(rule, ctx, *values, **params)
        except Exception as error:
            if len(self.refusals) == known:  # otherwise a placeholder inside this equation may be the cause
                self._note(error, site or self._launch.site)
        finally:
            self._inside_helper = False
        results = [placeholder(ctx, aval) for aval in ctx.avals_out]
        return results if primitive.multiple_results else results[0]

    def _note(self, error: Exception, *sites: Location | None) -> None:
        failure = own_failure(error)
        if failure and not isinstance(failure, NotImplementedError):  # which `_unimplemented` raises in JAX's place
            self._launch.failure = failure
            return
        finding = legality.refusal_finding(self._launch, error)
        first, *others = {(site.file, site.line): site for site in sites if site}.values()
        locations = first.labelled(finding.locations[0].label), *(site.labelled("in this launch") for site in others)
        self.refusals.append(Refusal(replace(finding, locations=locations), error))


def _undefined(type: Any) -> Any:
    return ir.Operation.create("builtin.unrealized_conversion_cast", [type]).result


def _unimplemented(where: str, /, *_: Any, **__: Any) -> None:
    """In JAX's words, by which the catalogue knows the error."""
    raise NotImplementedError(f"Unimplemented primitive in {where}")


def _holds_users_code(primitive: Any, params: dict[str, Any]) -> bool:
    jaxprs = list(core.jaxprs_in_params(params))
    if primitive.name in ("jit", "custom_jvp_call"):
        return any(definition_of(jaxpr) or jaxpr.effects for jaxpr in jaxprs)
    return bool(jaxprs)
