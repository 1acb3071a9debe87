"""Where chains start: candidates race towards their modes.

The density at a candidate says little about the mode above it, so all climb a few steps at least.
A mode is only a hint. In a hierarchical model it lies down a funnel that holds no mass, so
warm-up weighs the chains against each other afterwards.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import NamedTuple

import numpy as np

from gpnuts.sampling.modes.climbing import climb
from gpnuts.sampling.nuts.chain import Target

# In each round of a race, this share of the points goes on, and climbs this many times as far.
SURVIVORS, LENGTHENING, FINALISTS = 0.25, 1.5, 5
FIRST_STEPS = 12
RECHECKED = {False: 2, True: 8}  # Fresh points in a warm start, by `Problem.multimodal`.
PROBES_KEPT = 12
DIFFERENCE, MAX_DEVIATION = 1e-4, 2.0  # For the Laplace approximation, in any coordinate.

MAX_MODES = 8
MODE_GAP = 10.0  # A mode further below the best than this, in log density, is ignored.
BETTER_MODE_GAP = 2.0  # A mode this far above those of the chains gets one.
BARRIER = 3.0  # A dip this deep separates two modes. NUTS crosses a shallower one by itself.


class Point(NamedTuple):
    """A position and its negative log density."""

    value: float
    position: np.ndarray


class Search:
    """Looks for starting points on that many threads, and counts the gradients that it spends."""

    def __init__(self, target: Target, threads: int = 1) -> None:
        self._target, self._threads = target, threads
        self.num_gradients = 0

    def screen(self, positions: np.ndarray) -> list[Point]:
        """Return the positions at which value and gradient are finite, the most probable first."""
        points = map(Point, self._evaluate(positions)[0], positions)
        return ranked([point for point in points if point.value < math.inf])

    def candidates(self, starts: np.ndarray, num_probes: int) -> list[Point]:
        """Screen the starts. Of the last `num_probes`, keep only the most probable few."""
        guesses, probes = np.split(starts, [len(starts) - num_probes])
        return ranked(
            self.screen(guesses) + (self.screen(probes)[:PROBES_KEPT] if num_probes else [])
        )

    def modes(self, points: list[Point]) -> list[Point]:
        """Return the best mode that screened points lead to, and then those nearly as good."""
        points = self._race(points, FIRST_STEPS)
        modes = points[:1]
        for point in points[1:]:
            if len(modes) == MAX_MODES or point.value > modes[0].value + MODE_GAP:
                break
            midpoints = np.array([(mode.position + point.position) / 2 for mode in modes])
            if (self._evaluate(midpoints)[0] > point.value + BARRIER).all():
                modes.append(point)
        return modes

    def better_mode(
        self, occupied: list[Point], fresh: list[Point], multimodal: bool, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Return a mode that climbs from `fresh` points find above those near `occupied` ones."""
        count = RECHECKED[multimodal]
        # Half the fresh points are chosen at random, so that a series of fits tries them all.
        others = [fresh[index] for index in rng.permutation(len(fresh)) if index >= count // 2]
        found = self._race((fresh[: count // 2] + others)[:count], 2 * FIRST_STEPS)[0]
        bar = found.value + BETTER_MODE_GAP
        if occupied[0].value < bar or self._race(occupied, 2 * FIRST_STEPS)[0].value < bar:
            return None
        return found.position

    def laplace(self, start: Point) -> tuple[np.ndarray, np.ndarray]:
        """Return the mode above a point, and a square root of the inverse Hessian there."""
        mode = self._climb([start], 2 * FIRST_STEPS)[0].position
        _, gradients = self._evaluate(mode + DIFFERENCE * np.eye(len(mode) + 1, len(mode)))
        with np.errstate(all="ignore"):
            hessian = np.nan_to_num((gradients[:-1] - gradients[-1]) / DIFFERENCE, False, 0, 0, 0)
        curvatures, axes = np.linalg.eigh(hessian + hessian.T)
        return mode, axes / np.sqrt(np.maximum(abs(curvatures) / 2, MAX_DEVIATION**-2))

    def _race(self, points: list[Point], steps: float) -> list[Point]:
        """Climb ever fewer points ever further. Those left behind stay in the ranking."""
        count = len(points)
        while True:
            points = ranked(self._climb(points[:count], round(steps)) + points[count:])
            if count <= FINALISTS:
                return points
            count, steps = math.ceil(SURVIVORS * count), LENGTHENING * steps

    def _climb(self, points: list[Point], steps: int) -> list[Point]:
        starts = np.array([point.position for point in points])
        return list(map(Point, *climb(self._evaluate, starts, steps)))

    def _evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.num_gradients += len(positions)
        with ThreadPoolExecutor(self._threads) as pool:
            each = pool.map if self._threads > 1 else map
            results = list(each(self._target.value_and_grad, positions))
        values, gradients = map(np.array, zip(*results, strict=True))
        return np.where(np.isfinite(gradients).all(axis=1), values, math.inf), gradients


def cold_starts(points: list[Point], modes: list[Point], count: int) -> list[np.ndarray]:
    """Choose `count` starts, in turn from the screened points, if there are any, and the modes.

    A chain that starts unclimbed is out of reach of a funnel, and often finds a mode of its own.
    """
    sources = cycle(map(cycle, filter(None, (points, modes))))
    return [next(next(sources)).position for _ in range(count)]


def ranked(points: list[Point]) -> list[Point]:
    """Sort points, the most probable first."""
    return sorted(points, key=lambda point: point.value)
