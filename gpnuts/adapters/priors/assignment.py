"""Decides which prior is the density of which parameter, and which priors are extra factors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gpnuts.adapters.coordinates import Bounds
from gpnuts.adapters.parameters import Hyperparameter, load
from gpnuts.adapters.priors.monotone import Link, Values, find_link, intersect, probe
from gpnuts.adapters.priors.terms import PriorTerm, Redirect, find_priors
from gpnuts.errors import GPNutsError


@dataclass
class Assignment:
    """A model's priors, sorted.

    Attributes:
        links: Priors that are elementwise monotone in a parameter.
        factors: The other priors, with the parameters that each depends on.
    """

    links: list[Link] = field(default_factory=list)
    factors: dict[PriorTerm, list[Hyperparameter]] = field(default_factory=dict)

    def on(self, parameter: Hyperparameter) -> list[Link]:
        """The links to a parameter."""
        return [link for link in self.links if link.parameter is parameter]

    def unclaimed(self, parameter: Hyperparameter) -> Tensor:
        """The mask of the parameter's elements that have no density."""
        mask = torch.ones_like(parameter.lower, dtype=torch.bool)
        for link in self.on(parameter):
            mask = mask & ~link.mask if link.is_claim else mask
        return mask

    def touched(self) -> set[Hyperparameter]:
        """The parameters on which any prior depends."""
        linked = ([link.parameter, *link.parents] for link in self.links)
        return set().union(*linked, *self.factors.values())

    def ancestors(self, parameters: list[Hyperparameter]) -> set[Hyperparameter]:
        """These parameters, and all that their priors depend on."""
        parents = [
            p for parameter in parameters for link in self.on(parameter) for p in link.parents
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
    claimed: set[Hyperparameter] = set()
    while pending:
        term = min(pending, key=lambda term: len(set(pending[term][0]) - claimed))
        parameters, candidates = pending.pop(term)
        link = _link(term, parameters, candidates, assignment, probes)
        if link is None:
            assignment.factors[term] = parameters
        else:
            assignment.links.append(link)
            parameter = link.parameter
            claimed.add(parameter)
            if not link.parents and any(parameter in found for found, _ in pending.values()):
                # Its children are examined where it can be: a scale may have started out negative.
                bounds = Bounds(*intersect((parameter.lower, parameter.upper), [link]))
                probes[parameter] = probe(parameter, bounds=bounds)
    return assignment, probes


def _link(
    term: PriorTerm,
    parameters: list[Hyperparameter],
    candidates: list[Hyperparameter],
    assignment: Assignment,
    probes: Values,
) -> Link | None:
    for parameter in sorted(candidates, key=lambda parameter: parameter.owner is not term.module):
        parents = [other for other in parameters if other is not parameter]
        unclaimed = assignment.unclaimed(parameter)
        if parents and (not unclaimed.any() or parameter in assignment.ancestors(parents)):
            continue
        link = find_link(term, parameter, parents, probes)
        if link is not None:
            link.is_claim = bool(unclaimed[link.mask].all())
            # A second prior on a parameter is a factor, but its support still bounds it.
            if link.is_claim or not parents:
                return link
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
