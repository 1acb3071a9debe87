"""Where the member dimension sits in an ensemble's tensors.

Inside the model it leads the batch: `... x member x *data_batch x [output] x n`, so that every
batched buffer of the unfitted model broadcasts unchanged. BoTorch wants it just before `q`:
`... x *data_batch x member x q x m`. The two agree unless the model holds a batch of data sets.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch
from gpytorch.likelihoods import _MultitaskGaussianLikelihoodBase
from torch import Tensor

from gpnuts.errors import GPNutsError


@dataclass(frozen=True)
class Layout:
    """The shapes of an ensemble. `trailing` always counts a tensor's dimensions after the batch.

    Attributes:
        size: The number of members.
        batch: The batch shape of the unfitted model's prior.
        outputs_in_batch: Whether the last batch dimension holds independent outputs.
        event_rank: 2 for a multitask prior over `n x tasks`, else 1.
    """

    size: int
    batch: tuple[int, ...]
    outputs_in_batch: bool
    event_rank: int

    @property
    def of_data(self) -> Layout:
        """The layout of tensors that have no batch dimension for outputs, such as test points."""
        if not self.outputs_in_batch:
            return self
        return replace(self, batch=self.batch[:-1], outputs_in_batch=False)

    def dim(self, trailing: int) -> int:
        """Return the member dimension, counted from the right."""
        return -1 - len(self.batch) - trailing

    def expand(self, tensor: Tensor, trailing: int) -> Tensor:
        """Broadcast a tensor over the members and the batch, without copying it."""
        return expand_batch(tensor, (self.size, *self.batch), trailing)

    def pick(self, tensor: Tensor, member: int, trailing: int) -> Tensor:
        """Return one member's part of a tensor that may be shared by all of them."""
        dim = self.dim(trailing)
        if tensor.dim() < -dim:
            return tensor
        return tensor.select(dim, member if tensor.shape[dim] > 1 else 0)

    def stack(self, tensors: Sequence[Tensor], trailing: int) -> Tensor:
        """Join one tensor from each member."""
        expanded = [expand_batch(tensor, self.batch, trailing) for tensor in tensors]
        return torch.stack(expanded, dim=self.dim(trailing))

    def insert(self, tensor: Tensor) -> Tensor:
        """Give a `... x q x k` tensor that all members share a member dimension of size 1."""
        data = self.of_data
        return expand_batch(tensor, data.batch, 2).unsqueeze(data.dim(2))

    def inward(self, tensor: Tensor) -> Tensor:
        """Move the member dimension of a `... x member x q x k` tensor to its place inside."""
        return tensor.movedim(-3, self.of_data.dim(2))

    def outward(self, tensor: Tensor) -> Tensor:
        """Undo `inward`."""
        return tensor.movedim(self.of_data.dim(2), -3)

    def as_targets(self, Y: Tensor) -> Tensor:
        """Turn BoTorch's `... x q x m` outcomes into the layout of GPyTorch's targets."""
        if self.event_rank == 2:
            return Y
        if self.outputs_in_batch:
            return Y.mT
        if Y.shape[-1] != 1:
            raise GPNutsError(f"Expected one column of outcomes, but got shape {tuple(Y.shape)}.")
        return Y.squeeze(-1)

    def as_outcomes(self, targets: Tensor) -> Tensor:
        """Undo `as_targets`."""
        if self.event_rank == 2:
            return targets
        return targets.mT if self.outputs_in_batch else targets.unsqueeze(-1)


def event_rank_of(model: Any) -> int:
    """Return 2 if the model's likelihood takes `n x tasks` values at once, else 1."""
    return 2 if isinstance(model.likelihood, _MultitaskGaussianLikelihoodBase) else 1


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
