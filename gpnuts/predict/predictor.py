"""Exact GP prediction for all members at once: dense Cholesky factors, float64, bounded memory.

GPyTorch's own prediction repeats the training inputs and factors for every t-batch, builds the
whole test covariance, and fails on a fantasy batch of size one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from gpnuts.ensemble.layout import concatenate, expand_batch
from gpnuts.ensemble.looped import stack_each_member
from gpnuts.ensemble.normals import (
    dense_moments,
    flat_normal,
    interleaved_covariance,
    normal,
)
from gpnuts.ensemble.single import member_model
from gpnuts.ensemble.stacking import layout_of
from gpnuts.modules.copying import as_double
from gpnuts.predict.deferred import deferred_covariance

# Test points are taken at most this many at a time, and the covariance of more is deferred. With
# more training rows than this, kernels are evaluated for one member at a time.
CHUNK = 512
# Up to this many test points, their joint covariance costs less than another call of `forward`.
FEW = 32


class Predictor:
    """The members of an ensemble, conditioned on its data.

    Args:
        model: A float64 copy of the ensemble in eval mode, which nothing else changes.
        kwargs: Passed on to the model's `forward`.
    """

    def __init__(self, model: Any, kwargs: dict[str, Any]) -> None:
        self.model, self.kwargs, self.layout = model, kwargs, layout_of(model)
        rows = model._num_rows if model.train_targets is not None else 0
        loops = model._loops_forward or rows > CHUNK
        self.members = [member_model(model, s) for s in range(self.layout.size)] if loops else []
        self.train: list[Tensor] = list(model.train_inputs) if rows else []
        self.weights: list[Tensor] = []  # `... x 1 x n`, if there are data
        self.rank = 1 + len(self.layout.batch)  # of the factor's batch
        if rows:
            self._factorise()

    def __call__(self, inputs: Sequence[Tensor]) -> MultivariateNormal:
        """Return the posterior at `... x q x d` inputs, in their dtype."""
        dtype = next((x.dtype for x in inputs if x.is_floating_point()), torch.get_default_dtype())
        test = [as_double(x) for x in inputs]
        rows = test[0].shape[-2]
        if rows <= CHUNK:
            mean, covariance = (moment.to(dtype) for moment in self._moments(test))
        else:
            means, variances = [], []
            for chunk in zip(*(x.split(CHUNK // 4, dim=-2) for x in test), strict=True):
                mean, covariance = self._moments(chunk)
                means.append(mean)
                variances.append(covariance.diagonal(dim1=-2, dim2=-1).clone())
            mean, variance = torch.cat(means, dim=-1).to(dtype), torch.cat(variances, dim=-1)
            covariance = deferred_covariance(variance.to(dtype), lambda: self._moments(test)[1])
        return flat_normal(mean, covariance, rows, self.layout)

    def _factorise(self) -> None:
        count = len(self.train)

        def factorise(model: Any, *inputs: Tensor) -> list[Tensor]:
            prior = model.forward(*inputs[:count], **self.kwargs)
            mean, latent = dense_moments(prior)
            rows = [expand_batch(x, prior.batch_shape, 2) for x in inputs[:count]]
            noisy = model.likelihood(normal(prior.mean, latent, self.layout), *rows)
            covariances = [noisy.lazy_covariance_matrix.to_dense()]
            for given in inputs[count:]:
                replaced = torch.eye(latent.shape[-1]).to(latent).bool() & ~given.isnan()
                covariances.append(torch.where(replaced, latent + given, covariances[0]))
            return [mean, *map(psd_safe_cholesky, covariances)]

        # As in GPyTorch, noise given for new rows of a model that infers its noise shapes the
        # covariance alone. Entropy search relies on it.
        given = [] if self.model._given_noise is None else [self.model._given_noise.unsqueeze(-1)]
        mean, *roots = self._evaluate(factorise, [*self.train, *given], [1, 2, *[2] * len(given)])
        self.root, self.rank = roots[-1], roots[-1].dim() - 2
        residual = self.model.train_targets.flatten(-self.layout.event_rank) - mean
        columns, unfold = self._fold(residual.unsqueeze(-2))
        self.weights = [unfold(torch.cholesky_solve(columns.mT, roots[0]).mT)]

    def _moments(self, test: Sequence[Tensor]) -> list[Tensor]:
        """Return the mean and the dense covariance, taking the t-batches a few at a time."""
        tensors, widest = [*test, *self.weights], self.layout.expand(test[0], 2)
        for tensor in tensors[1:]:
            widest = expand_batch(widest, tensor.shape[:-2], 2)
        batch = widest.shape[:-2]
        tensors, leading = [expand_batch(x, batch, 2) for x in tensors], batch[: -self.rank]
        if not leading:
            return self._condition(tensors)
        step = max(1, (CHUNK // 4 if self.members else CHUNK) // max(1, test[0].shape[-2]))
        if len(leading) == 1 and leading[0] <= step:
            return self._condition(tensors)
        splits = [x.flatten(end_dim=len(leading) - 1).split(step) for x in tensors]
        moments = [self._condition(chunk) for chunk in zip(*splits, strict=True)]
        return [torch.cat(parts).unflatten(0, leading) for parts in zip(*moments, strict=True)]

    def _condition(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the moments at test inputs, which the weights follow if there are data."""
        test = tensors[: len(tensors) - len(self.weights)]
        joint, (unfold, *_) = zip(*map(self._fold, test), strict=True)
        is_batched, count, size = test[0].dim() > joint[0].dim(), len(joint), 0
        if self.train:
            pairs = zip(self.train, joint, strict=True)
            joint, size = tuple(concatenate(*pair, -2) for pair in pairs), self.root.shape[-1]

        def blocks(model: Any, *inputs: Tensor) -> list[Tensor]:
            prior = partial(model.forward, **self.kwargs)
            needs_grad = any(x.requires_grad for x in self.train)
            return prior_blocks(prior, inputs[:count], inputs[count:], size, needs_grad)

        # The t-batches' covariances are blocks of the joint one. A second call avoids the rest of
        # it, but code that goes wrong with batched parameters may do so with t-batches too.
        is_wasteful = is_batched and len(test[0]) > 1 and len(test[0]) * test[0].shape[-2] > FEW
        batches = test if is_wasteful and not self.members else []
        mean, covariance, cross = self._evaluate(blocks, [*joint, *batches], [1, 2, 2])
        if is_batched and not batches:
            mean = unfold(mean.unsqueeze(-1)).squeeze(-1)
            covariance = unfold(covariance).unflatten(-1, (len(mean), mean.shape[-1]))
            covariance = covariance.diagonal(dim1=0, dim2=-2).movedim(-1, 0)
        if not self.train:
            return [mean, covariance]
        whitened = unfold(torch.linalg.solve_triangular(self.root, cross.mT, upper=False).mT)
        return [mean + (unfold(cross) * tensors[-1]).sum(-1), covariance - whitened @ whitened.mT]

    def _evaluate(
        self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], trailing: list[int]
    ) -> list[Tensor]:
        if self.members:
            return stack_each_member(self.members, function, inputs, trailing, self.layout)
        return function(self.model, *inputs)

    def _fold(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Move the batch dimensions that the factor lacks into the rows; return the inverse too."""
        leading = tensor.shape[: -2 - self.rank]
        if not leading:
            return tensor, lambda result: result

        def unfold(result: Tensor) -> Tensor:
            sizes = leading.numel(), result.shape[-2] // max(1, leading.numel())
            return result.unflatten(-2, sizes).movedim(-3, 0).unflatten(0, leading)

        return tensor.flatten(end_dim=len(leading) - 1).movedim(0, -3).flatten(-3, -2), unfold


def prior_blocks(
    prior: Callable[..., MultivariateNormal],
    joint: Sequence[Tensor],
    test: Sequence[Tensor],
    size: int,
    data_needs_grad: bool = False,
) -> list[Tensor]:
    """Return the prior mean and covariance of test points and their covariance with the data.

    Args:
        prior: The `forward` of an ensemble or of one of its members.
        joint: The training inputs, followed by all test points.
        test: The test points in t-batches, or nothing to take them as they are in `joint`.
        size: The number of training values.
        data_needs_grad: Whether gradients must reach the training inputs, as for fantasies.
    """
    distribution = prior(*joint)
    covariance, event_rank = interleaved_covariance(distribution), len(distribution.event_shape)
    if event_rank == 2 or size == 0:  # some multi-output kernels fail on blocks that are not square
        covariance = covariance.to_dense()
    cross = covariance[..., size:, :size]
    if isinstance(cross, LazyEvaluatedKernelTensor) and not data_needs_grad:
        cross.x2 = cross.x2.detach()  # being joined to the test points gave it a gradient
    if test:
        return [*dense_moments(prior(*test)), cross.to_dense()]
    mean = distribution.mean.flatten(-event_rank)
    return [mean[..., size:], covariance[..., size:, size:].to_dense(), cross.to_dense()]
