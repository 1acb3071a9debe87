"""The latent function at the data, as an offset plus features times standard normal coefficients.

The coefficients are the function's whitened values at the anchors: the distinct rows, or beyond
`MAX_FULL_ROWS` of those, the inducing points.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpnuts.modules.dense import dense, dense_moments
from gpnuts.modules.latent.kinds import prior_of, strategy_of
from gpnuts.modules.numerics import exact_numerics, lazy_kernels

MAX_FULL_ROWS = 300
JITTER = 1e-8
"""Added to the anchors' variances, as a share of their mean."""


class Whitened(NamedTuple):
    """The prior at k sites, which are distinct rows, rows or comparisons.

    Attributes:
        anchors: `[m, d]`.
        jitter: What was added to their variances.
        factor: The lower Cholesky factor of their covariance, `[m, m]`.
        offset: The mean, `[k]`.
        features: `[k, m]`.
        unexplained: The variance that the coefficients leave, `[k]`. `None` if they leave none.
    """

    anchors: Tensor
    jitter: Tensor
    factor: Tensor
    offset: Tensor
    features: Tensor
    unexplained: Tensor | None = None


class Design:
    """Which points carry a latent GP's function, and how its observations depend on them.

    Args:
        model: Fitted or not.
        inputs: Untransformed, `[n, d]`.
        targets: `[n]`, or comparisons `[c, 2]`.
        fitted: How many of the rows decide whether the inducing points are used.

    Attributes:
        is_sparse: Whether they are.
        size: The number of coefficients.
        places: The site of each observation, or `None` if each has its own.
        pairs: For each comparison of different points, the anchors of its winner and its loser.
    """

    def __init__(
        self, model: Any, inputs: Tensor, targets: Tensor, fitted: int | None = None
    ) -> None:
        distinct, groups = inputs.unique(dim=0, return_inverse=True)
        strategy, count = strategy_of(model), len(groups[:fitted].unique())
        self.size = len(strategy.inducing_points) if strategy else count
        self.is_sparse = count > max(MAX_FULL_ROWS, self.size)
        self.places: Tensor | None = None
        self.pairs: Tensor | None = None
        if self.is_sparse:
            return
        order, rows = _spread_out(distinct), torch.arange(len(inputs), device=inputs.device)
        self._chosen = torch.empty_like(order).scatter_reduce(
            0, groups, rows, "amin", include_self=False
        )[order]
        self.size, places = len(order), order.argsort()[groups]
        if targets.dim() == 1:
            self.places = places
        else:  # Between equal points, either outcome has probability ½ whatever the utility.
            self.pairs = (pairs := places[targets.long()])[pairs[:, 0] != pairs[:, 1]]

    def whiten(self, model: Any, inputs: Tensor) -> Whitened:
        """Return an unfitted model's prior at transformed inputs: NaN, if it has no factor."""
        with exact_numerics(on_host=False):
            if self.is_sparse:
                return _through_inducing_points(model, inputs)
            anchors = inputs.index_select(0, self._chosen)
            mean, covariance = dense_moments(prior_of(model, anchors))
            jitter, factor = _factorise(covariance)
            if self.pairs is None:
                return Whitened(anchors, jitter, factor, mean, factor)
            winners, losers = self.pairs.unbind(-1)
            offset, features = (
                x.index_select(0, winners) - x.index_select(0, losers) for x in (mean, factor)
            )
            return Whitened(anchors, jitter, factor, offset, features)

    def by_observation(self, values: Tensor, dim: int = -1) -> Tensor:
        """Turn one value for each site into one for each observation."""
        return values if self.places is None else values.index_select(dim, self.places)

    def by_site(self, values: Tensor) -> Tensor:
        """Add up the values, `[n]`, of each site's observations."""
        if self.places is None:
            return values
        return values.new_zeros(self.size).index_add(0, self.places, values)


def _through_inducing_points(model: Any, inputs: Tensor) -> Whitened:
    anchors = strategy_of(model).inducing_points
    m = len(anchors)
    with lazy_kernels():
        prior = prior_of(model, torch.cat([anchors, inputs]))
        covariance = prior.lazy_covariance_matrix
        jitter, factor = _factorise(dense(covariance[:m, :m]))
        cross, variance = dense(covariance[m:, :m]), covariance[m:, m:].diagonal()
    identity = torch.eye(m, dtype=factor.dtype, device=factor.device)
    features = cross @ torch.linalg.solve_triangular(factor.mT, identity, upper=True)
    unexplained = (variance - features.square().sum(-1)).clamp(min=0) + jitter
    return Whitened(anchors, jitter, factor, prior.mean[m:], features, unexplained)


def _factorise(covariance: Tensor) -> tuple[Tensor, Tensor]:
    jitter = JITTER * covariance.diagonal().mean()
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    return jitter, torch.linalg.cholesky_ex(covariance + jitter * identity)[0]


def _spread_out(points: Tensor) -> Tensor:
    """Order points so that each is the farthest from those before it.

    The Cholesky factor then goes from coarse to fine, and changes slowly with the hyperparameters.
    """
    points = points.detach().double()
    points = (points / (points.amax(0) - points.amin(0))).nan_to_num(0, 0, 0)
    distances = torch.cdist(points, points).float().cpu().numpy()
    order, gaps = [0], distances[0].copy()
    for _ in range(1, len(points)):
        gaps[order[-1]] = -1
        order.append(int(gaps.argmax()))
        gaps = gaps.clip(max=distances[order[-1]])
    return torch.tensor(order, device=points.device)
