"""A model's priors and marginal likelihood as a World, and that World as a sampling problem."""

from collections.abc import Mapping
from functools import partial, reduce
from typing import cast

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from gpnuts.adapters import starts
from gpnuts.adapters.likelihoods import marginal
from gpnuts.adapters.parameters import Hyperparameter, find_parameters, is_weight, load
from gpnuts.adapters.priors.assignment import sort_priors
from gpnuts.adapters.priors.conditionals import Law, Site
from gpnuts.adapters.priors.defaults import Defaults
from gpnuts.adapters.priors.monotone import Values, probe
from gpnuts.adapters.priors.terms import PriorTerm, Redirect, find_priors
from gpnuts.adapters.quantities import Quantities
from gpnuts.errors import GPNutsError
from gpnuts.sampling import Problem
from gpnuts.world import (
    DenseNormal,
    FlatPotential,
    RVIdentifier,
    World,
    random_variable,
    without_validation,
)


class Posterior:
    """The posterior over the hyperparameters of an exact GP, or of several that share some.

    Its World has a latent variable `hyperparameter(name)` for each sampled parameter, on the
    natural scale. It observes `targets(index)` and any `added_loss(index)` of each GP, and each
    extra `factor(name)`.

    Args:
        model: A rehearsed private copy, or a `ModuleList` of them, which this takes over.
        originals: The paths of the user's own parameters, which a closure may have captured.

    Attributes:
        gps: The exact GPs in `model`.
        sites: The sampled parameters with their priors, by name.
        factors: The extra factors, with the parameters that each depends on.
        held: The parameters that are not sampled.
    """

    def __init__(self, model: nn.Module, originals: Mapping[Tensor, str]) -> None:
        self.model, self.gps = model, gps_in(model)
        parameters = find_parameters(model)
        by_path = {parameter.path: parameter for parameter in parameters}
        aliases = {tensor: by_path[path] for tensor, path in originals.items() if path in by_path}
        terms = find_priors(model, Redirect(aliases | {p.parameter: p for p in parameters}))
        probes = {p: probe(p) for p in parameters if p.is_trainable and p.shape.numel()}
        with without_validation():
            claims = sort_priors(terms, probes)
            touched = claims.touched()
            probes = {p: at for p, at in probes.items() if p in touched or not is_weight(p, model)}
            self.factors = claims.factors
            self.held = [parameter for parameter in parameters if parameter not in probes]
            for parameter in self.held:
                parameter.reset()
            if not probes:
                raise GPNutsError(
                    f"{type(model).__name__} has nothing to sample: every parameter is held. Set "
                    "requires_grad=True on a parameter, or give a prior to a layer's weights."
                )
            for parameter, value in probes.items():
                parameter.check_inverse(value)
            self._gp_of = {p: gp for gp in self.gps for p in _owned_by(gp, probes)}
            defaults = {gp: Defaults(gp, _owned_by(gp, probes)) for gp in self.gps}
            self.sites = {
                p.name: Site(
                    p, claims.on(p), defaults[self._gp_of[p]](p), claims.unclaimed(p), probes
                )
                for p in probes
            }
        self._declare(probes)
        self.quantities = Quantities(model, probes)

    def density(self, position: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The negative log density at `position`, `[dim]`, and the values of `quantities`."""
        value, world = self.potential.evaluate(position)
        load(self.values(world))
        log_likelihoods = [world.get_variable(node).log_prob for node in self.targets]
        return value, self.quantities.report(reduce(torch.add, log_likelihoods))

    def values(self, world: World) -> Values:
        """The natural value of each sampled parameter in a world."""
        return {parameter: world[node] for parameter, node in self.nodes.items()}

    def position(self, values: Values) -> Tensor:
        """The coordinates of natural values; 0 for an element that is out of bounds."""
        by_node = {self.nodes[parameter]: value for parameter, value in values.items()}
        return self.potential.flatten(by_node).nan_to_num(0, 0, 0)

    def starts(self) -> np.ndarray:
        """Candidate starting positions `[k, dim]`, best guess first."""
        targets = {parameter: marginal.observations(gp) for parameter, gp in self._gp_of.items()}
        guesses = starts.candidates(list(self.sites.values()), targets)
        positions = np.stack([self.position(guess).numpy() for guess in guesses])
        spans = [self.potential.layout[self.nodes[p]].span for p in self._cyclic()]
        *_, typical, rough, _ = positions
        rows = max(observed.shape[-1] for observed in targets.values())
        subsets = starts.subsets(typical, rough, rows)
        return np.concatenate([starts.scatter(positions, spans), subsets])

    def problem(
        self, warm: dict[str, np.ndarray] | None, label: str, device: torch.device
    ) -> Problem:
        """What the sampler needs. `label` tells this problem's quantities from the others'."""
        identified = partial(self.quantities.identified, label=label)
        return Problem(self.density, self.starts(), identified, warm, device, bool(self._cyclic()))

    def _cyclic(self) -> list[Hyperparameter]:
        return list(filter(starts.is_cyclic, self.nodes))

    def _declare(self, probes: Values) -> None:
        terms = {term.name: term for term in self.factors}
        nothing = torch.zeros((), dtype=torch.float64)

        def read(parameters: list[Hyperparameter]) -> Values:
            return {parameter: hyperparameter(parameter.name) for parameter in parameters}

        @random_variable
        def hyperparameter(name: str) -> Distribution:
            return self.sites[name].law(read(self.sites[name].parents))

        @random_variable
        def targets(index: int) -> Distribution:
            load(read(list(probes)))
            return marginal.marginal(self.gps[index])

        @random_variable
        def factor(name: str) -> Distribution:
            values = read(self.factors[terms[name]])
            return Law(nothing, constraints.real, partial(_factor, terms[name], values))

        @random_variable
        def added_loss(index: int) -> Distribution:
            targets(index)  # Its forward pass leaves the terms on the model.
            log_prob = marginal.added_loss(self.gps[index])
            return Law(nothing, constraints.real, lambda _: log_prob)

        self.targets = [targets(index) for index in range(len(self.gps))]
        self.nodes = {parameter: hyperparameter(parameter.name) for parameter in probes}
        observations = {factor(name): nothing for name in terms}
        for index, gp in enumerate(self.gps):
            observations[targets(index)] = marginal.observations(gp)
            if any(term is not None for term in gp.added_loss_terms()):
                observations[added_loss(index)] = nothing
        values = {self.nodes[parameter]: value for parameter, value in probes.items()}
        world = World(observations, values=values).populate(self.nodes.values())
        for gp, node in zip(self.gps, self.targets, strict=True):
            normal = cast(DenseNormal, world.get_variable(node).distribution)
            if normal.loc.requires_grad or normal.covariance_matrix.requires_grad:
                raise GPNutsError(
                    f"{type(gp).__name__} uses a trainable tensor that it does not reach as an "
                    "attribute of one of its modules. Register it on a module, or detach it."
                )
        self.potential = FlatPotential(world)


def gps_in(model: nn.Module) -> list[ExactGP]:
    """The members of a `ModuleList`, or else the model itself."""
    return list(model) if isinstance(model, nn.ModuleList) else [model]


@torch.no_grad()
def starting_world(posteriors: list[Posterior]) -> World:
    """One World for independent models, each at its first start with a finite density."""
    observations: dict[RVIdentifier, Tensor] = {}
    values: dict[RVIdentifier, Tensor] = {}
    for posterior in posteriors:
        found = map(posterior.potential.evaluate, torch.from_numpy(posterior.starts()))
        world = next((world for value, world in found if value.isfinite()), None)
        if world is None:
            raise GPNutsError(
                "Found no finite starting point. Check that the kernel is finite and positive "
                "definite, and raise the noise or its lower bound."
            )
        observations |= world.observations
        values |= {node: world[node] for node in posterior.nodes.values()}
    return World(observations, values=values).populate(values)


def _owned_by(gp: ExactGP, parameters: Values) -> list[Hyperparameter]:
    modules = set(gp.modules())
    return [parameter for parameter in parameters if parameter.owner in modules]


def _factor(term: PriorTerm, values: Values, _: Tensor) -> Tensor:
    load(values)
    return term.log_prob()
