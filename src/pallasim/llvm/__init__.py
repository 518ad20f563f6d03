"""Writes LLVM text and compiles it. Only `jit` loads LLVM itself."""
