"""GPyTorch's single-task and multitask normal distributions, treated alike."""

from typing import Any

from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpnuts.modules.dense import dense_moments
from gpnuts.predict import unclamped
from gpnuts.runtime.gpytorch_internals import is_interleaved


def noise_covariance(
    likelihood: Any, mean: Tensor, variance: Tensor, event_rank: int, *params: Any, **kwargs: Any
) -> LinearOperator:
    """Return the covariance that a likelihood adds to function values with these moments."""
    latent = normal(mean, DiagLinearOperator(variance), event_rank)
    noisy = likelihood.marginal(latent, *params, **kwargs).lazy_covariance_matrix
    return noisy + DiagLinearOperator(-variance.expand(noisy.shape[:-1]))


def normal(
    mean: Tensor, covariance: Tensor | LinearOperator, event_rank: int
) -> MultivariateNormal:
    """Return the kind of distribution that the model's `forward` does, and factorise nothing."""
    cls = unclamped.MultivariateNormal if event_rank == 1 else unclamped.MultitaskMultivariateNormal
    return cls(mean, to_linear_operator(covariance))


def flat_normal(
    mean: Tensor, covariance: Tensor | LinearOperator, rows: int, event_rank: int
) -> MultivariateNormal:
    """Return `normal` for a mean that is flattened over `rows` points and their tasks."""
    mean = mean.unflatten(-1, (rows, -1)) if event_rank == 2 else mean
    return normal(mean, covariance, event_rank)


def interleaved_covariance(distribution: MultivariateNormal) -> LinearOperator:
    """Return a distribution's covariance, ordered like its flattened mean."""
    if is_interleaved(distribution):
        return distribution.lazy_covariance_matrix
    return to_linear_operator(dense_moments(distribution)[1])
