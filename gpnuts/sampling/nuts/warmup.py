"""The steps of warm-up.

Cold chains explore on their own, and then pool what they saw into one metric. Last, they settle on
a step size for it. A warm start gets its metric from the earlier fit, and only settles.
If several modes are known, or mixing is slow, chains run on a tempered density to find more.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpnuts.sampling.nuts.chain import Chain, Draws, Runner
from gpnuts.sampling.nuts.jumps import NO_JUMPS
from gpnuts.sampling.nuts.metric import estimate_metric

COLD_STEPS, LAPLACE_STEPS, WARM_STEPS = 100, 22, 15
SETTLING_SHARE = 0.2
FIRST_WINDOW, WINDOW_GROWTH = 5, 1.4
LOW_RANK_WINDOW = 10  # Shorter windows fit a diagonal metric, and build shallow trees.
EARLY_DEPTH = 5
WHITE_STEP = 0.6

TEMPERED_POWER = 0.6  # Of the density. It lowers the barriers between modes by as much.
TEMPERED_DEPTH = 4
TEMPERED_STEPS = (64, 600)  # The fewest and the most.
TEMPERED_PER_COORDINATE, TEMPERED_PER_MODE, TEMPERED_PER_LAG = 12, 80, 8
WEIGHING_STEPS = 24

MINOR_MODE_GAP = 3.0  # In log mass, over and above the spread of the log density.
MAX_SPREAD = 2.0  # The variance of a mode, over the mean squared length of a transition.
MAX_POOLED_RATIO = 10.0  # Chains whose scales differ by more keep their own metrics.
MAX_SHIFT, MAX_STRETCH, MAX_STEP_CHANGE = 2.5, 2.5, 2.0  # Beyond these, a posterior has moved.


@dataclass(frozen=True)
class Tuning:
    """What warm-up aims for.

    Attributes:
        max_depth: The most doublings of a trajectory.
        target_accept: The mean acceptance to reach; `None` keeps the step size.
        cutoff: The least stretch for which the metric keeps an axis.
    """

    max_depth: int
    target_accept: float | None
    cutoff: float


def cold_steps(dim: int) -> int:
    """Return the length of a cold warm-up. A larger metric needs more points."""
    return min(max(COLD_STEPS, 3 * dim // 2), 2 * COLD_STEPS)


def white_step(dim: int) -> float:
    """Return a cautious step size for a target that its metric has whitened."""
    return WHITE_STEP * dim**-0.25


def points_of_gaussian(mean: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Return positions and gradients, `[count, 2, dim]`, with exactly the Gaussian's moments."""
    white = np.sqrt(len(mean)) * np.vstack([np.eye(len(mean)), -np.eye(len(mean))])
    return np.stack([mean + white @ root.T, white @ np.linalg.inv(root)], axis=1)


def windows(num_steps: int) -> list[int]:
    """Split the exploring part of a warm-up into growing windows; a very short one has none."""
    left = int(num_steps * (1 - SETTLING_SHARE))
    sizes, size = [], float(FIRST_WINDOW)
    while left >= size * (1 + WINDOW_GROWTH):
        sizes.append(round(size))
        left -= sizes[-1]
        size *= WINDOW_GROWTH
    return [*sizes, left] if left >= FIRST_WINDOW else sizes


def explore(runner: Runner, tuning: Tuning, sizes: Sequence[int]) -> Draws:
    """Estimate the metric after each window. Return the last, with the points that count."""
    chain = runner.chain
    earlier: list[np.ndarray] = []
    for index, size in enumerate(sizes, 1):
        early = size < LOW_RANK_WINDOW
        depth = min(EARLY_DEPTH, tuning.max_depth) if early else tuning.max_depth
        draws = runner.run(size, depth, tuning.target_accept)
        points = np.concatenate([*earlier, draws.visited])
        chain.metric = estimate_metric(points, chain.metric, None if early else tuning.cutoff)
        earlier = [] if early else [draws.visited]
        # A step that suited a poor metric is far too small now, and would be slow to grow.
        if (early or index < len(sizes)) and np.ptp(points[:, 0], axis=0).any():
            chain.step_size = max(chain.step_size, white_step(len(chain.position)))
    return draws._replace(visited=points)


def settle(runner: Runner, tuning: Tuning, num_steps: int) -> Draws:
    """Tune the step size alone."""
    return runner.run(num_steps, tuning.max_depth, tuning.target_accept)


def run_tempered(
    runner: Runner, tuning: Tuning, num_steps: int, starts: Sequence[np.ndarray]
) -> Draws:
    """Run on a tempered density from here and from each start, then put the chain back."""
    home, starts = runner.chain, [runner.chain.position, *starts]
    runner.chain, positions = replace(home, jumps=NO_JUMPS), []
    for start, share in zip(starts, np.array_split(range(num_steps), len(starts)), strict=True):
        runner.chain.position = start
        draws = runner.run(len(share), min(TEMPERED_DEPTH, tuning.max_depth), power=TEMPERED_POWER)
        positions.append(draws.positions)
    runner.chain = replace(home, num_gradients=runner.chain.num_gradients)
    return draws._replace(positions=np.concatenate(positions))


def leave_minor_modes(chains: list[Chain], draws: list[Draws]) -> tuple[list[Chain], list[Draws]]:
    """Move chains that sit where there is next to no mass to where the best one is.

    The mass around a chain is its mean density times its volume, as for a Gaussian.
    """
    log_densities = [part.stats["lp"][len(part.positions) // 2 :] for part in draws]
    masses = [
        log_density.mean() + estimate_metric(part.visited, chain.metric, None).log_volume
        for chain, part, log_density in zip(chains, draws, log_densities, strict=True)
    ]
    best = int(np.argmax(masses))
    floor = masses[best] - MINOR_MODE_GAP - log_densities[best].std()
    sources = [best if mass < floor else index for index, mass in enumerate(masses)]
    moved = [
        replace(chains[source], rng=chain.rng, num_gradients=chain.num_gradients)
        for chain, source in zip(chains, sources, strict=True)
    ]
    return moved, [draws[source] for source in sources]


def within_modes(visited: np.ndarray, mean_square_move: np.ndarray) -> np.ndarray:
    """Shrink a chain's positions where they spread far wider than its transitions reach.

    Such a spread is the distance between modes, and would make a metric too wide for each.
    """
    positions, gradients = visited[:, 0], visited[:, 1]
    with np.errstate(all="ignore"):
        shrinkage = np.sqrt(np.fmin(MAX_SPREAD * mean_square_move / positions.var(axis=0), 1))
    return np.stack([positions * shrinkage, gradients], axis=1)


def pool_metrics(chains: list[Chain], visited: Sequence[np.ndarray], cutoff: float) -> None:
    """Give the chains one metric from all their points, or one each if their modes are unlike."""
    pairs = list(zip(chains, visited, strict=True))
    scales = np.array(
        [estimate_metric(points, chain.metric, None).scale for chain, points in pairs]
    )
    if (scales.max(axis=0) > MAX_POOLED_RATIO * scales.min(axis=0)).any():
        for chain, points in pairs:
            chain.metric = estimate_metric(points, chain.metric, cutoff)
        return
    # The distance between two modes says nothing about the shape of either.
    centred = np.concatenate([points - points.mean(axis=0) for points in visited])
    metric = estimate_metric(centred, chains[0].metric, cutoff)
    for chain in chains:
        chain.metric = metric


def pool_step_sizes(chains: list[Chain]) -> None:
    """Average the step sizes of chains that share a metric, since each is a noisy estimate."""
    if all(np.array_equal(chain.metric.scale, chains[0].metric.scale) for chain in chains):
        step_size = np.exp(np.mean([np.log(chain.step_size) for chain in chains]))
        for chain in chains:
            chain.step_size = float(step_size)


def has_moved(earlier: np.ndarray, visited: np.ndarray, step_ratio: float) -> bool:
    """Whether a chain's new points, or its new step size, belong to another posterior.

    Args:
        earlier: Positions and gradients from the earlier fit, `[count, 2, dim]`.
        visited: The same from this chain.
        step_ratio: Its step size over the earlier one.
    """
    spread = earlier.std(axis=0)
    with np.errstate(all="ignore"):
        shift = abs(np.median(visited[:, 0], axis=0) - earlier[:, 0].mean(axis=0)) / spread[0]
        stretch = visited.std(axis=0) / spread
    return not (
        shift.max() < MAX_SHIFT
        and stretch.max() < MAX_STRETCH
        and 1 / MAX_STEP_CHANGE < step_ratio < MAX_STEP_CHANGE
    )
