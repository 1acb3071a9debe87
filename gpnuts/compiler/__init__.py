"""Turns a torch function into a potential that the sampler calls as machine code.

`recorder` records one forward pass as a `graph`. For the `native` backend, `lowering` fuses it
into loops, `schedule` lays them out, `backward` differentiates them and `codegen` writes LLVM IR.
The `inductor` backend gives the same graph to TorchInductor.
"""

from collections.abc import Callable

import numpy as np
import torch

from gpnuts.compiler.backends.inductor import InductorFailed, InductorPotential
from gpnuts.compiler.backends.machine_code import NativePotential
from gpnuts.compiler.potential import Evaluator, Potential
from gpnuts.compiler.primitives.gaussian import gaussian_log_density
from gpnuts.compiler.trace.recorder import Density, record
from gpnuts.compiler.trace.structure import TraceInvalid
from gpnuts.errors import GPNutsError, warn

__all__ = [
    "BACKENDS",
    "Density",
    "Evaluator",
    "Potential",
    "TraceInvalid",
    "compile_density",
    "gaussian_log_density",
]

BACKENDS = ("auto", "native", "inductor", "eager")

GPU_FROM_ROWS = 600
"""From this size, a GPU repays the time that TorchInductor takes to compile for it."""


def compile_density(
    density: Density,
    start: np.ndarray,
    backend: str = "auto",
    device: torch.device | str = "cpu",
    on_fallback: Callable[[str], None] = warn,
) -> Potential:
    """Compile a density, and check the result against plain torch.

    Args:
        density: A function on CPU tensors.
        start: A position `[dim]` where it is finite.
        backend: A named one runs or raises `TraceInvalid`; `"auto"` warns and uses `"eager"`.
        device: Where `"inductor"` runs. `"auto"` uses a GPU for large problems only.
        on_fallback: Gives that warning.
    """
    if backend not in BACKENDS:
        raise GPNutsError(f"There is no backend {backend!r}. Choose one of {BACKENDS}.")
    if backend == "eager":
        return Potential(density, start)
    try:
        recording, device = record(density, start), torch.device(device)
        if backend == "inductor":
            return _checked(InductorPotential(density, start, recording, device), start)
        if (
            backend == "auto"
            and device.type == "cuda"
            and recording.largest_gaussian >= GPU_FROM_ROWS
        ):
            try:
                return _checked(InductorPotential(density, start, recording, device), start)
            except InductorFailed as error:
                on_fallback(f"{error} Using the native backend, on the CPU.")
        return _checked(NativePotential(density, start, recording), start)
    except TraceInvalid as error:
        if backend != "auto":
            raise
        on_fallback(f"{error} Using the slower eager backend, which gives the same posterior.")
        return Potential(density, start)


def _checked(potential: Potential, start: np.ndarray) -> Potential:
    # Away from the start, so that a value frozen by the recording shows before any sampling.
    potential.verify(start[None] + 0.05 * np.cos(np.arange(len(start))))
    return potential
