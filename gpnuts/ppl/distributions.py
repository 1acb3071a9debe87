"""What Stan's programs have and `torch.distributions` lacks: flat, truncated and ordered."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import (
    AffineTransform,
    ComposeTransform,
    Distribution,
    Transform,
    biject_to,
    constraints,
)
from torch.distributions.constraints import Constraint

from gpnuts.errors import GPNutsError
from gpnuts.ppl.drawing import draw_from
from gpnuts.ppl.tails import log_mass
from gpnuts.ppl.vectorising import holds_everywhere
from gpnuts.world.densities import log_density, parameter_of
from gpnuts.world.supports import bijection, bounds_of, is_discrete
from gpnuts.world.transforms import Increasing

Bound = Tensor | float | None

MAX_TRIES, TRIES_BEFORE_INVERSION = 10_000, 100
HALVINGS, MAX_ASINH = 64, 80.0


class _AtMost(constraints.less_than):
    def check(self, value: Tensor) -> Tensor:
        return value <= self.upper_bound


biject_to.register(_AtMost, lambda x: biject_to(constraints.less_than(x.upper_bound)))


class Flat(Distribution):
    """A log density of 0 between any bounds, like a Stan parameter with no prior.

    Args:
        shape: That of the variable, broadcast with the bounds'.
        lower: The lower bound, which may depend on other variables.
        upper: The upper bound, likewise.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(
        self, shape: int | Sequence[int] = (), *, lower: Bound = None, upper: Bound = None
    ) -> None:
        self.lower, self.upper = _checked_bounds(lower, upper, torch.empty(()))
        super().__init__(_with_bounds(shape, self.lower, self.upper), validate_args=False)

    @property
    def support(self) -> Constraint:
        return _between(self.lower, self.upper)

    def log_prob(self, value: Tensor) -> Tensor:
        zeros = value.new_zeros(_with_bounds(self.batch_shape, value))
        return zeros.where(self.support.check(value), -math.inf)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Flat":
        return Flat(batch_shape, lower=self.lower, upper=self.upper)


class Truncated(Distribution):
    """A distribution of scalars, cut to `[lower, upper]` and normalised, like Stan's `T[,]`.

    Args:
        base: It needs a `cdf`, unless it is a `StudentT`, a `Beta` or a distribution of counts.
        lower: The lower bound, which may depend on other variables.
        upper: The upper bound, likewise.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(self, base: Distribution, lower: Bound = None, upper: Bound = None) -> None:
        if not isinstance(base, Distribution) or base.event_shape or isinstance(base, Flat):
            raise GPNutsError(
                "Truncated takes a proper distribution of scalars, such as Normal(0.0, 1.0). "
                "Independent goes outside it, and Flat takes bounds of its own."
            )
        self.base = base
        self.lower, self.upper = _checked_bounds(lower, upper, parameter_of(base))
        shape = _with_bounds(base.batch_shape, self.lower, self.upper)
        super().__init__(shape, validate_args=False)

    @cached_property
    def log_mass(self) -> Tensor:
        """The log probability that `base` gives the interval: the likelihood of censored data."""
        if self.lower is None and self.upper is None:
            return parameter_of(self.base).new_zeros(self.batch_shape)
        return log_mass(self.base, self.lower, self.upper).expand(self.batch_shape)

    @property
    def support(self) -> Constraint:
        own_lower, own_upper = bounds_of(self.base)
        lower = _tighter(torch.maximum, self.lower, own_lower)
        upper = _tighter(torch.minimum, self.upper, own_upper)
        if is_discrete(self.base):
            return constraints.integer_interval(lower, math.inf if upper is None else upper)
        return _between(lower, upper)

    def log_prob(self, value: Tensor) -> Tensor:
        is_inside = _between(self.lower, self.upper).check(value)
        return torch.where(is_inside, self.base.log_prob(value) - self.log_mass, -math.inf)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        draw = partial(draw_from, self.base.expand(shape))
        accepts = _between(self.lower, self.upper).check
        inverse = self._by_counting if is_discrete(self.base) else self._by_bisection
        return _redrawn(draw, accepts, TRIES_BEFORE_INVERSION, inverse)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Truncated":
        other = Truncated(self.base, self.lower, self.upper)  # The mass is computed only once.
        other._batch_shape = torch.Size(batch_shape)
        return other

    @torch.no_grad()
    def _by_counting(self, value: Tensor) -> Tensor:
        """Replace the counts that are out of bounds, by adding up the mass from the lowest."""
        is_outside = ~_between(self.lower, self.upper).check(value)
        level = torch.rand_like(value, dtype=self.log_mass.dtype) * is_outside
        first = math.ceil(bounds_of(self)[0])
        for count in range(first, first + MAX_TRIES):
            if holds_everywhere(is_done := ~(level > 0)):
                return value
            value = value.where(is_done, count)
            level = level - log_density(self, torch.tensor(count).to(level)).exp()
        return _give_up(value)

    @torch.no_grad()
    def _by_bisection(self, like: Tensor) -> Tensor:
        """Few families have an inverse `cdf`, and none that holds far out in a tail."""
        target, (lower, upper) = torch.rand_like(like).log() + self.log_mass, bounds_of(self)
        far = torch.full_like(like, MAX_ASINH)
        low = -far if lower is None else lower.asinh().maximum(-far)
        high = far if upper is None else upper.asinh().minimum(far)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            is_beyond = log_mass(self.base, self.lower, middle.sinh()) > target
            low, high = low.where(is_beyond, middle), middle.where(is_beyond, high)
        return high.sinh().clamp(lower, upper)


class Ordered(Distribution):
    """An increasing vector, like Stan's `ordered`: its density is `base`'s, cut to that order.

    It is normalised if all elements have the same distribution, and is then a sorted sample.

    Args:
        base: A continuous distribution of scalars, whose last batch dimension is the vector's.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector

    def __init__(self, base: Distribution) -> None:
        is_vector = isinstance(base, Distribution) and base.batch_shape and not base.event_shape
        if not is_vector or is_discrete(base):
            raise GPNutsError(
                "Ordered takes a continuous distribution with an element for each of the "
                "vector's, such as Normal(torch.zeros(3), 1.0) or Flat(3)."
            )
        self.base = base
        super().__init__(base.batch_shape[:-1], base.batch_shape[-1:], validate_args=False)

    def onto_support(self) -> Transform:
        """The map from unconstrained coordinates."""
        lower, upper = bounds_of(self.base)
        if not all(_is_level(x) for x in (lower, upper) if isinstance(x, Tensor)):
            raise GPNutsError("Give all elements of an ordered vector the same bounds.")
        flip = [AffineTransform(0, -1)] if lower is None and upper is not None else []
        return ComposeTransform([Increasing(), *flip, bijection(self.base)])

    def log_prob(self, value: Tensor) -> Tensor:
        total = log_density(self.base, value).sum(-1) + math.lgamma(self.event_shape[0] + 1)
        return total.where(_rises(value), -math.inf)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape)
        if _has_equal_elements(self.base):
            return self.base.sample(shape).sort(-1).values
        draw = partial(self.base.sample, shape)
        return _redrawn(draw, lambda x: _rises(x)[..., None], MAX_TRIES, _give_up)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Ordered":
        return Ordered(self.base.expand(torch.Size((*batch_shape, *self.event_shape))))


def _checked_bounds(lower: Bound, upper: Bound, like: Tensor) -> list[Tensor | None]:
    if isinstance(lower, int | float) and isinstance(upper, int | float) and not lower < upper:
        raise GPNutsError(f"The lower bound, {lower}, must be below the upper bound, {upper}.")
    bounds = (None if isinstance(x, float) and math.isinf(x) else x for x in (lower, upper))
    return [x if x is None else torch.as_tensor(x, dtype=like.dtype) for x in bounds]


def _with_bounds(shape: int | Sequence[int], *bounds: Tensor | None) -> torch.Size:
    return torch.Size(np.broadcast_shapes(shape, *(x.shape for x in bounds if x is not None)))


def _tighter(choose: Callable, bound: Tensor | None, own: Any) -> Tensor | None:
    if own is None:
        return bound
    return torch.as_tensor(own) if bound is None else choose(bound, torch.as_tensor(own).to(bound))


def _between(lower: Any, upper: Any) -> Constraint:
    if lower is None:
        return constraints.real if upper is None else _AtMost(upper)
    return (
        constraints.greater_than_eq(lower) if upper is None else constraints.interval(lower, upper)
    )


def _rises(vector: Tensor) -> Tensor:
    return (vector[..., 1:] >= vector[..., :-1]).all(-1)


def _is_level(x: Tensor) -> bool:
    """Whether a tensor is constant along its last dimension."""
    return x.shape[-1:] in ((), (1,)) or x.stride(-1) == 0 or holds_everywhere(x == x[..., :1])


def _has_equal_elements(distribution: Distribution) -> bool:
    return all(
        _has_equal_elements(x) if isinstance(x, Distribution) else _is_level(x)
        for x in vars(distribution).values()
        if isinstance(x, Distribution | Tensor)
    )


def _redrawn(draw: Callable, accepts: Callable, tries: int, otherwise: Callable) -> Tensor:
    """Sample by rejection. What is still refused after `tries` draws comes from `otherwise`."""
    value = draw()
    for _ in range(tries):
        if holds_everywhere(is_kept := accepts(value)):
            return value
        value = value.where(is_kept, draw())
    return value.where(accepts(value), otherwise(value))


def _give_up(_: Tensor) -> Tensor:
    raise GPNutsError(
        f"None of {MAX_TRIES:,} draws was within the bounds or in order, so the variable cannot "
        "be simulated. Move the distribution's mass there."
    )
