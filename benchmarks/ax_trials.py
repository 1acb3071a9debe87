"""Ax's `get_next_trials`, with its own models and with `use_gpnuts`."""

import logging
import statistics

import numpy as np

from benchmarks.measure import SAAS_SIZES, ratio, seconds, table
from benchmarks.problems import hartmann, hartmann_at
from benchmarks.steps import spread

GOALS = {
    "One objective": ("a", []),
    "One, and three constraints": ("a", ["b >= -0.5", "c <= 1.5", "e >= 0.1"]),
    "Two objectives": ("a, b", []),
}
TRIALS = 3


def measured(goal: str, x: np.ndarray) -> dict[str, float]:
    values = (
        hartmann_at(x),
        np.sin(4 * x[0]) + x[1] * x[2],
        x[:3].sum(),
        np.cos(3 * x[3]) * x[4] + 0.3,
    )
    used = " ".join([GOALS[goal][0], *GOALS[goal][1]])
    return {name: float(value) for name, value in zip("abce", values, strict=True) if name in used}


def trial_seconds(goal: str, is_ours: bool, n: int, d: int) -> list[float]:
    """Time consecutive trials after n rows. The first, which starts cold, is left out."""
    from ax import Client, RangeParameterConfig

    from gpnuts.ax import use_gpnuts

    logging.disable(logging.WARNING)
    client, names, times = Client(random_seed=0), [f"x{k}" for k in range(d)], []
    client.configure_experiment([RangeParameterConfig(x, (0.0, 1.0), "float") for x in names])
    client.configure_optimization(*GOALS[goal])
    client.configure_generation_strategy(initialization_budget=n, initialize_with_center=False)
    if is_ours:
        use_gpnuts(client)
    for row in hartmann(n, d, 0)[0]:
        index = client.attach_trial(dict(zip(names, row.tolist(), strict=True)))
        client.complete_trial(index, measured(goal, row))
    for _ in range(1 + TRIALS):
        trials = {}
        times.append(seconds(lambda found=trials: found.update(client.get_next_trials(1))))
        ((index, chosen),) = trials.items()
        client.complete_trial(index, measured(goal, np.array([chosen[x] for x in names])))
    return times[1:]


def ax_trials() -> str:
    rows = []
    for goal in GOALS:
        for n, d in SAAS_SIZES:
            peer, ours = (trial_seconds(goal, is_ours, n, d) for is_ours in (False, True))
            gain = ratio(statistics.median(peer), statistics.median(ours))
            rows.append((goal, f"{n}, {d}", spread(peer), spread(ours), gain))
    return table(
        ("Goal", "n, d", "Ax's default", "`use_gpnuts`", "Faster than the default by"), rows
    )
