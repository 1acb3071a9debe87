"""Decides which prior is the density of which parameter, and which priors are extra factors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gpnuts.adapters.coordinates import Bounds
from gpnuts.adapters.parameters import Hyperparameter, load
from gpnuts.adapters.priors.monotone import MonotonePrior, Values, find_monotone, intersect, probe
from gpnuts.adapters.priors.terms import PriorTerm, Redirect, find_priors
from gpnuts.errors import GPNutsError


@dataclass
class Assignment:
    """A model's priors, sorted.

    Attributes:
        monotones: Priors that are elementwise monotone in a parameter.
        factors: The other priors, with the parameters that each depends on.
    """

    monotones: list[MonotonePrior] = field(default_factory=list)
    factors: dict[PriorTerm, list[Hyperparameter]] = field(default_factory=dict)

    def on(self, parameter: Hyperparameter) -> list[MonotonePrior]:
        """The monotone priors on a parameter."""
        return [monotone for monotone in self.monotones if monotone.parameter is parameter]

    def without_density(self, parameter: Hyperparameter) -> Tensor:
        """The mask of the parameter's elements that have no density."""
        mask = torch.ones_like(parameter.lower, dtype=torch.bool)
        for monotone in self.on(parameter):
            mask = mask & ~monotone.mask if monotone.is_density else mask
        return mask

    def touched(self) -> set[Hyperparameter]:
        """The parameters on which any prior depends."""
        involved = ([monotone.parameter, *monotone.parents] for monotone in self.monotones)
        return set().union(*involved, *self.factors.values())

    def ancestors(self, parameters: list[Hyperparameter]) -> set[Hyperparameter]:
        """These parameters, and all that their priors depend on."""
        parents = [
            p
            for parameter in parameters
            for monotone in self.on(parameter)
            for p in monotone.parents
        ]
        return {*parameters, *(self.ancestors(parents) if parents else ())}


def assign_priors(
    model: nn.Module, parameters: list[Hyperparameter], aliases: Mapping[Tensor, str]
) -> tuple[Assignment, dict[Hyperparameter, Tensor]]:
    """Take the priors in dependency order: next, the one with the fewest parameters left open.

    Priors on held parameters alone are constants, and are dropped.

    Args:
        model: A private copy.
        parameters: All of its parameters.
        aliases: The paths of the user's own parameters, which a closure may have captured.

    Returns:
        The assignment, and a value for each trainable parameter at which all priors are valid.
    """
    by_path = {parameter.path: parameter for parameter in parameters}
    captured = {tensor: by_path[path] for tensor, path in aliases.items() if path in by_path}
    terms = find_priors(model, Redirect(captured | {p.parameter: p for p in parameters}))
    probes = {p: probe(p) for p in parameters if p.is_trainable and p.shape.numel()}
    pending = {term: found for term in terms if (found := _dependencies(term, probes))[0]}
    assignment = Assignment()
    with_density: set[Hyperparameter] = set()
    while pending:
        term = min(pending, key=lambda term: len(set(pending[term][0]) - with_density))
        parameters, candidates = pending.pop(term)
        monotone = _as_monotone(term, parameters, candidates, assignment, probes)
        if monotone is None:
            assignment.factors[term] = parameters
        else:
            assignment.monotones.append(monotone)
            parameter = monotone.parameter
            with_density.add(parameter)
            if not monotone.parents and any(parameter in found for found, _ in pending.values()):
                # Its children are examined where it can be: a scale may have started out negative.
                bounds = Bounds(*intersect((parameter.lower, parameter.upper), [monotone]))
                probes[parameter] = probe(parameter, bounds=bounds)
    return assignment, probes


def _as_monotone(
    term: PriorTerm,
    parameters: list[Hyperparameter],
    candidates: list[Hyperparameter],
    assignment: Assignment,
    probes: Values,
) -> MonotonePrior | None:
    for parameter in sorted(candidates, key=lambda parameter: parameter.owner is not term.module):
        parents = [other for other in parameters if other is not parameter]
        without_density = assignment.without_density(parameter)
        if parents and (not without_density.any() or parameter in assignment.ancestors(parents)):
            continue
        monotone = find_monotone(term, parameter, parents, probes)
        if monotone is not None:
            monotone.is_density = bool(without_density[monotone.mask].all())
            # A second prior on a parameter is a factor, but its support still bounds it.
            if monotone.is_density or not parents:
                return monotone
    return None


def _dependencies(
    term: PriorTerm, probes: Values
) -> tuple[list[Hyperparameter], list[Hyperparameter]]:
    """The parameters that a prior depends on, and those that enter through its closure alone."""
    try:
        load(probes)
        term.check()
        escapes = term.log_prob().requires_grad
        leaves = {parameter: value.clone().requires_grad_() for parameter, value in probes.items()}
        load(leaves)
        argument = term.argument()
        in_closure = read_by(argument, leaves)
        in_prior = read_by(term.log_prob(argument.detach()), leaves)
    except GPNutsError:
        raise
    except Exception as error:
        raise GPNutsError(
            f"{term.name} ({type(term.prior).__name__}) cannot be evaluated: "
            f"{type(error).__name__}: {error}\nCheck that prior.log_prob(closure(module)) works."
        ) from error
    if escapes:
        raise GPNutsError(
            f"{term.name} depends on a trainable tensor that is not a parameter of this model. "
            "Register it on one of the model's modules, or detach it."
        )
    if term.support() is None and any(argument is leaf for leaf in leaves.values()):
        raise GPNutsError(
            f"{term.name} is a {type(term.prior).__name__} directly on a parameter, whose bounds "
            "cannot keep it in that support. Put it on a closure that builds a valid value."
        )
    parameters = [parameter for parameter in probes if parameter in in_closure | in_prior]
    return parameters, [parameter for parameter in parameters if parameter not in in_prior]


def read_by(output: Tensor, leaves: Values) -> set[Hyperparameter]:
    """The parameters whose values in `leaves` autograd has seen go into `output`."""
    if not output.requires_grad:
        return set()
    gradients = torch.autograd.grad(
        output.sum(), list(leaves.values()), allow_unused=True, retain_graph=True
    )
    return {key for key, gradient in zip(leaves, gradients, strict=True) if gradient is not None}
