"""Guides that the user writes: a random variable for each latent one."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import Distribution

from gpnuts.errors import GPNutsError
from gpnuts.variational.guide import Delta, Draw, Params, sound_draw
from gpnuts.world import RVIdentifier, Variable, World, plates, without_validation
from gpnuts.world.supports import bijection, in_support, is_discrete, unconstrained_shape
from gpnuts.world.world import Values

Pairs = Mapping[RVIdentifier, RVIdentifier]

_FAR = 30.0  # On unconstrained coordinates: close to the edge of a support.


class GuidedWorld(World):
    """A world in which each latent variable has the value that its guide draws."""

    def __init__(
        self,
        observations: Values,
        pairs: Pairs,
        params: Params,
        is_reparameterised: bool = False,
        values: Values | None = None,
    ) -> None:
        super().__init__(observations, values=values, params=params)
        self._pairs, self._guides = pairs, set(pairs.values())
        self._is_reparameterised = is_reparameterised
        self.scored: list[RVIdentifier] = []

    def _evaluate(self, node: RVIdentifier) -> Tensor:
        # A guide may read latent variables in another order than the model makes them.
        is_for_guide = node in self._pairs and not self._guides.isdisjoint(self._running)
        return super()._evaluate(self._pairs[node] if is_for_guide else node)

    def _latent(self, node: RVIdentifier, distribution: Distribution, parents: set) -> Variable:
        if node in self._pairs:
            return Variable(self._guided_value(node, distribution), distribution, parents)
        if node not in self._guides:
            raise GPNutsError(
                f"The latent variable {node} has no guide. Add it to queries_to_guides, or "
                "observe it."
            )
        if node in self.given:
            return Variable(self.given[node], distribution, parents)
        if self._is_reparameterised and distribution.has_rsample or type(distribution) is Delta:
            return Variable(distribution.rsample(), distribution, parents, supported=True)
        self.scored.append(node)
        return Variable(distribution.sample().detach(), distribution, parents, supported=True)

    def _guided_value(self, node: RVIdentifier, prior: Distribution) -> Tensor:
        if (guide := self._pairs[node]) not in self._variables:
            self._make(guide)
        value, shape = self._variables[guide].value, prior.batch_shape + prior.event_shape
        missing = set(self._subsampled[node]) - set(self._subsampled[guide])
        value = plates.select_rows(value, missing, len(prior.event_shape))
        if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
            raise GPNutsError(
                f"{node} has shape {tuple(shape)}, but its guide {guide} has shape "
                f"{tuple(value.shape)}. Give the guide the same shape and the same plates."
            )
        return value.reshape(shape)


class WrittenGuide:
    """A `Guide` from pairs of random variables. Making one runs and checks the model."""

    def __init__(self, pairs: Pairs, observations: Values) -> None:
        self._pairs, self.queries = dict(pairs), list(pairs)
        self.observations, self.params = observations, Params()
        self.roots = [*pairs, *pairs.values()]
        _check_pairs(self._pairs, self.observations)
        world = self.draw(self.params, False).world
        guides = {node: world.get_variable(guide).distribution for node, guide in pairs.items()}
        self.is_point = any(isinstance(guide, Delta) for guide in guides.values())
        for node, guide in guides.items():
            _check_support(node, world.get_variable(node), guide)
        sound_draw(self, self.params)

    def given(self, observations: Values) -> "WrittenGuide":
        other = copy.copy(self)
        other.observations = observations
        return other

    def draw(self, params: Params, is_reparameterised: bool) -> Draw:
        world = GuidedWorld(self.observations, self._pairs, params, is_reparameterised)
        world.populate(self.queries)
        log_ratio = world.log_prob([*self._pairs, *self.observations])
        # A score is that of the draws which were made, so a minibatch does not scale it.
        scores = [world.get_variable(node).log_prob.sum() for node in world.scored]
        score = sum(scores[1:], scores[0]) if scores else None
        return Draw(world, log_ratio - world.log_prob(self._pairs.values()), score)

    def distribution(self, node: RVIdentifier, world: World) -> Distribution:
        values = {guide: world.given[guide] for guide in self._pairs.values()}
        alone = GuidedWorld(self.observations, self._pairs, world.params, values=values)
        alone.call(self._pairs[node])
        return alone.get_variable(self._pairs[node]).distribution


def _check_pairs(pairs: Pairs, observations: Values) -> None:
    seen = set()
    for node, guide in pairs.items():
        for item in node, guide:
            if not (isinstance(item, RVIdentifier) and item.is_random_variable):
                raise GPNutsError(
                    f"queries_to_guides holds {item!r}, which is not a random variable. Pair "
                    "calls of functions that have @random_variable: {mu(): q_mu()}."
                )
        if node in observations:
            raise GPNutsError(f"{node} is observed, so it takes no guide.")
        if guide in seen or guide in pairs or guide in observations:
            raise GPNutsError(f"{guide} is used twice. Give {node} a guide of its own.")
        seen.add(guide)


def _check_support(node: RVIdentifier, variable: Variable, guide: Distribution) -> None:
    prior, points = variable.distribution, [variable.value]
    names = f"{node} is a {type(prior).__name__}, but its guide is a {type(guide).__name__}"
    if not isinstance(guide, Delta):
        if is_discrete(guide) != is_discrete(prior):
            raise GPNutsError(f"{names}. Both must be discrete, or both continuous.")
        points += _edges(guide)
    with without_validation:
        for point in points:
            if point.isfinite().all() and not in_support(
                prior, point.reshape(variable.value.shape)
            ):
                raise GPNutsError(
                    f"{names}, which can draw values outside its support. Choose a guide with the "
                    "same support, or transform this one with TransformedDistribution."
                )


def _edges(guide: Distribution) -> list[Tensor]:
    """Values that lie as far out as a guide can draw."""
    if guide.has_enumerate_support:
        return list(guide.enumerate_support())
    try:
        far = torch.full(unconstrained_shape(guide), _FAR, dtype=torch.float64)
        return [bijection(guide)(sign * far) for sign in (-1, 1)]
    except NotImplementedError:  # Its support is unknown, or countable without end.
        return []
