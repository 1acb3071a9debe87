"""Puts a hierarchical problem into coordinates without a funnel, from a few of its draws.

`gpnuts.world.centring` defines them by the *evidence*, `[2, k]`: for each of the `k` elements under
a hierarchical prior, the precision and the mean of a Gaussian factor that stands for the data. A
*sighting*, `[3, k]`, is those elements at one point, with their priors' means and scales there.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gpnuts.sampling.types import Problem
from gpnuts.world.centring import conditional

PRECISIONS = 2.0 ** np.arange(-8, 5)  # Those that are tried, over an element's own.
# In log density for each draw. Less than the first is noise, and less than the second is not worth
# new coordinates.
MIN_EVIDENCE, MIN_GAIN = 0.1, 0.25


def recentred(problem: Problem, evidence: np.ndarray) -> Problem:
    """Return a problem in the coordinates of `evidence`. Its last report is the sighting."""
    assert problem.hierarchy is not None
    indices, density, sighting = problem.hierarchy
    starts = problem.starts.copy()
    value, loc, scale = np.stack([sighting(torch.tensor(start)) for start in starts], axis=1)
    with np.errstate(all="ignore"):
        mean, deviation, _ = conditional(loc, scale, evidence)
        starts[:, indices] = (value - mean) / deviation
    return replace(
        problem,
        density=partial(density, evidence=torch.tensor(evidence)),
        starts=starts,
        identified=lambda reports: problem.identified(reports[:-1]),
    )


def with_values(problem: Problem, position: np.ndarray, sighting: np.ndarray) -> np.ndarray:
    """Return a position of a `recentred` problem in the coordinates of `problem` itself."""
    assert problem.hierarchy is not None
    position = position.copy()
    position[problem.hierarchy.indices] = sighting[0]
    return position


def better_evidence(sightings: np.ndarray, current: np.ndarray) -> np.ndarray | None:
    """Return the evidence that best explains draws, `[count, 3, k]`, unless `current` will do.

    A chain that barely moves looks like strong evidence. That is as it should be, since strong
    data are what holds a non-centred chain still.
    """
    value, loc, scale = np.moveaxis(sightings, 1, 0)

    def fitted(precision: np.ndarray) -> np.ndarray:
        at_zero, deviation, weight = conditional(loc, scale, (precision, 0))
        lever, residual = (1 - weight) / deviation, (value - at_zero) / deviation
        return np.stack([precision, (lever * residual).sum(0) / np.square(lever).sum(0)])

    def log_density(evidence: np.ndarray) -> np.ndarray:
        mean, deviation, _ = conditional(loc, scale, evidence)
        terms = -np.square((value - mean) / deviation) / 2 - np.log(deviation)
        return np.nan_to_num(terms.mean(0), nan=-np.inf)

    with np.errstate(all="ignore"):
        options = np.array([0 * current, *map(fitted, PRECISIONS[:, None] / value.var(0))])
        scores = np.array([*map(log_density, options)])
        scores[0] += MIN_EVIDENCE
        best = np.take_along_axis(options, scores.argmax(0)[None, None], 0)[0]
        return best if (log_density(best) - log_density(current) > MIN_GAIN).any() else None
