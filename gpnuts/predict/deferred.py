"""A covariance matrix whose diagonal is known and whose other entries wait until they are used."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from linear_operator import LinearOperator, to_linear_operator
from torch import Size, Tensor

Compute = Callable[[Tensor], Tensor]
"""Takes positions in a flattened batch, and returns the matrices there."""


def deferred_covariance(variance: Tensor, compute: Callable[[], Tensor]) -> LinearOperator:
    """Return a `... x q x q` operator from its diagonal and a function that builds all of it."""
    matrices = functools.cache(compute)
    return deferred_matrices(
        variance, lambda at: matrices().reshape(-1, *[variance.shape[-1]] * 2)[at]
    )


def deferred_matrices(variance: Tensor, compute: Compute) -> LinearOperator:
    """As `deferred_covariance`, with a function that builds only the matrices that are read."""
    batch = variance.shape[:-1]
    origin = torch.arange(batch.numel(), device=variance.device).view(*batch, 1, 1)
    return DeferredCovariance(variance.unsqueeze(-1), origin, compute=compute)


class DeferredCovariance(LinearOperator):
    """Stays deferred under the reshaping of batches that BoTorch's posteriors do.

    Args:
        variance: `... x q x 1`.
        origin: `... x 1 x 1`: each matrix's position in the flattened batch that it began in.
        compute: Builds the matrices.
    """

    def __init__(self, variance: Tensor, origin: Tensor, compute: Compute) -> None:
        super().__init__(variance, origin, compute=compute)
        self.variance, self.origin, self.compute = variance, origin, compute

    def to_dense(self) -> Tensor:
        return self.compute(self.origin[..., 0, 0].long()).to(self.variance)

    def _size(self) -> Size:
        return Size((*self.variance.shape[:-1], self.variance.shape[-2]))

    def _diagonal(self) -> Tensor:
        return self.variance.squeeze(-1)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.to_dense() @ rhs

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def _expand_batch(self, batch_shape: Size) -> LinearOperator:
        return self._rearranged(lambda tensor: tensor.expand(*batch_shape, -1, -1))

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        if all(isinstance(i, slice) and i == slice(None) for i in (row_index, col_index)):
            return self._rearranged(lambda tensor: tensor[batch_indices])
        return to_linear_operator(self.to_dense())._getitem(row_index, col_index, *batch_indices)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        if torch.equal(row_index, col_index):
            return self._diagonal()[(*batch_indices, row_index)]
        return self.to_dense()[(*batch_indices, row_index, col_index)]

    def representation(self) -> tuple[Tensor, ...]:
        # Solves and products differentiate with respect to these, so they need the real entries.
        return to_linear_operator(self.to_dense()).representation()

    def representation_tree(self) -> Any:
        return to_linear_operator(self.to_dense()).representation_tree()

    def _rearranged(self, function: Callable[[Tensor], Tensor]) -> LinearOperator:
        return DeferredCovariance(function(self.variance), function(self.origin), self.compute)
