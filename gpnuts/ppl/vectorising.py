"""Runs a function of one draw on many draws: in batches if `torch.vmap` can, else one by one."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpnuts.variational.noise import DIRICHLET_BY_GAMMAS

NUMBERS_AT_ONCE = 2**23

PerDraw = Callable[..., Sequence[Tensor]]


# Where `vmap` loops over one operation it warns, which no user of ours can act on.
warnings.filterwarnings("ignore", "There is a performance drop", module=r"gpnuts\.")


class _Gauge(TorchFunctionMode):
    """Finds the most elements that new tensors hold at one time."""

    alive, peak = 0, 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and not any(result is x for x in args):
            self._add(size := result.numel())
            weakref.finalize(result, self._add, -size)
        return result

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


class _AllDraws(torch.autograd.Function):
    """`all`, over the batch of `vmap` too, so that Python can branch on it."""

    @staticmethod
    def forward(mask: Tensor) -> Tensor:
        return mask.all()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(_info: Any, _dims: Any, mask: Tensor) -> tuple[Tensor, None]:
        return mask.all(), None


class _Batched(TorchFunctionMode):
    """Does what `vmap` refuses: to fill empty tensors at random, and to branch if all agree."""

    def __init__(self, batched: Tensor) -> None:
        super().__init__()
        self._batched = batched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.equal, Tensor.equal) and args[0].shape == args[1].shape:
            func, args = Tensor.__bool__, ((args[0] == args[1]).all(),)
        if func is Tensor.__bool__ and args[0].numel() == 1:
            for answer in True, False:
                if holds_everywhere(args[0].bool() == answer):
                    return answer
        if func is Tensor.new and len(args) == 2 and isinstance(args[1], torch.Size):
            return self._batched.new_zeros(args[1], dtype=args[0].dtype)
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, Tensor.new_empty):
            return self._batched.new_zeros(result.shape, dtype=result.dtype)
        return result


def holds_everywhere(mask: Tensor) -> bool:
    """Whether all of `mask` is true, at all the draws that are being made together."""
    return bool(_AllDraws.apply(mask))


def map_draws(function: PerDraw, inputs: Sequence[Tensor], count: int) -> list[Tensor]:
    """Return `function`'s outputs, each `[count, *shape]`, for inputs `[count, *shape]`."""

    def one(index: int) -> list[Tensor]:
        return [x[None] for x in function(*(x[index] for x in inputs))]

    def batched(marker: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        with _Batched(marker), DIRICHLET_BY_GAMMAS:
            return tuple(function(*values))

    with _Gauge() as gauge:
        parts = [one(0)]
    size, done = NUMBERS_AT_ONCE // gauge.peak, 1
    # Such as a branch on a value. A real fault shows again in the loop, with a plain traceback.
    with contextlib.suppress(Exception):
        while size > 1 and done < count:
            marker = torch.zeros(min(size, count - done))
            batch = (x[done : done + size] for x in inputs)
            parts.append(list(torch.vmap(batched, randomness="different")(marker, *batch)))
            done += len(marker)
    parts += map(one, range(done, count))
    return [torch.cat(column) for column in zip(*parts, strict=True)]
