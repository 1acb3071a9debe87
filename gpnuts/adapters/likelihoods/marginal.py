"""The exact marginal likelihood, computed by the model's own modules."""

import math

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpnuts.adapters.likelihoods.term import DataTerm
from gpnuts.compiler.primitives.gram import low_rank_log_density
from gpnuts.errors import GPNutsError
from gpnuts.modules.dense import dense_moments, keeping_structure, with_given_noise
from gpnuts.modules.inspection import event_shape, training_noise_inputs
from gpnuts.modules.low_rank import count_features, low_rank_moments
from gpnuts.modules.numerics import exact_numerics
from gpnuts.world import DenseNormal

_NUMERICAL_FAILURES = (NanError, NotPSDError, torch.linalg.LinAlgError)


class LowRankNormal(Distribution):
    """A normal distribution with the covariance ΦΦᵀ + diag(diagonal), which is never built."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(self, loc: Tensor, features: Tensor, diagonal: Tensor) -> None:
        self.loc, self.features, self.diagonal = loc, features, diagonal
        shape = torch.broadcast_shapes(loc.shape, features.shape[:-1], diagonal.shape)
        super().__init__(shape[:-1], shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log density of `value`, `[..., n]`: `[...]`."""
        return low_rank_log_density(self.features, self.diagonal, value - self.loc)


class Marginal(DataTerm):
    """The distribution of an exact GP's targets.

    Args:
        model: A private copy, which this takes over.
        given_noise: Variances `[..., n]` that replace the likelihood's, where they are not NaN.
    """

    def __init__(self, model: ExactGP, given_noise: Tensor | None = None) -> None:
        self.given_noise, self.function_values = given_noise, model.train_targets
        targets = model.train_targets.flatten(-len(event_shape(model)))
        self.is_observed, self.observations = ~targets.isnan(), targets.nan_to_num(0.0)
        self._has_gaps = not self.is_observed.all()
        self._is_low_rank = count_features(model) is not None
        super().__init__(model)

    def distribution(self, *scores: Tensor) -> Distribution:
        """Return the distribution of `observations`."""
        moments = self.moments()
        return DenseNormal(*moments) if len(moments) == 2 else LowRankNormal(*moments)

    def moments(self) -> list[Tensor]:
        """Return the mean, and the covariance or else its features and its diagonal."""
        try:
            with exact_numerics():
                return self._as_vector(*self._outputs())
        except _NUMERICAL_FAILURES:
            # A factorisation inside the model has failed, so the density is zero here.
            like = self.observations
            return [like, like.new_zeros(like.shape[-1], 1), torch.full_like(like, math.nan)]

    def added_loss(self) -> Tensor:
        """Return the sum of the terms that the last `distribution` left, such as SGPR's trace."""
        with exact_numerics():
            inputs = training_noise_inputs(self.model)
            terms = [term.loss(*inputs).sum() for term in self.model.added_loss_terms()]
        return sum(terms[1:], terms[0])

    def _outputs(self) -> tuple[MultivariateNormal, MultivariateNormal]:
        with keeping_structure(self._is_low_rank):
            latent = self.model(*self.model.train_inputs)
        return latent, self.model.likelihood(latent, *training_noise_inputs(self.model))

    def _as_vector(self, latent: MultivariateNormal, noisy: MultivariateNormal) -> list[Tensor]:
        """A missing target becomes an independent 0, at which its density is 1."""
        seen, given = self.is_observed, self.given_noise
        if self._is_low_rank:
            mean, features, diagonal = low_rank_moments(noisy)
            if given is not None:
                known = low_rank_moments(latent).diagonal + given.nan_to_num()
                diagonal = diagonal.where(given.isnan(), known)
            if self._has_gaps:
                mean, features = mean.where(seen, 0.0), features * seen.unsqueeze(-1)
                diagonal = diagonal.where(seen, 1 / math.tau)
            return [mean, features, diagonal]
        mean, covariance = dense_moments(noisy)
        if given is not None:
            covariance = with_given_noise(dense_moments(latent)[1], covariance, given)
        if self._has_gaps:
            alone = torch.eye(seen.shape[-1], dtype=mean.dtype) / math.tau
            mean = mean.where(seen, 0.0)
            covariance = covariance.where(seen[..., :, None] & seen[..., None, :], alone)
        return [mean, covariance]

    def _checked(self) -> list[Tensor]:
        model, name = self.model, type(self.model).__name__
        try:
            with exact_numerics():
                latent, noisy = self._outputs()
                mean, matrix, *_ = moments = self._as_vector(latent, noisy)
                shapes = (x.shape[:-1] for x in (mean, self.is_observed))
                self.batch_shape = torch.broadcast_shapes(matrix.shape[:-2], *shapes)
        except Exception as error:
            sizes = ", ".join(str(list(inputs.shape)) for inputs in model.train_inputs)
            raise GPNutsError(
                f"{name} fails on its own training data (inputs {sizes}, targets "
                f"{list(model.train_targets.shape)}) with {type(error).__name__}: {error}\nCheck "
                "that model.likelihood(model(*model.train_inputs)) works in train mode and float64."
            ) from error
        is_square = self._is_low_rank or matrix.shape[-1] == mean.shape[-1]
        if noisy.event_shape != event_shape(model) or not is_square:
            raise GPNutsError(
                f"The targets have shape {list(model.train_targets.shape)}, but {name} gives a "
                f"mean of shape {list(noisy.mean.shape)} and a covariance of shape "
                f"{list(noisy.lazy_covariance_matrix.shape)}. Make the shapes agree."
            )
        return moments
