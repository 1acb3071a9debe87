"""The density that a fitted model gives to observations which it has not seen."""

import math
from typing import Any

import numpy as np
import torch
from botorch.models import PairwiseGP
from botorch.models.model import ModelList
from botorch.posteriors import GPyTorchPosterior, TransformedPosterior
from botorch.posteriors.fully_bayesian import MCMC_DIM
from gpytorch.models import IndependentModelList
from torch import Tensor

from gpnuts.ensemble.as_one import SingleModel
from gpnuts.ensemble.lists import member_counts
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import private_copy
from gpnuts.modules.inspection import children_of
from gpnuts.predict.mixture import has_members


def log_predictive_density(model: Any, X: Any, Y: Any) -> Tensor:
    """Return the mixture's log density of each held-out observation, in the user's units.

    The noise, or any other likelihood, is that of `posterior(X, observation_noise=True)`. Each
    observation counts on its own.

    Args:
        model: A fitted model, or a list that holds some.
        X: `... x q x d` points, as `posterior` takes them.
        Y: `... x q x m` outcomes, or `q` of them if there is one output.

    Returns:
        `... x q x m`. It is NaN for a missing outcome, and -inf for an impossible one.
    """
    model = model.original if isinstance(model, SingleModel) else model
    if not any(map(member_counts, children_of(model))):
        raise GPNutsError(
            f"This {type(model).__name__} has no members. Call gpnuts.fit_fully_bayesian(model) "
            "first."
        )
    models = _in_order(model)
    if any(isinstance(x, PairwiseGP) for x in models):
        raise GPNutsError(
            "A PairwiseGP observes comparisons, and no outcome at a point. To score a comparison, "
            "apply its likelihood to samples of `posterior` at the two points."
        )
    posteriors = [x.posterior(_as_points(X, x), observation_noise=True) for x in models]
    shapes = [p._extended_shape()[-2:] for p in posteriors]
    Y = Y if isinstance(Y, Tensor) else torch.tensor(np.asarray(Y))
    Y, widths = Y.reshape(-1, 1) if Y.dim() < 2 else Y, [width for _, width in shapes]
    if Y.shape[-2:] != (shapes[0][0], sum(widths)):
        raise GPNutsError(
            f"The model predicts {shapes[0][0]} x {sum(widths)} outcomes at X, but Y has shape "
            f"{list(Y.shape)}. Give one row for each point, and one column for each output."
        )
    parts = zip(models, posteriors, Y.split(widths, -1), strict=True)
    return torch.cat([_log_density(*part, X) for part in parts], -1)


def _in_order(model: Any) -> list[Any]:
    if isinstance(model, ModelList | IndependentModelList):
        return [x for child in model.models for x in _in_order(child)]
    return [model]


def _as_points(X: Any, model: Any) -> Any:
    """Points of another dtype or from NumPy count as the same points in the model's dtype."""
    if isinstance(X, list | tuple) and all(isinstance(x, Tensor | np.ndarray) for x in X):
        return X
    X = X if isinstance(X, Tensor) else torch.tensor(np.asarray(X))
    like = (getattr(model, "train_inputs", None) or [X])[0]
    if X.dim() == 1:
        X = X.unsqueeze(0 if like.dim() > 1 and like.shape[-1] > 1 else -1)
    return X.to(like)


def _log_density(model: Any, posterior: Any, Y: Tensor, X: Any) -> Tensor:
    Y = Y.to(posterior.device, posterior.dtype)
    if hasattr(posterior, "log_density"):
        each = posterior.log_density(Y)
    elif isinstance(posterior, GPyTorchPosterior):
        own = Y.unsqueeze(MCMC_DIM) if has_members(posterior) else Y
        scores = (own - posterior.mean).square() / posterior.variance
        each = -(scores + (2 * math.pi * posterior.variance).log()) / 2
    elif isinstance(posterior, TransformedPosterior) and hasattr(model, "outcome_transform"):
        return _through_transform(model, Y, _as_points(X, model))
    else:
        raise GPNutsError(
            f"The {type(posterior).__name__} of a {type(model).__name__} has no density. Pass the "
            "other models of the list one by one."
        )
    if not has_members(posterior):
        return each
    return each.logsumexp(MCMC_DIM) - math.log(each.shape[MCMC_DIM])


def _through_transform(model: Any, Y: Tensor, X: Tensor) -> Tensor:
    """Change variables to the scale on which the members are normal."""
    plain = private_copy(model).eval()
    transform = plain._modules.pop("outcome_transform")
    with torch.inference_mode(False), torch.enable_grad():
        leaf = Y.detach().clone().requires_grad_()
        targets = transform(leaf, X=X)[0]
        (slopes,) = torch.autograd.grad(targets.sum(), leaf)
    posterior = plain.posterior(X, observation_noise=True)
    densities = _log_density(plain, posterior, targets.detach(), X) + slopes.abs().log()
    return densities.where(targets.isfinite() | Y.isnan(), -math.inf)
