"""Keeps a change to one fitted model from reaching another that shares modules with it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import Module

from gpnuts.ensemble.observed import keep_observations
from gpnuts.ensemble.stacking import Original, original_of
from gpnuts.modules.copying import Copier, restored_on_failure
from gpnuts.modules.inspection import children_of


@contextmanager
def changing(model: Module) -> Iterator[None]:
    """Wrap a change to the members of a model, or of a list. A failure undoes it.

    The model first gets its own copy of each module that a fitted model outside it holds too.
    """
    with restored_on_failure([model]), torch.inference_mode(False):
        inside, left = _records(model), list[Original]()
        copier = Copier(model, lambda tensor: tensor.detach().clone())
        for parent in list(model.modules()):
            if not _is_borrowed(parent, inside):
                for name, child in parent._modules.items():
                    if child is not None and _is_borrowed(child, inside):
                        left += filter(None, map(original_of, child.modules()))
                        parent._modules[name] = copier.copy(child)
        yield
    for original in left:
        original.owners = [owner for owner in original.owners if owner not in inside]
    for original in filter(None, map(original_of, model.modules())):
        original.owners = []
    for child in children_of(model):
        take_ownership(child)
        keep_observations(child)


def take_ownership(model: Module) -> None:
    """Note in each module of a fitted model that this model holds it."""
    if (owner := original_of(model)) is not None:
        for original in filter(None, map(original_of, model.modules())):
            if owner not in original.owners:
                original.owners.append(owner)


def _records(model: Module) -> list[Original | None]:
    return [original_of(child) for child in children_of(model)]


def _is_borrowed(module: Module, inside: list[Original | None]) -> bool:
    original = original_of(module)
    return original is not None and any(owner not in inside for owner in original.owners)
