"""Compiles a program's IR to one Python function over NumPy."""
