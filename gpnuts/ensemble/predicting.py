"""An ensemble's `posterior`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from botorch.models import KroneckerMultiTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import Model
from botorch.models.utils.assorted import gpt_posterior_settings
from botorch.posteriors import GPyTorchPosterior, Posterior
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpnuts.ensemble.layout import Layout, expand_batch
from gpnuts.ensemble.normals import normal
from gpnuts.ensemble.stacking import layout_of
from gpnuts.errors import GPNutsError
from gpnuts.predict.mixture import as_mixture


class Unsupported(GPNutsError, NotImplementedError):
    """An ensemble cannot do this."""


class Predicting(GPyTorchModel):
    """Adds the member dimension to test points, and makes a mixture of the members' posteriors."""

    get_fantasy_model: Any
    input_transform: Any
    outcome_transform: Any
    _input_batch_shape: Any
    _raw_inputs: Any

    def posterior(  # type: ignore[override]  # BoTorch's other models have this signature
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
        **kwargs: Any,
    ) -> Posterior:
        """Return the mixture of the members' posteriors.

        Args:
            X: `... x q x d` points, or `q` points in one dimension. A tuple of such tensors if the
                model's `forward` takes several.
            output_indices: The outputs to return. All of them by default.
            observation_noise: Whether to add the model's noise, or `... x q x m` variances to add,
                on the scale of the transformed outcomes.
            posterior_transform: A BoTorch `PosteriorTransform`.
            kwargs: Passed on to the model's own `posterior`.

        Returns:
            A `GaussianMixturePosterior` whose `mean` is `... x member x q x m`, or a
            `TransformedMixturePosterior` under a nonlinear outcome transform.
        """
        inputs = [self._for_all_members(x) for x in ([X] if isinstance(X, Tensor) else X)]
        if isinstance(observation_noise, Tensor):
            observation_noise = self._noise_for_members(observation_noise, inputs[0].shape[-2])
        return self._mixture(inputs, output_indices, observation_noise, posterior_transform, kwargs)

    @property
    def _is_botorch(self) -> bool:
        # A plain model may have attributes named like BoTorch's transforms, and apply them itself.
        return issubclass(type(self).__bases__[1], Model)

    def _for_all_members(self, X: Tensor) -> Tensor:
        if X.dim() == 1:
            is_one_point = self.train_inputs is not None and self._raw_inputs[0].shape[-1] > 1
            X = X.unsqueeze(0 if is_one_point else -1)
        return expand_batch(layout_of(self).insert(X), self._input_batch_shape, 2)

    def _noise_for_members(self, noise: Tensor, rows: int) -> Tensor:
        noise = noise.reshape(-1, 1) if noise.dim() < 2 else noise
        return layout_of(self).insert(noise.expand(*noise.shape[:-2], rows, -1))

    def _mixture(
        self,
        inputs: list[Tensor],
        output_indices: list[int] | None,
        noise: bool | Tensor,
        posterior_transform: Any,
        kwargs: dict[str, Any],
    ) -> Posterior:
        own = own_posterior(type(self).__bases__[1])
        if own is None:
            posterior = self._plain_posterior(inputs, output_indices, noise)
            if posterior_transform is not None:
                posterior = posterior_transform(posterior=posterior, X=inputs[0])
        else:
            if output_indices is not None:
                kwargs = kwargs | {"output_indices": output_indices}
            posterior = own(
                self,
                *inputs,
                observation_noise=noise,
                posterior_transform=posterior_transform,
                **kwargs,
            )
        return as_mixture(posterior, layout_of(self))

    def _plain_posterior(
        self, inputs: list[Tensor], output_indices: list[int] | None, noise: bool | Tensor
    ) -> Posterior:
        self.eval()
        layout = layout_of(self)
        inputs = [self.transform_inputs(inputs[0]), *inputs[1:]]
        with gpt_posterior_settings():
            distribution = self(*inputs)
            if isinstance(noise, Tensor):
                mean = distribution.mean
                variances = layout.as_targets(noise).expand_as(mean).flatten(-layout.event_rank)
                covariance = distribution.lazy_covariance_matrix + DiagLinearOperator(variances)
                distribution = normal(mean, covariance, layout)
            elif noise:
                distribution = self.likelihood(distribution, *inputs)
        posterior = GPyTorchPosterior(distribution)
        if self._is_botorch and hasattr(self, "outcome_transform"):
            posterior = self.outcome_transform.untransform_posterior(posterior, X=inputs[0])
        if output_indices is None or layout.event_rank == 1:
            return posterior
        return _some_tasks(posterior, output_indices, layout)


def _some_tasks(posterior: Posterior, tasks: list[int], layout: Layout) -> Posterior:
    if not isinstance(posterior, GPyTorchPosterior):
        raise Unsupported("Under a nonlinear outcome transform, leave output_indices out.")
    mean = posterior.mean
    kept = torch.arange(mean.shape[-2:].numel()).view(mean.shape[-2:])[:, tasks].flatten()
    covariance = posterior.distribution.covariance_matrix[..., kept, :][..., kept]
    return GPyTorchPosterior(normal(mean[..., tasks], covariance, layout))


def own_posterior(cls: type) -> Callable[..., Posterior] | None:
    """Return the `posterior` of an unfitted class, or `None` if its ensembles do without it.

    Kronecker's is inexact, and the generic one ignores noise given for a multitask model.
    """
    method = cls.posterior if issubclass(cls, Model) else None
    return None if method in (GPyTorchModel.posterior, KroneckerMultiTaskGP.posterior) else method
