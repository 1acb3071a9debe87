"""The posteriors of a list of models, of which some are ensembles, joined into one mixture."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.posteriors import GPyTorchPosterior, Posterior, PosteriorList, TransformedPosterior
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.posteriors.fully_bayesian import MCMC_DIM
from botorch.sampling.get_sampler import GetSampler
from botorch.utils.multitask import separate_mtmvn
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Size, Tensor

from gpnuts.predict.mixture import (
    MixtureMoments,
    as_one_member,
    has_members,
    is_normal,
    normal_mixture,
)


@EnsemblePosterior.register  # for Ax, as `TransformedMixturePosterior` is
class MixturePosteriorList(PosteriorList, MixtureMoments):
    """Independent posteriors side by side. One that has no members is the same in all of them.

    As in `GaussianMixturePosterior`, `mean`, `variance` and samples are per member.
    """

    @property
    def mean(self) -> Tensor:
        """Each member's mean, `... x member x q x m`."""
        return _side_by_side([_with_members(p, p.mean) for p in self._marginals])

    @property
    def variance(self) -> Tensor:
        """Each member's variance, `... x member x q x m`."""
        return _side_by_side([_with_members(p, p.variance) for p in self._marginals])

    def quantile(self, value: Tensor) -> Tensor:
        """Return the mixture's marginal quantiles, `[len(value) x] ... x q x m`."""
        return torch.cat([_quantile(p, value) for p in self._marginals], dim=-1)

    @property
    def _marginals(self) -> list[Any]:
        return [
            as_one_member(p) if isinstance(p, TransformedPosterior) and not has_members(p) else p
            for p in self.posteriors
        ]

    def _reshape_and_cat(self, tensors: list[Tensor]) -> Tensor:
        return _side_by_side(list(map(_with_members, self.posteriors, tensors)))

    def _extended_shape(self, sample_shape: Size = Size()) -> Size:  # noqa: B008
        shapes = [p._extended_shape(sample_shape) for p in self.posteriors]
        batch = next(s[:-1] for s, p in zip(shapes, self.posteriors, strict=True) if has_members(p))
        return Size((*batch, sum(shape[-1] for shape in shapes)))


GetSampler.add((MixturePosteriorList,), GetSampler.dispatch(PosteriorList))


def joined_normals(parts: PosteriorList) -> Posterior:
    """Return independent posteriors as one normal distribution, if they are all normal."""
    if not all(isinstance(part, GPyTorchPosterior) for part in parts.posteriors):
        return parts
    outputs = [
        normal if has_members(part) else normal.unsqueeze(-1)
        for part in cast(list[GPyTorchPosterior], parts.posteriors)
        for normal in _each_output(part.distribution)
    ]
    return normal_mixture(MultitaskMultivariateNormal.from_independent_mvns(outputs))


def joined(posterior: Any, transform: Any, X: Tensor) -> Posterior:
    """Return the mixture for what BoTorch's list of models predicts at `X`, under a transform."""
    if isinstance(posterior, PosteriorList) and any(map(has_members, posterior.posteriors)):
        posterior = MixturePosteriorList(*posterior.posteriors)
    if not has_members(posterior):
        return posterior if transform is None else transform(posterior=posterior, X=X)
    if transform is not None:
        posterior = _transformed(posterior, transform, X)
    return normal_mixture(posterior.distribution) if is_normal(posterior) else posterior


def _transformed(posterior: Any, transform: Any, X: Tensor) -> Posterior:
    *batch, q, _ = posterior._extended_shape()
    is_scalarized = type(transform) is ScalarizedPosteriorTransform
    if isinstance(posterior, MixturePosteriorList) and is_scalarized and q == 1:
        # BoTorch takes the normal with these moments too, but for one batch dimension only.
        variance = DiagLinearOperator(posterior.variance @ transform.weights.square())
        return normal_mixture(MultivariateNormal(transform.evaluate(posterior.mean), variance))
    return transform(posterior=posterior, X=X.unsqueeze(MCMC_DIM).expand(*batch, -1, -1))


def _each_output(normal: MultivariateNormal) -> list[MultivariateNormal]:
    return separate_mtmvn(normal) if isinstance(normal, MultitaskMultivariateNormal) else [normal]


def _with_members(posterior: Posterior, tensor: Tensor) -> Tensor:
    return tensor if has_members(posterior) else tensor.unsqueeze(MCMC_DIM)


def _side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    size = max(tensor.shape[MCMC_DIM] for tensor in tensors)
    return torch.cat([t.expand(*t.shape[:MCMC_DIM], size, -1, -1) for t in tensors], dim=-1)


def _quantile(posterior: Any, levels: Tensor) -> Tensor:
    if type(posterior) is EnsemblePosterior:  # as from a deterministic model
        return posterior.values.quantile(levels.squeeze().to(posterior.values), dim=MCMC_DIM)
    return posterior.quantile(levels)
