"""Writes LLVM text and compiles it. Only `jit` and `processors.host` load LLVM itself."""
