"""Refusals of models and data that cannot be fitted, made before anything large is allocated."""

from typing import Any

import gpytorch
import torch
from botorch.models import HigherOrderGP
from botorch.models.deterministic import DeterministicModel
from botorch.models.latent_kronecker_gp import LatentKroneckerGP
from gpytorch.likelihoods import (
    GaussianLikelihoodWithMissingObs,
    HadamardGaussianLikelihood,
    _GaussianLikelihoodBase,
)
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.models import ApproximateGP, ExactGP
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.modules.inspection import children_of, event_shape, task_input
from gpnuts.runtime.limits import free_memory

MAX_OBSERVATIONS = 10_000
"""The most rows, times tasks where they are observed together, of one Gaussian."""

# Dense matrices that plain torch holds at once for a value and gradient with a simple kernel.
_MATRICES = 12


def exact_gps(model: Any) -> list[ExactGP]:
    """Return the GPs to fit. A list may hold deterministic models too, which need no fit."""
    children = children_of(model)
    gps = [x for x in children if x is model or not isinstance(x, DeterministicModel)]
    if not gps:
        raise GPNutsError("The list of models is empty of GPs, so there is nothing to sample.")
    for gp in gps:
        _check_kind(gp)
    return gps


def _check_kind(model: Any) -> None:
    name = type(model).__name__
    if isinstance(model, gpytorch.mlls.MarginalLogLikelihood):
        raise GPNutsError(f"Pass the model itself and not its {name}: use mll.model.")
    if isinstance(model, ApproximateGP) or isinstance(getattr(model, "model", None), ApproximateGP):
        raise GPNutsError(
            f"{name} is a variational GP, which has no exact marginal likelihood. Use an exact "
            "GP with a Gaussian likelihood, such as SingleTaskGP."
        )
    if not isinstance(model, ExactGP):
        raise GPNutsError(
            f"{name} is not an exact GP. Pass an instance of gpytorch.models.ExactGP, such as "
            "SingleTaskGP, or a ModelListGP of them."
        )
    if model.train_inputs is None or not isinstance(model.train_targets, Tensor):
        raise GPNutsError(
            f"{name} has no training data. Call set_train_data(inputs, targets, strict=False); "
            "tensors with no rows give draws from the prior."
        )
    if others := [type(x).__name__ for x in model.train_inputs if not isinstance(x, Tensor)]:
        raise GPNutsError(
            f"The training inputs of {name} are a {others[0]}, and gpnuts needs tensors. Keep such "
            "objects in the kernel, and pass their indices as the inputs."
        )


def check_model(model: ExactGP) -> None:
    """Refuse an unfitted exact GP whose parts or data rule out a fit."""
    name = type(model).__name__
    if getattr(model, "_is_ensemble", False):
        raise GPNutsError(f"{name} is an ensemble already. For a SAAS model, use gpnuts.SaasGP.")
    if isinstance(model, HigherOrderGP | LatentKroneckerGP):
        raise GPNutsError(
            f"The posterior of {name} is not a Gaussian distribution that a mixture can hold. Use "
            "KroneckerMultiTaskGP or MultiTaskGP."
        )
    if not isinstance(model.likelihood, _GaussianLikelihoodBase):
        raise GPNutsError(
            f"{type(model.likelihood).__name__} is not Gaussian, so there is no exact marginal "
            "likelihood. Use GaussianLikelihood or one of its relatives."
        )
    for path, module in model.named_modules():
        kind = type(module)
        if kind.__module__.startswith("gpytorch.kernels.keops") or (
            kind is gpytorch.kernels.MultiDeviceKernel
        ):
            raise GPNutsError(
                f"{path} is {kind.__module__}.{kind.__name__}: KeOps and multi-device kernels "
                "avoid the dense covariance that the fit needs. Use the plain kernel."
            )
    _check_data(model)
    _check_size(model)


def _check_data(model: ExactGP) -> None:
    inputs, targets = model.train_inputs, model.train_targets
    for tensor in inputs:
        _require_finite(tensor, "The training inputs", "Drop or impute those rows.")
    if gpytorch.settings.observation_nan_policy.value() != "ignore" or isinstance(
        model.likelihood, GaussianLikelihoodWithMissingObs
    ):
        targets = targets.where(~targets.isnan(), 0.0)
    fix = 'Drop those rows, or fit inside `with gpytorch.settings.observation_nan_policy("mask")`.'
    _require_finite(targets, "The training targets", fix)
    if isinstance(model.likelihood, HadamardGaussianLikelihood):
        task_input(model)
    if not targets.ndim:
        raise GPNutsError("The training targets are a single number. Give them the shape [n].")
    n = event_shape(model)[0]
    for path, module in model.named_modules():
        if isinstance(module, FixedGaussianNoise):
            _require_finite(module.noise, "The fixed noise variances", "Give each row its own.")
            if path == "likelihood.noise_covar" and module.noise.shape[-1:] != (n,):
                raise GPNutsError(
                    f"The fixed noise has shape {list(module.noise.shape)}, but there are {n} "
                    "targets. Give one variance for each target."
                )
    for path, parameter in model.named_parameters():
        if parameter.isnan().any():
            raise GPNutsError(f"The parameter {path} is NaN. Set it, or build the model again.")


def _require_finite(tensor: Tensor, what: str, fix: str) -> None:
    if not tensor.isfinite().all():
        count = int((~tensor.isfinite()).sum())
        raise GPNutsError(f"{what} hold NaN or infinite values ({count} of them). {fix}")


def _check_size(model: ExactGP) -> None:
    size = event_shape(model).numel()
    if size > MAX_OBSERVATIONS:
        raise GPNutsError(
            f"The model has {size:,} observations, and the limit is {MAX_OBSERVATIONS:,}: each "
            "gradient factorises their dense covariance. Fit a subset of the rows."
        )
    needed = _MATRICES * torch.float64.itemsize * size * model.train_targets.numel()
    if needed > (free := free_memory()):
        raise GPNutsError(
            f"Targets of shape {list(model.train_targets.shape)} need about {needed / 1e9:.1f} GB "
            f"of memory, and {free / 1e9:.1f} GB are free. Fit fewer rows or outputs at a time."
        )
