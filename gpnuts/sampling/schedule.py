"""Starts and tunes the chains of one problem: cold, from an earlier fit, or for several modes."""

import math
from collections.abc import Callable, Generator, Sequence
from functools import partial

import numpy as np

from gpnuts.compiler import Potential
from gpnuts.errors import GPNutsError
from gpnuts.sampling.modes.search import Point, Search, cold_starts
from gpnuts.sampling.nuts import warmup
from gpnuts.sampling.nuts.chain import Chain, Draws, Runner
from gpnuts.sampling.nuts.jumps import estimate_jumps, whole_jumps
from gpnuts.sampling.nuts.metric import Metric
from gpnuts.sampling.types import Options, Problem
from gpnuts.sampling.workers import Job, Outcome, Stage, chains_at_once

LOW_RANK_CUTOFF = 1.3
FEW_LEAPS, MANY_LEAPS = 16, 48
THREADED_SEARCH_BYTES = 400_000  # A smaller gradient takes less time than a hand-over to a thread.
WARM_POINTS = 256  # For each chain: what the next fit's metric is estimated from.

NO_FINITE_START = (
    "No finite starting point: the log density or its gradient is not finite at any of the {} "
    "points tried. Check that the covariance is positive definite (fixed noise may be too small "
    "for duplicate rows), and that priors, constraints and data are on sensible scales."
)


class Tuner:
    """Holds the chains' states. Its generator methods are jobs for `Workers.finish`.

    Attributes:
        is_resumed: Whether warm-up has kept the tuning of an earlier fit.
        halvings: How often the step size has been halved since it was tuned.
    """

    def __init__(
        self, problem: Problem, potential: Potential, options: Options, seed: list[int]
    ) -> None:
        self._problem, self._potential, self._options = problem, potential, options
        self._tuning = warmup.Tuning(
            options.max_tree_depth,
            options.target_accept_prob if options.adapt_step_size else None,
            1.0 if options.full_mass_matrix else LOW_RANK_CUTOFF,
        )
        is_large = potential.bytes_per_chain > THREADED_SEARCH_BYTES
        self._search = Search(potential, chains_at_once([potential], options) if is_large else 1)
        unit = Metric.diagonal(np.ones(potential.dim))
        self._chains = [
            Chain(problem.starts[0], options.initial_step_size, unit, rng)
            for rng in np.random.default_rng(seed).spawn(options.num_chains)
        ]
        self._start_leaping(MANY_LEAPS if problem.multimodal else 0)
        self._visited = np.empty((options.num_chains, 0, 2, potential.dim))
        self._mean_square_move = np.full(potential.dim, np.inf)
        self._settled: list[Draws] = []
        self.is_resumed, self.halvings = False, 0

    @property
    def num_gradients(self) -> int:
        """All gradients spent so far."""
        return self._search.num_gradients + sum(chain.num_gradients for chain in self._chains)

    def warm_state(self) -> dict[str, np.ndarray]:
        """Return what a later fit needs to go on from here."""
        stride = -(-self._visited.shape[1] // WARM_POINTS)
        return {
            "position": np.array([chain.position for chain in self._chains]),
            "step_size": np.array([chain.step_size for chain in self._chains]) * 2**self.halvings,
            "visited": self._visited[:, ::stride].copy(),
            "travel": self._mean_square_move,  # The name is part of the saved format.
        }

    def warm_up(self) -> Job:
        """Start and tune the chains, from the problem's warm state if that still fits."""
        warm, steps = self._problem.warm, self._options.warmup_steps
        points = self._search.candidates(self._problem.starts, self._problem.num_probes)
        if not points:
            raise GPNutsError(NO_FINITE_START.format(len(self._problem.starts)))
        occupied = [] if warm is None else self._search.screen(warm["position"])
        # Below half a cold warm-up, the steps are too few to learn a better metric.
        is_short = steps is None or steps < warmup.COLD_STEPS / 2
        if warm is not None and len(occupied) == len(warm["position"]) and is_short:
            length = warmup.WARM_STEPS if steps is None else steps
            moved = yield from self._resume(warm, occupied, points, length)
            if not (moved and self._options.adapts):
                self.is_resumed = True
                self._learn_jumps(warm["visited"][:, :, 0])
                self._try_whole_jumps()
                return
            occupied = self._search.screen(np.array([chain.position for chain in self._chains]))
        points = occupied[:1] + points  # More old positions would crowd out the fresh ones.
        modes = self._search.modes(points)
        if self._problem.has_ample_data and len(modes) == 1 and self._options.adapts:
            if not (yield from self._start_from_laplace(modes[0], steps or warmup.LAPLACE_STEPS)):
                return
            modes = self._search.screen(np.array([chain.position for chain in self._chains]))[:1]
        length = warmup.cold_steps(self._potential.dim) if steps is None else steps
        yield from self._start_cold(points, modes, length)

    def learn_modes(
        self, positions: np.ndarray, steps: int, modes: Sequence[np.ndarray] = ()
    ) -> Job:
        """Look for further modes, and tune the chains to jump between all that are known.

        Args:
            positions: The draws so far, `[chain, draw, dim]`.
            steps: The length of each chain's run on the tempered density.
            modes: Where those runs start, besides the chains' own positions.
        """
        self._estimate_metric()
        self._start_leaping(FEW_LEAPS)
        # With ample data, tempering is dear and barriers are too high for it.
        steps = np.clip(0 if self._problem.has_ample_data else steps, *warmup.TEMPERED_STEPS)
        share = min(1, (self._options.warmup_steps or warmup.COLD_STEPS) / warmup.COLD_STEPS)
        steps, weighing = (math.ceil(share * x) for x in (steps, warmup.WEIGHING_STEPS))
        steps = max(steps, 1 + len(modes))
        action = partial(warmup.run_tempered, tuning=self._tuning, num_steps=steps, starts=modes)
        tempered = stacked((yield from self.stage("Warm-up", action, steps)))
        self._learn_jumps(positions, tempered)
        # These steps show which of the modes that were found hold mass, and their shapes.
        draws = yield from self._settle(weighing)
        self.remember(draws)
        self._estimate_metric()
        self._learn_jumps(np.hstack([positions, stacked(draws)]), tempered)
        yield from self._settle(weighing)
        self.halvings = 0

    def halve_steps(self) -> None:
        """Halve the step size for the rest of this fit."""
        self.halvings += 1
        for chain in self._chains:
            chain.step_size /= 2

    def stage(
        self, label: str, action: Callable[[Runner], Draws], transitions: int
    ) -> Generator[Stage, Outcome, list[Draws]]:
        """Apply `action`, which makes that many transitions, to each chain."""
        outcome = yield Stage(label, self._potential, self._chains, action, transitions)
        self._chains = [chain for chain, _ in outcome]
        return [draws for _, draws in outcome]

    def remember(self, draws: list[Draws]) -> None:
        """Keep what later tuning learns from."""
        visited = np.hstack([self._visited, [part.visited for part in draws]])
        self._visited = visited[:, -4 * WARM_POINTS :]
        self._mean_square_move = np.mean([part.mean_square_move for part in draws], axis=0)
        if self._chains[0].jumps.is_whole:  # Single steps would make every coordinate look slow.
            self._mean_square_move = 2 * self._visited[:, :, 0].var(axis=(0, 1))

    def _start_from_laplace(self, start: Point, steps: int) -> Generator[Stage, Outcome, bool]:
        """Tune from the Gaussian at a mode, and return whether the posterior is unlike it."""
        mode, root = self._search.laplace(start)
        expected = warmup.points_of_gaussian(mode, root)
        self._visited = np.stack([expected] * len(self._chains))
        self._estimate_metric()
        for chain in self._chains:
            chain.position, chain.step_size = mode, warmup.white_step(len(mode))
        draws = yield from self._settle(steps - steps // 3)
        if all(warmup.has_moved(expected, part.visited, 1) for part in draws):
            return True
        self.remember(draws)
        self._estimate_metric()
        yield from self._settle(steps // 3)
        self._try_whole_jumps()
        return False

    def _start_cold(self, points: list[Point], modes: list[Point], steps: int) -> Job:
        is_adaptive, has_several = self._options.adapts, len(modes) > 1
        # Where nothing will jump between modes, start a chain in each, so that R-hat shows them.
        at_modes = self._problem.multimodal or (has_several and not is_adaptive)
        starts = cold_starts([] if at_modes else points, modes, len(self._chains))
        for chain, start in zip(self._chains, starts, strict=True):
            chain.position = start
        self._visited = self._visited[:, :0]
        sizes = warmup.windows(steps) if self._options.adapt_mass_matrix else []
        seen = []
        if sizes:
            action = partial(warmup.explore, tuning=self._tuning, sizes=sizes)
            draws = yield from self.stage("Warm-up", action, sum(sizes))
            self._chains, draws = warmup.leave_minor_modes(self._chains, draws)
            warmup.pool_metrics(self._chains, [part.visited for part in draws], self._tuning.cutoff)
            self.remember(draws)
            seen.append(stacked(draws))
        if steps:
            seen.append(stacked((yield from self._settle(steps - sum(sizes)))))
        if has_several and is_adaptive:
            length = min(  # A search that has found few modes is likely to have missed few.
                warmup.TEMPERED_PER_COORDINATE * self._potential.dim,
                warmup.TEMPERED_PER_MODE * (len(modes) - 1),
            )
            yield from self.learn_modes(np.hstack(seen), length, [x.position for x in modes])

    def _resume(
        self, warm: dict[str, np.ndarray], occupied: list[Point], fresh: list[Point], steps: int
    ) -> Generator[Stage, Outcome, bool]:
        """Start from an earlier fit, and return whether the posterior has moved since."""
        sources = np.arange(len(self._chains)) % len(warm["position"])
        for chain, source in zip(self._chains, sources, strict=True):
            chain.position, chain.step_size = warm["position"][source], warm["step_size"][source]
        self._visited = warm["visited"][sources]
        # A saved state may lack it.
        self._mean_square_move = warm.get("travel", self._mean_square_move)
        self._estimate_metric()
        if not steps:
            return False
        last = self._chains[-1]
        mode = self._search.better_mode(occupied, fresh, self._problem.multimodal, last.rng)
        if mode is not None:
            last.position = mode
        draws = yield from self._settle(steps)
        self._chains, draws = warmup.leave_minor_modes(self._chains, draws)
        earlier = np.concatenate(warm["visited"])
        # One chain that strays has only found a rarely visited region.
        return all(
            warmup.has_moved(earlier, part.visited, chain.step_size / warm["step_size"][source])
            for chain, part, source in zip(self._chains, draws, sources, strict=True)
        )

    def _settle(self, steps: int) -> Generator[Stage, Outcome, list[Draws]]:
        action = partial(warmup.settle, tuning=self._tuning, num_steps=steps)
        draws = yield from self.stage("Warm-up", action, steps)
        warmup.pool_step_sizes(self._chains)
        self._settled += draws
        return draws

    def _estimate_metric(self) -> None:
        visited = [warmup.within_modes(points, self._mean_square_move) for points in self._visited]
        warmup.pool_metrics(self._chains, visited, self._tuning.cutoff)

    def _start_leaping(self, count: int) -> None:
        if not self._problem.has_ample_data:  # Its modes are too narrow for a leap to land in.
            for chain in self._chains:
                chain.leaps = max(chain.leaps, count)

    def _try_whole_jumps(self) -> None:
        """Where gradients are dear and there is one mode, redraw positions from a Gaussian."""
        first = self._chains[0]
        if self._problem.has_ample_data and self._options.adapts and not first.jumps.attempts:
            parts = [(x.visited, x.positions, x.stats["lp"]) for x in self._settled]
            visited, positions, log_densities = map(np.concatenate, zip(*parts, strict=True))
            jumps = whole_jumps(visited, positions, log_densities, first.metric)
            for chain in self._chains:
                chain.jumps = jumps

    def _learn_jumps(self, *groups: np.ndarray) -> None:
        jumps = estimate_jumps(groups, self._mean_square_move, self._chains[0].metric)
        for chain in self._chains:
            chain.jumps = jumps


def stacked(draws: list[Draws]) -> np.ndarray:
    """Return the chains' positions, `[chain, draw, dim]`."""
    return np.stack([part.positions for part in draws])
