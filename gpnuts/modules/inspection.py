"""Questions about the parts of a GPyTorch or BoTorch model."""

from collections.abc import Sequence
from typing import Any

import torch
from botorch.models.fully_bayesian import AbstractFullyBayesianSingleTaskGP
from botorch.models.fully_bayesian_multitask import SaasFullyBayesianMultiTaskGP
from botorch.models.model import ModelList
from botorch.models.multitask import MultiTaskGP
from botorch.models.transforms.input import InputTransform
from gpytorch import Module as GPyTorchModule
from gpytorch.likelihoods import HadamardGaussianLikelihood, _MultitaskGaussianLikelihoodBase
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.models import IndependentModelList
from gpytorch.utils.grid import ScaleToBounds
from torch import Tensor, nn

from gpnuts.errors import GPNutsError


def children_of(model: Any) -> list[Any]:
    """Return the distinct models in a list of models, or else the model itself."""
    if not isinstance(model, IndependentModelList | ModelList):
        return [model]
    found = (child for entry in model.models for child in children_of(entry))
    return list({id(child): child for child in found}.values())


def is_botorch_bayesian(model: Any) -> bool:
    """Return whether the model is of a class that `fit_fully_bayesian_model_nuts` takes."""
    return isinstance(model, AbstractFullyBayesianSingleTaskGP | SaasFullyBayesianMultiTaskGP)


def event_rank_of(model: Any) -> int:
    """Return 2 if the model's likelihood takes `n x tasks` values at once, else 1."""
    return 2 if isinstance(model.likelihood, _MultitaskGaussianLikelihoodBase) else 1


def event_shape(model: Any) -> torch.Size:
    """Return the part of the targets' shape that one Gaussian covers: `[n]` or `[n, tasks]`."""
    return model.train_targets.shape[-event_rank_of(model) :]


def fixed_noise_of(likelihood: nn.Module) -> FixedGaussianNoise | None:
    """Return the module that holds a likelihood's known noise variances, if it has one."""
    module = getattr(likelihood, "noise_covar", None)
    return module if isinstance(module, FixedGaussianNoise) else None


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters and buffers, under every path that leads to them."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return buffers | dict(model.named_parameters(remove_duplicate=False))


def owner_of(model: nn.Module, path: str) -> tuple[Any, str]:
    """Return the module that a dotted path leads to, and the attribute's name there."""
    prefix, _, name = path.rpartition(".")
    return model.get_submodule(prefix), name


def learned_buffers(model: Any) -> set[str]:
    """Return the paths of the buffers that a pass in train mode sets from the data."""
    return {
        path
        for prefix, module in model.named_modules()
        if isinstance(module, ScaleToBounds) or getattr(module, "learn_coefficients", False)
        for path, buffer in module.named_buffers(prefix)
        if buffer.is_floating_point()
    }


def train_as_in_a_fit(model: Any) -> Any:
    """Put a model in train mode, but for plain `torch.nn` layers such as dropout."""
    for module in model.train().modules():
        if not isinstance(module, GPyTorchModule | InputTransform | ScaleToBounds):
            module.training = False
    return model


def skip_task_checks(model: Any) -> None:
    """Keep a private copy from reading its task column into Python on every call."""
    if isinstance(model, MultiTaskGP):
        model._validate_task_values = False


def check_tasks(model: Any, X: Tensor) -> None:
    """Make the check that `skip_task_checks` leaves out."""
    if isinstance(model, MultiTaskGP):
        model._map_tasks(X[..., model._task_feature])


def noise_inputs(model: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return those arguments of the model's `forward` that its likelihood takes.

    That is all of them, except that a noise for each task reads the tasks from its first.
    """
    likelihood = model.likelihood
    if not isinstance(likelihood, HadamardGaussianLikelihood) or len(inputs) == 1:
        return inputs
    return [inputs[task_input(model)]]


def task_input(model: Any) -> int:
    """Return which training input holds the tasks of a `HadamardGaussianLikelihood`."""
    column, found = model.likelihood.task_feature_index, {}
    for place, x in enumerate(model.train_inputs):
        if x.shape[-1] == 1 or (column is not None and -x.shape[-1] <= column < x.shape[-1]):
            tasks = x[..., column if x.shape[-1] > 1 else 0]
            if ((tasks == tasks.long()) & (tasks >= 0)).all():
                found[place] = (
                    not x.is_floating_point(),
                    bool((tasks < model.likelihood.num_tasks).all()),
                )
    best = [place for place, evidence in found.items() if evidence == max(found.values())]
    if len(best) != 1:
        raise GPNutsError(
            f"The model has a noise for each task, but {len(best) or 'none'} of its inputs could "
            "hold the tasks. Pass them to forward as one column of dtype torch.long, or give the "
            "likelihood their task_feature_index."
        )
    return best[0]


def training_noise_inputs(model: Any) -> Sequence[Tensor]:
    """Return the training inputs as the likelihood sees them in BoTorch's MAP fit: transformed."""
    transform = getattr(model, "transform_inputs", lambda x: x)
    return [transform(x) for x in noise_inputs(model, model.train_inputs)]
