"""The exact marginal likelihood, computed by the model's own modules."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from botorch.models.transforms.input import AffineInputTransform
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn

from gpnuts.errors import GPNutsError
from gpnuts.modules.dense import dense_moments, make_kernels_dense, with_given_noise
from gpnuts.modules.inspection import (
    event_shape,
    learned_buffers,
    skip_task_checks,
    train_as_in_a_fit,
    training_noise_inputs,
)
from gpnuts.modules.numerics import exact_numerics
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.world import DenseNormal, without_validation

_NUMERICAL_FAILURES = (NanError, NotPSDError, torch.linalg.LinAlgError)


class Marginal:
    """The distribution of a GP's targets, at whichever parameters the GP holds.

    Args:
        model: A private copy, which this takes over. It is run, and what it returns is checked.
        given_noise: Variances `[..., n]` that replace the likelihood's, where they are not NaN.

    Attributes:
        batch_shape: That of the distribution.
        observations: The targets as vectors, `[..., n * tasks]`, with 0 for a missing one.
        is_observed: Which of them are not missing.
        inputs: What each kernel and mean was called on, `[..., n, d]`.
        buffers: By path, those that the model has learned or drawn, which its members need too.
    """

    def __init__(self, model: ExactGP, given_noise: Tensor | None = None) -> None:
        self.model, self.given_noise = train_as_in_a_fit(model), given_noise
        targets = model.train_targets.flatten(-len(event_shape(model)))
        self.is_observed, self.observations = ~targets.isnan(), targets.nan_to_num(0.0)
        self._has_gaps = not self.is_observed.all()
        make_kernels_dense(model)
        for module in model.modules():
            if isinstance(module, AffineInputTransform) and not targets.shape[-1]:
                module.learn_coefficients = False
        fixed = dict(model.named_buffers()).keys() - learned_buffers(model)
        # RFFKernel draws its features on the first call.
        with torch.no_grad(), OwnGenerator(0), without_validation:
            with _inputs_noted(model) as self.inputs:
                first = self._checked()
            skip_task_checks(model)
            second = self._checked()
        pairs = ((first.loc, second.loc), (first.covariance_matrix, second.covariance_matrix))
        if not all(torch.allclose(*pair, rtol=1e-12, atol=0, equal_nan=True) for pair in pairs):
            raise GPNutsError(
                f"{type(model).__name__} has a random operation: two evaluations with the same "
                "parameters differ. Draw the random numbers once and keep them in a buffer, or use "
                "torch.nn.Dropout, which is switched off during the fit."
            )
        self.batch_shape = first.batch_shape
        self.buffers = {path: x.clone() for path, x in model.named_buffers() if path not in fixed}

    def distribution(self) -> DenseNormal:
        """Return the distribution of `observations`."""
        try:
            with exact_numerics():
                return self._as_vector(*self._outputs())
        except _NUMERICAL_FAILURES:
            # A factorisation inside the model has failed, so the density is zero here.
            like = self.observations
            return DenseNormal(like, like.new_full((like.shape[-1],) * 2, math.nan))

    def added_loss(self) -> Tensor:
        """Return the sum of the terms that the last `distribution` left, such as SGPR's trace."""
        with exact_numerics():
            inputs = training_noise_inputs(self.model)
            terms = [term.loss(*inputs).sum() for term in self.model.added_loss_terms()]
        return sum(terms[1:], terms[0])

    def _outputs(self) -> tuple[MultivariateNormal, MultivariateNormal]:
        latent = self.model(*self.model.train_inputs)
        return latent, self.model.likelihood(latent, *training_noise_inputs(self.model))

    def _as_vector(self, latent: MultivariateNormal, noisy: MultivariateNormal) -> DenseNormal:
        mean, covariance = dense_moments(noisy)
        if self.given_noise is not None:
            covariance = with_given_noise(dense_moments(latent)[1], covariance, self.given_noise)
        if self._has_gaps:
            # A missing target becomes an independent 0, at which its density is 1.
            seen = self.is_observed
            alone = torch.eye(seen.shape[-1], dtype=mean.dtype) / math.tau
            mean = mean.where(seen, 0.0)
            covariance = covariance.where(seen[..., :, None] & seen[..., None, :], alone)
        return DenseNormal(mean, covariance)

    def _checked(self) -> DenseNormal:
        model, name = self.model, type(self.model).__name__
        try:
            with exact_numerics():
                latent, noisy = self._outputs()
                result = self._as_vector(latent, noisy)
                batch_shape = torch.broadcast_shapes(
                    result.batch_shape, self.is_observed.shape[:-1]
                )
        except Exception as error:
            shapes = ", ".join(str(list(inputs.shape)) for inputs in model.train_inputs)
            raise GPNutsError(
                f"{name} fails on its own training data (inputs {shapes}, targets "
                f"{list(model.train_targets.shape)}) with {type(error).__name__}: {error}\nCheck "
                "that model.likelihood(model(*model.train_inputs)) works in train mode and float64."
            ) from error
        is_square = result.covariance_matrix.shape[-1] == result.loc.shape[-1]
        if noisy.event_shape != event_shape(model) or not is_square:
            raise GPNutsError(
                f"The targets have shape {list(model.train_targets.shape)}, but {name} gives a "
                f"mean of shape {list(noisy.mean.shape)} and a covariance of shape "
                f"{list(result.covariance_matrix.shape)}. Make the shapes agree."
            )
        return result.expand(batch_shape)


@contextlib.contextmanager
def _inputs_noted(model: nn.Module) -> Iterator[dict[nn.Module, Tensor]]:
    """Collect the first argument of each kernel and mean. GPyTorch runs no forward hooks."""
    seen: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, forward: Callable, *inputs: Any, **options: Any) -> Any:
        if inputs and isinstance(inputs[0], Tensor):
            seen.setdefault(module, inputs[0].detach())
        return forward(*inputs, **options)

    forwards = {x: x.forward for x in model.modules() if isinstance(x, Kernel | Mean)}
    for module, forward in forwards.items():
        module.forward = partial(note, module, forward)
    yield seen
    for module, forward in forwards.items():
        module.forward = forward
