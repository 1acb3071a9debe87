"""What a latent GP predicts for new observations, such as labels or counts."""

import functools
import math
from typing import Any

import torch
from botorch.posteriors import Posterior
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.sampling.get_sampler import GetSampler
from botorch.sampling.stochastic_samplers import ForkedRNGSampler
from torch import Size, Tensor
from torch.distributions import Distribution

from gpnuts.errors import GPNutsError
from gpnuts.modules.latent.kinds import in_support
from gpnuts.modules.latent.tilting import IMPOSSIBLE, find_peaks, normal_rule, tilt
from gpnuts.predict.mixture import MixtureMoments
from gpnuts.world import without_validation


@EnsemblePosterior.register  # for Ax, as `TransformedMixturePosterior` is
class OutcomePosterior(MixtureMoments, Posterior):
    """Observations under each member's Gaussian. A classifier's probability is `mixture_mean`.

    As in `GaussianMixturePosterior`, `mean`, `variance` and samples are `... x member x q x 1`.

    Args:
        latent: The mixture of the latent function, before any outcome transform.
        likelihood: Maps latent values `... x member x q` to the distribution of the observations.
        transform: The model's outcome transform, in eval mode, or `None`.
        X: The points, as that transform takes them.
    """

    def __init__(self, latent: Any, likelihood: Any, transform: Any, X: Tensor) -> None:
        self._latent, self._likelihood, self._transform, self._X = latent, likelihood, transform, X

    @property
    def device(self) -> torch.device:
        return self._latent.device

    @property
    def dtype(self) -> torch.dtype:
        return self._latent.dtype

    @property
    def has_moments(self) -> bool:
        """Whether `mean` and `variance` are known, which a nonlinear transform prevents."""
        return self._transform is None or self._transform._is_linear

    @property
    def mean(self) -> Tensor:
        """Each member's mean."""
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        """Each member's variance."""
        return self._moments[1]

    def rsample(self, sample_shape: Size | None = None) -> Tensor:
        """Draw from each member. Draws of labels and counts have no gradient."""
        values = self._latent.rsample(Size([1]) if sample_shape is None else sample_shape)
        distribution = self._given(values.squeeze(-1))
        draws = distribution.rsample() if distribution.has_rsample else distribution.sample()
        draws = draws.unsqueeze(-1).to(self.dtype)
        return (
            draws if self._transform is None else self._transform.untransform(draws, X=self._X)[0]
        )

    @torch.no_grad()
    def log_density(self, Y: Tensor) -> Tensor:
        """Return each member's log density of each of the observations `Y`, `... x q x 1`.

        It is NaN for a missing one, and -inf for an impossible one.
        """
        mean, variance = self._normal()
        targets, log_slope = Y.to(mean).unsqueeze(-3), mean.new_zeros(())
        if self._transform is not None:
            with torch.inference_mode(False), torch.enable_grad():
                leaf = targets.clone().requires_grad_()
                targets = self._transform(leaf, X=self._X)[0]
                log_slope = torch.autograd.grad(targets.sum(), leaf)[0].abs().log()
        targets = targets.squeeze(-1).expand_as(mean)

        def log_likelihood(values: Tensor) -> Tensor:
            given = self._given(values)
            return given.log_prob(targets).where(in_support(given, targets), -math.inf)

        with without_validation:
            found = tilt(log_likelihood, mean, variance, find_peaks(log_likelihood, targets))
        log_mass = found.log_mass.unsqueeze(-1)
        densities = (log_mass + log_slope).where(log_mass > IMPOSSIBLE, -math.inf)
        return densities.masked_fill(Y.isnan().unsqueeze(-3), math.nan).to(self.dtype)

    @functools.cached_property
    def _moments(self) -> list[Tensor]:
        latent_mean, latent_variance = self._normal()
        nodes, log_weights = normal_rule(latent_mean, latent_variance)
        given, weights = self._given(nodes), log_weights.softmax(0)
        mean = (weights * given.mean).sum(0)
        variance = (weights * (given.variance + (given.mean - mean).square())).sum(0)
        moments = [x.unsqueeze(-1).to(self.dtype) for x in (mean, variance)]
        if self._transform is None:
            return moments
        if not self.has_moments:
            raise GPNutsError(
                f"Observations have no known moments under {type(self._transform).__name__} and a "
                "likelihood that is not Gaussian. Use rsample, or leave observation_noise out."
            )
        return list(self._transform.untransform(*moments, X=self._X))

    def _normal(self) -> list[Tensor]:
        return [x.squeeze(-1).double() for x in (self._latent.mean, self._latent.variance)]

    def _given(self, values: Tensor) -> Distribution:
        with without_validation:
            return self._likelihood(values)

    def _extended_shape(self, sample_shape: Size = Size()) -> Size:  # noqa: B008
        return self._latent._extended_shape(sample_shape)


@GetSampler.register(OutcomePosterior)
def _sampler(posterior: Posterior, sample_shape: Size, *, seed: int | None = None) -> Any:
    return ForkedRNGSampler(sample_shape, seed=seed)
