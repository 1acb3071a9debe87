"""One chain: its state, and running it for a number of transitions."""

import math
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpnuts.sampling.nuts import kernel
from gpnuts.sampling.nuts.jumps import NO_JUMPS, Jumps
from gpnuts.sampling.nuts.metric import Metric

POINTS_PER_TRAJECTORY = 4  # Their gradients are paid for already, and they sharpen the metric.
MAX_TRAJECTORIES = 256


class Target(Protocol):
    """A negative log density."""

    def value_and_grad(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value, +inf where it is not finite, and the gradient."""

    def evaluator(self) -> Any:
        """Return the same as a C function, like a `gpnuts.compiler.Evaluator`."""


class Monitor:
    """Lets another thread count a chain's transitions and stop it.

    A copy sent to another process is a new monitor that nobody watches.
    """

    def __init__(self) -> None:
        self.cells = np.zeros(2, dtype=np.int64)

    @property
    def transitions(self) -> int:
        """How many transitions the chain has made."""
        return int(self.cells[kernel.TRANSITIONS])

    def stop(self) -> None:
        """Make the chain raise `CancelledError` after its next gradient."""
        self.cells[kernel.STOP] = 1

    def __reduce__(self) -> tuple[type, tuple]:
        return Monitor, ()


@dataclass
class Chain:
    """All that a chain carries from one transition to the next."""

    position: np.ndarray
    step_size: float
    metric: Metric
    rng: np.random.Generator
    jumps: Jumps = NO_JUMPS
    num_gradients: int = 0
    leaps: int = 0  # Before each transition.


class Draws(NamedTuple):
    """What a stretch of a chain produced.

    Attributes:
        positions: `[draws, dim]`.
        stats: Each `[draws]`, under ArviZ's names.
        visited: Positions and gradients from along the latest trajectories, `[count, 2, dim]`.
        mean_square_move: Of each coordinate in a transition, jumps left out, `[dim]`.
    """

    positions: np.ndarray
    stats: dict[str, np.ndarray]
    visited: np.ndarray
    mean_square_move: np.ndarray


class Runner:
    """Moves one chain on one target."""

    def __init__(self, chain: Chain, target: Target, monitor: Monitor) -> None:
        self.chain, self._evaluator, self._monitor = chain, target.evaluator(), monitor

    def run(
        self, num_draws: int, max_depth: int, target_accept: float | None = None, power: float = 1.0
    ) -> Draws:
        """Advance the chain, and tune its step size towards `target_accept` if that is given.

        With a `power` other than 1, the chain samples that power of the density.
        """
        chain, dim = self.chain, len(self.chain.position)
        max_depth = 1 if chain.jumps.is_whole else max_depth
        blocks, numbers = np.empty((max_depth + 1, 3, 5, dim)), np.empty((max_depth + 1, 3))
        blocks[0, kernel.CANDIDATE, kernel.POSITION] = chain.position
        positions, square_moves = np.empty((num_draws, dim)), np.zeros(dim)
        visited = np.empty((min(num_draws, MAX_TRAJECTORIES), POINTS_PER_TRAJECTORY, 2, dim))
        table = np.empty((num_draws, len(kernel.STATISTICS)))
        evaluator, attempts = self._evaluator, chain.jumps.attempts
        addresses = evaluator.address, evaluator.value_address, evaluator.fallback_address
        step_size = kernel.compiled_run()(
            (*addresses, evaluator.context, self._monitor.cells, float(power)),
            tuple(np.array(part, order="C") for part in chain.metric),
            (*(np.array(part, order="C") for part in chain.jumps[:4]), chain.jumps.is_whole),
            attempts,
            chain.leaps,
            float(chain.step_size),
            float(target_accept or 0),
            chain.rng,
            blocks,
            numbers,
            positions,
            square_moves,
            visited,
            table,
        )
        if math.isnan(step_size):
            if not self._monitor.cells[kernel.STOP]:
                evaluator.raise_error()
            raise CancelledError

        stats = dict(zip(kernel.STATISTICS, table.T, strict=True))
        for name, kind in ("tree_depth", int), ("n_steps", int), ("diverging", bool):
            stats[name] = stats[name].astype(kind)
        chain.position, chain.step_size = positions[-1].copy(), step_size
        chain.num_gradients += 1 + int(stats["n_steps"].sum())
        chain.num_gradients += num_draws * sum(
            count + 1 for count in (attempts, chain.leaps) if count
        )
        return Draws(positions, stats, visited.reshape(-1, 2, dim), square_moves / num_draws)
