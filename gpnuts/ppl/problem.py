"""A user's queries and observations as a problem for the sampler, and its draws as their values."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.modules.numerics import exact_numerics
from gpnuts.ppl.names import labels
from gpnuts.ppl.rerunning import Source, as_tensor, precision_of
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.sampling import Hierarchy, Problem
from gpnuts.world import FlatPotential, RVIdentifier, World
from gpnuts.world.initialization import InitializeFn
from gpnuts.world.world import Values


class Program:
    """Queries and observations, checked, with their starting points.

    The density reports the latent variables, the queries and the log likelihoods, so they come out
    of compiled code. Only a query that draws random numbers runs in torch, afterwards.

    Attributes:
        observations: As tensors, in the user's precision.
        potential: The model on flat coordinates.
        starts: Positions with a finite density.
        device: Where the program keeps its tensors.
        precision: The dtype of its draws.
    """

    def __init__(
        self,
        queries: Iterable[RVIdentifier],
        observations: Values,
        initialize_fn: InitializeFn,
        max_retries: int,
        num_starts: int,
        generator: OwnGenerator,
        params: Values | None = None,
    ) -> None:
        params = dict(params or {})
        queries, self._generator = list(queries), generator
        self.observations = World(observations).observations
        with exact_numerics() as mode, generator:
            worlds = [
                World.initialize_world(
                    queries, self.observations, initialize_fn, max_retries, params
                )
                for _ in range(num_starts)
            ]
            world = worlds[0]
            first = FlatPotential(world)
            for other in worlds[1:]:
                first.check(other)
            self._dtypes = {query: as_tensor(query, world[query]).dtype for query in queries}
            self._random = _random_queries(self._dtypes, world, generator)
            self.potential = _fixed_potential(world, self._random, generator)
            starts = torch.stack([self.potential.flatten(other) for other in worlds])
        self.starts, self.device = starts.numpy(), mode.device
        fixed = [query for query in self._dtypes if query not in self._random]
        self._reported = list(dict.fromkeys([*self.potential.layout, *fixed]))
        self.precision = precision_of(mode, self.observations)

    def problem(self) -> Problem:
        """What the sampler needs."""
        with exact_numerics():
            indices = self.potential.find_funnels(torch.tensor(self.starts[0]))
        hierarchy = Hierarchy(indices, self.density, self._sighting) if indices else None
        return Problem(
            self.density, self.starts, self._latents, device=self.device, hierarchy=hierarchy
        )

    def draws(self, reports: Sequence[np.ndarray]) -> dict[RVIdentifier, Tensor]:
        """The value of each query, `[chain, draw, *shape]`, in the program's own precision."""
        values = {
            node: torch.tensor(report)
            for node, report in zip(self._reported, reports, strict=False)
        }
        if self._random:
            source = self.source(reports)
            values |= source.evaluate(self._random, self.observations, self._generator)
        return {
            query: values[query].to(
                self.device, self.precision if dtype.is_floating_point else dtype
            )
            for query, dtype in self._dtypes.items()
        }

    def source(self, reports: Sequence[np.ndarray]) -> Source:
        """The draws of all the latent variables, queried or not."""
        latents = zip(self.potential.layout, map(torch.from_numpy, reports), strict=False)
        return Source(reports[0].shape[:2], dict(latents), self.potential.params)

    def log_likelihoods(self, reports: Sequence[np.ndarray]) -> dict[RVIdentifier, Tensor]:
        """The log density of each observed variable, `[chain, draw]`."""
        pairs = zip(self.observations, reports[len(self._reported) :], strict=True)
        return {node: torch.tensor(report, device=self.device) for node, report in pairs}

    def density(
        self, position: Tensor, evidence: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The negative log density at a position of `potential`, and its reports."""
        with exact_numerics():
            value, world = self.potential.evaluate(position, evidence)
            reports = [world[node].double() for node in self._reported]
            reports += [world.log_prob([node]) for node in self.observations]
            return value, reports + world.sightings()

    def _sighting(self, position: Tensor) -> Tensor:
        with exact_numerics():
            return self.potential.sighting(position)

    def _latents(self, reports: list[np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(labels(self.potential.layout).values(), reports, strict=False))


def _random_queries(
    queries: Iterable[RVIdentifier], world: World, generator: OwnGenerator
) -> list[RVIdentifier]:
    """The queries whose own functions, given the variables, draw random numbers."""

    def is_random(functionals: list[RVIdentifier]) -> bool:
        before = generator.draws
        world.reads(functionals)
        return generator.draws > before

    functionals = [query for query in queries if query.is_functional]
    # Usually none does, and one by one the steps of a series would take quadratic time.
    return [query for query in functionals if is_random([query])] if is_random(functionals) else []


def _fixed_potential(
    world: World, random_queries: list[RVIdentifier], generator: OwnGenerator
) -> FlatPotential:
    """The world's potential, which makes the variables of random queries but does not run them."""
    if not world.latent_nodes:
        raise GPNutsError("The model has no latent variable, so there is nothing to sample.")
    before = generator.draws
    fixed = World(world.observations, values=world, params=world.params)
    fixed.populate(node for node in world.roots if node not in random_queries)
    if random_queries:
        fixed.populate(node for node in world if node not in fixed)
    if generator.draws > before:
        raise GPNutsError(
            "The function of a random variable draws random numbers, so the model has no fixed "
            "density. Draw them once outside it, or declare them with @random_variable."
        )
    return FlatPotential(fixed)
