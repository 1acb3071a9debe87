"""The posterior of each term of a sum of kernels."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from botorch.posteriors import TransformedPosterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from linear_operator import to_linear_operator
from linear_operator.operators import SumLinearOperator
from torch import Tensor, nn

from gpnuts.ensemble.model import Ensemble
from gpnuts.errors import GPNutsError
from gpnuts.modules.dense import ROOTS, dense, terms_of
from gpnuts.modules.inspection import owner_of
from gpnuts.predict.mapping import Members, Recordings
from gpnuts.predict.mixture import normal_mixture
from gpnuts.predict.predictor import prior
from gpnuts.runtime.gpytorch_internals import is_interleaved

MEAN = "mean"

_TRIAL_ROWS = 8


def predict_components(model: Any, X: Any) -> dict[str, GaussianMixturePosterior]:
    """Return the mixture's prediction for each term of an additive kernel, such as a trend.

    The terms are those of `k1 + k2`, also inside a `ScaleKernel` or a product, or the kernels that
    the model's `forward` adds up. Their means and that of `"mean"` add up to the model's. They are
    in the user's units, except that a nonlinear outcome transform such as `Log` is not undone.

    Args:
        model: A fitted model.
        X: Points, as `posterior` takes them.

    Returns:
        The prior mean as `"mean"`, and each term under its kernel's path in the model.
    """
    terms = terms_of_sum(model)
    predictor = model.eval()._predictor({})
    silenced = {
        name: _without(predictor.members, [term for term in terms if term != name])
        for name in (MEAN, *terms)
    }
    _check_sum(model, predictor.members, silenced)

    def predict(members: Members) -> Any:
        own, view = copy.copy(predictor), _twin(model)
        own.members, vars(view)["_predictor"] = members, lambda _: own
        posterior = view.posterior(X)
        while isinstance(posterior, TransformedPosterior):
            posterior = posterior._posterior
        return posterior

    normals = {name: predict(members).distribution for name, members in silenced.items()}
    offset = normals[MEAN].mean
    return {
        name: normal_mixture(normal if name == MEAN else _shifted(normal, -offset))
        for name, normal in normals.items()
    }


def terms_of_sum(model: Any) -> list[str]:
    """Return the paths of the kernels whose sum may be a fitted model's covariance."""
    if not isinstance(model, Ensemble) or not model._raw_inputs:
        raise GPNutsError(
            "Components need one model with data and a sum of kernels, which "
            f"gpnuts.fit_fully_bayesian has fitted, but this is a {type(model).__name__}. Of a "
            "list, pass one of its `models`."
        )
    outermost = dict(_kernels_in(model, "", skipped=model.likelihood))
    inner = {x for kernel in outermost.values() for x in [*kernel.modules()][1:]}
    terms = [x for path, k in outermost.items() if k not in inner for x in _terms(path, k)]
    if len(terms) < 2:
        raise GPNutsError(
            "The model's kernel is no sum, so it has no components. Write it as one, as in "
            "ScaleKernel(RBFKernel()) + ScaleKernel(PeriodicKernel())."
        )
    return terms


def describe_kernel(kernel: Any) -> str:
    """Return a kernel as a short formula, such as `RBF × Periodic`."""
    if isinstance(kernel, ScaleKernel):
        return describe_kernel(kernel.base_kernel)
    if isinstance(kernel, ProductKernel):
        return " × ".join(map(describe_kernel, kernel.kernels))
    if isinstance(kernel, AdditiveKernel):
        return f"({' + '.join(map(describe_kernel, kernel.kernels))})"
    name = type(kernel).__name__.removesuffix("Kernel") or "Kernel"
    return name if kernel.active_dims is None else f"{name}{kernel.active_dims.tolist()}"


def _kernels_in(module: nn.Module, prefix: str, skipped: Any = None) -> Iterator[tuple[str, Any]]:
    for name, child in module._modules.items():
        if isinstance(child, Kernel):
            yield prefix + name, child
        elif child is not None and child is not skipped:
            yield from _kernels_in(child, f"{prefix}{name}.", skipped)


def _terms(path: str, kernel: Kernel) -> list[str]:
    parts = [_terms(*child) for child in _kernels_in(kernel, f"{path}.")]
    if isinstance(kernel, AdditiveKernel):
        return [term for part in parts for term in part]
    sums = [part for part in parts if len(part) > 1]
    return sums[0] if len(sums) == 1 else [path]


def _without(members: Members, paths: list[str]) -> Members:
    """Return the same members, with the kernels at these paths giving zeros."""

    def settle(model: Any) -> Any:
        model = members.settle(model)
        for path in paths:
            owner, name = owner_of(model, path)
            # Another term may hold the same kernel object, and needs it as it is.
            silent = owner._modules[name] = _twin(owner._modules[name])
            silent.forward = partial(_zeros, silent.forward)
        return model

    return replace(members, settle=settle, recordings=Recordings())


def _zeros(forward: Callable, *inputs: Any, **options: Any) -> Any:
    result = forward(*inputs, **options)
    if isinstance(result, Tensor):
        return torch.zeros_like(result)
    # A low-rank model keeps its number of features.
    if roots := [x for x in terms_of(result) if type(x) in ROOTS]:
        return SumLinearOperator(*(type(x)(torch.zeros_like(dense(x.root))) for x in roots))
    return to_linear_operator(torch.zeros_like(dense(result)))


def _check_sum(model: Any, whole: Members, silenced: dict[str, Members]) -> None:
    rows = [x[..., :_TRIAL_ROWS, :].detach() for x in model.train_inputs]
    expected, *parts = (prior(x, rows, {})[1] for x in (whole, *silenced.values()))
    if (sum(parts) - expected).abs().max() > 1e-9 * expected.abs().max():
        raise GPNutsError(
            f"The model's covariance is not the sum of {', '.join([*silenced][1:])}, so it has no "
            "such components. Hold one kernel that is written as a sum, as in (k1 + k2) * k3."
        )


def _twin(module: Any) -> Any:
    """Return a module with the same parts, whose own attributes can be replaced."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def _shifted(normal: Any, by: Tensor) -> Any:
    is_multitask = isinstance(normal, MultitaskMultivariateNormal)
    options = {"interleaved": is_interleaved(normal)} if is_multitask else {}
    return type(normal)(normal.mean + by, normal.lazy_covariance_matrix, **options)
