"""The members' predictions as one BoTorch posterior."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from botorch.posteriors import GPyTorchPosterior, Posterior, TransformedPosterior
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.posteriors.fully_bayesian import MCMC_DIM, GaussianMixturePosterior
from botorch.sampling.get_sampler import GetSampler
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.predict import quadrature
from gpnuts.predict.unclamped import unclamped
from gpnuts.runtime.gpytorch_internals import is_interleaved

Reshape = Callable[[Tensor], Tensor]


class MemberLayout(Protocol):
    """Where a model keeps its members: in front of the batch dimensions of its data."""

    @property
    def batch(self) -> tuple[int, ...]:
        """The batch dimensions that follow the members."""

    @property
    def of_data(self) -> "MemberLayout":
        """The layout without a batch dimension for outputs."""

    def inward(self, tensor: Tensor) -> Tensor:
        """Move the members of a `... x member x q x k` tensor to their place in the model."""

    def outward(self, tensor: Tensor) -> Tensor:
        """Undo `inward`."""


class MixtureMoments:
    """For a posterior whose `mean`, `variance` and samples have the members in dimension -3."""

    mean: Any
    variance: Any

    @property
    def mixture_mean(self) -> Tensor:
        """The mean over all members, `... x q x m`."""
        return self.mean.mean(dim=MCMC_DIM)

    @property
    def mixture_variance(self) -> Tensor:
        """The variance within and between members, `... x q x m`."""
        return total_variance(self.mean, self.variance)


# Ax reads `mixture_mean` and `mixture_variance` from this class and `GaussianMixturePosterior`
# only. For any other it averages the members' variances, and drops the spread of their means.
@EnsemblePosterior.register
class TransformedMixturePosterior(TransformedPosterior, MixtureMoments):
    """A mixture of normals seen through a nonlinear outcome transform such as `Log`.

    As in `GaussianMixturePosterior`, `mean`, `variance` and samples are per member.
    """

    @property
    def mean(self) -> Tensor:
        """Each member's mean, `... x member x q x m`."""
        if self._mean_transform is not None:
            return super().mean
        return quadrature.moment(self._sample_transform, self._posterior, 1)

    @property
    def variance(self) -> Tensor:
        """Each member's variance, `... x member x q x m`."""
        if self._variance_transform is not None:
            return super().variance
        return quadrature.moment(self._sample_transform, self._posterior, 2, about=self.mean)

    def quantile(self, value: Tensor) -> Tensor:
        """Return the mixture's marginal quantiles, `[len(value) x] ... x q x m`."""
        transform, normal = self._sample_transform, self._posterior
        values = [quadrature.quantile(transform, normal, level) for level in value.reshape(-1)]
        return torch.stack(values).squeeze(0)


# Both of the class's bases have a sampler, and this one is the right one.
GetSampler.add((TransformedMixturePosterior,), GetSampler.dispatch(TransformedPosterior))


def as_mixture(posterior: Any, layout: MemberLayout) -> Posterior:
    """Turn a posterior whose batch holds the members into a mixture over dimension -3."""
    if isinstance(posterior, TransformedPosterior):
        normal, transforms = _normal_and_transforms(posterior)
        outside = _seen_from_outside(transforms, layout.inward, layout.outward)
        return TransformedMixturePosterior(as_mixture(normal, layout), *outside)
    if not is_normal(posterior):
        raise GPNutsError(f"A {type(posterior).__name__} cannot be made into a mixture.")
    return normal_mixture(_members_last(posterior.distribution, layout))


def as_one_member(posterior: TransformedPosterior) -> TransformedMixturePosterior:
    """Return the marginals of an ordinary model's transformed posterior as a mixture of one."""
    normal, transforms = _normal_and_transforms(posterior)
    mean, variance = normal.mean.unsqueeze(MCMC_DIM), normal.variance.unsqueeze(MCMC_DIM)
    marginals = MultitaskMultivariateNormal(mean, DiagLinearOperator(variance.flatten(-2)))
    outside = _seen_from_outside(
        transforms, lambda x: x.squeeze(MCMC_DIM), lambda x: x.unsqueeze(MCMC_DIM)
    )
    return TransformedMixturePosterior(normal_mixture(marginals), *outside)


def normal_mixture(distribution: MultivariateNormal) -> GaussianMixturePosterior:
    """Return the mixture of a normal distribution over its last batch dimension."""
    mixture = GaussianMixturePosterior(unclamped(distribution))
    # BoTorch subtracts raw second moments, which leaves nothing when the mean dwarfs the spread.
    mixture._mixture_variance = total_variance(mixture._mean, mixture._variance)
    return mixture


def is_normal(posterior: Posterior) -> bool:
    """Return whether a posterior is nothing more than its normal `distribution`."""
    return type(posterior) in (GPyTorchPosterior, GaussianMixturePosterior)


def has_members(posterior: Posterior) -> bool:
    """Return whether a posterior's moments and samples have the members in dimension -3."""
    return isinstance(posterior, GaussianMixturePosterior | MixtureMoments)


def total_variance(mean: Tensor, variance: Tensor) -> Tensor:
    """Return the variance of a mixture from the moments of its members."""
    spread = (mean - mean.mean(dim=MCMC_DIM, keepdim=True)).square()
    return (variance + spread).mean(dim=MCMC_DIM)


def _normal_and_transforms(posterior: TransformedPosterior) -> tuple[Any, list[Any]]:
    """Return the innermost posterior, and the transforms of its samples, mean and variance."""
    inner, outer = posterior._posterior, posterior._sample_transform
    if not isinstance(inner, TransformedPosterior):
        return inner, [outer, posterior._mean_transform, posterior._variance_transform]
    # The formulas for the moments hold only where what they transform is normal.
    normal, (first, _, _) = _normal_and_transforms(inner)
    return normal, [lambda samples: outer(first(samples)), None, None]


def _members_last(distribution: MultivariateNormal, layout: MemberLayout) -> MultivariateNormal:
    data_rank, rank = len(layout.of_data.batch), len(distribution.batch_shape)
    if data_rank == 0:
        return distribution
    order = list(range(rank))
    order.append(order.pop(-1 - data_rank))
    mean = torch.movedim(distribution.mean, rank - 1 - data_rank, rank - 1)
    covariance = distribution.lazy_covariance_matrix.permute(*order, rank, rank + 1)
    if isinstance(distribution, MultitaskMultivariateNormal):
        interleaved = is_interleaved(distribution)
        return MultitaskMultivariateNormal(mean, covariance, interleaved=interleaved)
    return MultivariateNormal(mean, covariance)


def _seen_from_outside(transforms: list[Any], inward: Reshape, outward: Reshape) -> list[Any]:
    def outside(transform: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args: outward(transform(*map(inward, args)))

    return [transform and outside(transform) for transform in transforms]
