"""Log densities that never raise at a bad point: they are not finite there instead."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    MixtureSameFamily,
    MultivariateNormal,
    constraints,
)

from gpnuts.compiler import gaussian_log_density
from gpnuts.runtime.gpytorch_internals import is_interleaved
from gpnuts.runtime.overrides import Override
from gpnuts.world.supports import within_bounds


class DenseNormal(Distribution):
    """A multivariate normal that holds its covariance and does not factorise it in advance.

    Args:
        loc: The mean, `[..., n]`.
        covariance_matrix: `[..., n, n]`. Where it is not positive definite, `log_prob` is -inf.
    """

    support = constraints.real_vector

    def __init__(self, loc: Tensor, covariance_matrix: Tensor) -> None:
        self.loc = loc
        self.covariance_matrix = covariance_matrix
        batch_shape = loc.shape[:-1]
        if batch_shape != covariance_matrix.shape[:-2]:
            batch_shape = torch.broadcast_shapes(batch_shape, covariance_matrix.shape[:-2])
        super().__init__(batch_shape, loc.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log density of `value`, `[..., n]`: `[...]`."""
        return gaussian_log_density(self.covariance_matrix, value - self.loc)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw `[*sample_shape, ..., n]`."""
        return MultivariateNormal(self.loc, self.covariance_matrix).rsample(tuple(sample_shape))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "DenseNormal":
        """The same distribution, broadcast to `batch_shape`."""
        return DenseNormal(self.loc.expand(*batch_shape, -1), self.covariance_matrix)


class Term(Distribution):
    """What a factor has in place of a distribution: its value is its own log density."""

    support = constraints.real

    def __init__(self, value: Tensor) -> None:
        self.value = value
        super().__init__(value.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return value

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Term":
        return Term(self.value.expand(batch_shape))


def log_density(distribution: Distribution, value: Tensor, supported: bool = False) -> Tensor:
    """The log density of each event of `value`; -inf beyond the bounds of the support.

    Pass `supported` for a value that is known to lie in the support.
    """
    if not value.is_floating_point():  # counts and labels, which some families refuse as integers
        value = value.to(parameter_of(distribution).dtype)
    if type(distribution) is Independent:
        terms = log_density(distribution.base_dist, value, supported)
        dims = tuple(range(-distribution.reinterpreted_batch_ndims, 0))
        return terms.sum(dims) if dims else terms
    if type(distribution) is MixtureSameFamily:
        spread = value.unsqueeze(-1 - len(distribution.event_shape))
        terms = log_density(distribution.component_distribution, spread)
        return torch.logsumexp(terms + distribution.mixture_distribution.logits, -1)
    if _wants_dense_covariance(distribution, value):
        return _normal_log_density(distribution, value)
    terms = distribution.log_prob(value)
    if supported or (inside := within_bounds(distribution, value)) is None:
        return terms
    if inside.shape != terms.shape:  # a distribution of the user's own that sums over its batch
        inside = inside.all()
    return torch.where(inside, terms, -math.inf)


def parameter_of(distribution: Distribution) -> Tensor:
    """A tensor with the distribution's dtype and device, found without drawing from it."""
    for attribute in vars(distribution).values():
        if isinstance(attribute, Distribution):
            return parameter_of(attribute)
        if isinstance(attribute, Tensor) and attribute.is_floating_point():
            return attribute
    return torch.empty(())


def is_gpytorch_normal(distribution: Distribution) -> bool:
    """Whether it is GPyTorch's multivariate normal, found without importing that library."""
    return hasattr(type(distribution), "lazy_covariance_matrix")


def _wants_dense_covariance(distribution: Distribution, value: Tensor) -> bool:
    # GPyTorch's own density adds jitter, and is a random estimate for large matrices.
    if is_gpytorch_normal(distribution):
        return True
    if type(distribution) is not MultivariateNormal:
        return False
    # Rows that share a covariance are cheaper by torch's way, which factorises it once.
    covariance = vars(distribution).get("covariance_matrix")
    return (
        covariance is not None
        and value.numel() <= distribution.loc.numel()
        and not (0 in covariance.stride()[:-2] and distribution.batch_shape.numel() > 1)
    )


def _normal_log_density(normal: Any, value: Tensor) -> Tensor:
    if len(normal.event_shape) == 2:  # points by tasks
        value = (value if is_interleaved(normal) else value.mT).flatten(-2)
    return gaussian_log_density(normal.covariance_matrix, value - normal.loc)


_VALIDATES = "_validate_args"
without_validation = Override(Distribution, _VALIDATES, False)
"""Turns off the argument checks of `torch.distributions`, which branch on sampled values."""


@contextmanager
def keeping_validation() -> Iterator[None]:
    """Put the default for those checks back as it was, whatever the code inside sets it to."""
    before = vars(Distribution)[_VALIDATES]
    try:
        yield
    finally:
        setattr(Distribution, _VALIDATES, before)
