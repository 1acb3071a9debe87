"""What every backend gives the sampler, and the eager backend that the others are held to."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler.trace.aot import joint_graph
from gpnuts.compiler.trace.recorder import Density, record
from gpnuts.compiler.trace.structure import TraceInvalid
from gpnuts.errors import GPNutsError

SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)
"""`status = f(context, position, gradient, value)`; a status other than 0 stops the chain."""


@dataclass
class Evaluator:
    """A potential as a C function, for one chain.

    Attributes:
        address: A function of type `SIGNATURE`.
        value_address: Another, which may leave the gradient out.
        context: Their first argument.
        raise_error: Raises the reason for a status other than 0.
        memory: Keeps alive what the addresses point to.
    """

    address: int
    value_address: int
    context: int
    raise_error: Callable[[], None]
    memory: object


def _agree(first: np.ndarray, second: np.ndarray, noise: Any = 0.0) -> bool:
    """Return whether two results differ by no more than matters. Unknown noise excuses anything."""
    with np.errstate(invalid="ignore"):
        return not (np.abs(first - second) > noise + 1e-5 + 1e-6 * np.abs(second)).any()


class Potential:
    """A negative log density on flat unconstrained coordinates, run by plain torch.

    Attributes:
        dim: The number of coordinates.
        backend: `"native"`, `"inductor"` or `"eager"`.
        thread_safe: Whether several chains may evaluate it at once.
        uses_blas_threads: Whether its matrices are large enough for BLAS to gain from threads.
        bytes_per_chain: The memory that one evaluator takes, where that is known.
    """

    backend = "eager"
    thread_safe = False  # GPyTorch's settings are global, and a density writes to its modules.
    uses_blas_threads = False
    bytes_per_chain = 0

    def __init__(self, density: Density, start: np.ndarray) -> None:
        self.dim = len(start)
        self._density, self._start = density, start
        self._arguments: tuple[Any, ...] = (density, start)

    def value_and_grad(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value, which is +inf wherever it is not finite, and its gradient `[dim]`."""
        position = np.ascontiguousarray(position, dtype=np.float64)
        if position.shape != (self.dim,):
            raise GPNutsError(
                f"The position has shape {position.shape}; pass a vector of {self.dim} numbers."
            )
        value, gradient = self._value_and_grad(position)
        return (value if math.isfinite(value) else math.inf), gradient

    def reports(self, points: np.ndarray) -> list[np.ndarray]:
        """Return the density's reports at `points` `[N, dim]`, each as `[N, *shape]`."""
        return self._values_and_reports(points)[1]

    def verify(self, points: np.ndarray) -> None:
        """Raise `TraceInvalid` unless this agrees with plain torch at `points` `[N, dim]`.

        Guards see the usual ways out of torch, but a value can also be read from its memory.
        """
        if self.backend == "eager":
            return
        values, reports = self._values_and_reports(points)
        for k, point in enumerate(points):
            compiled = np.concatenate([values[k : k + 1], *(x[k].ravel() for x in reports)])
            if not math.isfinite(values[k]) or _agree(compiled, plain := self._flat_eager(point)):
                continue
            # Bad conditioning or a float32 buffer makes plain torch noisy. Second differences
            # show how much, with steps that are just large enough to change a float32.
            steps = 2e-7 * np.random.default_rng(0).standard_normal((4, self.dim))
            pairs = [self._flat_eager(point + x) + self._flat_eager(point - x) for x in steps]
            if not _agree(compiled, plain, 100 * np.abs(np.stack(pairs) - 2 * plain).max(0)):
                raise TraceInvalid(
                    "The compiled density differs from the model's own: a sampled value leaves "
                    "torch by a way that gpnuts cannot follow, such as torch.Tensor([value])."
                )

    def evaluator(self) -> Evaluator:
        """Return a C function of its own for one chain."""
        errors: list[BaseException] = []

        def view(address: int, size: int) -> np.ndarray:
            return np.ctypeslib.as_array((ctypes.c_double * size).from_address(address))

        def evaluate(_: int, position: int, gradient: int, value: int) -> int:
            try:
                result = self.value_and_grad(view(position, self.dim))
                view(value, 1)[0], view(gradient, self.dim)[:] = result
            except BaseException as error:  # It cannot cross the sampler's machine code.
                errors.append(error)
                return 1
            return 0

        def raise_error() -> None:
            raise errors.pop()

        callback = SIGNATURE(evaluate)
        address = ctypes.cast(callback, ctypes.c_void_p).value or 0
        return Evaluator(address, address, 0, raise_error, callback)

    @cached_property
    def graph(self) -> torch.fx.GraphModule:
        """The forward and backward ATen graph: position to value, status, gradient and reports."""
        return joint_graph(record(self._density, self._start), self._tensor(self._start))

    @property
    def code(self) -> str:
        """The text of what runs."""
        return self.graph.code

    def _tensor(self, position: np.ndarray) -> Tensor:
        return torch.tensor(position, dtype=torch.float64, device="cpu")

    def _values_and_reports(self, points: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        values, *reports = map(np.stack, zip(*map(self._eager, points), strict=True))
        return values, reports

    def _flat_eager(self, position: np.ndarray) -> np.ndarray:
        return np.concatenate([x.ravel() for x in self._eager(position)])

    def _eager(self, position: np.ndarray) -> list[np.ndarray]:
        with torch.inference_mode(False), torch.no_grad():
            value, reports = self._density(self._tensor(position))
            return [x.detach().numpy().copy() for x in (value.reshape(()), *reports)]

    def _value_and_grad(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.inference_mode(False), torch.enable_grad():
            leaf = self._tensor(position).requires_grad_()
            try:
                value, _ = self._density(leaf)
            except torch.linalg.LinAlgError:  # The model's own factorisation: a divergence.
                return math.inf, np.zeros(self.dim)
            if not value.requires_grad:
                return value.item(), np.zeros(self.dim)
            (gradient,) = torch.autograd.grad(value, leaf)
            return value.item(), gradient.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        # Densities are closures, which only cloudpickle can send to another process.
        # Machine code is for one processor, so each process links its own.
        return _rebuild, (type(self), cloudpickle.dumps(self._arguments))


def _rebuild(kind: type[Potential], arguments: bytes) -> Potential:
    return kind(*cloudpickle.loads(arguments))
