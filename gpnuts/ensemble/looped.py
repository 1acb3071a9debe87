"""A likelihood and an input transform whose own code runs for one member at a time.

Each class comes before the part's own in its bases.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from botorch.models.transforms.input import InputTransform
from botorch.models.utils.assorted import fantasize
from gpytorch import likelihoods
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise
from linear_operator import to_linear_operator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.distributions import Distribution, Normal
from torch.nn import Module

from gpnuts.ensemble.normals import interleaved_covariance, noise_covariance, normal
from gpnuts.ensemble.single import part_members, take_member
from gpnuts.ensemble.stacking import layout_of, mix_in, original_values
from gpnuts.errors import GPNutsError
from gpnuts.modules.dense import dense
from gpnuts.modules.latent.kinds import strategy_of
from gpnuts.modules.shapes import expand_batch
from gpnuts.predict.mapping import Call

# GPyTorch has written these for a batch of parameters.
_BATCHED_LIKELIHOODS = (
    likelihoods.GaussianLikelihood,
    likelihoods.GaussianLikelihoodWithMissingObs,
    likelihoods.FixedNoiseGaussianLikelihood,
)
_BATCHED_NOISES = (HomoskedasticNoise, FixedGaussianNoise)


class LoopedTransform(Module):
    """An input transform with sampled parameters."""

    def transform(self, X: Tensor) -> Tensor:
        return self._each_member("transform", X)

    def untransform(self, X: Tensor) -> Tensor:
        return self._each_member("untransform", X)

    def preprocess_transform(self, X: Tensor) -> Tensor:
        return self._each_member("preprocess_transform", X)

    def _each_member(self, method: str, X: Tensor) -> Tensor:
        members = part_members(self, state=fantasize.on())
        return members.map(Call(_transformed, [X], [2], [2], (method,)))[0].to(X.dtype)


class LoopedLikelihood(Module):
    """A Gaussian likelihood that is none of the plain ones."""

    def marginal(self, function_dist: Any, *params: Any, **kwargs: Any) -> MultivariateNormal:
        layout, rank = layout_of(self), layout_of(self).event_rank
        mean, covariance = function_dist.mean, interleaved_covariance(function_dist)
        mean, variance = layout.expand(mean, rank), layout.expand(covariance.diagonal(), 1)
        given = [kwargs.pop("noise")] if isinstance(kwargs.get("noise"), Tensor) else []
        is_nested = len(params) == 1 and isinstance(params[0], list | tuple)
        points = [x for x in (params[0] if is_nested else params) if x is not None]
        call = Call(
            _noise,
            [mean, variance, *given, *points],
            [rank, 1, *[1] * len(given), *(2 if x.dim() > 1 else 1 for x in points)],
            [2],
            (rank, bool(given), is_nested, tuple(kwargs.items())),
        )
        members = part_members(self)
        noise = (members.loop(call) if kwargs else members.map(call))[0].to(mean.dtype)
        if noise.shape[-1] == 1:
            return normal(mean, covariance + DiagLinearOperator(noise.squeeze(-1)), rank)
        return normal(mean, covariance + to_linear_operator(noise), rank)

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> Normal:
        rank = layout_of(self).event_rank
        mean = layout_of(self).expand(function_samples, rank)
        nothing = torch.zeros_like(mean).flatten(-rank)
        noise = noise_covariance(self, mean, nothing, rank, *params, **kwargs)
        return Normal(mean, noise.diagonal().sqrt().reshape(mean.shape))


class LoopedOutcomes(Module):
    """A likelihood with sampled parameters that is not Gaussian."""

    def marginal(self, function_dist: Any, *params: Any, **kwargs: Any) -> Distribution:
        layout, rank = layout_of(self), 1
        mean = layout.expand(function_dist.mean, rank)
        covariance = function_dist.lazy_covariance_matrix.expand(*mean.shape, mean.shape[-1])
        normals = (
            normal(mean[..., k, :], covariance[..., k, :, :], rank) for k in range(layout.size)
        )
        return self._each_member(normals, params, kwargs)

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> Distribution:
        return self._each_member(
            layout_of(self).expand(function_samples, 1).unbind(-2), params, kwargs
        )

    def _each_member(self, values: Iterable, params: tuple, kwargs: dict[str, Any]) -> Distribution:
        members = (take_member(self, k).train(self.training) for k in range(layout_of(self).size))
        pairs = zip(members, values, strict=True)
        return SideBySide([member(own, *params, **kwargs) for member, own in pairs])


class SideBySide(Distribution):
    """One distribution over `... x q` values for each member, as one over `... x member x q`."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self, parts: list[Distribution]) -> None:
        self.parts, self.has_rsample = parts, parts[0].has_rsample
        *batch, q = parts[0].batch_shape
        super().__init__(torch.Size((*batch, len(parts), q)), validate_args=False)

    def __getattr__(self, name: str) -> Tensor:
        """Return a parameter of the distributions, such as `rate`."""
        if name.startswith("_") or name == "parts":
            raise AttributeError(name)
        return torch.stack([getattr(x, name).expand(x.batch_shape) for x in self.parts], -2)

    @property
    def mean(self) -> Tensor:
        return self.__getattr__("mean")

    @property
    def variance(self) -> Tensor:
        return self.__getattr__("variance")

    @property
    def support(self) -> Any:
        return self.parts[0].support

    def log_prob(self, value: Tensor) -> Tensor:
        values = expand_batch(value, [len(self.parts)], 1).unbind(-2)
        return torch.stack([x.log_prob(own) for x, own in zip(self.parts, values, strict=True)], -2)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.stack([x.sample(sample_shape) for x in self.parts], -2)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return torch.stack([x.rsample(sample_shape) for x in self.parts], -2)


class SupersededStrategy(Module):
    """A variational strategy inside an ensemble, whose distribution is none of the members'."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GPNutsError(
            "This variational GP is part of a fully Bayesian ensemble. Predict with the fitted "
            "model's own call or posterior, or call gpnuts.unfit on it before a variational fit."
        )


def has_batched_likelihood(model: Any) -> bool:
    """Return whether the likelihood's own code takes a batch of parameters."""
    likelihood = model.likelihood
    noises = [getattr(likelihood, name, None) for name in ("noise_covar", "second_noise_covar")]
    return type(likelihood) in _BATCHED_LIKELIHOODS and all(
        noise is None or type(noise) in _BATCHED_NOISES for noise in noises
    )


def loop_parts(model: Any) -> None:
    """Give the parts of a stacked model the classes that they need."""
    likelihood, strategy = model.likelihood, strategy_of(model)
    if isinstance(likelihood, likelihoods._GaussianLikelihoodBase):
        if not has_batched_likelihood(model) and not isinstance(likelihood, LoopedLikelihood):
            mix_in(likelihood, LoopedLikelihood)
    elif strategy and original_values(likelihood) and not isinstance(likelihood, LoopedOutcomes):
        mix_in(likelihood, LoopedOutcomes)
    if strategy and not isinstance(strategy, SupersededStrategy):
        mix_in(strategy, SupersededStrategy)
    transform = getattr(model, "input_transform", None)
    is_sampled = isinstance(transform, InputTransform) and original_values(transform)
    if is_sampled and not isinstance(transform, LoopedTransform):
        mix_in(model.input_transform, LoopedTransform)


def _transformed(transform: Any, X: Tensor, method: str) -> list[Tensor]:
    return [getattr(transform, method)(X)]


def _noise(likelihood: Any, mean: Tensor, variance: Tensor, *arguments: Any) -> list[Tensor]:
    """Return one member's noise covariance, or its diagonal as a column if that is all."""
    *points, rank, has_given, is_nested, keywords = arguments
    keywords = dict(keywords) | ({"noise": points.pop(0)} if has_given else {})
    params = [points] if is_nested else points
    noise = noise_covariance(likelihood, mean, variance, rank, *params, **keywords)
    is_diagonal = isinstance(noise, DiagLinearOperator)
    return [noise.diagonal().unsqueeze(-1) if is_diagonal else dense(noise)]
