"""An embedding lookup over every vector subcore of a TPU's SparseCores.

pallasim run --device tpu-7x examples/embedding_lookup.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

WINDOW = 128  # rows that one indirect copy fetches


@jax.jit
def lookup(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, for ids that are in range."""
    mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
    count, width = ids.size, table.shape[1]
    windows = pl.cdiv(count, WINDOW)

    @pl.kernel(out_type=jax.ShapeDtypeStruct((windows * WINDOW, width), table.dtype), mesh=mesh)
    def kernel(table_hbm, ids_hbm, out_hbm):
        def fetch(my_ids, rows):
            pltpu.sync_copy(table_hbm.at[my_ids.at[0]], rows)

        pltpu.emit_pipeline(
            fetch,
            grid=(windows,),
            in_specs=[pl.BlockSpec((1, WINDOW), lambda i: (0, i))],
            out_specs=[pl.BlockSpec((WINDOW, width), lambda i: (i, 0))],
            core_axis_name=("core", "subcore"),
            dimension_semantics=(pltpu.PARALLEL,),
        )(ids_hbm, out_hbm)

    # The last window is fetched whole, so its spare ids must be valid too.
    padded = jnp.pad(ids, (0, windows * WINDOW - count))
    return kernel(table, padded[None])[:count]


def main() -> None:
    random = np.random.default_rng(0)
    table = random.standard_normal((4096, 128), np.float32)
    ids = random.integers(0, len(table), 10_000, np.int32)
    np.testing.assert_array_equal(lookup(table, ids), table[ids])
    print(f"looked up {ids.size} rows on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
