"""Turn a model, or each in a list, into an ensemble in place, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from botorch.models.model import ModelList
from gpytorch.models import IndependentModelList
from torch import Tensor, nn

from gpnuts.ensemble import membership
from gpnuts.ensemble.derived import with_derived
from gpnuts.ensemble.fitted import Fitted
from gpnuts.ensemble.latent_model import LatentEnsemble
from gpnuts.ensemble.lists import update_list_class
from gpnuts.ensemble.loaded import Loaded
from gpnuts.ensemble.model import Ensemble
from gpnuts.ensemble.ownership import changing
from gpnuts.ensemble.payload import (
    is_ensemble_state,
    mismatch,
    read_saved,
    require_ensemble_state,
    with_metadata,
)
from gpnuts.ensemble.stacking import original_of
from gpnuts.ensemble.state import load_shared
from gpnuts.errors import warn
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.copying import ModuleT, host_copy, in_double
from gpnuts.modules.handover import Adjustments, Source
from gpnuts.modules.inspection import children_of, is_botorch_bayesian
from gpnuts.modules.latent.kinds import is_latent
from gpnuts.modules.latent.rows import Rows, hold_rows


def sources_of(gps: Sequence[Any], data: Any = None) -> list[Source]:
    """Return what a fit needs of these GPs, fitted or not, which stay as they are.

    Args:
        gps: Exact or latent.
        data: `(X, Y)` for the one variational GP among them.
    """
    sources = []
    # Copied together, so that they still share what they shared.
    copies: Any = host_copy(nn.ModuleList(gps))[0] if len(gps) > 1 else host_copy(gps[0])[:1]
    for gp, copy in zip(gps, copies, strict=True):
        given_noise = membership.one_given_noise(copy)
        if is_latent(gp):
            membership.reset_with_data(copy, data)
            hold_rows(copy, Rows(*map(in_double, (*copy.train_inputs, copy.train_targets))))
            tensors = (*gp.parameters(),)
        else:
            _kind(copy)._reset(copy)
            tensors = (*gp.train_inputs, gp.train_targets, torch.empty(0))
        dtype = next(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        earlier = getattr(gp, "hyperposterior", None)
        sources.append(Source(copy, _aliases(gp), dtype, tensors[0].device, given_noise, earlier))
    return sources


def install(
    model: Any,
    positions: Tensor,
    hyperposterior: Hyperposterior,
    buffers: Mapping[str, Tensor],
    adjustments: Adjustments,
    data: Any,
) -> None:
    """Make a GP the ensemble of a fit's draws at `positions`. Call it inside `changing`."""
    _kind(model)._install(model, positions, hyperposterior, buffers, adjustments, data)


def convert(model: ModuleT, raw_members: Mapping[str, Tensor], hyperposterior: Any) -> ModuleT:
    """Load any members into a GP, fitted or not, and leave it in eval mode.

    Args:
        model: It changes in place. A failure changes nothing.
        raw_members: `{path in the unfitted model's named_parameters(): [member, *shape]}`, raw
            values. The other parameters are held.
        hyperposterior: Becomes `model.hyperposterior`.
    """
    with changing(model):
        membership.reset_with_data(model)
        membership.become(model, _kind(model), with_derived(model, raw_members), {}, hyperposterior)
    return model


def is_ensemble(model: Any) -> bool:
    """Return whether this very model's own modules hold members. A list's never do."""
    return isinstance(model, Ensemble)


def unfit(model: ModuleT) -> ModuleT:
    """Give a fitted model, or each in a list, its original class, shapes and values back.

    The model keeps its current data, and what you have set of its held parameters. An unfitted
    model is left as it is.
    """
    with changing(model):
        for child in children_of(model):
            if getattr(child, "_given_noise", None) is not None:
                warn(
                    "An unfitted model infers the noise of all its rows, so the noise that "
                    "condition_on_observations was given is dropped. To keep it, refit this model."
                )
            if isinstance(child, Fitted) or not is_botorch_bayesian(child):
                _kind(child)._reset(child)
        update_list_class(model)
    return model


def load_state_dict(model: ModuleT, state_dict: Mapping[str, Tensor]) -> ModuleT:
    """Restore a saved ensemble, in place, into a model that was built the same way.

    The model keeps its own training data, and takes the saved transforms with the members. If the
    data are not those of the fit, `model.hyperposterior.stale` is true. A failure changes nothing.

    Args:
        model: A model, fitted or not, or a list of models.
        state_dict: What `state_dict()` returned for the fitted model.
    """
    require_ensemble_state(state_dict)
    with changing(model):
        _load(model, with_metadata(state_dict))
        update_list_class(model)
    return model


def _load(model: Any, state: Mapping[str, Tensor]) -> None:
    if isinstance(model, IndependentModelList | ModelList):
        saved = {int(key.split(".")[1]) for key in state if key.startswith("models.")}
        # A deterministic model may have no entries at all.
        if saved - {*range(len(model.models))} or any(
            k not in saved and child.state_dict() for k, child in enumerate(model.models)
        ):
            raise mismatch(f"it holds a list of {len(saved)} models, not {len(model.models)}")
        for index, child in enumerate(model.models):
            prefix = f"models.{index}."
            _load(child, {k[len(prefix) :]: v for k, v in state.items() if k.startswith(prefix)})
    elif is_ensemble_state(state):
        _kind(model)._restore(model, read_saved(state))
    else:
        if isinstance(model, Fitted) or not is_botorch_bayesian(model):
            _kind(model)._reset(model)
        load_shared(model, state)


def _kind(model: Any) -> type[Fitted]:
    if is_latent(model):
        return LatentEnsemble
    return Loaded if is_botorch_bayesian(model) else Ensemble


def _aliases(model: nn.Module) -> dict[Tensor, str]:
    """Return the path of each parameter that a closure may have captured, before a fit or after."""
    paths: dict[Tensor, str] = {parameter: path for path, parameter in model.named_parameters()}
    for prefix, module in model.named_modules():
        for name, tensor in original.tensors.items() if (original := original_of(module)) else ():
            paths.setdefault(tensor, f"{prefix}.{name}".lstrip("."))
    return paths
