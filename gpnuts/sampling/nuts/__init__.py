"""Multinomial NUTS on a potential that is given as a C function.

`kernel` is the machine code, `chain` runs it, and `metric`, `jumps` and `warmup` tune it. Nothing
here knows torch or the rest of gpnuts.
"""
