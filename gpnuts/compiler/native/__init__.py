"""From a recorded structure to machine code.

`lowering` fuses it into a `program` of loops, `traversal` orders them, `backward` differentiates
them, `loops` writes them as LLVM IR, and `codegen` joins these steps. `jit` loads the result.
"""
