"""The exact marginal likelihood, computed by the model's own modules."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gpytorch
import torch
from botorch.models.transforms.input import AffineInputTransform
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from linear_operator.operators import DenseLinearOperator, LinearOperator
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn

from gpnuts.ensemble.layout import event_rank_of
from gpnuts.ensemble.single import keep_layers_in_eval, likelihood_inputs
from gpnuts.errors import GPNutsError
from gpnuts.modules.dense import dense
from gpnuts.world import DenseNormal, without_validation

_NUMERICAL_FAILURES = (NanError, NotPSDError, torch.linalg.LinAlgError)
# The settings are global: fits on two threads would restore each other's.
_SETTINGS_LOCK = threading.RLock()


def event_shape(model: ExactGP) -> torch.Size:
    """The part of the targets' shape that one Gaussian covers: `[n]` or `[n, tasks]`."""
    return model.train_targets.shape[-event_rank_of(model) :]


def prepare(model: ExactGP) -> None:
    """Set up a private copy for `marginal`."""
    keep_layers_in_eval(model.train())
    for module in model.modules():
        if isinstance(module, AffineInputTransform) and not event_shape(model).numel():
            module.learn_coefficients = False
        if isinstance(module, Kernel | Mean):
            module.forward = partial(_dense_forward, module, module.forward)


def rehearse(model: ExactGP) -> None:
    """Run a prepared model, and check what it returns.

    Afterwards the model has `marginal_batch_shape`, and each kernel and mean that was called has
    `seen_inputs`, `[..., n, d]`.
    """
    for module in model.modules():
        if isinstance(module, Kernel | Mean):
            module.seen_inputs = None
    with torch.no_grad(), torch.random.fork_rng(devices=[]), without_validation():
        # RFFKernel draws its features on the first call.
        torch.default_generator.manual_seed(0)
        first = _checked_marginal(model)
        # MultiTaskGP has just checked its task column, which it would read on every call.
        model._validate_task_values = False
        second = _checked_marginal(model)
    pairs = ((first.loc, second.loc), (first.covariance_matrix, second.covariance_matrix))
    if not all(torch.allclose(*pair, rtol=1e-12, atol=0, equal_nan=True) for pair in pairs):
        raise GPNutsError(
            f"{type(model).__name__} has a random operation: two evaluations with the same "
            "parameters differ. Draw the random numbers once and keep them in a buffer, or use "
            "torch.nn.Dropout, which is switched off during the fit."
        )
    model.marginal_batch_shape = first.batch_shape


def observations(model: ExactGP) -> Tensor:
    """The targets as vectors, `[..., n * tasks]`."""
    return model.train_targets.flatten(-len(event_shape(model)))


def marginal(model: ExactGP) -> DenseNormal:
    """The distribution of `observations(model)` at the parameters that the model holds now."""
    try:
        with _exact_settings():
            return _as_vector(_output(model))
    except _NUMERICAL_FAILURES:
        # A factorisation inside the model failed: the density is zero here.
        like = observations(model)
        return DenseNormal(like, like.new_full((like.shape[-1],) * 2, math.nan))


def added_loss(model: ExactGP) -> Tensor:
    """The sum of the terms that the last `marginal` left for the likelihood, as SGPR's trace."""
    with _exact_settings():
        inputs = likelihood_inputs(model)
        terms = [term.loss(*inputs).sum() for term in model.added_loss_terms()]
    return sum(terms[1:], terms[0])


def _output(model: ExactGP) -> MultivariateNormal:
    return model.likelihood(model(*model.train_inputs), *likelihood_inputs(model))


def _as_vector(output: MultivariateNormal) -> DenseNormal:
    covariance = dense(output.lazy_covariance_matrix)
    if not isinstance(output, MultitaskMultivariateNormal):
        return DenseNormal(output.mean, covariance)
    if not output._interleaved:
        n, tasks = output.event_shape
        by_task = covariance.unflatten(-1, (tasks, n)).mT.flatten(-2)
        covariance = by_task.unflatten(-2, (tasks, n)).transpose(-3, -2).flatten(-3, -2)
    return DenseNormal(output.mean.flatten(-2), covariance)


def _checked_marginal(model: ExactGP) -> DenseNormal:
    name, targets = type(model).__name__, model.train_targets
    try:
        with _exact_settings():
            output = _output(model)
            result = _as_vector(output)
            batch_shape = torch.broadcast_shapes(result.batch_shape, observations(model).shape[:-1])
    except Exception as error:
        shapes = ", ".join(str(list(inputs.shape)) for inputs in model.train_inputs)
        raise GPNutsError(
            f"{name} fails on its own training data (inputs {shapes}, targets "
            f"{list(targets.shape)}) with {type(error).__name__}: {error}\nCheck that "
            "model.likelihood(model(*model.train_inputs)) works in train mode and in float64."
        ) from error
    if (
        output.event_shape != event_shape(model)
        or result.covariance_matrix.shape[-1] != result.loc.shape[-1]
    ):
        raise GPNutsError(
            f"The targets have shape {list(targets.shape)}, but {name} gives a mean of shape "
            f"{list(output.mean.shape)} and a covariance of shape "
            f"{list(result.covariance_matrix.shape)}. Make the shapes agree."
        )
    return result.expand(batch_shape)


def _dense_forward(module: nn.Module, forward: Callable, *inputs: Any, **options: Any) -> Any:
    """Densify kernel by kernel: sums and products of lazy results take root decompositions."""
    if module.seen_inputs is None and inputs and isinstance(inputs[0], Tensor):
        module.seen_inputs = inputs[0].detach()
    result = forward(*inputs, **options)
    return DenseLinearOperator(dense(result)) if isinstance(result, LinearOperator) else result


@contextlib.contextmanager
def dense_settings() -> Iterator[None]:
    """Make GPyTorch dense, deterministic and traceable."""
    with (
        _SETTINGS_LOCK,
        gpytorch.settings.trace_mode(True),
        gpytorch.settings.lazily_evaluate_kernels(False),
        gpytorch.settings.fast_computations(False, False, False),
    ):
        yield


@contextlib.contextmanager
def _exact_settings() -> Iterator[None]:
    with dense_settings():
        default_dtype = torch.get_default_dtype()
        try:
            # A `torch.empty(n)` in a kernel, as in NewtonGirardAdditiveKernel, must not round.
            torch.set_default_dtype(torch.float64)
            yield
        finally:
            torch.set_default_dtype(default_dtype)
