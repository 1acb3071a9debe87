"""Loads the entries of a state that all members share."""

from collections.abc import Mapping
from typing import Any

import torch
from botorch.models.model import Model
from gpytorch.kernels import RFFKernel
from torch import Tensor
from torch.nn import Module

from gpnuts.ensemble.layout import unfitted_layout
from gpnuts.ensemble.payload import mismatch
from gpnuts.modules.inspection import fixed_noise_of


def load_shared(model: Any, state: Mapping[str, Tensor]) -> None:
    """Load an unfitted model's state, and keep its targets right under the saved transform."""
    was_training = model.training
    model.train()
    for path, module in model.named_modules(prefix="model"):
        key = f"{path}.randn_weights".removeprefix("model.")
        if isinstance(module, RFFKernel) and key in state:  # drawn on first use, so not there yet
            module.register_buffer("randn_weights", state[key].to(module.lengthscale, copy=True))
    for parameter in model.parameters():  # Inducing points may be a slice of the training inputs.
        parameter.data = parameter.data.clone()
    transform: Any = getattr(model, "outcome_transform", None) if isinstance(model, Model) else None
    own = transform.state_dict(prefix="outcome_transform.") if transform is not None else {}
    changes = any(key in state and not torch.equal(state[key].to(v), v) for key, v in own.items())
    try:
        with torch.no_grad():
            if changes:
                X, (Y, Yvar) = model.train_inputs[0], _targets_and_noise(model)
                Y, Yvar = transform.eval().untransform(Y, Yvar, X=X)
            Module.load_state_dict(model, state)
            if changes:
                _set_targets_and_noise(model, *transform(Y, Yvar, X=X))
    except RuntimeError as error:
        raise mismatch(" ".join(str(error).split())) from error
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
