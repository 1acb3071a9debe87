"""Load a saved ensemble into a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from botorch.models.model import Model, ModelList
from gpytorch.kernels import RFFKernel
from gpytorch.models import IndependentModelList
from torch import Tensor
from torch.nn import Module

from gpnuts.ensemble.check import quietly
from gpnuts.ensemble.conversion import install, unfit, unfitted_layout
from gpnuts.ensemble.lists import update_list_class
from gpnuts.ensemble.loaded import is_botorch_bayesian, restore, with_metadata
from gpnuts.ensemble.payload import EXTRA_KEYS, VERSION_KEY, holds_saved_data, read_payload
from gpnuts.ensemble.stacking import fixed_noise_of, member_values
from gpnuts.errors import GPNutsError
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.copying import ModuleT, restored_on_failure


def load_state_dict(model: ModuleT, state_dict: Mapping[str, Tensor]) -> ModuleT:
    """Restore a saved ensemble, in place, into a model that was built the same way.

    The model keeps its own training data, and takes the saved transforms with the members. If the
    data are not those of the fit, `model.hyperposterior.stale` is true. A failure changes nothing.

    Args:
        model: A model, fitted or not, or a list of models.
        state_dict: What `state_dict()` returned for the fitted model.
    """
    if not isinstance(state_dict, Mapping) or not is_ensemble_state(state_dict):
        raise GPNutsError(
            "This is not the state_dict() of a model that gpnuts has fitted. To load an ordinary "
            "model's state, call gpnuts.unfit(model) and then model.load_state_dict(state)."
        )
    with restored_on_failure([model]):
        _load(model, with_metadata(state_dict))
        update_list_class(model)
    return model


def is_ensemble_state(state_dict: Mapping[str, Any]) -> bool:
    """Return whether a state was saved from an ensemble, or from a list that holds one."""
    return any(key.endswith(VERSION_KEY) for key in with_metadata(state_dict))


def _load(model: Any, state: Mapping[str, Tensor]) -> None:
    if isinstance(model, IndependentModelList | ModelList):
        saved = {key.split(".")[1] for key in state if key.startswith("models.")}
        if len(saved) != len(model.models):
            raise _mismatch(f"it holds a list of {len(saved)} models, not {len(model.models)}")
        for index, child in enumerate(model.models):
            prefix = f"models.{index}."
            _load(child, {k[len(prefix) :]: v for k, v in state.items() if k.startswith(prefix)})
    elif VERSION_KEY in state:
        _load_ensemble(model, state)
    elif is_ensemble_state(state):
        raise _mismatch("it was saved from a list of models or from a module that holds a model")
    else:
        _load_shared(unfit(model), state)


def _load_ensemble(model: Any, state: Mapping[str, Tensor]) -> None:
    payload = read_payload(state)
    hyperposterior = Hyperposterior.from_state(payload["hyperposterior"])
    originals = payload["unfitted"]
    size = len(next(iter(hyperposterior.members.values())))
    for path, original in originals.items():
        if path not in state or state[path].numel() != size * original.numel():
            raise _mismatch(f"it lacks {path} for its {size} members")
    shared = {key: value for key, value in state.items() if key not in EXTRA_KEYS} | originals
    unfit(model)
    if is_botorch_bayesian(model):
        restore(model, shared, hyperposterior)
    else:
        _load_shared(model, shared)
        install(model, member_values(state, originals), hyperposterior)
    if not holds_saved_data(model, payload):
        model.hyperposterior = replace(hyperposterior, stale=True)


def _load_shared(model: Any, state: Mapping[str, Tensor]) -> None:
    """Load an unfitted model's state, and keep its targets right under the saved transform."""
    was_training = model.training
    model.train()
    for path, module in model.named_modules(prefix="model"):
        key = f"{path}.randn_weights".removeprefix("model.")
        if isinstance(module, RFFKernel) and key in state:  # drawn on first use, so not there yet
            module.register_buffer("randn_weights", state[key].to(module.lengthscale, copy=True))
    transform: Any = getattr(model, "outcome_transform", None) if isinstance(model, Model) else None
    own = transform.state_dict(prefix="outcome_transform.") if transform is not None else {}
    changes = any(key in state and not torch.equal(state[key].to(v), v) for key, v in own.items())
    try:
        with quietly():
            if changes:
                X, (Y, Yvar) = model.train_inputs[0], _targets_and_noise(model)
                Y, Yvar = transform.eval().untransform(Y, Yvar, X=X)
            Module.load_state_dict(model, state)
            if changes:
                _set_targets_and_noise(model, *transform(Y, Yvar, X=X))
    except RuntimeError as error:
        raise _mismatch(" ".join(str(error).split())) from error
    model.train(was_training)


def _targets_and_noise(model: Any) -> tuple[Tensor, Tensor | None]:
    layout, fixed = unfitted_layout(model, 1), fixed_noise_of(model.likelihood)
    noise = None if fixed is None else layout.as_outcomes(fixed.noise)
    return layout.as_outcomes(model.train_targets), noise


def _set_targets_and_noise(model: Any, Y: Tensor, Yvar: Tensor | None) -> None:
    layout, fixed = unfitted_layout(model, 1), fixed_noise_of(model.likelihood)
    model.train_targets = layout.as_targets(Y)
    if fixed is not None and Yvar is not None:
        fixed.noise = layout.as_targets(Yvar)


def _mismatch(reason: str) -> GPNutsError:
    return GPNutsError(
        f"The saved state does not fit this model: {reason}. Build the model with the class and "
        "the arguments of the one that was saved."
    )
