"""The members' predictions as one BoTorch posterior."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.posteriors import GPyTorchPosterior, Posterior, TransformedPosterior
from botorch.posteriors.fully_bayesian import MCMC_DIM, GaussianMixturePosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from gpnuts.ensemble.layout import Layout
from gpnuts.errors import GPNutsError


class TransformedMixturePosterior(TransformedPosterior):
    """A mixture seen through a nonlinear, increasing outcome transform such as `Log`.

    As in `GaussianMixturePosterior`, `mean`, `variance` and samples are per member.
    """

    @property
    def mixture_mean(self) -> Tensor:
        """The mean over all members, `... x q x m`."""
        return self.mean.mean(dim=MCMC_DIM)

    @property
    def mixture_variance(self) -> Tensor:
        """The variance within and between members, `... x q x m`."""
        return _total_variance(self.mean, self.variance)

    def quantile(self, value: Tensor) -> Tensor:
        """Return the mixture's marginal quantiles, `[len(value) x] ... x q x m`."""
        inner = self._posterior.quantile(value).unsqueeze(MCMC_DIM)
        return self._sample_transform(inner).select(MCMC_DIM, 0)


def as_mixture(posterior: Any, layout: Layout) -> Posterior:
    """Turn a posterior whose batch holds the members into a mixture over dimension -3."""
    if isinstance(posterior, TransformedPosterior):
        transforms = [
            _seen_from_outside(getattr(posterior, f"_{name}_transform"), layout)
            for name in ("sample", "mean", "variance")
        ]
        return TransformedMixturePosterior(as_mixture(posterior._posterior, layout), *transforms)
    if type(posterior) not in (GPyTorchPosterior, GaussianMixturePosterior):
        raise GPNutsError(f"A {type(posterior).__name__} cannot be made into a mixture.")
    mixture = GaussianMixturePosterior(_members_last(posterior.distribution, layout))
    # BoTorch subtracts raw second moments, which leaves nothing when the mean dwarfs the spread.
    mixture._mixture_variance = _total_variance(mixture._mean, mixture._variance)
    return mixture


def _total_variance(mean: Tensor, variance: Tensor) -> Tensor:
    spread = (mean - mean.mean(dim=MCMC_DIM, keepdim=True)).square()
    return (variance + spread).mean(dim=MCMC_DIM)


def _members_last(distribution: MultivariateNormal, layout: Layout) -> MultivariateNormal:
    data_rank, rank = len(layout.of_data.batch), len(distribution.batch_shape)
    if data_rank == 0:
        return distribution
    order = list(range(rank))
    order.append(order.pop(-1 - data_rank))
    mean = torch.movedim(distribution.mean, rank - 1 - data_rank, rank - 1)
    covariance = distribution.lazy_covariance_matrix.permute(*order, rank, rank + 1)
    if isinstance(distribution, MultitaskMultivariateNormal):
        return MultitaskMultivariateNormal(mean, covariance, interleaved=distribution._interleaved)
    return MultivariateNormal(mean, covariance)


def _seen_from_outside(function: Callable[..., Tensor] | None, layout: Layout) -> Any:
    if function is None:
        return None
    return lambda *args: layout.outward(
        function(*(arg if arg is None else layout.inward(arg) for arg in args))
    )
