"""An acquisition function as machine code: the user's own object, recorded with its model."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction, OneShotAcquisitionFunction
from botorch.acquisition.multi_objective import logei
from botorch.utils import safe_math
from torch import Tensor

from gpnuts.compiler import Batched, TraceInvalid
from gpnuts.errors import GPNutsError, warn
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.numerics import COMPILABLE_JITTER
from gpnuts.predict.mapping import Recordings
from gpnuts.predict.predictor import Predictor
from gpnuts.runtime.overrides import Override
from gpnuts.runtime.snapshot import Snapshot

Function = TypeVar("Function", bound=AcquisitionFunction)

_LIBRARIES = (
    *("botorch", "gpytorch", "linear_operator", "gpnuts", "torch", "numpy", "scipy", "ax"),
    *sys.stdlib_module_names,
)
_MAX_VARIANTS = 4
_UNCHANGING = (Hyperposterior, Predictor, Recordings)


def compile_acquisition(function: Function) -> Function:
    """Return an acquisition function that gives the same values and gradients from machine code.

    The result is an instance of the same class and shares all its attributes with `function`, so
    it follows any change to either, or to the model. It is compiled at its first call. If that is
    not possible it gives one warning, and runs as `function` does.

    Args:
        function: Any of BoTorch's acquisition functions, or one of your own, on any model.
    """
    if not isinstance(function, AcquisitionFunction):
        raise GPNutsError(
            f"compile_acquisition takes an acquisition function, not a {type(function).__name__}. "
            "Build one first, as in compile_acquisition(qLogNoisyExpectedImprovement(model, X))."
        )
    if isinstance(function, _Compiled):
        return function
    compiled: Any = object.__new__(_compiled_class(type(function)))
    object.__setattr__(compiled, "__dict__", vars(function))
    object.__setattr__(compiled, "_evaluator", _Evaluator(function))
    return compiled


class _Compiled:
    """Comes before the function's own class in its bases."""

    _evaluator: "_Evaluator"

    def forward(self, X: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            return self._evaluator.function.forward(X, *args, **kwargs)
        return self._evaluator(X)

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable, tuple]:
        return compile_acquisition, (self._evaluator.function,)


@functools.cache
def _compiled_class(cls: type) -> type:
    return type(cls)(cls.__name__, (_Compiled, cls), {"__slots__": ("_evaluator",)})


class _Evaluator:
    """Keeps machine code for the function as it is now, and asks the function where in doubt."""

    def __init__(self, function: AcquisitionFunction) -> None:
        self.function, self._lock = function, threading.RLock()
        self._variants: list[Batched] = []  # One for each way that the function's Python has gone.
        self._form: tuple = ()
        self._snapshot: Snapshot | None = None
        self._is_refused = self._has_warned = False

    def __call__(self, X: Tensor) -> Tensor:
        is_batch = isinstance(X, Tensor) and X.dim() > 2 and X.numel() and X.is_floating_point()
        if self._is_refused or not is_batch:
            return self.function.forward(X)
        batch, with_gradients = X.flatten(end_dim=-3), torch.is_grad_enabled() and X.requires_grad
        try:
            results = self._evaluate(batch, with_gradients)
        except TraceInvalid as error:
            reason = str(error)
        else:
            return _Values.apply(batch, self.function, results).view(X.shape[:-2])
        values = self.function.forward(X)  # If the candidates are to blame, this raises.
        self._is_refused = True
        self._warn(f"runs uncompiled. {reason}")
        return values

    def _evaluate(self, X: Tensor, with_gradients: bool) -> list[Tensor]:
        """Return the values `[b]` and any gradients `[b, q * d]` of `b x q x d` candidates."""
        with self._lock:
            form = X.shape[-2:], X.dtype, X.device
            if form != self._form or not (self._snapshot and self._snapshot.holds()):
                self._variants, self._form = [self._compile(X)], form
                self._take_snapshot()
            points = X.detach().double().numpy().reshape(len(X), -1)
            values, gradients = self._variants[0](points, with_gradients)
            if np.isnan(values).any():
                self._settle(X, points, values, gradients)
        return [torch.from_numpy(x).to(X.dtype) for x in (values, gradients)]

    def _settle(
        self, X: Tensor, points: np.ndarray, values: np.ndarray, slopes: np.ndarray
    ) -> None:
        """Fill in the results that are in doubt: from other variants, or else from the function."""
        tried, with_gradients = 1, bool(slopes.size)
        while (left := np.flatnonzero(np.isnan(values))).size:
            if tried == len(self._variants):
                lines = [code.failed_guard(points[left[0]]) for code in self._variants]
                if all(lines) and tried == _MAX_VARIANTS:
                    self._warn(
                        f"runs uncompiled at some candidates. Python reads them at {lines[0]}."
                    )
                if not all(lines) or tried == _MAX_VARIANTS:
                    values[left], slopes[left] = self._own(X[left], with_gradients)
                    self._take_snapshot()  # The function may have counted that call, or cached.
                    return
                self._variants.append(self._compile(X[left]))
                self._take_snapshot()
            values[left], slopes[left] = self._variants[tried](points[left], with_gradients)
            tried += 1

    def _compile(self, X: Tensor) -> Batched:
        if isinstance(self.function, OneShotAcquisitionFunction):
            raise TraceInvalid("It builds fantasy models in each call.")
        if not X.is_cpu:
            raise TraceInvalid("The candidates are on a GPU.")
        X, sampled = X.detach(), hasattr(self.function, "sampler")
        count = getattr(self.function, "sample_shape", (1,))[0] if sampled else 1
        try:
            checks, expected = self._own_near(X[[0, -1]])  # This fills its caches, too.
            with _compilable_botorch():
                code = Batched(
                    lambda x: self.function.forward(x.to(X.dtype)[None]),
                    X[0].double(),
                    long=count if count > 1 else 0,
                )
        except TraceInvalid:
            raise
        except Exception as error:
            raise TraceInvalid(
                f"On one t-batch it raises {type(error).__name__}: {error}"
            ) from error
        actual = code(checks.double().numpy().reshape(len(checks), -1), with_gradients=True)
        if not _agree(actual, expected, 1e-6 if X.dtype == torch.float64 else 3e-2):
            raise TraceInvalid(
                "Its recording gives other values or gradients. It draws random numbers, compares "
                "t-batches with each other, or has a gradient that is not its derivative."
            )
        return code

    def _own_near(self, pair: Tensor) -> tuple[Tensor, tuple[np.ndarray, np.ndarray]]:
        """Return other candidates that are as valid, with their results. Whole numbers stay."""
        moved = pair.where(pair == pair.round(), pair * pair.new_tensor([[[0.999]], [[0.998]]]))
        with contextlib.suppress(Exception):
            return moved, self._own(moved, with_gradients=True)
        return pair, self._own(pair, with_gradients=True)

    def _own(self, X: Tensor, with_gradients: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the function's own values `[b]`, and gradients `[b, q * d or 0]`."""
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
            X = X.detach().clone().requires_grad_(with_gradients)
            values, gradients = self.function.forward(X), X[..., :0]
            if values.shape != X.shape[:1]:
                raise TraceInvalid("It does not return one value for each t-batch.")
            if with_gradients:
                total = values.sum() + 0 * X.sum()
                (gradients,) = torch.autograd.grad(total, X)
        return values.numpy(force=True), gradients.flatten(1).numpy(force=True)

    def _take_snapshot(self) -> None:
        self._snapshot = Snapshot(self.function, (*_UNCHANGING, _Evaluator), _LIBRARIES)

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{type(self.function).__name__} {text}")


class _Values(torch.autograd.Function):
    """Joins values and gradients that are known already to autograd's graph."""

    @staticmethod
    def forward(ctx: Any, X: Tensor, function: Callable, results: list[Tensor]) -> Tensor:
        (values, ctx.gradients), ctx.function = results, function
        ctx.save_for_backward(X)
        return values

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        (X,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is wanted.
            (gradients,) = torch.autograd.grad(ctx.function(X), X, weights, create_graph=True)
        else:
            gradients = weights[:, None, None] * ctx.gradients.view_as(X)
        return gradients, None, None


def _agree(actual: tuple, expected: tuple, tolerance: float) -> bool:
    """Whether any candidate's results are close. A fault shows at all, and rounding at a few."""
    ours, theirs = (np.column_stack(results) for results in (actual, expected))
    is_comparable = np.isfinite(ours).all(1) & np.isfinite(theirs).all(1)
    scale = np.column_stack([abs(expected[0]), *[abs(expected[1]).max(1)] * expected[1].shape[1]])
    with np.errstate(invalid="ignore"):
        is_close = (abs(ours - theirs) <= tolerance * (scale + 1e-6)).all(1)
    return bool(is_close[is_comparable].any() or not is_comparable.any())


def _without_extension(function: Any) -> Callable:
    """Return BoTorch's hypervolume improvement as it runs where its C++ extension is missing."""
    namespace = function.__globals__ | {"_C": None}
    return FunctionType(function.__code__, namespace, None, function.__defaults__)


_HYPERVOLUME = logei.qLogExpectedHypervolumeImprovement
_OVERRIDES = [
    COMPILABLE_JITTER,
    Override(
        _HYPERVOLUME, "_compute_log_qehvi", _without_extension(_HYPERVOLUME._compute_log_qehvi)
    ),
    # Its caller makes sure of what it checks, and the check would keep loops from fusing.
    Override(safe_math, "_pareto", functools.partial(safe_math._pareto, check=False)),
]


@contextlib.contextmanager
def _compilable_botorch() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for override in _OVERRIDES:
            stack.enter_context(override)
        yield
