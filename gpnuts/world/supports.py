"""Where a distribution has mass, and a bijection from unconstrained coordinates onto that set."""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.distributions import (
    AffineTransform,
    ComposeTransform,
    Distribution,
    GeneralizedPareto,
    Independent,
    MixtureSameFamily,
    Transform,
    TransformedDistribution,
    VonMises,
    biject_to,
    constraints,
)
from torch.distributions.constraints import Constraint

from gpnuts.world.transforms import PositiveBelow, PositiveDefinite, Rotation


def bijection(distribution: Distribution) -> Transform:
    """The map from unconstrained coordinates onto the support of a continuous distribution.

    Raises:
        NotImplementedError: If the distribution declares no support, or one with no known map.
    """
    if hasattr(distribution, "onto_support"):
        return distribution.onto_support()
    if type(distribution) is Independent:
        return bijection(distribution.base_dist)
    if hides_its_support(distribution):
        return ComposeTransform([bijection(distribution.base_dist), *distribution.transforms])
    if isinstance(distribution, MixtureSameFamily):
        return _onto_components(distribution)
    if isinstance(distribution, VonMises):
        # It declares the real line, over which its periodic density is improper. The circle is cut
        # opposite the mode, so that the mass stays in one piece.
        return ComposeTransform([biject_to(Rotation.domain), Rotation(distribution.loc)])
    if isinstance(distribution, GeneralizedPareto):  # its upper bound may be infinite
        inverse_limit = torch.relu(-distribution.concentration) / distribution.scale
        return ComposeTransform(
            [PositiveBelow(inverse_limit), AffineTransform(distribution.loc, 1)]
        )
    if distribution.support is constraints.positive_definite:
        return PositiveDefinite(distribution.event_shape[-1])
    return biject_to(distribution.support)


def unconstrained_shape(distribution: Distribution) -> torch.Size:
    """The shape of the coordinates that `bijection` takes."""
    transform, shape = bijection(distribution), distribution.batch_shape + distribution.event_shape
    # An elementwise map keeps the shape. Asking torch would import SymPy, which is slow.
    return torch.Size(transform.inverse_shape(shape)) if transform.codomain.event_dim else shape


def is_discrete(distribution: Distribution) -> bool:
    """Whether the support is countable."""
    if type(distribution) is Independent or hides_its_support(distribution):
        return is_discrete(distribution.base_dist)
    return _declared_support(distribution).is_discrete


def within_bounds(distribution: Distribution, value: Tensor) -> Tensor | None:
    """Whether each event respects the support's bounds, `[*batch]`; `None` if there are none.

    Most of torch's `log_prob` methods return a finite number outside their bounds.
    """
    if hides_its_support(distribution):
        base_value = ComposeTransform(distribution.transforms).inv(value)
        inside = within_bounds(distribution.base_dist, base_value)
        extra_dims = len(distribution.base_dist.batch_shape) - len(distribution.batch_shape)
        return inside.flatten(-extra_dims).all(-1) if inside is not None and extra_dims else inside
    lower, upper = bounds_of(distribution)
    if lower is None:
        return None if upper is None else value <= upper
    return value >= lower if upper is None else (value >= lower) & (value <= upper)


def in_support(distribution: Distribution, value: Tensor) -> bool:
    """Whether all of `value` lies in the support."""
    if type(distribution) is Independent:
        return in_support(distribution.base_dist, value)
    if isinstance(distribution, MixtureSameFamily) and not distribution.event_shape:
        components = _declared_support(distribution.component_distribution)
        return bool(components.check(value.unsqueeze(-1)).any(-1).all())
    inside = within_bounds(distribution, value)
    declared = _declared_support(distribution).check(value)
    return bool(declared.all() and (inside is None or inside.all()))


def bounds_of(distribution: Distribution) -> tuple[Any, Any]:
    """The lower and the upper bound that a distribution declares; `None` where it has none."""
    return _bounds(_declared_support(distribution))


def hides_its_support(distribution: Distribution) -> TypeGuard[TransformedDistribution]:
    """Whether it declares only the range of its last transform, which may be far too wide."""
    return type(distribution).support is TransformedDistribution.support


def _declared_support(distribution: Distribution) -> Constraint:
    try:
        return distribution.support or constraints.real
    except NotImplementedError:  # An observed distribution needs only `log_prob`.
        return constraints.real


def _bounds(support: Constraint) -> tuple[Any, Any]:
    if support.event_dim:
        return None, None
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


def _onto_components(mixture: MixtureSameFamily) -> Transform:
    """The map onto the smallest set of the components' kind that holds all their supports."""
    components, dim = mixture.component_distribution, -1 - len(mixture.event_shape)
    while type(components) is Independent:
        components = components.base_dist
    support = _declared_support(components)
    if isinstance(components, VonMises):
        return biject_to(Rotation.domain)
    if support is constraints.positive_definite:
        return bijection(components)
    lower, upper = _bounds(support)
    if not isinstance(lower, Tensor):
        return biject_to(support)
    lower = lower.amin(dim)
    inverse_width = torch.zeros_like(lower) if upper is None else 1 / (upper.amax(dim) - lower)
    return ComposeTransform([PositiveBelow(inverse_width), AffineTransform(lower, 1)])
