"""Exact GP prediction for all members at once: dense Cholesky factors, float64, bounded memory.

GPyTorch's own prediction repeats the training inputs and factors for every t-batch, builds the
whole test covariance, and fails on a fantasy batch of size one.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from gpnuts.modules.dense import dense_moments
from gpnuts.modules.latent.kinds import prior_of
from gpnuts.modules.shapes import concatenate, expand_batch
from gpnuts.predict.deferred import deferred_matrices
from gpnuts.predict.mapping import Call, Members
from gpnuts.runtime.garbage import note_allocation

# Test points are taken at most this many at a time, and the covariance of more is deferred.
CHUNK = 512
# One call of a model's own code takes about as long as arithmetic on this many elements.
_CALL_ELEMENTS = 100_000

Blocks = Callable[..., list[Tensor]]
"""A function of one member with the arguments and the results of `prior_blocks`."""


def prior_moments(model: Any, *arguments: Any) -> list[Tensor]:
    """Return one member's prior mean and covariance. The inputs are followed by the keywords."""
    *inputs, keywords = arguments
    return dense_moments(prior_of(model, *inputs, **dict(keywords)))


def prior_blocks(model: Any, *arguments: Any) -> list[Tensor]:
    """Return one member's prior mean and covariance at test points, and that with its data.

    The arguments are the training inputs, as many test inputs, and the keywords. The model sees
    all points as one set, as the fit did, so that they share one origin for their distances.
    """
    *inputs, keywords = arguments
    train, test = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    joint = [concatenate(*pair, -2) for pair in zip(train, test, strict=True)]
    mean, covariance = prior_moments(model, *joint, keywords)
    size = mean.shape[-1] // joint[0].shape[-2] * train[0].shape[-2]
    return [mean[..., size:], covariance[..., size:, size:], covariance[..., size:, :size]]


def prior(members: Members, inputs: Sequence[Tensor], keywords: dict[str, Any]) -> list[Tensor]:
    """Return `prior_moments` for all members, at `... x member x *batch x n x d` inputs."""
    call = Call(prior_moments, inputs, [2] * len(inputs), [1, 2], (tuple(keywords.items()),))
    return members.loop(call) if keywords else members.map(call)


class Predictor:
    """The members of an ensemble, conditioned on its data.

    Tensors are float64, with the dimensions `... x member x *batch` before those named here.

    Args:
        members: In eval mode.
        train: The transformed training inputs, each `n x d`; none if there are no data.
        targets: `N`, which is `n` times the number of tasks. NaN marks a missing one.
        with_noise: Takes the prior mean and covariance of the targets, and adds their noise.
        keywords: Passed on to the model's `forward`.

    Attributes:
        blocks: Gives a member's prior at test points, and their covariance with the data.
        anchors: The inputs that `blocks` takes before the test points.
    """

    def __init__(
        self,
        members: Members,
        train: Sequence[Tensor],
        targets: Tensor,
        with_noise: Callable[[Tensor, Tensor], Tensor],
        keywords: dict[str, Any],
    ) -> None:
        self.members, self.anchors, self.keywords = members, list(train), keywords
        self.blocks: Blocks = prior_blocks
        self.rank = 1 + len(members.batch)  # of the factor's batch
        self.weights: list[Tensor] = []  # `1 x N`, if there are data
        self.is_observed: Tensor | None = None
        if not train:
            return
        mean, latent = prior(members, train, keywords)
        covariance, residual = with_noise(mean, latent), targets - mean
        if (is_missing := targets.isnan()).any():
            # A missing target becomes independent of all else, so it moves no prediction.
            self.is_observed = seen = ~is_missing.unsqueeze(-2)
            identity = torch.eye(targets.shape[-1], dtype=mean.dtype, device=mean.device)
            covariance = covariance.where(seen & seen.mT, identity)
            residual = residual.masked_fill(is_missing, 0.0)
        self.root = psd_safe_cholesky(covariance)
        note_allocation(self.root.nbytes)
        self.rank = self.root.dim() - 2
        columns, unfold = self._fold(residual.unsqueeze(-2))
        self.weights = [unfold(torch.cholesky_solve(columns.mT, self.root).mT)]

    def __call__(self, test: Sequence[Tensor]) -> tuple[Tensor, Tensor | LinearOperator]:
        """Return the posterior mean and covariance at `q x d` inputs, in their dtype."""
        dtype = next((x.dtype for x in test if x.is_floating_point()), torch.get_default_dtype())
        if test[0].shape[-2] <= CHUNK:
            mean, covariance = self._moments(test)
            return mean.to(dtype), covariance.to(dtype)
        widest = self._widest(test)
        one_by_one = [expand_batch(x, widest, 2).unsqueeze(-2).movedim(-3, 0) for x in test]
        mean, covariance = self._moments(one_by_one)
        variance = covariance.diagonal(dim1=-2, dim2=-1)
        mean, variance = (x.movedim(0, -2).flatten(-2).to(dtype) for x in (mean, variance))
        covariances = functools.cache(lambda: self._covariance(test).flatten(end_dim=-3))
        inner, size = math.prod(self.members.batch), self.members.size

        def compute(positions: Tensor) -> Tensor:
            if len(members := (positions // inner % size).unique()) > 1:
                return covariances()[positions]
            member, dim = int(members), -3 - len(self.members.batch)
            points = [expand_batch(x, widest, 2).narrow(dim, member, 1) for x in test]
            own = self.only(member)._covariance(points).flatten(end_dim=-3)
            if positions.numel() == len(own) == 1:
                return own.view(*positions.shape, *own.shape[1:])
            return own[positions // (inner * size) * inner + positions % inner]

        return mean, deferred_matrices(variance, compute)

    def only(self, member: int) -> "Predictor":
        """Return the predictor of one member, with a member dimension of size 1."""
        dim, one = -3 - len(self.members.batch), copy(self)

        def narrow(x: Tensor) -> Tensor:
            return x.narrow(dim, member, 1) if x.dim() >= -dim and x.shape[dim] > 1 else x

        one.members = self.members.only(member)
        one.anchors, one.weights = [*map(narrow, self.anchors)], [*map(narrow, self.weights)]
        one.is_observed = self.is_observed if self.is_observed is None else narrow(self.is_observed)
        if self.weights:
            one.root = narrow(self.root)
        return one

    def _whiten(self, rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.root, rows.mT, upper=False).mT

    def _widest(self, test: Sequence[Tensor]) -> torch.Size:
        """Return the batch shape of the posterior."""
        widest = expand_batch(test[0], (self.members.size, *self.members.batch), 2)
        for tensor in (*test[1:], *self.weights):
            widest = expand_batch(widest, tensor.shape[:-2], 2)
        return widest.shape[:-2]

    def _moments(self, test: Sequence[Tensor]) -> list[Tensor]:
        """Return the mean and the dense covariance, taking the t-batches a few at a time."""
        batch = self._widest(test)
        tensors = [expand_batch(x, batch, 2) for x in (*test, *self.weights)]
        leading, step = batch[: -self.rank], max(1, CHUNK // max(1, test[0].shape[-2]))
        if not leading or (len(leading) == 1 and leading[0] <= step):
            return self._condition(tensors)
        splits = [x.flatten(end_dim=len(leading) - 1).split(step) for x in tensors]
        moments = [self._condition(chunk) for chunk in zip(*splits, strict=True)]
        return [torch.cat(parts).unflatten(0, leading) for parts in zip(*moments, strict=True)]

    def _condition(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the moments at test inputs, which the weights follow if there are data."""
        if not self.weights:
            return prior(self.members, tensors, self.keywords)
        *test, weights = tensors
        mean, covariance, cross, whitened = self._against_data(test)
        if whitened.shape[-2] == 1:  # A matrix product would first copy both sides.
            explained = whitened.square().sum(-1, keepdim=True)
        else:
            explained = whitened @ whitened.mT
        return [mean + (cross * weights).sum(-1), covariance - explained]

    def _covariance(self, test: Sequence[Tensor]) -> Tensor:
        """Return the covariance of many points, tile by tile: a kernel makes many temporaries."""
        batch = self._widest(test)
        if not self.weights or len(batch) > self.rank:
            return self._moments(test)[1]
        tiles = [*zip(*(expand_batch(x, batch, 2).split(CHUNK, -2) for x in test), strict=True)]
        _, diagonal, _, parts = zip(*map(self._against_data, tiles), strict=True)
        ends = [0, *itertools.accumulate(part.shape[-2] for part in parts)]
        spans = [slice(*pair) for pair in itertools.pairwise(ends)]
        result = parts[0].new_empty(*batch, ends[-1], ends[-1])
        for j, i in itertools.combinations_with_replacement(range(len(tiles)), 2):
            tile = diagonal[i] if i == j else self._blocks(prior_blocks, tiles[j], tiles[i])[2]
            result[..., spans[i], spans[j]] = tile = tile - parts[i] @ parts[j].mT
            result[..., spans[j], spans[i]] = tile.mT
        return result

    def _against_data(self, test: Sequence[Tensor]) -> list[Tensor]:
        """Return the prior mean and covariance, that with the data, and the latter whitened."""
        mean, covariance, cross = self._blocks(self.blocks, self.anchors, test)
        cross = cross if self.is_observed is None else cross * self.is_observed
        rows, unfold = self._fold(cross)
        return [mean, covariance, cross, unfold(self._whiten(rows))]

    def _blocks(
        self, function: Blocks, train: Sequence[Tensor], test: Sequence[Tensor]
    ) -> list[Tensor]:
        def call(test: Sequence[Tensor]) -> Call:
            inputs, options = [*train, *test], (tuple(self.keywords.items()),)
            return Call(function, inputs, [2] * len(inputs), [1, 2, 2], options)

        # The model's own code takes all t-batches as one set of points. That is quicker than a
        # recording which has to compute the training rows again for each t-batch.
        count, rows = test[0].shape[: -2 - self.rank].numel(), self.root.shape[-1]
        own_cost = _CALL_ELEMENTS + (rows + count * test[0].shape[-2]) ** 2
        limit = own_cost * math.prod(self.members.batch) / count if count > 1 else math.inf
        # Recording a large covariance takes several times as long as computing it.
        may_replay = not self.keywords and test[0].shape[-2] <= CHUNK
        if may_replay and (blocks := self.members.replay(call(test), limit)):
            return blocks
        folded, (unfold, *_) = zip(*map(self._fold, test), strict=True)
        mean, covariance, cross = self.members.loop(call(folded))
        if folded[0].dim() == test[0].dim():
            return [mean, covariance, cross]
        mean = unfold(mean.unsqueeze(-1)).squeeze(-1)
        covariance = unfold(covariance).unflatten(-1, (len(mean), mean.shape[-1]))
        return [mean, covariance.diagonal(dim1=0, dim2=-2).movedim(-1, 0), unfold(cross)]

    def _fold(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Move the batch dimensions that the factor lacks into the rows; return the inverse too."""
        leading = tensor.shape[: -2 - self.rank]
        if not leading:
            return tensor, lambda result: result

        def unfold(result: Tensor) -> Tensor:
            sizes = leading.numel(), result.shape[-2] // max(1, leading.numel())
            return result.unflatten(-2, sizes).movedim(-3, 0).unflatten(0, leading)

        return tensor.flatten(end_dim=len(leading) - 1).movedim(0, -3).flatten(-3, -2), unfold
