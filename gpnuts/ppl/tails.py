"""The logarithm of a distribution's mass between two bounds, in a form that compiles."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid, softplus
from torch.special import log_ndtr

from gpnuts.errors import GPNutsError
from gpnuts.world.densities import log_density
from gpnuts.world.supports import bijection, bounds_of, is_discrete

# The double exponential rule for an integral from 0 to infinity (Takahasi and Mori, 1974).
_STEP = 1 / 16
_GRID = _STEP * torch.arange(-56, 57, dtype=torch.float64)
_LOG_NODES = math.pi / 2 * _GRID.sinh()
_LOG_WEIGHTS = _LOG_NODES + (_STEP * math.pi / 2 * _GRID.cosh()).log()
_FAR_TAIL, _FAR_TERMS = 1e-8, 64


def log_mass(distribution: Distribution, lower: Tensor | None, upper: Tensor | None) -> Tensor:
    """The log probability of the closed interval. At least one bound is not `None`."""
    if is_discrete(distribution):
        return _log_mass_of_counts(distribution, lower, upper)
    if lower is None:
        return _log_tails(distribution, upper)[0]
    if upper is None:
        return _log_tails(distribution, lower)[1]
    below_lower, above_lower = _log_tails(distribution, lower)
    below_upper, above_upper = _log_tails(distribution, upper)
    is_high = above_lower < below_upper  # The smaller tails lose fewer digits.
    larger = torch.where(is_high, above_lower, below_upper)
    return larger + _log_complement(torch.where(is_high, above_upper, below_lower) - larger)


def _log_complement(log_p: Tensor) -> Tensor:
    return (-log_p.expm1()).log()


def _log_tails(distribution: Any, x: Any) -> tuple[Tensor, Tensor]:
    """The log masses below and above `x`, which may lie outside the support."""
    lower, upper = bounds_of(distribution)
    is_low = x <= (-math.inf if lower is None else lower)
    is_high = x >= (math.inf if upper is None else upper)
    # A value that `where` discards must still have a finite gradient.
    inside = torch.where(is_low | is_high, bijection(distribution)(torch.zeros_like(x)), x)
    below, above = _log_tails_inside(distribution, inside)
    return (
        below.where(~is_high, 0.0).where(~is_low, -math.inf),
        above.where(~is_low, 0.0).where(~is_high, -math.inf),
    )


def _log_tails_inside(distribution: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(distribution, distributions.Normal):
        score = (x - distribution.loc) / distribution.scale
        return log_ndtr(score), log_ndtr(-score)
    if isinstance(distribution, distributions.HalfNormal):
        above = log_ndtr(-x / distribution.scale) + math.log(2)
        return _log_complement(above), above
    if isinstance(distribution, distributions.Exponential):
        return _log_complement(-distribution.rate * x), -distribution.rate * x
    if isinstance(distribution, distributions.StudentT):
        return _student_tails(distribution.df, (x - distribution.loc) / distribution.scale)
    if isinstance(distribution, distributions.Gamma):
        return _gamma_tails(distribution.concentration, (x * distribution.rate).log())
    if isinstance(distribution, distributions.Beta):
        return _beta_tails(distribution.concentration1, distribution.concentration0, x.logit())
    transforms = getattr(distribution, "transforms", ())
    if transforms and all(transform.bijective for transform in transforms):
        sign: Any = 1
        for transform in reversed(transforms):
            x, sign = transform.inv(x), sign * transform.sign
        below, above = _log_tails(distribution.base_dist, x)
        rises = torch.as_tensor(sign) > 0
        return below.where(rises, above), above.where(rises, below)
    try:
        below = distribution.cdf(x)
    except NotImplementedError:
        raise GPNutsError(
            f"A {type(distribution).__name__} has no `cdf`, so it cannot be truncated. Give the "
            "variable a Flat prior between the bounds, and add the density as a factor."
        ) from None
    return below.log(), (-below).log1p()


def _student_tails(df: Tensor, score: Tensor) -> tuple[Tensor, Tensor]:
    constant = ((df + 1) / 2).lgamma() - (df / 2).lgamma() - math.log(math.pi) / 2

    def log_pdf(y: Tensor) -> Tensor:  # of y = asinh(score / sqrt(df))
        return constant - df * (y + softplus(-2 * y, threshold=40) - math.log(2))

    y = (score / df.sqrt()).asinh()
    return _by_quadrature(log_pdf, y, -df * y.tanh(), df / y.cosh().square())


def _gamma_tails(shape: Tensor, log_x: Tensor) -> tuple[Tensor, Tensor]:
    def log_pdf(y: Tensor) -> Tensor:
        return shape * y - y.clamp(max=80).exp() - shape.lgamma()

    return _by_quadrature(log_pdf, log_x, shape - log_x.exp(), log_x.exp())


def _beta_tails(a: Tensor, b: Tensor, log_odds: Tensor) -> tuple[Tensor, Tensor]:
    def log_pdf(y: Tensor) -> Tensor:
        return a * logsigmoid(y) + b * logsigmoid(-y) + (a + b).lgamma() - a.lgamma() - b.lgamma()

    x = log_odds.sigmoid()
    return _by_quadrature(log_pdf, log_odds, a - (a + b) * x, (a + b) * x * (1 - x))


def _by_quadrature(
    log_pdf: Callable[[Tensor], Tensor], y: Tensor, slope: Tensor, bend: Tensor
) -> tuple[Tensor, Tensor]:
    """Both tails of a concave log density, from its derivatives at `y`, by integrating downhill.

    Torch has no incomplete beta function, and no gradient for its incomplete gamma function.
    """
    rises, width = slope > 0, (slope.square() + bend).rsqrt()
    nodes, weights = (x.to(y).view(-1, *[1] * width.dim()) for x in (_LOG_NODES, _LOG_WEIGHTS))
    steps = torch.where(rises, -width, width) * nodes.exp()
    downhill = (log_pdf(y + steps) + weights).logsumexp(0) + width.log()
    uphill = _log_complement(downhill)
    return downhill.where(rises, uphill), uphill.where(rises, downhill)


def _log_mass_of_counts(distribution: Any, lower: Tensor | None, upper: Tensor | None) -> Tensor:
    if any(bound is not None and bound.numel() > 1 for bound in (lower, upper)):
        raise GPNutsError("The bounds of a discrete distribution must be single numbers.")

    def total(start: int, stop: int) -> Tensor:
        counts = torch.arange(start, stop).view(-1, *[1] * len(distribution.batch_shape))
        return log_density(distribution, counts).logsumexp(0)

    least, most = bounds_of(distribution)
    least = int(least or 0)
    first = least if lower is None else max(least, math.ceil(lower))
    if ends := [int(x) for x in (upper, most if isinstance(most, int) else None) if x is not None]:
        return total(first, min(ends) + 1)
    below = total(least, first)
    if first <= least + 1:
        return _log_complement(below)
    is_far = below > -_FAR_TAIL  # Then rounding in the sum would swamp what remains.
    near = _log_complement(below.clamp(max=-_FAR_TAIL))
    # A tail that takes until `first` to become small may take as long again to become negligible.
    return total(first, 2 * first + _FAR_TERMS).where(is_far, near)
