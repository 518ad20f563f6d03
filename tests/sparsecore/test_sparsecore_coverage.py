"""Fails when the installed JAX has a SparseCore operation that pallasim does not know."""

import re
import runpy
from pathlib import Path

import pytest
from jax._src.interpreters import mlir
from jax._src.pallas.mosaic import core, lowering, sc_primitives
from jax.experimental.pallas import tpu_sc as plsc

import pallasim
from pallasim.frontend import primitives  # noqa: F401  (registers the rules)
from pallasim.frontend.translator import RULES

HERE = Path(__file__).parent
NOT_OPERATIONS = {"get_sparse_core_info", "SparseCorePushStreamWarning"}


def test_every_export_is_used_by_a_test():
    exports = {name for name in dir(plsc) if not name.startswith("_")}
    used = {name for file in HERE.glob("*.py") for name in re.findall(r"plsc\.(\w+)", file.read_text())}
    assert len(exports) >= 24
    assert exports - used - NOT_OPERATIONS == set()


@pytest.mark.parametrize("kind", [core.CoreType.SC_SCALAR_SUBCORE, core.CoreType.SC_VECTOR_SUBCORE])
def test_every_primitive_that_lowers_has_a_rule_or_is_left_to_xla(kind):
    missing = set()
    for primitive in lowering.lowering_rules[kind]:
        # A rule by name belongs to the primitive of `jax.lax` or of refs, not to a SparseCore namesake.
        own = any(primitive is each for each in vars(sc_primitives).values())
        in_xla = primitive in mlir._lowerings or primitive in mlir._platform_specific_lowerings["cpu"]
        if primitive not in RULES and (own or not (primitive.name in RULES or in_xla)):
            missing.add(primitive.name)
    assert len(lowering.lowering_rules[kind]) > 50
    assert missing == set()


@pytest.mark.parametrize("device", ["tpu-v5p", "tpu-v6e", "tpu-7x"])
def test_the_embedding_lookup_example(device, capsys):
    with pallasim.simulate(device) as run:
        runpy.run_path(str(HERE.parents[1] / "examples" / "embedding_lookup.py"), run_name="__main__")
    assert run.findings == []
    assert "looked up 10000 rows" in capsys.readouterr().out
