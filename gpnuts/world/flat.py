"""A world's negative log density as a function of one flat, unconstrained vector."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from gpnuts.errors import GPNutsError
from gpnuts.world import plates
from gpnuts.world.centring import beside_prior, spread_of, unstandardised
from gpnuts.world.densities import without_validation
from gpnuts.world.identifiers import RVIdentifier
from gpnuts.world.supports import bijection, is_discrete, unconstrained_shape
from gpnuts.world.world import Values, Variable, World

Funnels = dict[RVIdentifier, slice]
"""The variables whose prior's scale depends on others, with their places in the evidence."""


class Block(NamedTuple):
    """Where a latent variable's unconstrained coordinates lie in the flat vector."""

    span: slice
    shape: torch.Size
    declared: torch.Size  # the shape of its distribution, which is larger for a simplex, say


class FlatPotential:
    """The negative log density of a world's model on unconstrained float64 coordinates.

    Latent variables are laid out in the order of their identifiers. Each is mapped onto its
    support at every evaluation, so a support may depend on other variables.

    Args:
        world: Fixes the queries, the observations, and the latent variables with their shapes.

    Attributes:
        layout: The block of each latent variable.
        dim: The length of the flat vector.
    """

    def __init__(self, world: World) -> None:
        self.queries, self.params = list(world.roots), world.params
        self.observations = {
            node: value.double() if value.is_floating_point() else value
            for node, value in world.observations.items()
        }
        self.layout: dict[RVIdentifier, Block] = {}
        latent = world.latent_nodes
        self._made = [node for node in world if node in latent]  # parents first
        self._may_funnel = any(world.get_variable(node).parents for node in self._made)
        self._funnels: Funnels = {}
        self.dim = 0
        for node in sorted(latent):
            distribution = world.get_variable(node).distribution
            if is_discrete(distribution):
                raise GPNutsError(
                    f"{node} is discrete ({type(distribution).__name__}) and not observed, but "
                    "NUTS needs continuous latent variables. Observe it, or sum it out, with "
                    "MixtureSameFamily for example."
                )
            declared = distribution.batch_shape + distribution.event_shape
            shape = unconstrained_shape(distribution)
            self.layout[node] = Block(slice(self.dim, self.dim + shape.numel()), shape, declared)
            self.dim += shape.numel()

    def evaluate(
        self, position: Tensor, evidence: Tensor | None = None, params: Values | None = None
    ) -> tuple[Tensor, "WorldAtPosition"]:
        """The potential at `position`, `[dim]`, Jacobians included, and the world there.

        With `evidence`, `[2, k]`, the coordinates that `find_funnels` has returned are scores, as
        `gpnuts.world.centring` defines them. `params` replace the first world's.
        """
        funnels = None if evidence is None else self._funnels
        world = WorldAtPosition(self, position, funnels, evidence)
        world.params = world.params if params is None else dict(params)
        with without_validation:
            world.populate(self.queries)
            self.check(world)
            return -sum(world.log_jacobians, world.log_prob()), world

    def find_funnels(self, position: Tensor) -> list[int]:
        """The coordinates of the variables whose prior's scale depends on other variables."""
        indices: list[int] = []
        self._funnels = {}
        if self._may_funnel:
            with torch.enable_grad(), without_validation:
                world = self._latents_at(position.clone().requires_grad_())
                for node, block in self.layout.items():
                    spread = spread_of(world.get_variable(node).distribution)
                    if spread and spread.scale.requires_grad and block.shape.numel():
                        first = len(indices)
                        indices += range(self.dim)[block.span]
                        self._funnels[node] = slice(first, len(indices))
        return indices

    def sighting(self, position: Tensor) -> Tensor:
        """`[3, k]`: those coordinates of `position`, and the middle and width of their priors."""
        with torch.no_grad(), without_validation:
            try:
                return self._latents_at(position, self._funnels).sightings()[0]
            except torch.linalg.LinAlgError:
                return position.new_full((3, [*self._funnels.values()][-1].stop), torch.nan)

    def _latents_at(self, position: Tensor, funnels: Funnels | None = None) -> "WorldAtPosition":
        world = WorldAtPosition(self, position, funnels)
        for node in self._made:
            world.call(node)
        return world

    def check(self, world: World) -> None:
        """Raise unless `world` has exactly these latent variables, with these shapes."""
        if changed := world.latent_nodes ^ self.layout.keys():
            raise _changing_variable(min(changed))
        for node, block in self.layout.items():
            if world[node].shape != block.declared and world.get_variable(node).weight == 1:
                raise _changing_variable(node)

    def flatten(self, values: Values) -> Tensor:
        """The position, `[dim]`, at which each latent variable has the given value."""
        latents = {node: values[node].detach().double() for node in self._made}
        if not latents:
            return torch.zeros(0, dtype=torch.float64)
        # Only the supports matter, so the observed variables, which cost the most, are not run.
        world = World(self.observations, values=latents, params=self.params)
        for node in latents:
            world.call(node)
        blocks = [
            bijection(world.get_variable(node).distribution).inv(latents[node]).reshape(-1)
            for node in self.layout
        ]
        return torch.cat(blocks).detach()


class WorldAtPosition(World):
    """A world that reads its latent variables from a flat vector."""

    def __init__(
        self,
        potential: FlatPotential,
        position: Tensor,
        funnels: Funnels | None = None,
        evidence: Tensor | None = None,
    ) -> None:
        super().__init__(potential.observations, params=potential.params)
        self.layout, self.position, self._evidence = potential.layout, position, evidence
        self.log_jacobians: list[Tensor] = []
        self._funnels = funnels or {}
        self._sightings: dict[RVIdentifier, Tensor] = {}

    def sightings(self) -> list[Tensor]:
        """`[3, k]`, if it was given funnels: their coordinates beside their priors."""
        parts = [self._sightings[node] for node in self._funnels]
        return [torch.cat(parts, 1)] if parts else []

    def _latent(self, node: RVIdentifier, distribution: Distribution, parents: set) -> Variable:
        block = self.layout.get(node)
        shape, axes = distribution.batch_shape + distribution.event_shape, self._subsampled[node]
        if block is None or (block.declared != shape and not axes):
            raise _changing_variable(node)
        event_dims = len(block.shape) - len(distribution.batch_shape)
        coordinates = self.position[block.span].reshape(block.shape)
        coordinates = plates.select_rows(coordinates, axes, event_dims)
        if node in self._funnels:
            spread: Any = spread_of(distribution)
            if self._evidence is not None:
                evidence = self._evidence[:, self._funnels[node]].reshape(2, *block.shape)
                coordinates, log_jacobian = unstandardised(coordinates, spread, evidence)
                self.log_jacobians.append(log_jacobian)
            self._sightings[node] = beside_prior(coordinates, spread)
        transform = bijection(distribution)
        value = transform(coordinates)
        if value is not coordinates:
            log_jacobian = transform.log_abs_det_jacobian(coordinates, value).sum()
            self.log_jacobians.append(
                log_jacobian * plates.weight_of(axes) if axes else log_jacobian
            )
        return Variable(value, distribution, parents, supported=True)


def _changing_variable(node: RVIdentifier) -> GPNutsError:
    return GPNutsError(
        f"The set of random variables changes between runs of the model: {node} is missing from "
        "some, or changes shape. NUTS needs a fixed set. Call every variable in each run, with "
        "equal arguments (no new tensors), and choose among their values with torch.where."
    )
