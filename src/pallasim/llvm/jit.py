"""From LLVM's text to a function of this process. Importing this module loads LLVM."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack

import llvmlite.binding as llvm

from pallasim.llvm.assembly import Assembly

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_TARGET = llvm.Target.from_triple(llvm.get_process_triple())
_CPU, _FEATURES = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def compile_function(assembly: Assembly, optimized: bool, resources: ExitStack) -> Callable[[int], None]:
    """The function runs without the interpreter's lock, and lives until `resources` is closed.

    The text is already in vectors and registers, so no pass runs before instruction selection. To optimise only means
    to select instructions and registers with care, which takes five times as long and halves a tight loop's time.
    """
    context = resources.enter_context(llvm.create_context())
    module = llvm.parse_assembly(assembly.text("region"), context)
    module.verify()
    machine = _TARGET.create_target_machine(_CPU, _FEATURES, opt=int(optimized), jit=True)
    engine = resources.enter_context(llvm.create_mcjit_compiler(module, machine))
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("region"))
