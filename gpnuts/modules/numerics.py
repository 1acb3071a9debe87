"""Runs a user's code in float64 with dense, exact linear algebra, however it was written."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from gpytorch import settings
from linear_operator.utils import cholesky
from linear_operator.utils.errors import NotPSDError
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpnuts.compiler import jittered_cholesky
from gpnuts.runtime.overrides import Override


def _cholesky_ex(*args: Any, **options: Any) -> Any:
    factor, failed = result = torch.linalg.cholesky_ex(*args, **options)
    return type(result)((factor.masked_fill(failed[..., None, None] != 0, math.nan), failed))


def _safe_cholesky(
    matrix: Tensor, out: Any = None, jitter: float | None = None, max_tries: int | None = None
) -> Tensor:
    """Add jitter by the rule of GPyTorch's `psd_safe_cholesky`, in a form that compiles."""
    jitter = settings.cholesky_jitter.value(matrix.dtype) if jitter is None else jitter
    tries = settings.cholesky_max_tries.value() if max_tries is None else max_tries
    factor, status = jittered_cholesky(matrix, [0.0, *(jitter * 10**k for k in range(tries))])
    if status.any():
        raise NotPSDError("A matrix is not positive definite, even with jitter.")
    return factor if out is None else out.copy_(factor)


def _holds_tensor(data: Any) -> bool:
    return isinstance(data, Tensor) or (
        type(data) in (tuple, list) and any(map(_holds_tensor, data))
    )


def _tensor(data: Any, dtype: torch.dtype | None = None, *_: Any, **__: Any) -> Tensor:
    """Stack what `torch.tensor([a, b])` would read into Python, which cuts the gradients."""
    if isinstance(data, Tensor):
        return data.to(dtype, copy=True)
    if not _holds_tensor(data):
        return torch.tensor(data, dtype=dtype)
    # As in torch.tensor, an item with one element counts as a number.
    items = [_tensor(x, dtype).squeeze() if torch.is_tensor(x) else _tensor(x, dtype) for x in data]
    return torch.stack(items)


def _enter_laziness(setting: Any) -> None:
    """A lazy kernel turns laziness off while it evaluates itself, here for this thread alone."""
    setting.token = _IS_LAZY.set(_IS_LAZY.get() and setting.state)


def _exit_laziness(setting: Any, *exception: object) -> None:
    _IS_LAZY.reset(setting.token)


_SUBSTITUTES: dict[Callable, Callable] = {
    # After a failure torch leaves half a factor, and compiled code NaN.
    torch.linalg.cholesky_ex: _cholesky_ex,
    Tensor.float: Tensor.double,
    # The compiler cannot see through a copy of the storage.
    Tensor.__deepcopy__: lambda tensor, memo: tensor.clone(),
}
_FLAGS = {
    settings.trace_mode: True,
    settings.fast_computations.covar_root_decomposition: False,
    settings.fast_computations.log_prob: False,
    settings.fast_computations.solves: False,
}
_IS_LAZY = ContextVar("kernels are lazy", default=False)
COMPILABLE_JITTER = Override(cholesky, "_psd_safe_cholesky", _safe_cholesky)
_OVERRIDES = [
    COMPILABLE_JITTER,
    Override(settings.lazily_evaluate_kernels, "on", _IS_LAZY.get),
    Override(settings.lazily_evaluate_kernels, "__enter__", _enter_laziness),
    Override(settings.lazily_evaluate_kernels, "__exit__", _exit_laziness),
    *(Override(flag, "on", state.__bool__) for flag, state in _FLAGS.items()),
]


class Float64(TorchFunctionMode):
    """Makes this thread's torch functions take and give float64 in place of float32.

    Such a tensor is copied once, so the code's writes never reach the user's own.

    Args:
        on_host: Whether tensors on a GPU are copied to the CPU too.

    Attributes:
        widened: Whether the code has used float32 at all.
        device: Where the code keeps its tensors.
    """

    def __init__(self, on_host: bool) -> None:
        super().__init__()
        self.widened, self._on_host = False, on_host
        self.device = torch.device("cpu")
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # the original keeps its id in use

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in _SUBSTITUTES and all(issubclass(kind, Tensor) for kind in types):
            function = _SUBSTITUTES[function]
        elif function is Tensor.new_tensor and len(args) > 1 and _holds_tensor(args[1]):
            function, args, kwargs = _tensor, (args[1], args[0].dtype), None
        elif function in (torch.tensor, torch.as_tensor) and args and _holds_tensor(args[0]):
            function = _tensor
        args = self._widen(args)
        options = {name: self._widen(item) for name, item in kwargs.items()} if kwargs else {}
        result = function(*args, **options)
        if isinstance(result, Tensor) and result.dtype is torch.float32:
            self.widened = True  # It comes from the default dtype, and is rounded already.
            if any(isinstance(x, Tensor) for x in args):
                result = function(*map(_in_float64, args), **options)
            elif "dtype" not in options or options["dtype"] is None:
                result = function(*args, **options | {"dtype": torch.float64})
        return self._widen(result) if isinstance(result, Tensor) else result

    def _widen(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            moves = self._on_host and not item.is_cpu
            if not moves and item.dtype is not torch.float32:
                return item
            if id(item) not in self._copies:
                self.device = item.device if moves else self.device
                copy = item.to("cpu" if moves else item.device, self._widen(item.dtype))
                self._copies[id(item)] = item, copy
            return self._copies[id(item)][1]
        if type(item) in (tuple, list):
            return type(item)(map(self._widen, item))
        if item is torch.float32:
            self.widened = True
            return torch.float64
        return item


def _in_float64(operand: Any) -> Any:
    if isinstance(operand, float):
        return torch.tensor(operand, dtype=torch.float64)
    is_integer = isinstance(operand, Tensor) and operand.dtype is not torch.bool
    return operand.double() if is_integer else operand


@contextlib.contextmanager
def exact_numerics(on_host: bool = True) -> Iterator[Float64]:
    """Turn on `Float64`, and make GPyTorch dense, deterministic and traceable, for this thread."""
    with contextlib.ExitStack() as stack:
        for override in _OVERRIDES:
            stack.enter_context(override)
        yield stack.enter_context(Float64(on_host))


@contextlib.contextmanager
def lazy_kernels() -> Iterator[None]:
    """Inside `exact_numerics`, let kernels put off their work, so that blocks can be had alone."""
    token = _IS_LAZY.set(True)
    try:
        yield
    finally:
        _IS_LAZY.reset(token)
