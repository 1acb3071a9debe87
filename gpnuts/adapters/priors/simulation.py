"""Forward draws from the priors, which a hyperposterior keeps for its plots."""

import contextlib
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from gpnuts.adapters.coordinates import Bounds, Coordinates
from gpnuts.adapters.parameters import Hyperparameter, load
from gpnuts.adapters.priors.conditionals import Site
from gpnuts.adapters.priors.monotone import MonotonePrior
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.world import without_validation

NUM_SAMPLES, FEWEST_INSIDE = 512, 50

# Users' priors need no `sample`, and their closures need not take a leading dimension of draws.
_NOT_SIMULATED = Exception


@torch.no_grad()
def prior_samples(
    model: nn.Module, sites: Collection[Site], coupled: set[Hyperparameter]
) -> dict[str, Tensor]:
    """Draws `[k, *shape]` by name, of the quantities whose prior is a single, unconditional one.

    Args:
        model: The private copy that `sites` belong to.
        sites: The sampled parameters.
        coupled: Those that an extra factor depends on.
    """
    generator = OwnGenerator(0)
    drawn: dict[Hyperparameter, Tensor] = {}
    with without_validation:
        for site in sites:
            with contextlib.suppress(_NOT_SIMULATED):
                if (
                    site.parameter not in coupled
                    and (values := _simulate(site, generator)) is not None
                ):
                    drawn[site.parameter] = values
            site.parameter.reset()
        samples = {p.name: values for p, values in drawn.items() if p.reported() is p.natural}
        samples |= _derived(model, sites, drawn)
    return {name: values.float() for name, values in samples.items()}


def _simulate(site: Site, generator: OwnGenerator) -> Tensor | None:
    shape = site.parameter.shape
    if not site.monotones:
        return _truncate(_draw(site.default, shape, generator), *site.bounds)
    monotone = site.monotones[0]
    if len(site.monotones) > 1 or site.uses_default or monotone.parents:
        return None
    values = _draw(monotone.term.prior, shape, generator)
    return _truncate(
        values if monotone.source is None else _pull_back(monotone, values), *site.bounds
    )


def _draw(prior: Distribution, shape: torch.Size, generator: OwnGenerator) -> Tensor:
    own_rank = len(prior.batch_shape + prior.event_shape)
    with generator:
        values = prior.sample(torch.Size([NUM_SAMPLES, *shape[: max(len(shape) - own_rank, 0)]]))
    return values.movedim(0, -1).broadcast_to(*shape, -1).movedim(-1, 0).double()


def _pull_back(monotone: MonotonePrior, images: Tensor) -> Tensor:
    """Invert the prior's function by interpolation; NaN for an image that it does not reach."""
    parameter = monotone.parameter
    steps = torch.linspace(-6, 6, 1000, dtype=torch.float64).sinh() / 5
    coordinates = Coordinates(Bounds(parameter.lower, parameter.upper))
    grid = coordinates(steps.view(-1, *[1] * len(parameter.shape)))
    parameter.load(grid)
    table = monotone.term.value().reshape(len(grid), -1).T
    columns = []
    for reached, points, wanted in zip(table, _by_element(grid), _by_element(images), strict=True):
        order = reached.argsort()
        columns.append(np.interp(wanted, reached[order], points[order], np.nan, np.nan))
    return torch.from_numpy(np.stack(columns, -1)).view(images.shape)


def _by_element(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).T


def _truncate(values: Tensor, lower: Tensor, upper: Tensor) -> Tensor | None:
    """Replace each draw outside the bounds by repeating one inside."""
    inside = (lower < values) & (values < upper)
    if inside.all():
        return values
    counts = inside.sum(0)
    if counts.min() < FEWEST_INSIDE:
        return None
    ranks = torch.arange(len(values)).view(-1, *[1] * counts.ndim) % counts
    return values.gather(0, (~inside).argsort(dim=0, stable=True).gather(0, ranks))


def _derived(
    model: nn.Module, sites: Collection[Site], drawn: dict[Hyperparameter, Tensor]
) -> dict[str, Tensor]:
    samples = {}
    for path, module in model.named_modules():
        for name in getattr(module, "derived_quantities", ()):
            inside = set(module.modules())
            own = [site.parameter for site in sites if site.parameter.owner in inside]
            shape = getattr(module, name).shape
            with contextlib.suppress(_NOT_SIMULATED):
                load({parameter: drawn[parameter] for parameter in own})
                if (values := getattr(module, name)).shape == (NUM_SAMPLES, *shape):
                    samples[f"{path}.{name}".lstrip(".")] = values
            for parameter in own:
                parameter.reset()
    return samples
