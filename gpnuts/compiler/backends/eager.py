"""The eager backend: the function itself under autograd, which the others are held to."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler.trace.recorder import Function

_STEP = 1e-6  # Of central differences.

# A function may write to modules that it shares with another one.
_ONE_AT_A_TIME = threading.RLock()


class Eager:
    """A function of a point: its inputs as float64, end to end.

    Args:
        function: Takes tensors on the CPU. A `LinAlgError` counts as an infinite value.
        inputs: Examples.
        differentiated: The places of the inputs that the first output is differentiated by.
        stops_gradients: Whether the gradient is autograd's even where that is not the derivative.

    Attributes:
        start: The point of the examples.
        nearby: A point near it, with other values of all the differentiated inputs.
        coordinates: The places in a point of those values.
    """

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        differentiated: Sequence[int],
        stops_gradients: bool,
    ) -> None:
        self.function, self.differentiated = function, list(differentiated)
        self.stops_gradients = stops_gradients
        self.shapes = [x.shape for x in inputs]
        self._dtypes = [torch.float64 if x.is_floating_point() else x.dtype for x in inputs]
        self._ends = np.cumsum([x.numel() for x in inputs])[:-1]
        self.start = as_point(inputs)
        places = np.split(np.arange(len(self.start)), self._ends)
        self.coordinates = np.concatenate([np.arange(0), *(places[k] for k in differentiated)])
        self.nearby = self.start.copy()
        self.nearby[self.coordinates] += 0.05 * np.cos(np.arange(len(self.coordinates)))

    def tensors(self, point: np.ndarray) -> list[Tensor]:
        """Return the inputs at a point."""
        parts = zip(np.split(point, self._ends), self.shapes, self._dtypes, strict=True)
        return [torch.tensor(x, dtype=kind, device="cpu").view(shape) for x, shape, kind in parts]

    def outputs(self, point: np.ndarray) -> list[np.ndarray]:
        """Return all outputs."""
        with _ONE_AT_A_TIME, torch.inference_mode(False), torch.no_grad():
            return [x.detach().double().numpy().copy() for x in self.function(*self.tensors(point))]

    def value(self, point: np.ndarray) -> float:
        """Return the first output."""
        try:
            return self.outputs(point)[0].item()
        except torch.linalg.LinAlgError:
            return math.inf

    def value_and_grad(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the first output and its gradient along `coordinates`."""
        outputs, gradient = self.by_autograd(point)
        if math.isfinite(value := outputs[0].item()) and not self.stops_gradients:
            for k in self._cut:
                gradient[k] = self._slope(point, np.arange(len(gradient)) == k, _STEP)
        return value, gradient

    def by_autograd(self, point: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Return all outputs, or only an infinite first one, and autograd's gradient of that."""
        gradient = np.zeros(len(self.coordinates))
        with _ONE_AT_A_TIME, torch.inference_mode(False), torch.enable_grad():
            inputs = self.tensors(point)
            leaves = [inputs[k].requires_grad_() for k in self.differentiated]
            try:
                outputs = self.function(*inputs)
            except torch.linalg.LinAlgError:
                return [np.array(math.inf)], gradient
            if leaves and outputs[0].requires_grad:
                gradient = as_point(torch.autograd.grad(outputs[0], leaves, materialize_grads=True))
            return [x.detach().double().numpy().copy() for x in outputs], gradient

    @cached_property
    def _cut(self) -> list[int]:
        """The coordinates along which autograd loses the derivative, as after `.item()`."""
        point = self.nearby if math.isfinite(self.value(self.nearby)) else self.start
        gradient = self.by_autograd(point)[1]

        def is_wrong(direction: np.ndarray) -> bool:
            near, far = (self._slope(point, direction, step) for step in (_STEP, 3 * _STEP))
            tolerance = 100 * abs(near - far) + 1e-4 * (1 + abs(near))
            slope = gradient[direction != 0] @ direction[direction != 0]
            return math.isfinite(tolerance) and not abs(slope - near) <= tolerance

        if not is_wrong(np.random.default_rng(0).uniform(0.5, 1.5, len(gradient))):
            return []
        return [k for k, direction in enumerate(np.eye(len(gradient))) if is_wrong(direction)]

    def _slope(self, point: np.ndarray, direction: np.ndarray, step: float) -> float:
        move = np.zeros_like(point)
        move[self.coordinates] = step * direction
        return (self.value(point + move) - self.value(point - move)) / (2 * step)


def as_point(tensors: Sequence[Tensor]) -> np.ndarray:
    """Lay tensors end to end, as float64."""
    return np.concatenate([x.numpy(force=True).ravel() for x in tensors], dtype=np.float64)
