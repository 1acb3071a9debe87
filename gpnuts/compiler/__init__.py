"""Turns a torch function into machine code, with its gradient.

`function` is the way in. `trace` records one forward pass as a `graph`, by the rules of
`operations` and with the `primitives`. One of the `backends` runs the recording; `native` writes
the machine code for the usual one. `potential` wraps the result for the sampler, and
`batched` for acquisition functions, after the `passes`.
"""

from gpnuts.compiler.backends.replay import Replay
from gpnuts.compiler.batched import Batched
from gpnuts.compiler.function import BACKENDS, Compiled, compile_function
from gpnuts.compiler.passes.blocks import without_unused_blocks
from gpnuts.compiler.potential import Density, Evaluator, Potential, compile_density
from gpnuts.compiler.primitives.cholesky import jittered_cholesky
from gpnuts.compiler.primitives.gamma import gamma_quantile
from gpnuts.compiler.primitives.gaussian import gaussian_log_density
from gpnuts.compiler.structure import TraceInvalid
from gpnuts.compiler.trace.recorder import record

__all__ = [
    "BACKENDS",
    "Batched",
    "Compiled",
    "Density",
    "Evaluator",
    "Potential",
    "Replay",
    "TraceInvalid",
    "compile_density",
    "compile_function",
    "gamma_quantile",
    "gaussian_log_density",
    "jittered_cholesky",
    "record",
    "without_unused_blocks",
]
