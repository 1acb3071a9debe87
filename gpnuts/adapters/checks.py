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
    Likelihood,
    SoftmaxLikelihood,
    _GaussianLikelihoodBase,
)
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.models import ApproximateGP, ExactGP
from gpytorch.models.deep_gps import DeepGP, DeepGPLayer
from gpytorch.models.gplvm import BayesianGPLVM
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.modules.inspection import children_of, event_rank_of, event_shape, task_input
from gpnuts.modules.latent.kinds import is_latent, strategy_of, variational_gp
from gpnuts.modules.latent.rows import check_comparisons
from gpnuts.modules.low_rank import count_features
from gpnuts.runtime.limits import free_memory

MAX_OBSERVATIONS = 10_000
"""The most rows, times tasks where they are observed together, of one Gaussian."""

MAX_COMPARED = 2_000
"""The most distinct points of a preference model, which has no inducing points."""

# They change the prior, or keep a part of their inducing points elsewhere.
_OTHER_PRIORS = (
    gpytorch.variational.AdditiveGridInterpolationVariationalStrategy,
    gpytorch.variational.OrthogonallyDecoupledVariationalStrategy,
)
_NODES = 100  # About as many as the quadrature has for each observation.

# Dense matrices that plain torch holds at once for a value and gradient with a simple kernel.
_MATRICES = 12


def gps_to_fit(model: Any, data: Any = None) -> list[Any]:
    """Return the GPs to fit. A list may hold deterministic models too, which need no fit."""
    children = children_of(model)
    gps = [x for x in children if x is model or not isinstance(x, DeterministicModel)]
    if not gps:
        raise GPNutsError("The list of models is empty of GPs, so there is nothing to sample.")
    for gp in gps:
        _check_kind(gp)
    if data is not None and variational_gp(model) is None:
        raise GPNutsError(
            f"data is for one variational GP, and this is a {type(model).__name__}. Leave it out "
            "for a model that holds its own data, and fit any other model of a list by itself."
        )
    return gps


def _check_kind(model: Any) -> None:
    name = type(model).__name__
    if isinstance(model, gpytorch.mlls.MarginalLogLikelihood):
        raise GPNutsError(f"Pass the model itself and not its {name}: use mll.model.")
    if isinstance(model, DeepGP | DeepGPLayer | BayesianGPLVM):
        raise GPNutsError(
            f"{name} is a deep GP or a GPLVM, whose inputs are latent too, so its members would "
            "not be Gaussian. Use one layer with a network inside its kernel, or gpnuts.ppl."
        )
    if is_latent(model):
        _check_latent_kind(model)
        return
    if not isinstance(model, ExactGP):
        raise GPNutsError(
            f"{name} is not a GP that gpnuts fits. Pass an ExactGP such as SingleTaskGP, an "
            "ApproximateGP, a SingleTaskVariationalGP, a PairwiseGP, or a ModelListGP of them."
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


def _check_latent_kind(model: Any) -> None:
    name, likelihood = type(model).__name__, getattr(model, "likelihood", None)
    if not isinstance(likelihood, Likelihood):
        raise GPNutsError(
            f"{name} has no likelihood. Set one, as in model.likelihood = BernoulliLikelihood()."
        )
    if isinstance(likelihood, SoftmaxLikelihood) or event_rank_of(model) > 1:
        raise GPNutsError(
            f"{type(likelihood).__name__} needs several latent functions, and gpnuts samples one. "
            "Fit a list with a model for each output or class, or an exact GP with a "
            "DirichletClassificationLikelihood."
        )
    if (gp := variational_gp(model)) is None:
        return
    strategy = strategy_of(model)
    points = getattr(strategy, "inducing_points", None)
    if not isinstance(points, Tensor) or points.dim() != 2 or isinstance(strategy, _OTHER_PRIORS):
        raise GPNutsError(
            f"The {type(strategy).__name__} of {name} is not that of one latent function with one "
            "set of inducing points. Use VariationalStrategy, and a model for each output."
        )
    own = next(
        cls
        for cls in type(gp).__mro__
        if "__call__" in vars(cls) and not cls.__module__.startswith("gpnuts.")
    )
    if own is not ApproximateGP:
        raise GPNutsError(
            f"{own.__name__} overrides __call__, and gpnuts reads a variational GP's prior from "
            "forward. Move that code there."
        )


def check_model(model: Any) -> None:
    """Refuse an unfitted GP whose parts or data rule out a fit."""
    name = type(model).__name__
    if getattr(model, "_is_ensemble", False):
        raise GPNutsError(f"{name} is an ensemble already. For a SAAS model, use gpnuts.SaasGP.")
    if isinstance(model, HigherOrderGP | LatentKroneckerGP):
        raise GPNutsError(
            f"The posterior of {name} is not a Gaussian distribution that a mixture can hold. Use "
            "KroneckerMultiTaskGP or MultiTaskGP."
        )
    if not is_latent(model) and not isinstance(model.likelihood, _GaussianLikelihoodBase):
        raise GPNutsError(
            f"{type(model.likelihood).__name__} is not Gaussian, so there is no exact marginal "
            "likelihood. Give it to a SingleTaskVariationalGP or an ApproximateGP."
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
    for tensor in model.train_inputs:
        _require_finite(tensor, "The training inputs", "Drop or impute those rows.")
    for path, parameter in model.named_parameters():
        if parameter.isnan().any():
            raise GPNutsError(f"The parameter {path} is NaN. Set it, or build the model again.")
    if is_latent(model):
        _check_latent_data(model)
    else:
        _check_data(model)
        _check_size(model)


def _check_latent_data(model: Any) -> None:
    (inputs,), targets = model.train_inputs, model.train_targets
    if not len(targets):
        raise GPNutsError(f"{type(model).__name__} has no observations. Give it at least one.")
    _require_finite(targets, "The training targets", "Drop those rows.")
    if (strategy := strategy_of(model)) is not None:
        _require_memory(len(targets), max(len(strategy.inducing_points), _NODES), targets)
        return
    check_comparisons(targets, inputs.shape[-2])
    if (count := len(inputs.unique(dim=0))) > MAX_COMPARED:
        raise GPNutsError(
            f"The model compares {count:,} points, and the limit is {MAX_COMPARED:,}: the sampler "
            "has a coordinate for each. Fit a subset of the comparisons."
        )
    _require_memory(count + len(targets), max(count, _NODES), targets)


def _check_data(model: ExactGP) -> None:
    targets = model.train_targets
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


def _require_finite(tensor: Tensor, what: str, fix: str) -> None:
    if not tensor.isfinite().all():
        count = int((~tensor.isfinite()).sum())
        raise GPNutsError(f"{what} hold NaN or infinite values ({count} of them). {fix}")


def _check_size(model: ExactGP) -> None:
    size, features = event_shape(model).numel(), count_features(model)
    if size > MAX_OBSERVATIONS and features is None:
        raise GPNutsError(
            f"The model has {size:,} observations, and the limit is {MAX_OBSERVATIONS:,}: each "
            "gradient factorises their dense covariance. Wrap the kernel in an "
            "InducingPointKernel, or use an RFFKernel, whose cost is linear in the rows."
        )
    _require_memory(model.train_targets.numel(), features or size, model.train_targets)


def _require_memory(rows: int, columns: int, targets: Tensor) -> None:
    needed = _MATRICES * torch.float64.itemsize * rows * columns
    if needed > (free := free_memory()):
        raise GPNutsError(
            f"Targets of shape {list(targets.shape)} need about {needed / 1e9:.1f} GB "
            f"of memory, and {free / 1e9:.1f} GB are free. Fit fewer rows or outputs at a time."
        )
