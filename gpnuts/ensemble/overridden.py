"""Prediction for a class that overrides how BoTorch or GPyTorch predicts.

Such a method was written for one model, so it runs on each member in turn.
"""

import functools
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from botorch.posteriors import GPyTorchPosterior, Posterior, TransformedPosterior
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.models import ExactGP
from torch import Tensor

from gpnuts.ensemble.caching import as_matrices
from gpnuts.ensemble.layout import Layout
from gpnuts.ensemble.normals import flat_normal, normal
from gpnuts.ensemble.stacking import layout_of, record_of
from gpnuts.errors import GPNutsError
from gpnuts.modules.shapes import expand_batch
from gpnuts.predict.deferred import deferred_covariance
from gpnuts.predict.predictor import Predictor
from gpnuts.runtime.gpytorch_internals import is_interleaved

_LIBRARIES = ("botorch", "gpytorch", "torch")  # Their methods take a batch of members.
_PREDICTOR = "_gpnuts_predictor"
_MEMBERS: WeakKeyDictionary[Predictor, list[Any]] = WeakKeyDictionary()


@functools.cache
def any_of(cls: type, *names: str) -> bool:
    """Return whether a user has written one of these methods of a class."""
    methods = filter(None, (getattr(cls, name, None) for name in names))
    return any(method.__module__.partition(".")[0] not in _LIBRARIES for method in methods)


def call(model: Any, inputs: Sequence[Tensor], kwargs: dict[str, Any]) -> MultivariateNormal:
    """Return `model(*inputs)` from each member's own `__call__`."""
    layout, inputs = layout_of(model), as_matrices(inputs)
    members = enumerate(_members(model))
    normals = [member(*(layout.pick(x, k, 2) for x in inputs), **kwargs) for k, member in members]
    return _joined_normal(normals, layout)


def posterior(
    model: Any, inputs: Sequence[Tensor], noise: bool | Tensor, kwargs: dict[str, Any]
) -> Posterior:
    """Return each member's own `posterior`, joined along the member dimension."""
    layout, posteriors = layout_of(model).of_data, []
    for k, member in enumerate(_members(model.eval())):
        own_noise = layout.pick(noise, k, 2) if isinstance(noise, Tensor) else noise
        points = (layout.pick(x, k, 2) for x in inputs)
        posteriors.append(member.posterior(*points, observation_noise=own_noise, **kwargs))
    return _joined(posteriors, layout)


class _Conditioned(ExactGP):
    """Comes after a member's own class, and predicts from the ensemble's factors."""

    def __call__(self, *args: Tensor, **kwargs: Any) -> Any:
        (predictor, layout), inputs = vars(self)[_PREDICTOR], as_matrices(args)
        dim = layout.dim(2)
        if kwargs or settings.prior_mode.on():
            return super().__call__(*args, **kwargs)
        spread = [expand_batch(x, layout.batch, 2).unsqueeze(dim) for x in inputs]
        mean, covariance = predictor(spread)
        covariance = covariance[(..., 0, *[slice(None)] * (-1 - dim))]
        return flat_normal(
            mean.squeeze(dim + 1), covariance, inputs[0].shape[-2], layout.event_rank
        )


@functools.cache
def _conditioned_class(cls: type) -> type:
    return type(cls.__name__, (cls, _Conditioned), {})


def _members(model: Any) -> list[Any]:
    """Return the members as ordinary models, which last as long as the ensemble's factors."""
    predictor = model._predictor({})
    if predictor not in _MEMBERS:
        members = [model._member(k) for k in range(model.num_mcmc_samples)]
        for k, member in enumerate(members) if isinstance(model, ExactGP) else ():
            member.__class__ = _conditioned_class(record_of(model).cls)
            vars(member)[_PREDICTOR] = predictor.only(k), layout_of(model)
        _MEMBERS[predictor] = members
    return _MEMBERS[predictor]


def _joined(posteriors: list[Any], layout: Layout) -> Posterior:
    first = posteriors[0]
    if isinstance(first, GPyTorchPosterior):
        return GPyTorchPosterior(_joined_normal([x.distribution for x in posteriors], layout))
    if not isinstance(first, TransformedPosterior):
        raise GPNutsError(f"A {type(first).__name__} cannot be made into a mixture.")

    def each_member(functions: list[Any], *args: Any) -> Tensor:
        results = [
            function(*(x if x is None else layout.pick(x, k, 2) for x in args))
            for k, function in enumerate(functions)
        ]
        return layout.stack(results, 2)

    transforms = [
        [getattr(x, f"_{name}_transform") for x in posteriors]
        for name in ("sample", "mean", "variance")
    ]
    joined: list[Any] = [each[0] and functools.partial(each_member, each) for each in transforms]
    return TransformedPosterior(_joined([x._posterior for x in posteriors], layout), *joined)


def _joined_normal(normals: list[Any], layout: Layout) -> MultivariateNormal:
    covariances = [x.lazy_covariance_matrix for x in normals]
    covariance = deferred_covariance(
        layout.stack([x.diagonal() for x in covariances], 1),
        lambda: layout.stack([x.to_dense() for x in covariances], 2),
    )
    mean = layout.stack([x.mean for x in normals], len(normals[0].event_shape))
    if isinstance(normals[0], MultitaskMultivariateNormal):
        return MultitaskMultivariateNormal(mean, covariance, interleaved=is_interleaved(normals[0]))
    return normal(mean, covariance, 1)
