"""The affine map that makes the target look like a standard normal, and its estimation.

The estimate minimises the Fisher divergence, so it uses gradients as well as positions
(Seyboldt, Carlson and Carpenter, arXiv:2603.18845).
"""

from typing import NamedTuple

import numpy as np

RIDGE = 0.4  # Shrinks the low-rank part towards the diagonal where few points support it.
SHARP = 3.0  # An axis that stretches or shrinks by more than this is not noise.
MAX_SUBSPACE = 256  # Bounds the cubic cost of the low-rank part.


class Metric(NamedTuple):
    """Maps a white vector `v` to `scale * (v + axes.T @ ((lengths - 1) * (axes @ v)))`.

    Attributes:
        scale: The diagonal part, `[dim]`.
        axes: Orthonormal rows, `[rank, dim]`.
        lengths: The stretch along each axis, `[rank]`.
    """

    scale: np.ndarray
    axes: np.ndarray
    lengths: np.ndarray

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Metric":
        """Return the metric that only rescales each coordinate."""
        return cls(scale, np.empty((0, len(scale))), np.empty(0))

    @property
    def log_volume(self) -> float:
        """The log determinant of the map."""
        return float(np.log(self.scale).sum() + np.log(self.lengths).sum())

    def covariance_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows of the covariance of the mapped vector, `[len(rows), dim]`."""
        white = (self.axes[:, rows].T * (self.lengths**2 - 1)) @ self.axes
        white[np.arange(len(rows)), rows] += 1
        return self.scale[rows, None] * white * self.scale


def estimate_metric(points: np.ndarray, previous: Metric, cutoff: float | None) -> Metric:
    """Fit a metric to the points that a chain has visited.

    Args:
        points: Positions and gradients, `[count, 2, dim]`.
        previous: Gives the scale of coordinates that the points say nothing about.
        cutoff: An axis is kept if it stretches or shrinks by more than this factor.
            `None` asks for a diagonal metric.
    """
    with np.errstate(all="ignore"):
        centred = points - points[0]  # Exactly zero for a chain that has not moved.
        centred -= centred.mean(axis=0)
        position_squares, gradient_squares = np.einsum("nkd,nkd->kd", centred, centred)
        scale = (position_squares / gradient_squares) ** 0.25
    known = (scale > 1e-10) & (scale < 1e10)
    scale = np.where(known, scale, previous.scale)
    if cutoff is None or not known.all():
        return Metric.diagonal(scale)

    positions, gradients = centred[:, 0] / scale, centred[:, 1] * scale
    basis = np.eye(min(len(scale), MAX_SUBSPACE))
    if len(scale) > MAX_SUBSPACE:
        rows = np.linspace(0, len(points) - 1, MAX_SUBSPACE // 2).astype(int)
        basis = np.linalg.qr(np.vstack([positions[rows], gradients[rows]]).T).Q
        positions, gradients = positions @ basis, gradients @ basis
    try:
        variances, axes = shrunk_axes(
            positions.T @ positions, gradients.T @ gradients, RIDGE * len(scale)
        )
    except np.linalg.LinAlgError:  # A chain that is still falling has huge, parallel gradients.
        return Metric.diagonal(scale)
    keep = beyond(variances, cutoff)
    return Metric(scale, axes[:, keep].T @ basis.T, np.sqrt(variances[keep]))


def shrunk_axes(
    positions: np.ndarray, gradients: np.ndarray, weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances and axes (columns) that fit two scatter matrices.

    `weight` made-up points from a standard normal keep noise out. They would also blunt a sharp
    ridge, so a second pass takes them from a Gaussian with the sharp axes of the first.
    """
    variances, axes = np.ones(len(positions)), np.eye(len(positions))
    for _ in range(2):
        variances, axes = np.linalg.eigh(
            solve_riccati(
                positions + weight * (axes * variances) @ axes.T,
                gradients + weight * (axes / variances) @ axes.T,
            )
        )
        fitted = variances, axes
        sharp = beyond(variances, SHARP)
        if not sharp.any():
            break
        variances = np.where(sharp, variances, 1.0)
    return fitted


def beyond(variances: np.ndarray, factor: float) -> np.ndarray:
    """Which axes stretch or shrink by more than `factor`."""
    return (variances > factor**2) | ((variances > 0) & (variances < factor**-2))


def solve_riccati(positions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return the positive definite `S` for which `S @ gradients @ S == positions`."""
    factor = np.linalg.cholesky(gradients)
    values, vectors = np.linalg.eigh(factor.T @ positions @ factor)
    half = np.linalg.solve(factor.T, vectors) * np.abs(values) ** 0.25
    return half @ half.T
