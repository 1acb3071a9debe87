"""Optuna's `GPSampler`: a MAP fit and LogEI, at its defaults."""

import time

import numpy as np
import optuna

from benchmarks.problems import hartmann

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Loop:
    """Ask and tell on the unit cube. A constraint holds where it is at most 0."""

    def __init__(self, d: int, seed: int, is_constrained: bool = False) -> None:
        self.space = {f"x{k:03}": optuna.distributions.FloatDistribution(0, 1) for k in range(d)}
        limits = (lambda trial: trial.user_attrs["constraints"]) if is_constrained else None
        sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=1, constraints_func=limits)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)

    def ask(self) -> np.ndarray:
        self.trial = self.study.ask(self.space)
        return np.array([self.trial.params[name] for name in self.space])

    def tell(self, outcomes: np.ndarray) -> None:
        self.trial.set_user_attr("constraints", outcomes[1:].tolist())
        self.study.tell(self.trial, float(outcomes[0]))

    def add(self, x: np.ndarray, outcomes: np.ndarray) -> None:
        self.study.enqueue_trial(dict(zip(self.space, x.tolist(), strict=True)))
        self.ask()
        self.tell(outcomes)


def step_seconds(n: int, d: int, seeds: list[int]) -> list[float]:
    """Time the trial that follows row n + 1, whose fit starts from that of the trial before."""
    times = []
    for seed in seeds:
        loop, (x, y) = Loop(d, seed), hartmann(n + 1, d, seed)
        for row in range(n + 1):
            if row == n:
                loop.ask()
                loop.study.tell(loop.trial, state=optuna.trial.TrialState.FAIL)
            loop.add(x[row], y[row : row + 1])
        start = time.perf_counter()
        loop.ask()
        times.append(time.perf_counter() - start)
    return times
