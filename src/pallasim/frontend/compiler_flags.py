"""The flags that the program gives the chip's compiler."""

import os
import re
import traceback

_SCOPED_VMEM = "xla_tpu_scoped_vmem_limit_kib"


def given() -> dict[str, int]:
    """Those that a rule needs, from the `jax.jit` that is being lowered or else from the environment."""
    values = re.findall(rf"--{_SCOPED_VMEM}[= ](\d+)", os.environ.get("LIBTPU_INIT_ARGS", ""))
    # JAX tells a lowering rule nothing of `compiler_options`, but the frames that call it hold them.
    for frame, _ in traceback.walk_stack(None):
        if "compiler_options_kvs" in frame.f_code.co_varnames:
            values += [value for name, value in frame.f_locals.get("compiler_options_kvs", ()) if name == _SCOPED_VMEM]
    return {_SCOPED_VMEM: int(values[-1])} if values and str(values[-1]).isdecimal() else {}
