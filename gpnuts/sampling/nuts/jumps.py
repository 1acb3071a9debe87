"""Proposals that carry a chain between modes, which NUTS crosses slowly or never.

A jump redraws the slowest few coordinates from a kernel density estimate of earlier points. The
Metropolis-Hastings rule accepts or rejects it, so a poor estimate costs time and nothing else.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from gpnuts.sampling.nuts.metric import Metric

ATTEMPTS = 16  # Before each transition. Without a gradient, they cost about as much as it does.
MAX_COORDINATES = 10
# Correlations across a transition: some coordinate must be stuck, and then all slow ones jump.
STUCK, SLOW = 0.7, 0.4
CENTRES_PER_GROUP = 256
NEIGHBOURS = 12  # A centre's kernel is as wide as this many of the nearest centres are spread.
MIN_WIDTH = 0.1  # In units of the metric. A chain that stood still gives centres with no spread.


class Jumps(NamedTuple):
    """A mixture of Gaussians in the `k` slow coordinates `readers @ position`, the slowest first.

    Attributes:
        readers: `[k, dim]`.
        movers: `[k, dim]`. Row `i` changes slow coordinate `i` by one, and no other.
        centres: `[count, k]`.
        widths: The standard deviations around each centre, `[count, k]`.
    """

    readers: np.ndarray
    movers: np.ndarray
    centres: np.ndarray
    widths: np.ndarray

    @property
    def attempts(self) -> int:
        """How many a chain tries before each transition."""
        return ATTEMPTS if len(self.centres) else 0


NO_JUMPS = Jumps(*np.empty((4, 0, 0)))


def estimate_jumps(
    groups: Sequence[np.ndarray], mean_square_move: np.ndarray, metric: Metric
) -> Jumps:
    """Fit jumps to earlier points, if NUTS alone is slow to move among them.

    Args:
        groups: Positions, each `[..., dim]`. Each group gets about the same weight.
        mean_square_move: The mean squared change of each coordinate in a transition, `[dim]`.
        metric: The one that the chains use.
    """
    points = np.concatenate([thinned(group.reshape(-1, len(mean_square_move))) for group in groups])
    with np.errstate(all="ignore"):
        variance = (points - points[0]).var(axis=0)
        correlation = np.where(variance > 0, 1 - mean_square_move / (2 * variance), 0)
    if not correlation.max() > STUCK:
        return NO_JUMPS
    slow = np.argsort(-correlation)[: min(MAX_COORDINATES, (correlation > SLOW).sum())]

    # The other coordinates follow as the metric expects, or a jump would fall off each ridge.
    covariances = metric.covariance_rows(slow)
    whitener = np.linalg.inv(np.linalg.cholesky(covariances[:, slow]))
    readers = np.zeros_like(covariances)
    readers[:, slow] = whitener

    centres = points @ readers.T
    standard = centres / centres.std(axis=0)
    _, nearest = KDTree(standard).query(standard, min(NEIGHBOURS, len(centres)))
    widths = np.maximum(centres[nearest].std(axis=1), MIN_WIDTH)
    return Jumps(readers, whitener @ covariances, centres, widths)


def thinned(points: np.ndarray) -> np.ndarray:
    """Return at most `CENTRES_PER_GROUP` of the points, evenly spaced."""
    return points[np.linspace(0, len(points) - 1, min(CENTRES_PER_GROUP, len(points)), dtype=int)]
