"""Targets with known answers, as C functions that need nothing from gpnuts."""

import ctypes
import functools
from types import SimpleNamespace

import numba
import numpy as np
from numba import types

from gpnuts.sampling.nuts.chain import Chain, Monitor, Runner
from gpnuts.sampling.nuts.metric import Metric

DOUBLES = types.CPointer(types.float64)
MAX_Z = 4.5
CORRELATED = [[1.0, 0.0, 0.0], [0.9, 0.5, 0.0], [-0.6, 0.4, 1.2]]


@functools.cache
def compiled():
    @numba.cfunc(types.int32(DOUBLES, DOUBLES, DOUBLES, DOUBLES))
    def evaluate(context, position, gradient, value):
        dim, skewed = int(context[0]), context[1] > 0
        value[0] = 0.0
        for j in range(dim):
            gradient[j] = 0.0
        for i in range(dim):
            white = 0.0
            for j in range(dim):
                white += context[2 + i * dim + j] * position[j]
            value[0] += np.exp(white) - 2 * white if skewed else white * white / 2
            slope = np.exp(white) - 2 if skewed else white
            for j in range(dim):
                gradient[j] += context[2 + i * dim + j] * slope
        return 0

    return evaluate


class Mixed:
    """`mixing @ z` for independent `z`, standard normal or (if skewed) the log of Gamma(2)."""

    def __init__(self, mixing, skewed=False):
        self.mixing, self.skewed, self.dim = np.array(mixing, dtype=float), skewed, len(mixing)
        self.unmixing = np.linalg.inv(self.mixing)
        self._context = np.concatenate([[self.dim, skewed], self.unmixing.ravel()])

    def exact(self, rng, count):
        shape = count, self.dim
        sources = np.log(rng.gamma(2, size=shape)) if self.skewed else rng.normal(size=shape)
        return sources @ self.mixing.T

    def value_and_grad(self, position):
        arrays = self._context, np.array(position), np.empty(self.dim), np.empty(1)
        compiled().ctypes(*(a.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for a in arrays))
        return arrays[3].item(), arrays[2]

    def evaluator(self):
        context = self._context
        address = compiled().address
        return SimpleNamespace(
            address=address,
            value_address=address,
            fallback_address=address,
            context=context.ctypes.data,
            own=context,
        )


def runner(target, seed, step_size=0.25, metric=None, position=None):
    position = np.ones(target.dim) if position is None else position
    metric = metric or Metric.diagonal(np.ones(target.dim))
    chain = Chain(position, step_size, metric, np.random.default_rng(seed))
    return Runner(chain, target, Monitor())


def random_metric(rng, dim, rank):
    axes = np.linalg.qr(rng.normal(size=(dim, dim))).Q[:rank].copy()
    return Metric(rng.uniform(0.7, 1.4, dim), axes, rng.uniform(0.6, 1.6, rank))


def dense_map(metric):
    """The matrix that takes white vectors to positions."""
    low_rank = metric.axes.T @ np.diag(metric.lengths - 1) @ metric.axes
    return np.diag(metric.scale) @ (np.eye(len(metric.scale)) + low_rank)


def moment_change(target, before, after):
    """The largest z-score of a change in a moment, and the share of the points that moved."""

    def moments(points):
        white = target.unmixing @ points.T
        return np.vstack([white, white**2, white * np.roll(white, 1, axis=0), white**3])

    change = moments(after) - moments(before)
    z_scores = change.mean(axis=1) / change.std(axis=1) * np.sqrt(len(before))
    return abs(z_scores).max(), (after != before).any(axis=1).mean()
