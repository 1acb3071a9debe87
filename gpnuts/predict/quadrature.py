"""Moments and quantiles of a function of normal variables, for transforms that have no formula.

The function acts on each entry of a `... x member x q x m` tensor alone. Where it is NaN, as a root
is below zero, the normal distribution is taken to be truncated.
"""

from collections.abc import Callable
from typing import Any

import torch
from botorch.posteriors.fully_bayesian import MCMC_DIM
from torch import Tensor

Function = Callable[[Tensor], Tensor]

# The trapezoid rule, in standard deviations. Gauss-Hermite nodes are too coarse for the kink of
# `Bilog`, and the range is wide because an exponential moves the mass far into a tail.
REACH, NODES, NODES_AT_ONCE = 16, 513, 32
# Where a function is not monotone this many standard deviations out, its quantiles are counted on
# a grid of equally likely points, which resolves probabilities as small as lie beyond that range.
MONOTONE_REACH, EQUALLY_LIKELY = 3.5, 1024


def moment(function: Function, normal: Any, order: int, about: Tensor | float = 0.0) -> Tensor:
    """Return the mean of `(function - about) ** order` under each marginal of a posterior."""
    total: Any = 0
    mass: Any = 0
    mean = normal.mean
    for nodes in torch.linspace(-REACH, REACH, NODES, dtype=torch.float64).split(NODES_AT_ONCE):
        points = _points(normal, nodes)
        is_defined = ~function(points.detach()).isnan()
        # Masking the values alone would leave NaN in the gradient.
        values = function(points.where(is_defined, points.detach())).where(is_defined, 0)
        weights = _leading(torch.exp(-nodes.square() / 2), mean) * is_defined
        total, mass = total + (weights * (values - about) ** order).sum(0), mass + weights.sum(0)
    return (total / mass).to(mean)


def quantile(function: Function, mixture: Any, level: Tensor) -> Tensor:
    """Return one quantile of `function` under a normal mixture, `... x q x m`."""

    def through(level: Tensor) -> Tensor:
        return function(mixture.quantile(level).unsqueeze(MCMC_DIM)).select(MCMC_DIM, 0)

    nodes = torch.linspace(-MONOTONE_REACH, MONOTONE_REACH, 15, dtype=torch.float64)
    steps = function(_points(mixture, nodes)).diff(dim=0)
    rises, falls = ((sign * steps >= 0).all(dim=(0, MCMC_DIM)) for sign in (1, -1))
    if rises.all():
        return through(level)
    levels = (torch.arange(EQUALLY_LIKELY, dtype=torch.float64) + 0.5) / EQUALLY_LIKELY
    values = function(_points(mixture, torch.special.ndtri(levels))).movedim(MCMC_DIM, 0)
    counted = values.flatten(0, 1).nanquantile(level.to(values), dim=0).to(mixture.mean)
    return through(level).where(rises, through(1 - level).where(falls, counted))


def _points(normal: Any, nodes: Tensor) -> Tensor:
    """Return `node x ...` points, in float64 so that an exponential does not overflow."""
    return normal.mean + normal.variance.sqrt() * _leading(nodes, normal.mean)


def _leading(vector: Tensor, other: Tensor) -> Tensor:
    return vector.to(other.device).view(-1, *[1] * other.dim())
