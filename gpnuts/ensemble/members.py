"""Take an ensemble's members apart, or choose others from its draws."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from gpnuts.ensemble.fitted import Fitted
from gpnuts.ensemble.ownership import changing
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import ModuleT, private_copy
from gpnuts.modules.inspection import children_of


def member_models(model: ModuleT) -> list[ModuleT]:
    """Return one ordinary model for each member: a copy in the original class with its values.

    For a list of models, each is a list, and children that are no ensembles appear in all of them.
    """
    sizes = {child.num_mcmc_samples for child in children_of(model) if isinstance(child, Fitted)}
    if len(sizes) != 1:
        raise GPNutsError(
            "Expected a model that gpnuts.fit_fully_bayesian has fitted, or a list in which all "
            "fitted models have the same number of members."
        )
    return [_member(model, member) for member in range(sizes.pop())]


def select_members(model: ModuleT, members: int | Sequence[int] | Tensor) -> ModuleT:
    """Choose anew, in place and without refitting, which draws a fitted model predicts with.

    Args:
        model: A fitted model, or a list that holds some.
        members: How many draws to take, spread evenly over all chains, or their positions in the
            chains laid end to end.
    """
    ensembles = [child for child in children_of(model) if isinstance(child, Fitted)]
    if not ensembles:
        raise GPNutsError("The model has no draws. Call gpnuts.fit_fully_bayesian(model) first.")
    with changing(model):
        for ensemble in ensembles:
            total = next(iter(ensemble.hyperposterior.draws.values())).shape[:2].numel()
            ensemble._select(_positions(members, total))
    return model


def evenly_spaced(count: int, total: int) -> Tensor:
    """Return `count` positions spread evenly over `total` draws."""
    return (2 * torch.arange(count) + 1) * total // (2 * count)


def _member(model: Any, member: int) -> Any:
    if isinstance(model, Fitted):
        return private_copy(model._member(member))
    if children_of(model) == [model]:
        return private_copy(model)
    return type(model)(*(_member(child, member) for child in model.models))


def _positions(members: Any, total: int) -> Tensor:
    members = members.tolist() if hasattr(members, "tolist") else members
    if type(members) is int and 1 <= members <= total:
        return evenly_spaced(members, total)
    is_list = isinstance(members, Sequence) and len(members) > 0
    if is_list and all(isinstance(i, Integral) and 0 <= int(i) < total for i in members):
        return torch.tensor([int(i) for i in members])
    raise GPNutsError(
        f"There are {total} draws, so members must be a count from 1 to {total} or a list of "
        f"positions from 0 to {total - 1}, but it is {members!r}."
    )
