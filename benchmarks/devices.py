"""Times two collectives on a ring of many devices, and the first under JAX's interpreter without race detection.

python benchmarks/devices.py [DEVICES ...]
"""

import subprocess
import sys
import time

from measuring import peak_memory


def measure(size: int, mode: str) -> None:
    import jax

    jax.config.update("jax_num_cpu_devices", size)

    import numpy as np
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    import pallasim

    steps = size - 1 if mode == "all-gather" else 1

    def kernel(x, out, sent, received):
        me, barrier = jax.lax.axis_index("ring"), pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, device_id=((me - 1) % size,))
        pl.semaphore_wait(barrier)
        pltpu.sync_copy(x, out.at[0])

        @pl.loop(0, steps)
        def _(i):
            pltpu.async_remote_copy(out.at[i], out.at[i + 1], sent, received.at[i], ((me + 1) % size,)).wait()

    in_hbm, dma, x = pl.BlockSpec(memory_space=pl.ANY), pltpu.SemaphoreType.DMA, np.ones((size, 128), np.float32)
    interpreter = mode == "interpreter"
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams()) if interpreter else pallasim.simulate("tpu-v6e"):
        call = pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((steps + 1, 1, 128), x.dtype),
            in_specs=[in_hbm],
            out_specs=in_hbm,
            scratch_shapes=[dma, dma((steps,))],
            compiler_params=pltpu.CompilerParams(collective_id=0),
        )
        mesh, spec = jax.sharding.Mesh(jax.devices(), ("ring",)), jax.P("ring")
        run = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
        seconds = []
        for _ in range(2):
            start = time.process_time()
            assert (np.asarray(run(x)) == 1).all()
            seconds.append(time.process_time() - start)
    peak = peak_memory() >> 20
    print(f"{size:4} devices, {mode:11} {size * steps:6} copies: CPU s {seconds[0]:.2f}/{seconds[1]:.3f}, {peak} MiB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure(int(sys.argv[2]), sys.argv[3])
    else:
        for devices in sys.argv[1:] or ["32", "256"]:
            for mode in ("exchange", "interpreter", "all-gather"):
                subprocess.run([sys.executable, __file__, "--one", devices, mode], check=True)
