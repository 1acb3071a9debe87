"""The draws of one problem on one potential, and when to count them as warm-up and start again."""

import math
from functools import partial

import numpy as np

from gpnuts.compiler import Potential
from gpnuts.sampling import convergence
from gpnuts.sampling.nuts.chain import Runner
from gpnuts.sampling.nuts.warmup import TEMPERED_PER_LAG
from gpnuts.sampling.schedule import Tuner, stacked
from gpnuts.sampling.types import Options, Problem
from gpnuts.sampling.workers import Job

MAX_HALVINGS = 2  # Of the step size, when a default fit diverges.
MIXING_CHECKS = (256, 576, 1296)  # The numbers of draws at which mixing is looked at.
MIN_CHECK_LENGTH = 64
SLOW_MIXING = 24  # Draws for each effective one.


class Chains:
    """Runs the chains of a problem. Its generator methods are jobs for `Workers.finish`.

    Attributes:
        tuner: Holds the chains' states.
        positions: The draws so far, `[chain, draw, dim]`.
        stats: Their statistics, each `[chain, draw]`.
        reports: Their reports, each `[chain, draw, *shape]`.
    """

    def __init__(
        self, problem: Problem, potential: Potential, options: Options, seed: list[int]
    ) -> None:
        self.problem, self.potential, self._options = problem, potential, options
        self.tuner = Tuner(problem, potential, options, seed)
        self.positions = np.empty((options.num_chains, 0, potential.dim))
        self.stats: dict[str, np.ndarray] = {}
        self.reports: list[np.ndarray] = []
        self.num_warmup_gradients = 0
        self._checks: list[int] = []
        self._look: tuple[np.ndarray, np.ndarray] | None = None

    def extend(self, length: int) -> Job:
        """Draw until each chain has `length` draws, after a warm-up if there are none yet."""
        if not self.stats:
            yield from self.tuner.warm_up()
            self._checks = self._check_lengths()
            self._discard_draws()
        while self._checks and self._checks[0] <= length:
            yield from self._draw(self._checks.pop(0))
            ess = self.first_look()[0].min(initial=math.inf)
            if (lag := self.stats["lp"].size / ess) > SLOW_MIXING and ess < convergence.MIN_ESS:
                yield from self.tuner.learn_modes(self.positions, int(TEMPERED_PER_LAG * lag))
                self._discard_draws()
        yield from self._draw(length)
        while self._needs_smaller_steps():
            self.tuner.halve_steps()
            self._discard_draws()
            yield from self._draw(length)

    def quantities(self) -> convergence.Quantities:
        """Return the draws of what convergence is judged on, each `[chain, draw, *shape]`."""
        return self.problem.identified(self.reports)

    def first_look(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `convergence.first_look` at the draws so far."""
        self._look = self._look or convergence.first_look(self.quantities())
        return self._look

    def _check_lengths(self) -> list[int]:
        if not self._options.adapts:
            return []
        # A warm start has the earlier fit's jumps, and is meant to need little warm-up.
        totals = MIXING_CHECKS[-1:] if self.tuner.is_resumed else MIXING_CHECKS
        lengths = [math.ceil(total / self._options.num_chains) for total in totals]
        return [max(length, MIN_CHECK_LENGTH) for length in lengths]

    def _needs_smaller_steps(self) -> bool:
        """Whether the draws diverge in a region that warm-up missed, and so count as warm-up.

        Only a fit that leaves its length to gpnuts, and asks for no bolder steps, starts again.
        """
        options = self._options
        return (
            options.num_samples is None
            and options.adapts
            and options.target_accept_prob >= Options.target_accept_prob
            and self.tuner.halvings < MAX_HALVINGS
            and convergence.diverges(self.stats)
        )

    def _discard_draws(self) -> None:
        self.positions, self.stats = self.positions[:, :0], {}
        self.num_warmup_gradients = self.tuner.num_gradients

    def _draw(self, length: int) -> Job:
        if (count := length - self.positions.shape[1]) <= 0:
            return
        action = partial(Runner.run, num_draws=count, max_depth=self._options.max_tree_depth)
        draws = yield from self.tuner.stage("Sampling", action, count)
        positions = stacked(draws)
        stats = {name: np.stack([part.stats[name] for part in draws]) for name in draws[0].stats}
        reports = [
            report.reshape(*positions.shape[:2], *report.shape[1:])
            for report in self.potential.reports(positions.reshape(-1, self.potential.dim))
        ]
        if self.stats:
            stats = {name: np.hstack([self.stats[name], stats[name]]) for name in stats}
            reports = [np.hstack(pair) for pair in zip(self.reports, reports, strict=True)]
        self.positions = np.hstack([self.positions, positions])
        self.stats, self.reports, self._look = stats, reports, None
        self.tuner.remember(draws)
