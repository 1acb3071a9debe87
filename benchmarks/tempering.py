"""Reference draws by parallel tempering, with none of gpnuts's search, warm-up or NUTS.

The likelihood alone is tempered, each replica moves by plain HMC and Metropolis steps, and the
ladder is tuned to equal swap rates (Syed, Bouchard-Côté, Deligiannidis and Doucet,
arXiv:1905.02939).
"""

from collections.abc import Iterator

import numba
import numpy as np
import torch

from benchmarks.posteriors import Generator, compared
from gpnuts.compiler import Potential, compile_density
from gpnuts.sampling import Problem, finite_start
from gpnuts.sampling.evidence import recentred
from gpnuts.sampling.nuts.kernel import call

REPLICAS, NUDGES, SWEEPS, MAX_SWEEPS = 12, 12, 1500, 12_000


@numba.njit(nogil=True)
def energy_at(code: tuple, point: np.ndarray, gradient: np.ndarray) -> float:
    value = np.empty(1)
    status = call(code[0], code[1], point.ctypes.data, gradient.ctypes.data, value.ctypes.data)
    return value[0] if status == 0 and np.isfinite(value[0] + gradient.sum()) else np.inf


@numba.njit(nogil=True)
def move(code: tuple, point: np.ndarray, step: np.ndarray, rng: Generator) -> bool:
    """Make one HMC transition in place, and return whether it was accepted."""
    trial, gradient = point.copy(), np.empty_like(point)
    momentum = rng.standard_normal(len(point))
    before = energy_at(code, trial, gradient) + np.sum(momentum**2) / 2
    energy = 0.0
    for _ in range(1 + int(11 * rng.random())):
        momentum -= step / 2 * gradient
        trial += step * momentum
        energy = energy_at(code, trial, gradient)
        if energy == np.inf:
            break
        momentum -= step / 2 * gradient
    if np.log(rng.random()) < before - energy - np.sum(momentum**2) / 2:
        point[:] = trial
        return True
    return False


@numba.njit(nogil=True)
def nudge(code: tuple, point: np.ndarray, rng: Generator) -> float:
    """Try steps of any size in single coordinates, which enter necks that HMC does not."""
    gradient = np.empty_like(point)
    energy = energy_at(code, point, gradient)
    log_likelihood = -gradient[-1]
    for _ in range(NUDGES):
        trial = point.copy()
        size = 3 * np.exp(-6 * rng.random() ** 3)
        trial[int((len(point) - 1) * rng.random())] += size * rng.standard_normal()
        new_energy = energy_at(code, trial, gradient)
        if np.log(rng.random()) < energy - new_energy:
            point[:], energy, log_likelihood = trial, new_energy, -gradient[-1]
    return log_likelihood


@numba.njit(nogil=True)
def sweep(code: tuple, points: np.ndarray, steps: np.ndarray, parity: int, rng: Generator) -> tuple:
    """Move each replica and swap neighbours. Return the moves made, and each swap's chance."""
    moved, log_likelihoods = np.empty(len(points)), np.empty(len(points))
    for k in range(len(points)):
        step = steps[k] * np.exp(1.5 * rng.random() - 1)
        moved[k] = move(code, points[k], step, rng)
        log_likelihoods[k] = nudge(code, points[k], rng)
    chances = np.exp(-np.diff(points[:, -1].copy()) * np.diff(log_likelihoods))
    for k in range(parity, len(points) - 1, 2):
        if rng.random() < chances[k]:
            points[k, :-1], points[k + 1, :-1] = points[k + 1, :-1].copy(), points[k, :-1].copy()
    return moved, np.minimum(chances, 1)


class Ladder:
    """Replicas from the prior to the posterior. The potential's last coordinate is the power."""

    def __init__(self, potential: Potential, start: np.ndarray, seed: int) -> None:
        self.evaluator, self.rng = potential.evaluator(), np.random.default_rng(seed)
        self.points = np.c_[np.tile(start, (REPLICAS, 1)), np.linspace(0, 1, REPLICAS) ** 3]
        self.scales, self.steps = np.ones_like(self.points), np.full(REPLICAS, 0.1)
        self.scales[:, -1], self.draws = 0, np.empty((0, len(start) + 1))
        for count in 30, 60, 120, 240:
            history, failures = self.run(count, is_tuning=True)
            barrier = np.r_[0, np.cumsum(failures + 1e-3)]
            even = np.linspace(0, barrier[-1], REPLICAS)
            self.points[:, -1] = np.interp(even, barrier, self.points[:, -1])
            # Half way to no scaling, since the spread across modes is too wide for any one.
            self.scales[:, :-1] = np.sqrt(history.std(0)[:, :-1] + 1e-3)
        self.run(500, is_tuning=True)

    def run(self, count: int, is_tuning: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the points, `[count, replica, dim + 1]`, and how often each swap fails."""
        code, history, failures = (self.evaluator.address, self.evaluator.context), [], 0.0
        for index in range(count):
            steps = self.steps[:, None] * self.scales  # The power's scale is 0.
            moved, chances = sweep(code, self.points, steps, index % 2, self.rng)
            self.steps *= np.exp(0.1 * is_tuning * (moved - 0.7))
            failures += (1 - chances) / count
            history.append(self.points.copy())
        return np.array(history), failures

    def extend(self, length: int) -> np.ndarray:
        self.draws = np.vstack([self.draws, self.run(length - len(self.draws))[0][:, -1]])
        return self.draws


def pairs_of_runs(problem: Problem) -> Iterator[np.ndarray]:
    """Yield `[scalar, run, draw]` from two ladders, after ever more sweeps."""
    plain = problem
    if problem.hierarchy:
        plain = recentred(problem, np.zeros((2, len(problem.hierarchy.indices))))

    def tempered(point: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        value, reports = plain.density(point[:-1])
        reports = reports[:-1] if problem.hierarchy else reports
        return value + (1 - point[-1]) * reports[-1].sum(), reports

    start, length = finite_start(plain.density, plain.starts), SWEEPS
    potential = compile_density(tempered, np.r_[start, 1], "native")
    ladders = [Ladder(potential, start, seed) for seed in range(2)]
    while length <= MAX_SWEEPS:
        draws = np.stack([ladder.extend(length)[:: length // SWEEPS] for ladder in ladders])
        reports = potential.reports(draws.reshape(2 * SWEEPS, -1))
        yield compared(problem, [x.reshape(2, SWEEPS, *x.shape[1:]) for x in reports])
        length *= 2
