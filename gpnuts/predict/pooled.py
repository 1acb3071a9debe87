"""A mixture as the posterior of one ordinary model, with no dimension for the members."""

import functools
from collections import Counter
from typing import Any

import torch
from botorch.posteriors import Posterior, PosteriorList, TransformedPosterior
from botorch.posteriors.fully_bayesian import MCMC_DIM
from botorch.sampling.get_sampler import GetSampler, get_sampler
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import BlockDiagLinearOperator, CatLinearOperator, LinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Size, Tensor

from gpnuts.modules.dense import dense_moments
from gpnuts.predict import unclamped
from gpnuts.predict.deferred import deferred_covariance
from gpnuts.predict.mixture import has_members, total_variance
from gpnuts.runtime.gpytorch_internals import is_interleaved

# Up to here, factorising for all members at once is quicker than for some in turn.
_FEW_POINTS = 64


class PooledPosterior(Posterior):
    """Has the mixture's moments, `... x q x m`, and takes each sample from one member.

    Args:
        mixture: A posterior with the members in dimension -3.
    """

    def __init__(self, mixture: Any) -> None:
        self.mixture = mixture

    @property
    def mean(self) -> Tensor:
        return self.mixture.mean.mean(dim=MCMC_DIM)

    @property
    def variance(self) -> Tensor:
        return total_variance(self.mixture.mean, self.mixture.variance)

    @property
    def device(self) -> torch.device:
        return self.mixture.device

    @property
    def dtype(self) -> torch.dtype:
        return self.mixture.dtype

    @property
    def batch_shape(self) -> Size:
        return self._extended_shape()[:-2]

    @property
    def base_sample_shape(self) -> Size:
        shape, rank = self.mixture.base_sample_shape, len(self.batch_shape)
        return shape[:rank] + shape[rank + 1 :]

    @property
    def batch_range(self) -> tuple[int, int]:
        return self.mixture.batch_range

    @functools.cached_property
    def distribution(self) -> MultivariateNormal:
        """The normal distribution with the mixture's mean and covariance."""
        members = self.mixture.distribution

        def covariance() -> Tensor:
            means, within = dense_moments(members)
            spread = means - means.mean(-2, keepdim=True)
            return within.mean(-3) + spread.mT @ spread / means.shape[-2]

        deferred = deferred_covariance(self.variance.flatten(-2), covariance)
        if len(members.event_shape) == 1:
            return unclamped.MultivariateNormal(self.mean.squeeze(-1), deferred)
        return unclamped.MultitaskMultivariateNormal(self.mean, deferred)

    @property
    def mvn(self) -> MultivariateNormal:
        """BoTorch's other name for `distribution`."""
        return self.distribution

    def quantile(self, value: Tensor) -> Tensor:
        """Return the mixture's marginal quantiles, `[len(value) x] ... x q x m`."""
        return self.mixture.quantile(value)

    def rsample(self, sample_shape: Size | None = None) -> Tensor:
        """Return samples, each from a member drawn at random."""
        sample_shape = Size([1] if sample_shape is None else sample_shape)
        *_, size, rows, _ = self.mixture._extended_shape()
        if rows > _FEW_POINTS:
            members = torch.randint(size, (sample_shape.numel(),))
            return _sample_members(self.mixture, members).view(self._extended_shape(sample_shape))
        samples = self.mixture.rsample(sample_shape)
        members = torch.randint(size, (*samples.shape[:MCMC_DIM], 1, 1, 1))
        return samples.take_along_dim(members.to(samples.device), MCMC_DIM).squeeze(MCMC_DIM)

    def rsample_from_base_samples(self, sample_shape: Size, base_samples: Tensor) -> Tensor:
        """Return samples that are shared out evenly among the members."""
        count, size = sample_shape.numel(), self.mixture._extended_shape()[MCMC_DIM]
        # In runs, because a run of Sobol points is balanced and every k-th point is not.
        members, run = (2 * torch.arange(count) + 1) * size // (2 * count), -(-count // size)
        first = torch.searchsorted(members, torch.arange(size))
        runs = (first + torch.arange(run)[:, None]).clamp(max=count - 1)
        shares = base_samples.reshape(count, *self.base_sample_shape)[runs]
        shares = shares.movedim(1, 1 + len(self.batch_shape)).contiguous()
        samples = self.mixture.rsample_from_base_samples(Size([run]), shares)
        samples = samples.movedim(MCMC_DIM, 0).flatten(end_dim=1)
        if count % size:
            samples = samples[members * run + torch.arange(count) - first[members]]
        return samples.reshape(self._extended_shape(sample_shape))

    def _extended_shape(self, sample_shape: Size = Size()) -> Size:  # noqa: B008
        *batch, _, q, m = self.mixture._extended_shape(sample_shape)
        return Size((*batch, q, m))


def pooled(mixture: Posterior) -> Posterior:
    """Return a posterior that has members as one that has none."""
    if isinstance(mixture, PosteriorList):  # each part keeps a sampler of its own
        return PosteriorList(*(pooled(p) if has_members(p) else p for p in mixture.posteriors))
    return PooledPosterior(mixture)


@GetSampler.register(PooledPosterior)
def _get_sampler(posterior: PooledPosterior, sample_shape: Size, seed: int | None = None) -> Any:
    return get_sampler(posterior.mixture, sample_shape, seed=seed)


def _sample_members(mixture: Any, members: Tensor) -> Tensor:
    """Return a sample from each of these members. No other member's covariance is built."""
    if isinstance(mixture, TransformedPosterior):
        normal = _sample_members(mixture._posterior, members).unsqueeze(MCMC_DIM)
        alike = mixture._sample_transform(normal.expand(mixture._extended_shape(members.shape)))
        return alike.movedim(MCMC_DIM, 1)[torch.arange(len(members)), members]
    joint, samples = mixture.distribution, []
    blocks = _independent_blocks(joint.lazy_covariance_matrix)
    for member, count in sorted(Counter(members.tolist()).items()):
        errors = [_draw(block[..., member, :, :], count) for block in blocks]
        samples.append(joint.loc[..., member, :] + torch.cat(errors, -1))
    flat, (rows, outputs) = torch.cat(samples)[members.argsort().argsort()], mixture.mean.shape[-2:]
    if is_interleaved(joint):
        return flat.unflatten(-1, (rows, outputs))
    return flat.unflatten(-1, (outputs, rows)).mT.contiguous()


def _independent_blocks(covariance: LinearOperator) -> list[LinearOperator]:
    """Take apart what `from_independent_mvns` has joined, which cannot be indexed by batch."""
    if isinstance(covariance, BlockDiagLinearOperator):
        base = covariance.base_linear_op
        parts = base.linear_ops if isinstance(base, CatLinearOperator) else [base]
        return [part[..., k, :, :] for part in parts for k in range(part.shape[-3])]
    return [covariance]


def _draw(covariance: LinearOperator, count: int) -> Tensor:
    """Return `count x ... x n` samples with mean 0."""
    root = psd_safe_cholesky(covariance.to_dense())
    noise = torch.randn(*root.shape[:-1], count, dtype=root.dtype, device=root.device)
    return (root @ noise).movedim(-1, 0)
