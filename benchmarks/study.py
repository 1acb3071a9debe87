"""Whether a fully Bayesian loop optimises better: paired runs beside MAP and Optuna."""

import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import torch
from botorch.acquisition import LinearMCObjective, qLogNoisyExpectedImprovement
from botorch.models import ModelListGP, SingleTaskGP
from botorch.optim import optimize_acqf
from matplotlib.figure import Figure
from scipy import stats

import gpnuts
from benchmarks.environments import ROOT, python_of, run_job
from benchmarks.fits import fit_map
from benchmarks.measure import table
from benchmarks.objectives import OBJECTIVES, Objective

INITIAL, ITERATIONS, SEEDS = 10, 40, range(15)
MODELS = {"gpnuts SaasGP": gpnuts.SaasGP, "gpnuts SingleTaskGP": SingleTaskGP}
PEERS = ("MAP", "Optuna")
COLOURS = dict(zip((*MODELS, *PEERS), ("#0072b2", "#56b4e9", "#e69f00", "#999999"), strict=True))

Runs = dict[tuple[str, str], np.ndarray]
"""By objective and method, `[seed, iteration, 2]`: CPU seconds so far, and the best value."""


class Loop:
    """Ask and tell with qLogNEI, on a `kind` of model that gpnuts fits, or else on MAP fits."""

    def __init__(self, kind: Callable | None, **options: int) -> None:
        self.kind, self.options, self.rows, self.model = kind, options, [], None

    def add(self, x: np.ndarray, outcomes: np.ndarray) -> None:
        self.rows.append((x, outcomes))

    def tell(self, outcomes: np.ndarray) -> None:
        self.add(self.asked, outcomes)

    def ask(self) -> np.ndarray:
        x, y = (torch.tensor(np.array(column)) for column in zip(*self.rows, strict=True))
        models = [(self.kind or SingleTaskGP)(x, column) for column in y.split(1, -1)]
        models = models if self.kind else [*map(fit_map, models)]
        model, goal = models[0], {}
        if len(models) > 1:
            model, weights = ModelListGP(*models), torch.tensor([1.0, 0.0]).double()
            goal = {"objective": LinearMCObjective(weights), "constraints": [lambda s: s[..., 1]]}
        if self.kind:
            options = {"warm_start": self.model, "disable_progbar": True, **self.options}
            self.model = gpnuts.fit_fully_bayesian(model, **options)
        function = qLogNoisyExpectedImprovement(model, x, **goal)
        function = gpnuts.compile_acquisition(function) if self.kind else function
        bounds = torch.tensor([[0.0], [1.0]]).double().expand(2, x.shape[-1])
        self.asked = optimize_acqf(function, bounds, 1, 10, 512)[0][0].numpy()
        return self.asked


def run(objective: Objective, loop: Loop, seed: int) -> list[tuple[float, float]]:
    """All methods get the same first points, and the same noise at each step."""
    torch.manual_seed(seed)
    noise, best, clock, history = np.random.default_rng(seed), objective.worst, 0.0, []

    def observe(x: np.ndarray) -> np.ndarray:
        nonlocal best
        truth = np.array(objective.function(x))
        best = max(best, truth[0]) if (truth[1:] <= 0).all() else best
        return truth + objective.noise * noise.standard_normal(len(truth))

    for x in (
        torch.quasirandom.SobolEngine(objective.dim, True, seed).draw(INITIAL).double().numpy()
    ):
        loop.add(x, observe(x))
    for _ in range(ITERATIONS):
        start = time.process_time()
        x = loop.ask()
        clock += time.process_time() - start
        loop.tell(observe(x))
        history.append((clock, best))
    return history


def runs_of(name: str, method: str) -> list:
    from benchmarks.peers import optuna_gp

    warnings.simplefilter("ignore")
    objective = OBJECTIVES[name]
    is_constrained = len(objective.function(np.zeros(objective.dim))) > 1

    def loop(seed: int) -> Loop:
        if method == "Optuna":
            return optuna_gp.Loop(objective.dim, seed, is_constrained)
        return Loop(MODELS.get(method))

    return [run(objective, loop(seed), seed) for seed in SEEDS]


def collect() -> Runs:
    """Run as many processes as there are cores, each on one thread."""
    python, keys = python_of("optuna"), list(product(OBJECTIVES, COLOURS))
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda key: run_job(python, "study.runs_of", *key, env=env), keys)
        return dict(zip(keys, map(np.array, results), strict=True))


def log_regret(runs: Runs, name: str, method: str) -> np.ndarray:
    best = OBJECTIVES[name].best
    if best is None:  # A little above, so that the run which found it has a regret too.
        best = max(runs[name, other][..., 1].max() for other in COLOURS) + 1e-3
    return np.log(np.maximum(best - runs[name, method][..., 1], 1e-6))


def interval(values: np.ndarray) -> np.ndarray:
    """Return the mean over the first dimension with its 95% interval, all exponentiated."""
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return np.exp([values.mean(0), values.mean(0) - half, values.mean(0) + half])


def paired(runs: Runs, name: str, method: str, peer: str, is_timed: bool) -> np.ndarray:
    """Return each seed's log ratio of regrets: at the end, or when the quicker run has ended."""
    clocks = [runs[name, each][..., 0] for each in (method, peer)]
    end = np.minimum(*(clock[:, -1:] for clock in clocks)) if is_timed else np.inf
    last = [np.maximum((clock <= end).sum(1) - 1, 0) for clock in clocks]
    ours, theirs = (log_regret(runs, name, each) for each in (method, peer))
    return ours[SEEDS, last[0]] - theirs[SEEDS, last[1]]


def report(runs: Runs) -> str:
    rows, comparisons = [], list(product((False, True), PEERS))
    for method in MODELS:
        ratios = {x: [paired(runs, x, method, p, t) for t, p in comparisons] for x in OBJECTIVES}
        ratios["**All six**"] = list(np.mean(list(ratios.values()), axis=0))
        for name, each in ratios.items():
            cells = ["{:.2g} ({:.2g} to {:.2g})".format(*interval(values)) for values in each]
            rows.append((f"`{method.split()[1]}`", name, *cells))
    draw(runs)
    header = [f"{peer}, equal {'time' if timed else 'iterations'}" for timed, peer in comparisons]
    return table(("gpnuts", "Problem", *header), rows)


def draw(runs: Runs) -> None:
    figure = Figure(figsize=(15, 5.5), layout="constrained")
    panels = figure.subplots(2, len(OBJECTIVES), sharey="col")
    for name, (by_step, by_time) in zip(OBJECTIVES, panels.T, strict=True):
        for method, colour in COLOURS.items():
            mean, low, high = interval(log_regret(runs, name, method))
            steps, clock = np.arange(1, ITERATIONS + 1), np.median(runs[name, method][..., 0], 0)
            for axes, along in (by_step, steps), (by_time, clock):
                axes.plot(along, mean, color=colour, label=method)
                axes.fill_between(along, low, high, color=colour, alpha=0.15, linewidth=0)
                axes.spines[["top", "right"]].set_visible(False)
        by_step.set(xlabel="iterations", yscale="log")
        by_step.set_title(name, fontsize=9)
        by_time.set(xlabel="CPU seconds", xscale="log")
    figure.supylabel("regret")
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        frameon=False,
    )
    figure.savefig(ROOT / "docs" / "study.png", dpi=100)


def study() -> str:
    return report(collect())
