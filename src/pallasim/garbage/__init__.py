"""Follows garbage beside the values, as MemorySanitizer does.

Garbage is what a program may not rely on: unwritten memory, padding and undefined results. Holding and moving it is
legal. Each value and each buffer that holds some has *marks*, which say for each element which of its bits are garbage
and by which *trail* they came. A rule for each operation gives the marks of its result. The rules never call an element
clean that could depend on garbage, with one exception: a zero times a finite number is taken to be zero, whatever
its sign.
"""
