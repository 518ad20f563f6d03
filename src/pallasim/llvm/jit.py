"""From LLVM's text to a function of this process. Importing this module loads LLVM."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack

import llvmlite.binding as llvm

from pallasim.llvm.assembly import Assembly
from pallasim.llvm.processors import Processor, host

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_TARGET = llvm.Target.from_triple(llvm.get_process_triple())
_lasting_code = ExitStack()  # never closed


def compile_function(
    assembly: Assembly, optimized: bool, resources: ExitStack, processor: Processor | None = None
) -> Callable[..., None]:
    """The function runs without the interpreter's lock, and lives until `resources` is closed.

    The text is already in vectors and registers, so no pass runs before instruction selection. To optimise only means
    to select instructions and registers with care, which takes five times as long and halves a tight loop's time.
    """
    context = resources.enter_context(llvm.create_context())
    module = llvm.parse_assembly(assembly.text("region"), context)
    module.verify()
    processor = processor or host()
    machine = _TARGET.create_target_machine(processor.name, processor.features, opt=int(optimized), jit=True)
    engine = resources.enter_context(llvm.create_mcjit_compiler(module, machine))
    engine.finalize_object()
    words = [ctypes.c_void_p] * len(assembly.parameters)
    return ctypes.CFUNCTYPE(None, *words)(engine.get_function_address("region"))


def compile_for_good(assembly: Assembly, processor: Processor | None = None) -> Callable[..., None]:
    """Optimised, and for the life of the process. For functions of which there are only a few kinds."""
    return compile_function(assembly, True, _lasting_code, processor)
