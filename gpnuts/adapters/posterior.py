"""A model's priors and likelihood as a World, and that World as a sampling problem."""

from collections.abc import Mapping
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal, constraints

from gpnuts.adapters import starts
from gpnuts.adapters.likelihoods.marginal import Marginal
from gpnuts.adapters.likelihoods.term import DataTerm
from gpnuts.adapters.parameters import (
    Hyperparameter,
    find_parameters,
    is_inducing,
    is_of_gp,
    is_weight,
    layer_of,
    load,
)
from gpnuts.adapters.priors.assignment import assign_priors, read_by
from gpnuts.adapters.priors.conditionals import Site, UnnormalisedDensity
from gpnuts.adapters.priors.defaults import Defaults, is_cyclic
from gpnuts.adapters.priors.monotone import Values
from gpnuts.adapters.priors.terms import PriorTerm
from gpnuts.adapters.quantities import Quantities
from gpnuts.errors import GPNutsError
from gpnuts.modules.inspection import learned_buffers
from gpnuts.sampling import Hierarchy, Problem, finite_start
from gpnuts.world import (
    FlatPotential,
    RVIdentifier,
    World,
    random_variable,
    without_validation,
)
from gpnuts.world.flat import WorldAtPosition

MANY_ROWS = 256


class Posterior:
    """The posterior over the hyperparameters of a GP, or of several that share some.

    Its World has a latent variable `hyperparameter(name)` for each sampled parameter, on the
    natural scale, and `scores(index)` for the function of each latent GP. It observes
    `targets(index)` and any `added_loss(index)` of each GP, and each extra `factor(name)`.

    Args:
        model: A private copy of the GP, or a `ModuleList` of the GPs, which this takes over.
        terms: The density of each GP's data.
        aliases: The paths of the user's own parameters, which a closure may have captured.

    Attributes:
        sites: The sampled parameters with their priors, by name.
        factors: The extra factors, with the parameters that each depends on.
        held: The parameters that are not sampled.
        movable: Those of them that are inducing points which the user has not held.
        dim: The number of the hyperparameters' coordinates. The scores follow them.
        found: A position that is known to be a good start.
        unbounded: The noise constraints whose stock floor has given way to the default prior's.
    """

    def __init__(
        self, model: nn.Module, terms: list[DataTerm], aliases: Mapping[Tensor, str]
    ) -> None:
        self.model, self.terms = model, terms
        self.found: np.ndarray | None = None
        parameters = find_parameters(model)
        with without_validation:
            assignment, probes = assign_priors(model, parameters, aliases)
            touched, self.factors = assignment.touched(), assignment.factors
            free = {p: at for p, at in probes.items() if p not in touched}
            weights = {p for p in free if is_weight(p, model)}
            weights |= self._unread({p: at for p, at in free.items() if p not in weights})
            probes = {p: at for p, at in probes.items() if p not in weights}
            self.held = [parameter for parameter in parameters if parameter not in probes]
            for parameter in self.held:
                parameter.reset()
            self.movable = [p for p in self.held if p.is_trainable and is_inducing(p, model)]
            if not probes:
                raise GPNutsError(
                    f"{type(model).__name__} has nothing to sample: every parameter is held. Set "
                    "requires_grad=True on a parameter, or give a prior to a layer's weights."
                )
            # Two noises may share one constraint, and then its floor goes for both or for neither.
            kept = {p.constraint for p in parameters if p not in free or not p.has_stock_floor}
            floorless = [p for p in probes if p.constraint not in kept]
            self.unbounded = {p.constraint for p in floorless}
            for parameter in floorless:
                parameter.drop_floor()
            for parameter, value in probes.items():
                parameter.check_inverse(value)
            self._term_of = {p: x for x in terms for p in _owned_by(x.model, probes)}
            defaults = {x: Defaults(x, _owned_by(x.model, probes)) for x in terms}
            self.sites: dict[str, Site] = {}
            for p in probes:
                own, limits = defaults[self._term_of[p]], (p.lower, p.upper)
                limits = limits if p in touched else own.limits(p, p in floorless)
                monotones, without_density = assignment.on(p), assignment.without_density(p)
                self.sites[p.name] = Site(p, monotones, own(p), without_density, probes, limits)
        learned = {path: model.get_buffer(path).clone() for path in sorted(learned_buffers(model))}
        self._declare(probes)  # This runs the model at other values.
        moving = [path for path, x in learned.items() if not x.equal(model.get_buffer(path))]
        self.quantities = Quantities(model, probes, moving)

    def density(
        self, position: Tensor, evidence: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The negative log density at `position`, `[dim]`, and the values of `quantities`."""
        value, world = self.potential.evaluate(position, evidence)
        load(self.values(world))
        log_likelihoods = [world.get_variable(node).log_prob for node in self.targets]
        return value, self.quantities.report(reduce(torch.add, log_likelihoods)) + world.sightings()

    def values(self, world: World) -> Values:
        """The natural value of each sampled parameter in a world."""
        return {parameter: world[node] for parameter, node in self.nodes.items()}

    def position(self, values: Values) -> Tensor:
        """The coordinates of natural values; 0 for an element that is out of bounds."""
        by_node = {self.nodes[parameter]: value for parameter, value in values.items()}
        return self.potential.flatten(by_node | self._no_scores).nan_to_num(0, 0, 0)

    def values_at(self, position: Tensor) -> Values:
        """Undo `position`, without running the model on its data."""
        world = WorldAtPosition(self.potential, position)
        with without_validation:
            for node in self.nodes.values():
                world.call(node)
        return self.values(world)

    def with_scores(self, coordinates: Tensor) -> Tensor:
        """The position with these coordinates of the hyperparameters, and scores of 0."""
        return torch.cat([coordinates, *self._no_scores.values()])

    def guesses(self) -> np.ndarray:
        """A few positions `[k, dim]` that are far apart, and may lead to different modes."""
        guesses = starts.candidates(list(self.sites.values()), self._term_of)
        chosen = (x for name, x in guesses.items() if name not in ("own", "typical"))
        return np.unique([self.position(guess).numpy() for guess in chosen], axis=0)

    def starts(self) -> np.ndarray:
        """Candidate starting positions `[k, dim]`, best guess first."""
        guesses = starts.candidates(list(self.sites.values()), self._term_of)
        positions = {name: self.position(guess).numpy() for name, guess in guesses.items()}
        spans = [self.potential.layout[self.nodes[p]].span for p in self._cyclic()]
        subsets = starts.subsets(positions["typical"], positions["rough"], self._rows())
        scattered = starts.scatter(np.stack([*positions.values()]), spans, self.dim)
        return np.vstack([*([] if self.found is None else [self.found]), scattered, subsets])

    def problem(
        self, warm: dict[str, np.ndarray] | None, label: str, device: torch.device
    ) -> Problem:
        """What the sampler needs. `label` tells this problem's quantities from the others'."""
        guesses, scales = self.starts(), starts.scales(list(self.sites.values()), self._rows())
        slow, *fast = (self.position(scale).numpy() for scale in scales)
        probes = starts.probes(slow, *fast)
        indices = self.potential.find_funnels(torch.tensor(guesses[0]))
        hierarchy = Hierarchy(indices, self.density, self.potential.sighting) if indices else None
        return Problem(
            self.density,
            np.vstack([guesses, *(x for x in fast if (x != slow).any()), probes]),
            partial(self.quantities.identified, label=label),
            warm,
            device,
            multimodal=bool(self._cyclic()),
            hierarchy=hierarchy,
            num_probes=len(probes),
            has_ample_data=self._rows() >= MANY_ROWS,
        )

    def _rows(self) -> int:
        return max(term.observations.shape[-1] for term in self.terms)

    def _cyclic(self) -> list[Hyperparameter]:
        return list(filter(is_cyclic, self.nodes))

    def _unread(self, probes: Values) -> set[Hyperparameter]:
        """Those parameters of plain `torch.nn` modules that the data says nothing about."""
        plain = [p for p in probes if not is_of_gp(layer_of(p, self.model))]
        if not plain:
            return set()
        with torch.enable_grad():
            load(leaves := {p: probes[p].clone().requires_grad_() for p in plain})
            total = reduce(torch.add, (x.sum() for term in self.terms for x in term.moments()))
            return set(plain) - read_by(total, leaves)

    def _declare(self, probes: Values) -> None:
        factors = {term.name: term for term in self.factors}
        nothing = torch.zeros((), dtype=torch.float64)

        def read(parameters: list[Hyperparameter]) -> Values:
            return {parameter: hyperparameter(parameter.name) for parameter in parameters}

        @random_variable
        def hyperparameter(name: str) -> Distribution:
            return self.sites[name].distribution(read(self.sites[name].parents))

        @random_variable
        def scores(index: int) -> Distribution:
            return Normal(nothing.expand(self.terms[index].num_scores), 1.0, validate_args=False)

        @random_variable
        def targets(index: int) -> Distribution:
            term = self.terms[index]
            own = [scores(index)] if term.num_scores else []
            load(read(list(probes)))
            return term.distribution(*own)

        @random_variable
        def factor(name: str) -> Distribution:
            values = read(self.factors[factors[name]])
            return UnnormalisedDensity(
                nothing, constraints.real, partial(_factor, factors[name], values)
            )

        @random_variable
        def added_loss(index: int) -> Distribution:
            targets(index)  # Its forward pass leaves the terms on the model.
            log_prob = with_losses[index].added_loss()
            return UnnormalisedDensity(nothing, constraints.real, lambda _: log_prob)

        self.targets = [targets(index) for index in range(len(self.terms))]
        self.nodes = {parameter: hyperparameter(parameter.name) for parameter in probes}
        observations = {factor(name): nothing for name in factors}
        self._no_scores: dict[RVIdentifier, Tensor] = {}
        with_losses: dict[int, Marginal] = {}
        for index, term in enumerate(self.terms):
            observations[targets(index)] = term.observations
            if term.num_scores:
                self._no_scores[scores(index)] = nothing.new_zeros(term.num_scores)
            if isinstance(term, Marginal) and any(
                x is not None for x in term.model.added_loss_terms()
            ):
                observations[added_loss(index)], with_losses[index] = nothing, term
        values = {self.nodes[parameter]: value for parameter, value in probes.items()}
        with without_validation:
            world = World(observations, values=values | self._no_scores).populate(
                self.nodes.values()
            )
        for term, node in zip(self.terms, self.targets, strict=True):
            held = vars(world.get_variable(node).distribution).values()
            if any(isinstance(x, Tensor) and x.requires_grad for x in held):
                raise GPNutsError(
                    f"{type(term.model).__name__} uses a trainable tensor that is no "
                    "attribute of one of its modules. Register it on a module, or detach it."
                )
        self.potential = FlatPotential(world)
        self.dim = self.potential.dim - sum(term.num_scores for term in self.terms)


@torch.no_grad()
def starting_world(posteriors: list[Posterior]) -> World:
    """One World for independent models, each at its first start with a finite density."""
    observations: dict[RVIdentifier, Tensor] = {}
    values: dict[RVIdentifier, Tensor] = {}
    for posterior in posteriors:
        start = finite_start(posterior.density, posterior.starts())
        _, world = posterior.potential.evaluate(torch.from_numpy(start))
        observations |= world.observations
        values |= {node: world[node] for node in posterior.potential.layout}
    return World(observations, values=values).populate(values)


def _owned_by(gp: nn.Module, parameters: Values) -> list[Hyperparameter]:
    modules = set(gp.modules())
    return [parameter for parameter in parameters if parameter.owner in modules]


def _factor(term: PriorTerm, values: Values, _: Tensor) -> Tensor:
    load(values)
    return term.log_prob()
