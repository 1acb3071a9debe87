"""Broadcasting of batch dimensions."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor


def expand_batch(tensor: Tensor, batch: Sequence[int], trailing: int) -> Tensor:
    """Broadcast all but the last `trailing` dimensions of a tensor against `batch`."""
    # `torch.broadcast_shapes` takes longer than a small kernel matrix does.
    sizes = zip_longest(reversed(tensor.shape), reversed((*batch, *[1] * trailing)), fillvalue=1)
    shape = tuple(own if other == 1 else other for own, other in sizes)[::-1]
    return tensor if shape == tensor.shape else tensor.expand(shape)


def concatenate(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """Join two tensors along a negative `dim`, broadcasting the dimensions before it."""
    parts = [
        expand_batch(first, second.shape[:dim], -dim),
        expand_batch(second, first.shape[:dim], -dim),
    ]
    return torch.cat(parts, dim=dim)


def pick(tensor: Tensor, dim: int, index: int) -> Tensor:
    """Select along a negative `dim`, which the tensor may lack or broadcast along."""
    if tensor.dim() < -dim:
        return tensor
    return tensor.select(dim, index if tensor.shape[dim] > 1 else 0)
