"""The members' posteriors, by whichever `posterior` the model's class calls for."""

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

from gpnuts.ensemble import overridden
from gpnuts.ensemble.layout import Layout
from gpnuts.ensemble.normals import normal
from gpnuts.ensemble.stacking import layout_of, record_of
from gpnuts.errors import GPNutsError
from gpnuts.modules.inspection import noise_inputs
from gpnuts.predict.mixture import as_mixture


class Unsupported(GPNutsError, NotImplementedError):
    """An ensemble cannot do this."""


def mixture_posterior(
    model: Any,
    inputs: list[Tensor],
    output_indices: list[int] | None,
    noise: bool | Tensor,
    posterior_transform: Any,
    kwargs: dict[str, Any],
) -> Posterior:
    """Return the mixture, for inputs and noise that have the member dimension in its place."""
    cls = record_of(model).cls
    if (own := _own_posterior(cls)) is None:
        posterior = _plain_posterior(model, inputs, output_indices, noise)
        if posterior_transform is not None:
            posterior = posterior_transform(posterior=posterior, X=inputs[0])
    else:
        kwargs = kwargs | {"posterior_transform": posterior_transform}
        if output_indices is not None:
            kwargs["output_indices"] = output_indices
        if overridden.any_of(cls, "posterior", "transform_inputs", "_apply_noise"):
            posterior = overridden.posterior(model, inputs, noise, kwargs)
        else:
            posterior = own(model, *inputs, observation_noise=noise, **kwargs)
    return as_mixture(posterior, layout_of(model))


def _plain_posterior(
    model: Any, inputs: list[Tensor], output_indices: list[int] | None, noise: bool | Tensor
) -> Posterior:
    model.eval()
    layout = layout_of(model)
    inputs = [model.transform_inputs(inputs[0]), *inputs[1:]]
    with gpt_posterior_settings():
        distribution = model(*inputs)
        if isinstance(noise, Tensor):
            mean = distribution.mean
            variances = layout.as_targets(noise).expand_as(mean).flatten(-layout.event_rank)
            covariance = distribution.lazy_covariance_matrix + DiagLinearOperator(variances)
            distribution = normal(mean, covariance, layout.event_rank)
        elif noise:
            distribution = model.likelihood(distribution, *noise_inputs(model, inputs))
    posterior = GPyTorchPosterior(distribution)
    if model._is_botorch and hasattr(model, "outcome_transform"):
        posterior = model.outcome_transform.untransform_posterior(posterior, X=inputs[0])
    if output_indices is None or layout.event_rank == 1:
        return posterior
    return _some_tasks(posterior, output_indices, layout)


def _some_tasks(posterior: Posterior, tasks: list[int], layout: Layout) -> Posterior:
    if not isinstance(posterior, GPyTorchPosterior):
        raise Unsupported("Under a nonlinear outcome transform, leave output_indices out.")
    mean = posterior.mean
    kept = torch.arange(mean.shape[-2:].numel()).view(mean.shape[-2:])[:, tasks].flatten()
    covariance = posterior.distribution.covariance_matrix[..., kept, :][..., kept]
    return GPyTorchPosterior(normal(mean[..., tasks], covariance, layout.event_rank))


def _own_posterior(cls: type) -> Callable[..., Posterior] | None:
    """Return the `posterior` of an unfitted class, or `None` if its ensembles do without it.

    Kronecker's is inexact, and the generic one ignores noise given for a multitask model.
    """
    method = cls.posterior if issubclass(cls, Model) else None
    return None if method in (GPyTorchModel.posterior, KroneckerMultiTaskGP.posterior) else method
