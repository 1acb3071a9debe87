"""The members' posteriors, by whichever `posterior` the model's class calls for."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.models import KroneckerMultiTaskGP, PairwiseGP
from botorch.models.approximate_gp import ApproximateGPyTorchModel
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
from gpnuts.modules.copying import private_copy
from gpnuts.modules.inspection import noise_inputs
from gpnuts.modules.latent.kinds import has_other_outcomes
from gpnuts.predict.mixture import as_mixture, normal_mixture
from gpnuts.predict.outcomes import OutcomePosterior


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
    return (
        posterior
        if isinstance(posterior, OutcomePosterior)
        else as_mixture(posterior, layout_of(model))
    )


def _plain_posterior(
    model: Any, inputs: list[Tensor], output_indices: list[int] | None, noise: bool | Tensor
) -> Posterior:
    model.eval()
    layout = layout_of(model)
    if isinstance(model, PairwiseGP):  # It transforms in its call, and a utility has no noise.
        return GPyTorchPosterior(model(*inputs))
    inputs = [model.transform_inputs(inputs[0]), *inputs[1:]]
    transform = getattr(model, "outcome_transform", None) if model._is_botorch else None
    with gpt_posterior_settings():
        distribution = model(*inputs)
        if noise is not False and has_other_outcomes(model):
            if isinstance(noise, Tensor):
                raise Unsupported(
                    f"The observations of a {type(model.likelihood).__name__} are not the latent "
                    "values plus noise. Pass observation_noise=True or False."
                )
            if noise:
                own, outer = (x and private_copy(x) for x in (model.likelihood, transform))
                return OutcomePosterior(normal_mixture(distribution), own, outer, inputs[0])
        if isinstance(noise, Tensor):
            mean = distribution.mean
            variances = layout.as_targets(noise).expand_as(mean).flatten(-layout.event_rank)
            covariance = distribution.lazy_covariance_matrix + DiagLinearOperator(variances)
            distribution = normal(mean, covariance, layout.event_rank)
        elif noise:
            distribution = model.likelihood(distribution, *noise_inputs(model, inputs))
    posterior = GPyTorchPosterior(distribution)
    if transform is not None:
        posterior = transform.untransform_posterior(posterior, X=inputs[0])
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

    Kronecker's is inexact, the generic one ignores noise given for a multitask model, and those of
    latent GPs predict from an approximation of their own.
    """
    method = cls.posterior if issubclass(cls, Model) else None
    replaced = (GPyTorchModel, KroneckerMultiTaskGP, ApproximateGPyTorchModel, PairwiseGP)
    return None if method in [x.posterior for x in replaced] else method
