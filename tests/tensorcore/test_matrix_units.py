import inspect

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from outcomes import both, like, simulate


@both
@pytest.mark.skipif(
    "acc_addr" not in inspect.signature(pltpu.matmul_pop).parameters, reason="this JAX allocates accumulators"
)
def test_the_accumulators_of_a_7x_hold_256_registers(bug):
    address = 256 - 64 + bug

    def kernel(x, out):
        pltpu.matmul_push_rhs(x[...], staging_register=0, mxu_index=0)
        pltpu.matmul_acc_lhs(address, x[...], mxu_index=0, load_staged_rhs=0)
        out[...] = pltpu.matmul_pop(address, out.shape, jnp.float32, mxu_index=0)

    x = np.ones((256, 256), np.float32)
    outcome = simulate(pl.pallas_call(kernel, like(256, 256)), x, device="tpu-7x")
    if bug:
        assert "index-out-of-bounds" in {finding.code for finding in outcome.findings}
    else:
        outcome.is_clean(x @ x)
