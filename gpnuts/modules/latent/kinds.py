"""The prior and the likelihood of a latent GP, whichever class it is of."""

from contextlib import suppress
from typing import Any

import torch
from botorch.models import PairwiseGP
from botorch.models.approximate_gp import ApproximateGPyTorchModel
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import _GaussianLikelihoodBase
from gpytorch.models import ApproximateGP
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpnuts.modules.numerics import exact_numerics


def is_latent(model: Any) -> bool:
    """Return whether a model, fitted or not, is a variational GP or a preference model."""
    return isinstance(model, ApproximateGP | ApproximateGPyTorchModel | PairwiseGP)


def has_other_outcomes(model: Any) -> bool:
    """Return whether a model is a variational GP whose observations are not Gaussian."""
    is_variational = variational_gp(model) is not None
    return is_variational and not isinstance(model.likelihood, _GaussianLikelihoodBase)


def variational_gp(model: Any) -> Any:
    """Return the `ApproximateGP` that a model is or wraps, or else `None`."""
    if isinstance(model, ApproximateGPyTorchModel):
        return model.model
    return model if isinstance(model, ApproximateGP) else None


def strategy_of(model: Any) -> Any:
    """Return the module with a variational GP's inducing points, or `None` for any other model."""
    return getattr(variational_gp(model), "variational_strategy", None)


def prior_of(model: Any, *inputs: Tensor, **keywords: Any) -> MultivariateNormal:
    """Return the prior of any unfitted GP, exact or latent, at inputs as its kernel takes them."""
    if isinstance(model, PairwiseGP):
        return MultivariateNormal(model.mean_module(*inputs), model.covar_module(*inputs))
    gp = variational_gp(model)
    return (model if gp is None else gp).forward(*inputs, **keywords)


def log_likelihoods(model: Any, targets: Tensor, values: Tensor) -> Tensor:
    """Return the log density of each observation, `[..., n]`, by the model's own likelihood.

    Args:
        model: An unfitted latent GP.
        targets: Its observations, `[n]`. Those of a preference model are not read.
        values: `[..., n]`: the latent function, or the winner's utility less the loser's.
    """
    with exact_numerics(on_host=False):
        if isinstance(model, PairwiseGP):
            utilities = torch.stack([values / 2, values / -2], -1)
            return model.likelihood.log_p(utilities, values.new_tensor([[1, -1]])).squeeze(-1)
        return model.likelihood(values).log_prob(targets)


def in_support(distribution: Distribution, targets: Tensor) -> Tensor:
    """Return whether each target is in the support of a likelihood's distribution."""
    with suppress(NotImplementedError):  # One of the user's own needs only `log_prob`.
        return (distribution.support or constraints.real).check(targets)
    return constraints.real.check(targets)
