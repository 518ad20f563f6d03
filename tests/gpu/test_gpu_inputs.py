import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from outcomes import both, like, normal, simulate


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="later versions have no `pallas_call` for Mosaic GPU")
@both
def test_an_input_in_gmem_may_change_only_if_it_is_aliased(bug):
    def kernel(x, out):
        out[...] = x[...] + 1
        x[...] = out[...]  # !

    gmem, x = pl.BlockSpec(memory_space=plgpu.GMEM), normal(128)
    options = {"input_output_aliases": {} if bug else {0: 0}, "compiler_params": plgpu.CompilerParams()}
    call = pl.pallas_call(kernel, like(128), in_specs=[gmem], out_specs=gmem, **options)
    simulate(call, x, device="h100").is_clean_unless(bug, "input-overwritten", x + np.float32(1))
