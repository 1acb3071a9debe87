"""The sampler's client of the compiler: a negative log density of one vector."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler.backends.inductor import joint_graph
from gpnuts.compiler.backends.machine_code import Native
from gpnuts.compiler.function import Compiled, compile_function
from gpnuts.compiler.native.codegen import SIGNATURE
from gpnuts.compiler.primitives.gaussian import LAPACK_ABOVE
from gpnuts.compiler.structure import SINGULAR
from gpnuts.compiler.trace.recorder import record
from gpnuts.errors import GPNutsError, warn

Density = Callable[[Tensor], tuple[Tensor, Sequence[Tensor]]]
"""Maps a flat float64 position to its negative log density and the tensors to report."""


@dataclass
class Evaluator:
    """A potential as C functions of type `SIGNATURE`, for one chain.

    Attributes:
        address: Gives the value and the gradient.
        value_address: May leave the gradient out.
        fallback_address: Is called in their place if they return other than 0. If it does so too,
            the chain stops.
        context: Their first argument.
        raise_error: Raises the reason for a stop.
        memory: Keeps alive what the addresses point to.
    """

    address: int
    value_address: int
    fallback_address: int
    context: int
    raise_error: Callable[[], None]
    memory: object


def compile_density(
    density: Density,
    start: np.ndarray,
    backend: str = "auto",
    device: torch.device | str = "cpu",
    on_fallback: Callable[[str], None] = warn,
) -> "Potential":
    """Compile a density that is finite at `start`, `[dim]`. See `compile_function`."""

    def function(position: Tensor) -> list[Tensor]:
        value, reports = density(position)
        return [value.reshape(()), *reports]

    inputs = [torch.tensor(start, dtype=torch.float64, device="cpu")]
    return Potential(
        compile_function(function, inputs, [0], backend, device, on_fallback, stops_gradients=False)
    )


class Potential:
    """A scalar function on flat coordinates, such as a negative log density.

    Attributes:
        dim: The number of coordinates.
        backend: `"native"`, `"inductor"` or `"eager"`.
        thread_safe: Whether several chains may evaluate it at once.
        uses_blas_threads: Whether its matrices are large enough for BLAS to gain from threads.
        bytes_per_chain: The memory that one evaluator takes, where that is known.
    """

    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self.backend = compiled, compiled.backend
        self._native = native = compiled.code if isinstance(compiled.code, Native) else None
        self.dim = len(compiled.eager.start)
        self.thread_safe = native is not None
        self.uses_blas_threads = bool(native and native.recording.largest_gaussian > LAPACK_ABOVE)
        self.bytes_per_chain = native.bytes_per_caller if native else 0

    def value_and_grad(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value, which is +inf wherever it is not finite, and its gradient `[dim]`."""
        position = np.ascontiguousarray(position, dtype=np.float64)
        if position.shape != (self.dim,):
            raise GPNutsError(
                f"The position has shape {position.shape}; pass a vector of {self.dim} numbers."
            )
        value, gradient = self._compiled.value_and_grad_at(position)
        return (value if math.isfinite(value) else math.inf), gradient

    def reports(self, points: np.ndarray) -> list[np.ndarray]:
        """Return the density's reports at `points` `[N, dim]`, each as `[N, *shape]`."""
        return self._compiled.outputs_at(points)[1:]

    def verify(self, points: np.ndarray) -> None:
        """Raise `TraceInvalid` unless this agrees with plain torch at `points` `[N, dim]`."""
        for point in points:
            # NUTS is exact whatever gradient it follows, and that was checked near the start.
            self._compiled.verify(point, trusts_gradient=True)

    def evaluator(self) -> Evaluator:
        """Return C functions for one chain."""
        errors: list[BaseException] = []

        def view(address: int, size: int) -> np.ndarray:
            return np.ctypeslib.as_array((ctypes.c_double * size).from_address(address))

        def evaluate(_: int, position: int, gradient: int, value: int) -> int:
            try:
                if not errors:
                    result = self._settle(view(position, self.dim))
                    view(value, 1)[0], view(gradient, len(result[1]))[:] = result
            except BaseException as error:  # It cannot cross the sampler's machine code.
                errors.append(error)
            return len(errors)

        def raise_error() -> None:
            raise errors.pop()

        callback = SIGNATURE(evaluate)
        in_python = ctypes.cast(callback, ctypes.c_void_p).value or 0
        if self._native is None:
            return Evaluator(in_python, in_python, in_python, 0, raise_error, callback)
        memory, addresses = self._native.memory(), self._native.addresses
        entries = addresses["value_and_gradient"], addresses["value"], in_python
        return Evaluator(*entries, memory.address, raise_error, (callback, memory))

    def _settle(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """As `value_and_grad`, but without asking Python about a singular covariance.

        Only rounding could give it a factor there, and a chain may meet thousands of them.
        """
        if self._native is not None:
            value, gradient, status = self._native.value_and_grad(position)
            if status == SINGULAR and value == math.inf:
                return value, gradient
        return self.value_and_grad(position)

    @cached_property
    def graph(self) -> torch.fx.GraphModule:
        """The forward and backward ATen graph: position to value, status, gradient and reports."""
        eager = self._compiled.eager
        inputs = eager.tensors(eager.start)
        return joint_graph(record(eager.function, inputs, [0], stops_gradients=False), inputs[0])

    @property
    def code(self) -> str:
        """The text of what runs: LLVM IR on the native backend."""
        return self._native.code if self._native else self.graph.code

    def __reduce__(self) -> tuple[Any, ...]:
        # Densities are closures, which only cloudpickle can send to another process.
        return _rebuild, (cloudpickle.dumps(self._compiled),)


def _rebuild(compiled: bytes) -> Potential:
    return Potential(cloudpickle.loads(compiled))
