"""A mixture as the posterior of one ordinary model, with no dimension for the members."""

from typing import Any

import torch
from botorch.posteriors import Posterior, PosteriorList
from botorch.posteriors.fully_bayesian import MCMC_DIM
from botorch.sampling.get_sampler import GetSampler, get_sampler
from torch import Size, Tensor

from gpnuts.predict.mixture import has_members, total_variance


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
    def base_sample_shape(self) -> Size:
        return self.mixture.base_sample_shape

    @property
    def batch_range(self) -> tuple[int, int]:
        return self.mixture.batch_range

    def rsample(self, sample_shape: Size | None = None) -> Tensor:
        """Return samples, each from a member drawn at random."""
        samples = self.mixture.rsample(sample_shape)
        shape = (*samples.shape[:MCMC_DIM], 1, 1, 1)
        return _from_members(samples, torch.randint(samples.shape[MCMC_DIM], shape))

    def rsample_from_base_samples(self, sample_shape: Size, base_samples: Tensor) -> Tensor:
        """Return samples that are shared out evenly among the members."""
        samples = self.mixture.rsample_from_base_samples(sample_shape, base_samples)
        count, size = sample_shape.numel(), samples.shape[MCMC_DIM]
        # In runs, because a run of Sobol points is balanced and every k-th point is not.
        members = (2 * torch.arange(count) + 1) * size // (2 * count)
        padding = [1] * (samples.dim() - len(sample_shape))
        return _from_members(samples, members.view(*sample_shape, *padding))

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


def _from_members(samples: Tensor, members: Tensor) -> Tensor:
    return samples.take_along_dim(members.to(samples.device), dim=MCMC_DIM).squeeze(MCMC_DIM)
