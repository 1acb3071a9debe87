"""Multinomial NUTS on a potential that is given as a C function.

`kernel` is the machine code, `chain` runs it, `metric`, `jumps` and `warmup` tune it, and
`search` finds where it starts, by `climbing`. Nothing here knows torch or the rest of gpnuts.
"""
