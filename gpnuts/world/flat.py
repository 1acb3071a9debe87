"""A world's negative log density as a function of one flat, unconstrained vector."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from gpnuts.errors import GPNutsError
from gpnuts.world.densities import without_validation
from gpnuts.world.identifiers import RVIdentifier
from gpnuts.world.supports import bijection, is_discrete, unconstrained_shape
from gpnuts.world.world import Values, Variable, World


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
        self.queries = list(world.roots)
        self.observations = {
            node: value.double() if value.is_floating_point() else value
            for node, value in world.observations.items()
        }
        self.layout: dict[RVIdentifier, Block] = {}
        self._made = [node for node in world if node not in world.observations]  # parents first
        self.dim = 0
        for node in sorted(world.latent_nodes):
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

    def evaluate(self, position: Tensor) -> tuple[Tensor, World]:
        """The potential at `position`, `[dim]`, Jacobians included, and the world there."""
        world = _WorldAtPosition(self, position)
        with without_validation:
            world.populate(self.queries)
            self.check(world)
            return -sum(world.log_jacobians, world.log_prob()), world

    def check(self, world: World) -> None:
        """Raise unless `world` has exactly these latent variables, with these shapes."""
        shapes = {(node, world[node].shape) for node in world.latent_nodes}
        if changed := shapes ^ {(node, block.declared) for node, block in self.layout.items()}:
            raise _changing_variable(min(changed)[0])

    def flatten(self, values: Values) -> Tensor:
        """The position, `[dim]`, at which each latent variable has the given value."""
        latents = {node: values[node].detach().double() for node in self._made}
        if not latents:
            return torch.zeros(0, dtype=torch.float64)
        # Only the supports matter, so the observed variables, which cost the most, are not run.
        world = World(self.observations, values=latents)
        for node in latents:
            world.call(node)
        blocks = [
            bijection(world.get_variable(node).distribution).inv(latents[node]).reshape(-1)
            for node in self.layout
        ]
        return torch.cat(blocks).detach()


class _WorldAtPosition(World):
    """A world that reads its latent variables from a flat vector."""

    def __init__(self, potential: FlatPotential, position: Tensor) -> None:
        super().__init__(potential.observations)
        self.layout = potential.layout
        self.position = position
        self.log_jacobians: list[Tensor] = []

    def _latent(self, node: RVIdentifier, distribution: Distribution, parents: set) -> Variable:
        block = self.layout.get(node)
        if block is None or block.declared != distribution.batch_shape + distribution.event_shape:
            raise _changing_variable(node)
        coordinates = self.position[block.span].reshape(block.shape)
        transform = bijection(distribution)
        value = transform(coordinates)
        if value is not coordinates:
            self.log_jacobians.append(transform.log_abs_det_jacobian(coordinates, value).sum())
        return Variable(value, distribution, parents, supported=True)


def _changing_variable(node: RVIdentifier) -> GPNutsError:
    return GPNutsError(
        f"The set of random variables changes between runs of the model: {node} is missing from "
        "some, or changes shape. NUTS needs a fixed set. Call every variable in each run, with "
        "equal arguments (no new tensors), and choose among their values with torch.where."
    )
