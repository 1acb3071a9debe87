"""Puts members into a model's own modules, and takes them out again."""

from collections.abc import Mapping
from typing import Any

import torch
from botorch.models.likelihoods.sparse_outlier_noise import SparseOutlierNoise
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from gpnuts.ensemble.derived import with_derived
from gpnuts.ensemble.exact import StackedExactGP
from gpnuts.ensemble.layout import NO_SINGLE_DATA_SET, Layout, one_data_set, unfitted_layout
from gpnuts.ensemble.looped import loop_parts
from gpnuts.ensemble.payload import Saved, mismatch
from gpnuts.ensemble.single import OWN_ATTRIBUTES, caches_in_training, refresh, take_member
from gpnuts.ensemble.stacking import (
    adjustments_of,
    keep_edits,
    layout_of,
    member_values,
    mix_in,
    original_of,
    original_values,
    stack_members,
    unstack_members,
)
from gpnuts.ensemble.state import load_shared
from gpnuts.errors import GPNutsError
from gpnuts.hyperposterior import Hyperposterior, at_positions
from gpnuts.modules.handover import Adjustments, adjust
from gpnuts.modules.inspection import fixed_noise_of, named_tensors, noise_inputs, owner_of
from gpnuts.modules.latent.kinds import is_latent
from gpnuts.modules.latent.rows import as_rows, hold_rows, holds_rows, release_rows, rows_of


def install(
    model: Any,
    mixin: type,
    positions: Tensor,
    hyperposterior: Hyperposterior,
    buffers: Mapping[str, Tensor],
    adjustments: Adjustments,
    data: Any,
) -> None:
    """Make a model the ensemble of the draws at `positions`, with `mixin` first in its bases."""
    given_noise = one_given_noise(model)
    reset_with_data(model, data)
    for path, buffer in buffers.items():
        owner, name = owner_of(model, path)
        if name in owner._parameters:  # Its memory may be that of the user's data, so it stays.
            owner._parameters[name].data = buffer.to(owner._parameters[name])
        else:
            owner.register_buffer(name, buffer)
    replaced = adjust(model, adjustments)
    values = with_derived(model, at_positions(hyperposterior.raw_draws, positions))
    become(model, mixin, values, replaced, hyperposterior.with_members(positions), given_noise)


def select(model: Any, mixin: type, positions: Tensor) -> None:
    """Choose other members. A sampled parameter that the user has set to one value keeps it."""
    hyperposterior, added_rows = model.hyperposterior, model._added_rows
    given_noise = one_given_noise(model)
    values = at_positions(hyperposterior.raw_draws, positions)
    for path, current in member_values(named_tensors(model), original_values(model)).items():
        if path in values and (current == current[0]).all():
            drawn = hyperposterior.raw_draws[path].float()
            if not torch.isin(current[0].float().cpu(), drawn.cpu()).any():
                values[path] = current[0].detach().expand_as(values[path])
    adjustments = adjustments_of(model)
    reset_with_data(model)
    replaced = adjust(model, adjustments)
    hyperposterior = hyperposterior.with_members(positions)
    become(
        model, mixin, with_derived(model, values), replaced, hyperposterior, given_noise, added_rows
    )


def restore(model: Any, mixin: type, saved: Saved) -> None:
    """Make a model the ensemble that was saved. It keeps its own data."""
    originals = saved.payload["unfitted"]
    size = len(next(iter(saved.hyperposterior.members.values())))
    for path, original in originals.items():
        if path not in saved.tensors or saved.tensors[path].numel() != size * original.numel():
            raise mismatch(f"it lacks {path} for its {size} members")
    given_noise = one_given_noise(model)
    if is_latent(model) and not holds_rows(model) and "rows" in saved.payload:
        reset(model)
        hold_rows(model, as_rows(model, *saved.payload["rows"]))
    else:
        reset_with_data(model)
    saved.check_modules(model)
    try:
        replaced = adjust(model, saved.payload.get("adjusted", {}))
    except AttributeError as error:
        raise mismatch(str(error)) from error
    load_shared(model, saved.tensors | originals)
    values = member_values(saved.tensors, originals)
    become(model, mixin, values, replaced, saved.hyperposterior, given_noise)
    model.hyperposterior = saved.hyperposterior_for(model)


def become(
    model: Any,
    mixin: type,
    values: Mapping[str, Tensor],
    replaced: Mapping[str, Any],
    hyperposterior: Any,
    given_noise: Tensor | None = None,
    added_rows: tuple = (),
) -> None:
    """Make an unfitted model the ensemble of `values`, and leave it in eval mode."""
    layout = unfitted_layout(model, len(next(iter(values.values()))))
    model._was_training = model.training
    if any(isinstance(module, SparseOutlierNoise) for module in model.modules()) and not added_rows:
        refresh(model)  # It has to see the training rows to tell others from them.
    model.train()  # puts the untransformed inputs back
    stack_members(model, values, layout, replaced)
    mix_in(model, mixin, *([] if is_latent(model) else [StackedExactGP]))
    loop_parts(model)
    model.hyperposterior, model.prediction_strategy = hyperposterior, None
    model._given_noise, model._added_rows = given_noise, added_rows
    if model.train_targets is not None and not is_latent(model):
        model.train_targets = layout.expand(model.train_targets, layout.event_rank)
    if (fixed := fixed_noise_of(model.likelihood)) is not None:
        fixed.noise = layout.expand(fixed.noise, 1)
    model.eval()


def reset(model: Any) -> None:
    """Give a model its own class, shapes and values back."""
    if original_of(model) is None:
        keep_edits(model, ())  # It may have borrowed a fitted model's kernel.
        unstack_members(model)
        return
    layout = layout_of(model)
    model.train()
    if model.train_inputs is not None:
        model.train_inputs = tuple(_shared(x, layout, 2) for x in model.train_inputs)
    if model.train_targets is not None and not is_latent(model):
        model.train_targets = _shared(model.train_targets, layout, layout.event_rank)
    if (fixed := fixed_noise_of(model.likelihood)) is not None:
        fixed.noise = _shared(fixed.noise, layout, 1)
    keep_edits(model, model.hyperposterior.raw_draws)
    was_training = model._was_training
    for name in OWN_ATTRIBUTES:
        vars(model).pop(name, None)
    unstack_members(model)
    release_rows(model)
    model.train(was_training)


def reset_with_data(model: Any, data: Any = None) -> None:
    """As `reset`, but leave a latent GP holding its data, or new `data`, as an exact one does."""
    rows = rows_of(model, data) if is_latent(model) else None
    reset(model)
    if rows is not None:
        hold_rows(model, rows)


def one_given_noise(model: Any) -> Tensor | None:
    """Return the noise that conditioning has given to a model's rows, which all members share."""
    given = getattr(model, "_given_noise", None)
    return given if given is None else _shared(given, layout_of(model), 1)


def member_model(ensemble: Any, member: int) -> Any:
    """Return one member as an ordinary model in eval mode. Its data keep their autograd graph."""
    layout, model = layout_of(ensemble), take_member(ensemble, member)
    if caches_in_training(ensemble):
        refresh(model)
    model.train(False)
    if ensemble._added_rows and ensemble._has_transformed_inputs:
        rows = layout.pick(ensemble.train_inputs[0], member, 2).clone()
        model.train_inputs = (rows, *model.train_inputs[1:])
    if ensemble._given_noise is not None:
        _fix_noise(model, layout.pick(ensemble._given_noise, member, 1))
    return model


def _fix_noise(model: Any, given: Tensor) -> None:
    """An ordinary model cannot mix known and inferred noise, so give it all as known."""
    inputs = noise_inputs(model, model.train_inputs)
    prior = model.forward(*model.train_inputs)
    inferred = model.likelihood(prior, *inputs).variance - prior.variance
    model.likelihood = FixedNoiseGaussianLikelihood(
        given.where(~given.isnan(), inferred.detach())
    ).eval()


def _shared(data: Tensor, layout: Layout, trailing: int) -> Tensor:
    if data.dim() > -layout.dim(trailing):
        raise GPNutsError(NO_SINGLE_DATA_SET)
    return one_data_set(data, len(layout.batch) + trailing)
