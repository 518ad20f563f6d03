"""The primitives that the front end recognises by name, and what happens when JAX changes one."""

import gc
import importlib
import inspect

import jax
import jax.numpy as jnp
import programs
import pytest
from jax._src import core, state
from jax._src.interpreters import mlir
from jax._src.pallas.mosaic import lowering as tpu_lowering
from jax._src.pallas.mosaic_gpu import lowering as gpu_lowering
from jax._src.pallas.primitives import DelayEffect
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import simulate

from pallasim.frontend import translator
from pallasim.frontend.gpu import translator as gpu_translator

for module in ("pallasim.frontend.tpu_launches", "jax.experimental.pallas.fuser", "jax.experimental.checkify"):
    importlib.import_module(module)

# Names that only some releases have: from the first release that is known to have them, or until the last.
SINCE = {
    (0, 11, 2): "conv log2 matmul_lhs_fifo matmul_pop_fifo mma one_minus_square relayout",
    (0, 12, 2): """barrier_arrive_and_wait fmuladd has_memory_space mosaic_gpu_reduce_max mosaic_gpu_reduce_min
        mosaic_gpu_reduce_prod mosaic_gpu_reduce_sum request_p_state store""",
}
UNTIL = {(0, 10, 2): "closed_call core_map jaxpr_call"}
# Names that no release has. Most come with a list of the IR's own operations.
NEVER = """checkpoint core_call flush round_away round_even
    mosaic_gpu_reduce_and mosaic_gpu_reduce_or mosaic_gpu_reduce_xor"""


def _not_expected():
    version = jax.__version_info__[:3]
    later = [names for first, names in SINCE.items() if version < first]
    earlier = [names for last, names in UNTIL.items() if version > last]
    return set(" ".join([NEVER, *later, *earlier]).split())


@pytest.mark.parametrize(
    ("rules", "suffix"), [(translator.RULES, ""), (gpu_translator._RULES, "_p")], ids=["every chip", "gpu"]
)
def test_each_translated_name_is_a_primitive(rules, suffix):
    """JAX keeps no list of its primitives. Some of the GPU's have a suffix, which its translator ignores."""
    primitives = {each.name.removesuffix(suffix) for each in gc.get_objects() if issubclass(type(each), core.Primitive)}
    assert {name for name in rules if isinstance(name, str)} - primitives - _not_expected() == set()


def _on_tpu(use):
    def kernel(source, out):
        out[...] = source[...]
        use(out)

    return simulate(pl.pallas_call(kernel, programs.BLOCK), jnp.ones(programs.BLOCK.shape))


def _on_gpu(use):
    def kernel(source, out):
        out[...] = source[...]
        use(out)

    x = jnp.ones(128)
    return simulate(lambda: plgpu.kernel(kernel, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype))(x), device="h100")


@pytest.mark.parametrize("takes_ref", [False, True], ids=["other effect", "writes a ref"])
@pytest.mark.parametrize(
    ("run", "tables"), [(_on_tpu, tpu_lowering.lowering_rules), (_on_gpu, gpu_lowering.mosaic_lowering_rules)]
)
def test_a_new_primitive_with_effects_is_unsupported(monkeypatch, run, tables, takes_ref):
    """The chip's lowering accepts it, and so does the CPU's, which must not be trusted with an effect."""
    primitive = core.Primitive("new")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *refs: ([], {state.WriteEffect(0) if refs else DelayEffect()}))
    for table in tables.values():
        monkeypatch.setitem(table, primitive, lambda ctx, *operands: [])
    monkeypatch.setitem(mlir._lowerings, primitive, mlir.LoweringRuleEntry(lambda ctx, *operands: [], True))
    [finding] = run(lambda out: primitive.bind(*[out] * takes_ref)).findings
    assert finding.kind == "unsupported" and "`new`" in finding.message


def _hide(monkeypatch, name, key):
    """As if JAX had renamed the parameter: its own lowering still works, but the translation cannot find it."""
    translate = translator.Translator._equation

    def without(tr, eqn, operands):
        if eqn.primitive.name == name:
            eqn = eqn.replace(params={f"new_{each}" if each == key else each: x for each, x in eqn.params.items()})
        return translate(tr, eqn, operands)

    monkeypatch.setattr(translator.Translator, "_equation", without)


@pytest.mark.parametrize(
    ("name", "key"), [("dma_start", "tree"), ("dma_start", "add"), ("dma_wait", "tree"), ("get", "tree")]
)
def test_a_renamed_parameter_is_unsupported(monkeypatch, name, key):
    _hide(monkeypatch, name, key)
    [finding] = simulate(programs.clean).findings
    assert finding.kind == "unsupported" and f"KeyError: '{key}'" in finding.help


# The translation takes a default where one of these is absent, so nothing else would show that JAX has renamed it.
OPTIONAL_PARAMETERS = {
    (0, 10, 2): """copy_smem_to_gmem.has_user_predicate matmul_push_rhs.transpose mul.out_dtype reciprocal.full_range
        semaphore_wait.memory_scope split.sizes""",
    (0, 11, 2): """async_load.reduce barrier_arrive.has_user_predicate copy_gmem_to_smem.has_user_predicate
        dma_wait.is_wait_send get_barrier_semaphore.tag matmul_acc_lhs.acc_transforms_tree
        matmul_pop.acc_transforms_tree try_cluster_cancel.collective_axes""",
    (0, 12, 2): "bitcast.dim tcgen05_commit_arrive.has_user_predicate",
}


@pytest.mark.parametrize(
    "parameter",
    [each for first, names in OPTIONAL_PARAMETERS.items() if jax.__version_info__ >= first for each in names.split()],
)
def test_a_lowering_takes_the_optional_parameter(parameter):
    name, key = parameter.split(".")
    tables = [*tpu_lowering.lowering_rules.values(), *gpu_lowering.mosaic_lowering_rules.values()]
    rules = [rule for table in tables for each, rule in table.items() if each.name.removesuffix("_p") == name]
    assert any(key in inspect.signature(rule).parameters for rule in rules)
