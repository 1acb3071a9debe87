"""Ways to give a latent variable its first value."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Distribution

from gpnuts.world.densities import parameter_of
from gpnuts.world.supports import bijection, is_discrete, unconstrained_shape

InitializeFn = Callable[[Distribution], Tensor]


def init_from_prior(distribution: Distribution) -> Tensor:
    """A draw from the distribution."""
    return distribution.sample()


def init_to_uniform(distribution: Distribution, radius: float = 2.0) -> Tensor:
    """A point whose unconstrained coordinates are uniform within `radius`; a draw if discrete."""
    if is_discrete(distribution):
        return distribution.sample()
    coordinates = radius * (2 * torch.rand(unconstrained_shape(distribution)) - 1)
    return bijection(distribution)(coordinates.to(parameter_of(distribution)))
