"""Writes LLVM text and compiles it."""
