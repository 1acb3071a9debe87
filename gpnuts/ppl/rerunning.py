"""Runs a model again at each of many draws."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from gpnuts.errors import GPNutsError
from gpnuts.modules.numerics import Float64, exact_numerics
from gpnuts.ppl.drawing import draw_like
from gpnuts.ppl.vectorising import map_draws
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.world import RVIdentifier, Variable, World, without_validation
from gpnuts.world.world import Values

Shapes = Mapping[RVIdentifier, torch.Size]


class NoDraws(GPNutsError):
    """A latent variable is needed at its posterior draws, and has none."""


class DrawingWorld(World):
    """A world that draws each variable without a value, in the shape of its data if it has any."""

    shapes: Shapes = {}
    may_draw = True

    def _latent(self, node: RVIdentifier, distribution: Distribution, parents: set) -> Variable:
        if node in self.given:
            return super()._latent(node, distribution, parents)
        if not self.may_draw:
            raise NoDraws(f"The likelihood depends on {node}, which has no draws. Add them.")
        try:
            return Variable(draw_like(distribution, self.shapes.get(node)), distribution, parents)
        except NotImplementedError as error:
            raise GPNutsError(
                f"{node} cannot be simulated: its {type(distribution).__name__} is improper, or "
                "has no `sample`. Give it a distribution that can be drawn from."
            ) from error


class Source(NamedTuple):
    """Draws at which to run a model.

    Attributes:
        shape: The number of chains, and of draws in each.
        latents: `[chain, draw, *shape]` for the variables that have draws. None, for the prior.
        params: The values of any params.
    """

    shape: Sequence[int]
    latents: Values
    params: Values

    def of_chain(self, chain: int) -> "Source":
        """The draws of one chain."""
        latents = {node: x[chain : chain + 1] for node, x in self.latents.items()}
        return Source((1, self.shape[1]), latents, self.params)

    def first(self) -> "Source":
        """The first draw alone."""
        return Source((1, 1), {node: x[:1, :1] for node, x in self.latents.items()}, self.params)

    def map(
        self,
        function: Callable[[DrawingWorld], Sequence[Tensor]],
        observations: Values,
        generator: OwnGenerator,
    ) -> tuple[list[Tensor], Float64]:
        """Return a function of the world at each draw, in float64, and what the model used."""

        def at_draw(*values: Tensor) -> Sequence[Tensor]:
            given = dict(zip(self.latents, values, strict=True))
            return function(DrawingWorld(observations, values=given, params=dict(self.params)))

        inputs = [x.detach().cpu().flatten(0, 1) for x in self.latents.values()]
        inputs = [x.double() if x.is_floating_point() else x for x in inputs]
        with exact_numerics() as mode, without_validation, generator, torch.no_grad():
            outputs = map_draws(at_draw, inputs, math.prod(self.shape))
        return [x.unflatten(0, self.shape) for x in outputs], mode

    def evaluate(
        self,
        queries: Sequence[RVIdentifier],
        observations: Values,
        generator: OwnGenerator,
        data: Values | None = None,
    ) -> dict[RVIdentifier, Tensor]:
        """Return each query, `[chain, draw, *shape]`, in the program's own precision.

        A variable with no draws and no observation is drawn, in the shape that it has in `data`.
        """
        shapes = {node: x.shape for node, x in (data or {}).items()}

        def values(world: DrawingWorld) -> list[Tensor]:
            world.shapes = shapes
            return [as_tensor(query, world.call(query)) for query in queries]

        outputs, mode = self.map(values, observations, generator)
        precision = torch.float64 if data is None else precision_of(mode, data)
        return {
            query: x.to(mode.device, precision if x.is_floating_point() else x.dtype)
            for query, x in zip(queries, outputs, strict=True)
        }


def checked_seed(seed: int | None) -> int:
    """Return a user's seed. Without one, take a seed from torch's generator."""
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise GPNutsError(f"seed must be an integer of at least 0, not {seed!r}.")
    return int(torch.randint(2**62, ()) if seed is None else seed)


def own_generator(seed: int | None) -> OwnGenerator:
    """Return a generator for a user's seed."""
    return OwnGenerator(checked_seed(seed))


def precision_of(mode: Float64, observations: Values) -> torch.dtype:
    """Float32 if the program has used it and no observation is float64."""
    is_double = any(x.dtype is torch.float64 for x in observations.values())
    return torch.float32 if mode.widened and not is_double else torch.float64


def as_tensor(query: RVIdentifier, value: object) -> Tensor:
    """Return the value of a query, which must be a tensor."""
    if not isinstance(value, Tensor):
        raise GPNutsError(
            f"The query {query} returned a {type(value).__name__}. Make it return one tensor."
        )
    return value
