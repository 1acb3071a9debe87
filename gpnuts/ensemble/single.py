"""Single-draw copies: the user's own modules, unbatched, with one member's values."""

from typing import Any

import torch
from botorch.models.transforms.input import InputTransform
from gpytorch import Module as GPyTorchModule
from gpytorch.utils.grid import ScaleToBounds
from torch import Tensor
from torch.nn import Parameter

from gpnuts.ensemble.stacking import fixed_noise_of, layout_of, unstack_members
from gpnuts.modules.copying import private_copy

# What an ensemble has besides the attributes of the unfitted model.
OWN_ATTRIBUTES = ("hyperposterior", "_loops_forward", "_given_noise", "_was_training")


def member_model(ensemble: Any, member: int) -> Any:
    """Return one member as an ordinary model in eval mode. Its data keep their autograd graph."""
    layout, model = layout_of(ensemble), private_copy(ensemble, _clone_unless_parameter).train()
    if model.train_inputs is not None:
        model.train_inputs = tuple(layout.pick(x, member, 2) for x in model.train_inputs)
    if model.train_targets is not None:
        model.train_targets = layout.pick(model.train_targets, member, layout.event_rank)
    _choose(model, model.likelihood, member)
    for name in OWN_ATTRIBUTES:
        vars(model).pop(name, None)
    return refresh(model) if ensemble._loops_forward else model.train(False)


def member_part(part: Any, member: int) -> Any:
    """Return one member's likelihood or input transform, in the same mode."""
    copy = private_copy(part, _clone_unless_parameter)
    _choose(copy, copy, member)
    return copy.train().train(part.training)


def refresh(model: Any) -> Any:
    """Let an unfitted model recompute what it caches in train mode, and put it in eval mode.

    `OrthogonalAdditiveKernel` is one that does. Buffers, which may be learned, keep their values.
    """
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    for module, kept in buffers:
        module._buffers |= {name: b.clone() for name, b in kept.items() if b is not None}
    training_pass(model)
    for module, kept in buffers:
        module._buffers |= kept
    return model.train(False)


def learned_buffers(model: Any) -> set[str]:
    """Return the paths of the buffers that a training pass sets from the data."""
    return {
        path
        for prefix, module in model.named_modules()
        if isinstance(module, ScaleToBounds) or getattr(module, "learn_coefficients", False)
        for path, buffer in module.named_buffers(prefix)
        if buffer.is_floating_point()
    }


@torch.no_grad()
def training_pass(model: Any) -> None:
    """Evaluate an unfitted model's marginal on its data in train mode, as a fit does."""
    model.train()
    if model.train_inputs is not None and model.train_inputs[0].shape[-2] > 0:
        keep_layers_in_eval(model)
        prior = model.forward(*model.train_inputs)
        model.likelihood(prior, *likelihood_inputs(model)).lazy_covariance_matrix.to_dense()


def keep_layers_in_eval(model: Any) -> None:
    """Take plain `torch.nn` layers, such as dropout, out of train mode."""
    for module in model.modules():
        if not isinstance(module, GPyTorchModule | InputTransform | ScaleToBounds):
            module.training = False


def likelihood_inputs(model: Any) -> list[Tensor]:
    """Return the training inputs as the likelihood sees them in BoTorch's MAP fit: transformed."""
    return list(map(getattr(model, "transform_inputs", lambda x: x), model.train_inputs))


def _choose(root: Any, likelihood: Any, member: int) -> None:
    if (fixed := fixed_noise_of(likelihood)) is not None:
        fixed.noise = layout_of(root).pick(fixed.noise, member, 1)
    unstack_members(root, member)


def _clone_unless_parameter(tensor: Tensor) -> Tensor:
    # The stacked parameters are replaced at once, and nothing writes to the held ones.
    return tensor.detach() if isinstance(tensor, Parameter) else tensor.clone()
