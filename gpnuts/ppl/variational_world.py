"""What a variational fit returns."""

import functools
import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from gpnuts.errors import GPNutsError
from gpnuts.modules.numerics import exact_numerics
from gpnuts.ppl.rerunning import checked_seed
from gpnuts.ppl.samples import MonteCarloSamples
from gpnuts.variational.guide import Guide, Marginal, Params, sound_draw
from gpnuts.variational.importance import Draws, Quality
from gpnuts.variational.objective import Objective
from gpnuts.variational.staging import Chance
from gpnuts.world import RVIdentifier, World

Conversion = Callable[[RVIdentifier, Tensor], Tensor]
"""Gives a value of the fit, which is float64, the dtype and device of the user's own."""


class VariationalWorld(World):
    """A fitted guide, and the model at one draw from it. Further steps do not change it.

    Attributes:
        guide: The guide, whose fitted params are `params`.
    """

    def __init__(
        self,
        guide: Guide,
        params: Params,
        objective: Objective,
        as_given: Conversion,
        rng: np.random.Generator,
    ) -> None:
        params = {node: x.detach().clone() for node, x in params.items()}
        with Chance(rng, subsamples=False).running():
            drawn = sound_draw(guide, params).world
            values = {node: drawn[node] for node in drawn.latent_nodes}
            super().__init__(drawn.observations, values=values, params=params)
            self.populate([*guide.queries, *drawn])
        self.guide, self._as_given, self._rng = guide, as_given, rng
        self._draws = Draws(guide, params, objective)

    def get_param(self, node: RVIdentifier) -> Tensor:
        """The fitted value of a param."""
        if node not in self.params:
            raise GPNutsError(f"{node!r} is no param of this fit. Call one that a guide uses.")
        return self._as_given(node, self.params[node].clone())

    def get_guide_distribution(self, node: RVIdentifier) -> Distribution:
        """A latent variable's guide, given this world's values of any others that it reads."""
        if node not in self.latent_nodes or node not in self.guide.queries:
            raise GPNutsError(f"{node!r} has no guide in this fit.")
        values = {x: self._as_given(x, self[x]) for x in self.latent_nodes}
        params = {x: self.get_param(x) for x in self.params}
        own = self.guide.distribution(node, World(self.observations, values=values, params=params))
        return own or Marginal(lambda count: self.sample(count)[node][0], self[node].shape)

    def sample(self, num_samples: int, *, seed: int | None = None) -> MonteCarloSamples:
        """Draw the queries and all latent variables from the guide, as one chain."""
        if not isinstance(num_samples, Integral) or num_samples < 1:
            raise GPNutsError(f"num_samples must be a positive integer, not {num_samples!r}.")
        values = self._draws.values(num_samples, np.random.default_rng(checked_seed(seed)))
        samples = {
            node: self._as_given(node, torch.from_numpy(x)[None].to(self[node].dtype))
            for node, x in zip(self.guide.queries, values, strict=True)
        }
        return MonteCarloSamples(samples, observations=self.observations, params=self.params)

    @functools.cached_property
    def quality(self) -> Quality:
        """What the guide's importance ratios say about it. All is NaN for a point estimate."""
        if self.guide.is_point:
            return Quality(math.nan, math.nan, math.nan)
        return self._draws.quality(sum(x.numel() for x in self.values()), self._rng)

    @property
    def pareto_k(self) -> float:
        """Below 0.5 the guide is close to the posterior, and above 0.7 not to be trusted."""
        return self.quality.pareto_k

    def call(self, node: RVIdentifier) -> Any:
        with exact_numerics():
            return super().call(node)

    def _evaluate(self, node: RVIdentifier) -> Any:
        return World.get_param(self, node) if node.is_param else super()._evaluate(node)
