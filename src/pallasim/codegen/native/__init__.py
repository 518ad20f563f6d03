"""The native tier: compiles a hot region of a program with LLVM.

Native code does only what is usual. Whatever is not (an index out of range, an unwritten element, a wait that does not
pass at once, an operation with no native form) it hands to the Python that the first tier would have run, and then
carries on. So both tiers give the same values, log and findings, and a run can change tier at any region's start.
"""
