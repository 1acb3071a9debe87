"""One member as an ordinary module: the user's own classes, unbatched, with its values."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gpnuts.ensemble.stacking import layout_of, original_of, record_of, unstack_members
from gpnuts.modules.copying import in_double, private_copy
from gpnuts.modules.dense import keeping_structure, make_kernels_dense
from gpnuts.modules.grids import freeze_grids
from gpnuts.modules.inspection import (
    fixed_noise_of,
    skip_task_checks,
    train_as_in_a_fit,
    training_noise_inputs,
)
from gpnuts.modules.latent.kinds import is_latent, prior_of
from gpnuts.modules.latent.whitening import MAX_FULL_ROWS
from gpnuts.modules.low_rank import FEWEST_ROWS, count_features
from gpnuts.modules.numerics import exact_numerics
from gpnuts.predict.mapping import Members
from gpnuts.world import without_validation

# What an ensemble has besides the attributes of the unfitted model.
OWN_ATTRIBUTES = ("hyperposterior", "_added_rows", "_given_noise", "_was_training")
_UNREAD = ("_buffers", "_added_loss_terms", "training")  # Buffers are restored.


def take_member(module: Any, member: int, convert: Callable = torch.clone) -> Any:
    """Return one member of an ensemble or of one of its parts, in train mode.

    Args:
        module: The ensemble, its likelihood or its input transform.
        member: Its position.
        convert: Copies a tensor. By default, data keep their autograd graph.
    """
    layout = layout_of(module)
    copy = private_copy(module, lambda x: convert(x.detach() if isinstance(x, Parameter) else x))
    if hasattr(copy, "train_targets"):
        copy._revert_to_original_inputs()
        if copy.train_inputs is not None:
            copy.train_inputs = tuple(layout.pick(x, member, 2) for x in copy.train_inputs)
        if copy.train_targets is not None and not is_latent(copy):
            copy.train_targets = layout.pick(copy.train_targets, member, layout.event_rank).clone()
        for name in OWN_ATTRIBUTES:
            vars(copy).pop(name, None)
    if (fixed := fixed_noise_of(getattr(copy, "likelihood", copy))) is not None:
        fixed.noise = layout.pick(fixed.noise, member, 1).clone()
    unstack_members(copy, member)
    return copy.train()


def part_members(part: Module, state: Hashable = None) -> Members:
    """Return the members of a likelihood or an input transform, in the mode that it is in now."""
    mode = part.training
    members = _members(part, lambda module: module.train(mode), (mode, state))
    if (fixed := fixed_noise_of(part)) is not None:
        members.values["noise_covar.noise"] = fixed.noise, 1 + len(members.batch)
    return members


def model_members(ensemble: Any, training: bool) -> Members:
    """Return the members of an ensemble, for calls of their `forward` in train or eval mode."""

    def settle(model: Any) -> Any:
        if training:
            return train_as_in_a_fit(model)
        if caches_in_training(ensemble):
            freeze_grids(refresh(model))
        return model.train(False)

    def template() -> Module:
        caches_in_training(ensemble)  # Found out now, so that no recording sees it.
        return _on_fitted_rows(ensemble)

    return replace(_members(ensemble, settle, training), template=template)


def caches_in_training(ensemble: Any) -> bool:
    """Return whether a member needs `refresh` before it predicts."""
    facts = record_of(ensemble).recordings.facts
    if "caches" not in facts:
        facts["caches"] = _training_leaves_traces(_on_fitted_rows(ensemble))
    return facts["caches"]


def features_of(ensemble: Any) -> int | None:
    """Return `count_features` for the members of an exact GP."""
    return (
        count_features(_on_fitted_rows(ensemble))
        if ensemble._num_fitted_rows >= FEWEST_ROWS
        else None
    )


def refresh(model: Any) -> Any:
    """Let an unfitted model recompute what it caches in train mode.

    `OrthogonalAdditiveKernel` is one that does. Buffers, which may be learned, keep their values.
    """
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    for module, kept in buffers:
        module._buffers |= {name: b.clone() for name, b in kept.items() if b is not None}
    training_pass(model)
    for module, kept in buffers:
        module._buffers |= kept
    return model


@torch.no_grad()
def training_pass(model: Any) -> None:
    """Evaluate an unfitted model's marginal on its data in train mode, as a fit does."""
    train_as_in_a_fit(model)
    if model.train_inputs is None or not model.train_inputs[0].shape[-2]:
        return
    if is_latent(model):
        (rows,), model.training = training_noise_inputs(model), False
        prior_of(model, rows[:MAX_FULL_ROWS]).lazy_covariance_matrix.to_dense()
        return
    with keeping_structure(is_low_rank := count_features(model) is not None):
        prior = model.forward(*model.train_inputs)
        covariance = model.likelihood(prior, *training_noise_inputs(model)).lazy_covariance_matrix
        (covariance.diagonal if is_low_rank else covariance.to_dense)()


def _members(root: Module, settle: Callable[[Any], Any], state: Hashable) -> Members:
    """All parameters are values, held ones too, so that setting one by hand outdates nothing."""
    layout, values, seen = layout_of(root), {}, set()
    for prefix, module in root.named_modules():
        stacked = original.tensors if (original := original_of(module)) else {}
        for name in (*module._parameters, *(name for name in module._buffers if name in stacked)):
            if (tensor := getattr(module, name)) is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                shape = stacked.get(name, tensor).shape
                tensor = tensor.reshape(len(tensor), *shape) if name in stacked else tensor
                values[f"{prefix}.{name}".lstrip(".")] = tensor.detach(), len(shape)
    template = partial(take_member, root, 0, in_double)
    recordings = record_of(root).recordings
    return Members(layout.size, layout.batch, values, template, settle, state, recordings)


def _on_fitted_rows(ensemble: Any) -> Any:
    """Return a member in float64, without the rows and the batch that conditioning has added."""
    model, layout = take_member(ensemble, 0, in_double), layout_of(ensemble)
    skip_task_checks(model)
    if ensemble._added_rows and not is_latent(model):
        rows, rank = ensemble._num_fitted_rows, len(layout.batch)

        def fitted(x: Tensor, trailing: int) -> Tensor:
            return x[(0,) * (x.dim() - rank - trailing)].narrow(-trailing, 0, rows)

        model.train_inputs = tuple(fitted(x, 2) for x in model.train_inputs)
        model.train_targets = fitted(model.train_targets, layout.event_rank)
        if (fixed := fixed_noise_of(model.likelihood)) is not None:
            fixed.noise = fitted(fixed.noise, 1)
    return model


def _training_leaves_traces(model: Any) -> bool:
    """Return whether a pass in train mode changes any attribute that a prediction may read."""

    def attributes() -> list[Any]:
        tables = (vars(module) for module in model.modules())
        return [x for table in tables for name, x in table.items() if name not in _UNREAD]

    make_kernels_dense(model)
    train_as_in_a_fit(model)
    before = _leaves(attributes())
    copies = [x.clone() for x in before if isinstance(x, Tensor)]
    with exact_numerics(on_host=False), without_validation:
        refresh(model)
    after = _leaves(attributes())
    if len(after) != len(before) or any(map(operator.is_not, before, after)):
        return True
    return not all(map(_same_numbers, copies, (x for x in after if isinstance(x, Tensor))))


def _leaves(items: Any) -> list[Any]:
    if isinstance(items, dict | list):
        values = items.values() if isinstance(items, dict) else items
        return [leaf for item in values for leaf in _leaves(item)]
    return [items]


def _same_numbers(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
