"""Runs a user's program in float64 with exact linear algebra, however it was written."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpnuts.adapters.likelihoods.marginal import dense_settings


def _cholesky_ex(*args: Any, **options: Any) -> Any:
    factor, failed = result = torch.linalg.cholesky_ex(*args, **options)
    return type(result)((factor.masked_fill(failed[..., None, None] != 0, math.nan), failed))


def _cholesky(matrix: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_ex(matrix, upper=upper).L


def _holds_tensor(data: Any) -> bool:
    return isinstance(data, Tensor) or (
        type(data) in (tuple, list) and any(map(_holds_tensor, data))
    )


def _tensor(
    data: Any, dtype: torch.dtype | None = None, device: Any = None, **options: Any
) -> Tensor:
    if not _holds_tensor(data):
        return torch.tensor(data, dtype=dtype, device=device, **options)
    if isinstance(data, Tensor):
        return data.to(dtype, copy=True)
    # As in torch.tensor, an item with one element counts as a number.
    items = [_tensor(x, dtype).squeeze() if torch.is_tensor(x) else _tensor(x, dtype) for x in data]
    return torch.stack(items)


_SUBSTITUTES: dict[Callable, Callable] = {
    # A failed factorisation gives NaN, and so a divergence, where torch would raise.
    **dict.fromkeys((torch.linalg.cholesky, torch.cholesky, Tensor.cholesky), _cholesky),
    torch.linalg.cholesky_ex: _cholesky_ex,
    # `torch.tensor([a(), b()])` would read the values into Python and cut their gradients.
    **dict.fromkeys((torch.tensor, torch.as_tensor), _tensor),
    Tensor.float: Tensor.double,
    # The compiler cannot see through a copy of the storage.
    Tensor.__deepcopy__: lambda tensor, memo: tensor.clone(),
}


class Float64(TorchFunctionMode):
    """Shows every torch function of this thread float64 for float32, and the CPU for a GPU.

    Such a tensor is copied once, so the program's writes never reach the user's own.

    Attributes:
        widened: Whether the program has used float32 at all.
        device: Where the program keeps its tensors.
    """

    def __init__(self) -> None:
        super().__init__()
        self.widened = False
        self.device = torch.device("cpu")
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # the original keeps its id in use

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if all(issubclass(kind, Tensor) for kind in types):  # not a linear operator's own method
            function = _SUBSTITUTES.get(function, function)
        options = {name: self._widen(item) for name, item in kwargs.items()} if kwargs else {}
        result = function(*self._widen(args), **options)
        return self._widen(result) if isinstance(result, Tensor) else result

    def _widen(self, item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(self._widen, item))
        if item is torch.float32:
            self.widened = True
            return torch.float64
        if isinstance(item, Tensor) and (item.dtype is torch.float32 or not item.is_cpu):
            if id(item) not in self._copies:
                self.device = self.device if item.is_cpu else item.device
                self._copies[id(item)] = item, item.to("cpu", self._widen(item.dtype))
            return self._copies[id(item)][1]
        return item


@contextlib.contextmanager
def exact_numerics() -> Iterator[Float64]:
    """Turn on `Float64`, and make GPyTorch dense, deterministic and traceable."""
    with dense_settings(), Float64() as mode:
        yield mode
