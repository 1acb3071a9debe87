"""Prediction through m coefficients in place of n rows: low-rank kernels, and latent GPs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from gpnuts.modules.dense import keeping_structure
from gpnuts.modules.low_rank import low_rank_moments
from gpnuts.predict.mapping import Call, Members
from gpnuts.predict.predictor import Blocks, Predictor
from gpnuts.runtime.garbage import note_allocation

_MAX_ELEMENTS = 2**22  # Of the features that are held at a time.
_ROUNDING = 1e-14


class ProjectedPredictor(Predictor):
    """Members that each hold a Gaussian over coefficients v, whose prior is standard normal.

    Args:
        members: In eval mode.
        blocks: Its last result, times `basis` transposed, is a test point's covariance with v.
        anchors: The inputs that `blocks` takes before the test points.
        information: The precision of v less the identity, `m x m`.
        pulls: The precision of v times its mean, `1 x m`.
        basis: `m x m`. `None` stands for the identity.
    """

    def __init__(
        self,
        members: Members,
        blocks: Blocks,
        anchors: Sequence[Tensor],
        information: Tensor,
        pulls: Tensor,
        basis: Tensor | None = None,
    ) -> None:
        super().__init__(members, [], torch.empty(0), lambda _, covariance: covariance, {})
        self.blocks, self.anchors, self.rank = blocks, list(anchors), information.dim() - 2
        identity = torch.eye(pulls.shape[-1], dtype=pulls.dtype, device=pulls.device)
        # Where the data say nothing, rounding must not leave less than no information.
        slack = _ROUNDING * (1 + information.diagonal(dim1=-2, dim2=-1).sum(-1).detach())
        precision = information + (1 + slack[..., None, None]) * identity
        covariance = torch.cholesky_inverse(psd_safe_cholesky(precision))
        root, mean = psd_safe_cholesky(identity - covariance).mT, pulls @ covariance
        self.root, mean = (root, mean) if basis is None else (root @ basis, mean @ basis)
        self.weights = [mean]
        note_allocation(self.root.nbytes)

    def _whiten(self, rows: Tensor) -> Tensor:
        return rows @ self.root.mT


def feature_blocks(model: Any, *arguments: Any) -> list[Tensor]:
    """Return one member's prior mean and covariance at test points, and its features there."""
    mean, features, diagonal = low_rank_prior(model, *arguments[:-1])
    return [mean, features @ features.mT + diagonal.diag_embed(), features]


def low_rank_predictor(
    members: Members,
    train: Sequence[Tensor],
    targets: Tensor,
    noise_of: Callable[[Tensor, Tensor], Tensor],
    count: int,
) -> Predictor:
    """Condition members whose covariance is low-rank, a few rows at a time.

    Args:
        members: In eval mode.
        train: The transformed training inputs, each `n x d`.
        targets: `n`. NaN marks a missing one.
        noise_of: Takes the prior mean and variance of the targets, and returns their noise.
        count: The number of features.
    """
    batch = max(math.prod(train[0].shape[:-2]), members.size * math.prod(members.batch))
    step = max(1, _MAX_ELEMENTS // (count * batch))

    def chunks() -> Iterator[list[Tensor]]:
        for inputs in zip(*(x.split(step, -2) for x in train), strict=True):
            yield members.loop(Call(low_rank_prior, inputs, [2] * len(inputs), [1, 2, 1]))

    parts = [(mean, x.square().sum(-1), diagonal) for mean, x, diagonal in chunks()]
    mean, explained, diagonal = (torch.cat(column, -1) for column in zip(*parts, strict=True))
    precisions = 1 / (diagonal + noise_of(mean, explained + diagonal))
    if (is_missing := targets.isnan()).any():
        precisions = precisions * ~is_missing
    residuals = (targets.nan_to_num(0.0) - mean) * precisions
    information, pulls = mean.new_zeros(()), mean.new_zeros(())
    rows = (x.unsqueeze(-2).split(step, -1) for x in (precisions, residuals))
    for (_, features, _), weights, pull in zip(chunks(), *rows, strict=True):
        information = information + (features.mT * weights) @ features
        pulls = pulls + pull @ features
    return ProjectedPredictor(members, feature_blocks, [], information, pulls)


def low_rank_prior(model: Any, *inputs: Tensor) -> list[Tensor]:
    """Return one member's prior as the fields of `LowRank`."""
    with keeping_structure():
        return list(low_rank_moments(model.forward(*inputs)))
