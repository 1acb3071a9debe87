"""Runs a function of one draw on many draws: in batches if `torch.vmap` can, else one by one."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpnuts.variational.noise import DIRICHLET_BY_GAMMAS

NUMBERS_AT_ONCE = 2**24  # In all the tensors that one batch makes.

PerDraw = Callable[..., Sequence[Tensor]]


class _Counter(TorchFunctionMode):
    """Counts the elements of the tensors that are made."""

    count = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := func(*args, **kwargs or {}), Tensor):
            self.count += result.numel()
        return result


class _BatchedBlanks(TorchFunctionMode):
    """Gives empty tensors the batch dimension, without which `vmap` cannot fill them at random."""

    def __init__(self, batched: Tensor) -> None:
        super().__init__()
        self._batched = batched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.new and len(args) == 2 and isinstance(args[1], torch.Size):
            return self._batched.new_zeros(args[1], dtype=args[0].dtype)
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, Tensor.new_empty):
            return self._batched.new_zeros(result.shape, dtype=result.dtype)
        return result


def map_draws(function: PerDraw, inputs: Sequence[Tensor], count: int) -> list[Tensor]:
    """Return `function`'s outputs, each `[count, *shape]`, for inputs `[count, *shape]`."""

    def one(index: int) -> list[Tensor]:
        return [x[None] for x in function(*(x[index] for x in inputs))]

    def batched(marker: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        with _BatchedBlanks(marker), DIRICHLET_BY_GAMMAS:
            return tuple(function(*values))

    with _Counter() as counter:
        parts = [one(0)]
    size, done = NUMBERS_AT_ONCE // counter.count, 1
    # Such as a branch on a value. A real fault shows again in the loop, with a plain traceback.
    with contextlib.suppress(Exception):
        while size > 1 and done < count:
            marker = torch.zeros(min(size, count - done))
            batch = (x[done : done + size] for x in inputs)
            parts.append(list(torch.vmap(batched, randomness="different")(marker, *batch)))
            done += len(marker)
    parts += map(one, range(done, count))
    return [torch.cat(column) for column in zip(*parts, strict=True)]
