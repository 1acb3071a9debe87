"""Draws from a distribution, as a simulation needs them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor
from torch.distributions import Distribution

from gpnuts.modules.dense import dense_moments
from gpnuts.predict.leaving_out import DenseTargets
from gpnuts.world.supports import is_discrete


def draw_from(distribution: Distribution, sample_shape: Sequence[int] = ()) -> Tensor:
    """As `distribution.sample`, but with dense linear algebra, and inf for a count too large."""
    if isinstance(distribution, MultivariateNormal):
        mean, covariance = as_targets(distribution)
        covariance = covariance.expand(*sample_shape, *covariance.shape)
        value = DenseTargets(mean, covariance).sample(torch.randn)
        return value.unflatten(-1, distribution.event_shape)
    value = distribution.sample(torch.Size(sample_shape))
    if value.is_floating_point() and is_discrete(distribution):
        return value.where(value > -(2.0**62), math.inf)  # torch.poisson wraps around.
    return value


def draw_like(distribution: Distribution, shape: torch.Size | None) -> Tensor:
    """Draw once, but independently for each row of data that the distribution is broadcast over."""
    own = distribution.batch_shape + distribution.event_shape
    if shape is None or shape.numel() < own.numel():
        return draw_from(distribution)
    whole = np.broadcast_shapes(shape, own)
    leading = len(whole) - len(own)
    if whole[leading:] != own:
        batch = whole[leading : len(whole) - len(distribution.event_shape)]
        distribution = distribution.expand(torch.Size(batch))
    return draw_from(distribution, whole[:leading]).reshape(shape)


def as_targets(normal: Any) -> DenseTargets:
    """Return the moments of a multivariate normal of GPyTorch's, torch's or ours."""
    if isinstance(normal, MultivariateNormal):
        return DenseTargets(*dense_moments(normal))
    return DenseTargets(normal.loc, normal.covariance_matrix)
