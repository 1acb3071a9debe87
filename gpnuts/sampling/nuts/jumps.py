"""Proposals that carry a chain between modes, which NUTS crosses slowly or never.

A jump redraws the slowest few coordinates from a kernel density estimate of earlier points. The
Metropolis-Hastings rule accepts or rejects it, so a poor estimate costs time and nothing else.
A posterior that is nearly Gaussian is redrawn whole in the same way, for less than a trajectory.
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

WHOLE_ATTEMPTS, MAX_WHOLE_COORDINATES = 3, 16
WHOLE_WIDTHS = (1.0, 1.0, 1.0, 1.0, 1.6)  # The wide one keeps a chain from sticking in a tail.
MAX_MISFIT = 1.0  # The deviation of the log importance ratios at which half are accepted.


class Jumps(NamedTuple):
    """A mixture of Gaussians in the `k` slow coordinates `readers @ position`, the slowest first.

    Attributes:
        readers: `[k, dim]`.
        movers: `[k, dim]`. Row `i` changes slow coordinate `i` by one, and no other.
        centres: `[count, k]`.
        widths: The standard deviations around each centre, `[count, k]`.
        is_whole: Whether each redraws the whole position, so that NUTS need take only one step.
    """

    readers: np.ndarray
    movers: np.ndarray
    centres: np.ndarray
    widths: np.ndarray
    is_whole: bool = False

    @property
    def attempts(self) -> int:
        """How many a chain tries before each transition."""
        return WHOLE_ATTEMPTS if self.is_whole else ATTEMPTS if len(self.centres) else 0


_EMPTY = np.empty((0, 0))
NO_JUMPS = Jumps(_EMPTY, _EMPTY, _EMPTY, _EMPTY)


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


def whole_jumps(
    visited: np.ndarray, positions: np.ndarray, log_densities: np.ndarray, metric: Metric
) -> Jumps:
    """Return jumps from the Gaussian that the metric stands for, if most would be accepted.

    Args:
        visited: Positions and gradients, `[count, 2, dim]`, which give its mean.
        positions: Draws, `[draws, dim]`.
        log_densities: Theirs, `[draws]`.
        metric: The one that the chains use.
    """
    if (dim := positions.shape[1]) > MAX_WHOLE_COORDINATES:
        return NO_JUMPS
    covariance = metric.covariance_rows(np.arange(dim))
    root, (position, gradient) = np.linalg.cholesky(covariance), visited.mean(axis=0)
    readers = np.linalg.inv(root)
    centre = readers @ (position - covariance @ gradient)
    log_ratios = log_densities + np.square(positions @ readers.T - centre).sum(axis=1) / 2
    if not log_ratios.std() < MAX_MISFIT:
        return NO_JUMPS
    widths = np.outer(WHOLE_WIDTHS, np.ones(dim))
    return Jumps(readers, root.T, np.tile(centre, (len(widths), 1)), widths, is_whole=True)


def thinned(points: np.ndarray) -> np.ndarray:
    """Return at most `CENTRES_PER_GROUP` of the points, evenly spaced."""
    return points[np.linspace(0, len(points) - 1, min(CENTRES_PER_GROUP, len(points)), dtype=int)]
