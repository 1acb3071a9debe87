"""Coordinates without a funnel, for a variable whose prior's scale depends on other variables.

Such a variable is sampled as its distance from the mean, in standard deviations, of a Gaussian: its
prior times a fixed factor that stands for the data. With no data, that is the non-centred form,
and with much data the centred one. It is a bijection whatever the factor is, so a poor one costs
only time.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from gpnuts.world.densities import DenseNormal, is_gpytorch_normal
from gpnuts.world.supports import hides_its_support


class Spread(NamedTuple):
    """About where a distribution lies on its unconstrained coordinates.

    Attributes:
        loc: The middle of each element.
        scale: Its width, given the earlier elements.
        coupling: For a vector, its covariance's Cholesky factor without the diagonal.
    """

    loc: Tensor
    scale: Tensor
    coupling: Tensor | None = None


def spread_of(distribution: Any) -> Spread | None:
    """Return `None` for a family that is unknown, or whose width on those coordinates is fixed."""
    if hasattr(distribution, "unconstrained_spread"):
        return distribution.unconstrained_spread()
    wrappers = distributions.Independent | distributions.LogNormal
    if isinstance(distribution, wrappers) or hides_its_support(distribution):
        return spread_of(distribution.base_dist)
    if isinstance(distribution, distributions.InverseGamma):
        gamma = spread_of(distribution.base_dist)
        return gamma and Spread(-gamma.loc, gamma.scale)
    if isinstance(distribution, distributions.Gamma):
        mean, variance = _log_gamma_moments(distribution.concentration)
        return Spread(mean - distribution.rate.log(), variance.sqrt())
    if isinstance(distribution, distributions.Beta):
        return _of_log_odds(distribution.concentration1, distribution.concentration0)
    if isinstance(distribution, distributions.Dirichlet):  # Torch breaks a stick, in Beta shares.
        weights = distribution.concentration
        later = weights.new_ones(2 * weights.shape[-1:]).tril(-1)[:, :-1]
        return _of_log_odds(weights[..., :-1], weights @ later, later.sum(0).log())
    if (root := _covariance_root(distribution)) is not None:
        return Spread(distribution.loc, root.diagonal(0, -2, -1), root.tril(-1))
    is_located = all(isinstance(getattr(distribution, x, 0), Tensor) for x in ("loc", "scale"))
    if is_located and distribution.support is constraints.real:
        return Spread(distribution.loc, distribution.scale)
    return None


def conditional(loc: Any, scale: Any, evidence: Any) -> tuple[Any, Any, Any]:
    """Return the mean and deviation of a Gaussian prior times a factor, and the prior's weight.

    Args:
        loc: The prior's mean, as a tensor or an array.
        scale: Its standard deviation.
        evidence: The factor's precision and its mean, stacked.
    """
    weight = 1 / (1 + evidence[0] * scale * scale)
    return weight * loc + (1 - weight) * evidence[1], scale * weight**0.5, weight


def unstandardised(score: Tensor, spread: Spread, evidence: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unconstrained value that has this score, and the log Jacobian of that map."""
    mean, deviation, weight = conditional(spread.loc, spread.scale, evidence)
    value = mean + deviation * score
    if spread.coupling is not None:  # Each element's prior mean follows from the earlier ones.
        diagonal = spread.scale.diag_embed()
        white = _solve(diagonal + (1 - weight)[..., None] * spread.coupling, value - spread.loc)
        value = spread.loc + ((diagonal + spread.coupling) @ white[..., None])[..., 0]
    return value, deviation.log().expand(score.shape).sum()


def beside_prior(value: Tensor, spread: Spread) -> Tensor:
    """Return `[3, size]`: each element, and its prior's middle and width given earlier ones."""
    loc, scale, coupling = spread
    if coupling is not None:
        loc = value - scale * _solve(scale.diag_embed() + coupling, value - loc)
    return torch.stack([x.expand(value.shape).reshape(-1) for x in (value, loc, scale)])


def _solve(lower: Tensor, vector: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, vector[..., None], upper=False)[..., 0]


def _covariance_root(distribution: Distribution) -> Tensor | None:
    normal: Any = distribution
    if isinstance(normal, DenseNormal) or is_gpytorch_normal(normal):
        is_vector = len(normal.event_shape) == 1
        return torch.linalg.cholesky(normal.covariance_matrix) if is_vector else None
    return normal.scale_tril if isinstance(normal, distributions.MultivariateNormal) else None


def _of_log_odds(first: Tensor, second: Tensor, offset: Tensor | float = 0.0) -> Spread:
    above, below = _log_gamma_moments(first), _log_gamma_moments(second)
    return Spread(above[0] - below[0] + offset, (above[1] + below[1]).sqrt())


def _log_gamma_moments(concentration: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of a Gamma variable's logarithm: digamma and trigamma, nearly."""
    shifted = concentration + 0.5
    return shifted.log() - 1 / concentration, 1 / shifted + concentration**-2
