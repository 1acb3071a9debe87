"""The compiler's one entry: a torch function in, the same function in machine code out."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler.backends.eager import Eager, as_point
from gpnuts.compiler.backends.inductor import Inductor, InductorFailed
from gpnuts.compiler.backends.machine_code import Native
from gpnuts.compiler.structure import TraceInvalid
from gpnuts.compiler.trace.recorder import Function, record
from gpnuts.errors import GPNutsError, warn

BACKENDS = ("auto", "native", "inductor", "eager")

GPU_FROM_ROWS = 600
"""From this size, a GPU repays the time that TorchInductor takes to compile for it."""


def compile_function(
    function: Function,
    inputs: Sequence[Tensor],
    differentiated: Sequence[int] = (),
    backend: str = "auto",
    device: torch.device | str = "cpu",
    on_fallback: Callable[[str], None] = warn,
    stops_gradients: bool = True,
) -> "Compiled":
    """Compile a function for inputs of these shapes, and check the result against plain torch.

    Args:
        function: Takes float64 or integer tensors on the CPU, and returns a sequence of tensors.
        inputs: Examples, at which the first output is finite.
        differentiated: The places of the inputs that the first output, a scalar, is to be
            differentiated by.
        backend: A named one runs or raises `TraceInvalid`; `"auto"` warns and uses `"eager"`.
        device: Where `"inductor"` runs. `"auto"` uses a GPU for large problems only.
        on_fallback: Gives that warning.
        stops_gradients: Whether `detach` and `torch.no_grad` stop the gradient. If not, it is the
            derivative of the value, however the function treats autograd.
    """
    if backend not in BACKENDS:
        raise GPNutsError(f"There is no backend {backend!r}. Choose one of {BACKENDS}.")
    eager, device = Eager(function, inputs, differentiated, stops_gradients), torch.device(device)
    if backend == "eager":
        return Compiled(eager)

    def checked(code: Native | Inductor) -> Compiled:
        # Away from the examples, so that a value which the recording froze shows at once.
        (compiled := Compiled(eager, code)).verify(eager.nearby)
        return compiled

    try:
        recording = record(function, inputs, differentiated, stops_gradients)
        if backend == "inductor":
            return checked(Inductor(recording, eager.start, device))
        is_large = recording.largest_gaussian >= GPU_FROM_ROWS
        if backend == "auto" and device.type == "cuda" and is_large:
            try:
                return checked(Inductor(recording, eager.start, device))
            except InductorFailed as error:
                on_fallback(f"{error} Using the native backend, on the CPU.")
        return checked(Native(recording.with_large_loops()))
    except TraceInvalid as error:
        if backend != "auto":
            raise
        on_fallback(f"{error} Using the slower eager backend, which gives the same result.")
        return Compiled(eager)


class Compiled:
    """A function with its compiled code, if it has any.

    A result of that code which is not finite proves nothing about the function, so the function
    itself is asked. Where a guard fails and the value is finite, methods raise `TraceInvalid`.
    Those that end in `_at` take points: all inputs as float64, end to end.
    """

    def __init__(self, eager: Eager, code: Native | Inductor | None = None) -> None:
        self.eager, self.code = eager, code
        self.backend = code.name if code else "eager"

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Return all outputs, in float64. No gradient is computed."""
        return [torch.as_tensor(x)[0] for x in self.outputs_at(self._point(inputs)[None])]

    def value_and_grad(self, *inputs: Tensor) -> tuple[float, list[Tensor]]:
        """Return the first output, and its gradient for each of the differentiated inputs."""
        value, gradient = self.value_and_grad_at(self._point(inputs))
        shapes = [self.eager.shapes[k] for k in self.eager.differentiated]
        parts = torch.from_numpy(gradient).split([shape.numel() for shape in shapes])
        return value, [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def outputs_at(self, points: np.ndarray) -> list[np.ndarray]:
        """Return all outputs at `points` `[N, size]`, each as `[N, *shape]`."""
        if self.code is None:
            return list(map(np.stack, zip(*map(self.eager.outputs, points), strict=True)))
        first, statuses, *others = self.code.outputs(points)
        is_finite = np.isfinite(first).reshape(len(points), -1).all(1)
        for k in np.flatnonzero((statuses != 0) | ~is_finite):
            own = self._own_outputs(points[k], is_finite[k], statuses[k])
            for result, value in zip((first, *others), own, strict=False):
                result[k] = value
        return [first, *others]

    def value_and_grad_at(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the first output, and its gradients end to end."""
        if self.code is not None:
            value, gradient, status = self.code.value_and_grad(point)
            if not status or not self._own_outputs(point, math.isfinite(value), status):
                return value, gradient
        return self.eager.value_and_grad(point)

    def verify(self, point: np.ndarray, trusts_gradient: bool = False) -> None:
        """Raise `TraceInvalid` unless the outputs and the gradient are the function's own.

        Guards see the usual ways out of torch. A value can also be read from its memory, and a
        gradient can be replaced. With `trusts_gradient`, equal outputs are enough.
        """
        if self.code is None:
            return
        compiled = self._compiled_results(point)
        if compiled is None:
            return
        size = len(compiled) - len(self.eager.coordinates)
        if trusts_gradient:
            with suppress(torch.linalg.LinAlgError):
                if _agree(compiled[:size], np.hstack([*map(np.ravel, self.eager.outputs(point))])):
                    return

        def own_results(point: np.ndarray, is_quick: bool = False) -> np.ndarray:
            outputs, gradient = self.eager.by_autograd(point)
            if not np.isfinite(outputs[0]).all():
                return np.full_like(compiled, math.nan)
            if self.eager.differentiated and not is_quick:
                gradient = self.eager.value_and_grad(point)[1]
            return np.concatenate([x.ravel() for x in (*outputs, gradient)])

        if _agree(compiled, quick := own_results(point, is_quick=True)):
            return
        # Bad conditioning makes both sides noisy, and a float32 buffer plain torch. Second
        # differences show how much, with steps that are just large enough to change a float32.
        steps = np.zeros((4, len(point)))
        normal = np.random.default_rng(0).standard_normal((4, len(self.eager.coordinates)))
        steps[:, self.eager.coordinates] = 2e-7 * normal
        points = [*(point + steps), *(point - steps)]
        nearby = [results for results in map(self._compiled_results, points) if results is not None]
        if len(nearby) < len(points) or _agree(compiled, quick, _noise(compiled, nearby)):
            return
        centre, *around = map(own_results, [point, *points])
        noise = _noise(centre, around)
        # Rounding may also decide whether a matrix gets jitter. A real fault shows at every point.
        if any(
            _agree(*pair, noise)
            for pair in zip([compiled, *nearby], [centre, *around], strict=True)
        ):
            return
        if _agree(compiled[:size], centre[:size], noise[:size]):
            raise TraceInvalid(
                "The compiled gradient differs from autograd's, which an autograd.Function or a "
                "hook changes in a way that gpnuts cannot follow."
            )
        raise TraceInvalid(
            "The compiled code differs from the model's own: a sampled value leaves torch by a "
            "way that gpnuts cannot follow, such as torch.Tensor([value])."
        )

    def _own_outputs(self, point: np.ndarray, is_finite: bool, status: float) -> list[np.ndarray]:
        """Ask the function about a result in doubt. Return its outputs, if the first is finite."""
        assert self.code is not None
        if status <= 0 or not is_finite:
            try:
                outputs = self.eager.outputs(point)
            except Exception:  # Such as a check for NaN: the function has no value here either.
                return []
            if not np.isfinite(outputs[0]).all():
                return []
            if status <= 0:
                return outputs
        raise self.code.recording.guard_error(status)

    def _compiled_results(self, point: np.ndarray) -> np.ndarray | None:
        """Return the outputs and then the gradient, unless the first output is not finite."""
        assert self.code is not None
        first, status, *others = self.code.outputs(point[None])
        if not np.isfinite(first).all():
            return None
        if status.item() > 0:
            raise self.code.recording.guard_error(status.item())
        gradient = [self.code.value_and_grad(point)[1]] if self.eager.differentiated else []
        return np.concatenate([x.ravel() for x in (first, *others, *gradient)])

    def _point(self, inputs: Sequence[Tensor]) -> np.ndarray:
        if (shapes := [x.shape for x in inputs]) != self.eager.shapes:
            raise GPNutsError(
                f"The function was compiled for the shapes {[*map(list, self.eager.shapes)]}, "
                f"but got {[*map(list, shapes)]}. Compile it again for those."
            )
        return as_point(inputs)


def _noise(centre: np.ndarray, around: list[np.ndarray]) -> np.ndarray:
    """Return a generous bound on rounding, from results at steps and then at their negatives."""
    with np.errstate(invalid="ignore"):
        return 100 * np.abs(np.add(*np.split(np.array(around), 2)) - 2 * centre).max(0)


def _agree(compiled: np.ndarray, own: np.ndarray, noise: np.ndarray | float = 0.0) -> bool:
    """Return whether two results are close enough, wherever torch's and its noise are finite."""
    with np.errstate(invalid="ignore"):
        tolerance = noise + 1e-5 + 1e-6 * np.abs(own)
        return bool(((np.abs(compiled - own) <= tolerance) | ~np.isfinite(tolerance)).all())
