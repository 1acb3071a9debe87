"""Optimisation loops on Branin embedded in 30 dimensions, and the acquisition step."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from matplotlib.figure import Figure

import gpnuts
from benchmarks.environments import ROOT, python_of, run_job
from benchmarks.fits import fit_map
from benchmarks.measure import ratio, table
from gpnuts.compiler import cache

DIM, INITIAL, ITERATIONS = 30, 10, 20
BRANIN = Branin(negate=True)


def objective(x: torch.Tensor) -> torch.Tensor:
    low, high = BRANIN.bounds
    return BRANIN(low + (high - low) * x[:, :2]).unsqueeze(-1)


def fit_gpnuts(x: torch.Tensor, y: torch.Tensor, earlier: object) -> gpnuts.SaasGP:
    return gpnuts.fit_fully_bayesian(gpnuts.SaasGP(x, y), warm_start=earlier, disable_progbar=True)


def fit_botorch(x: torch.Tensor, y: torch.Tensor, _: object) -> torch.nn.Module:
    from benchmarks.peers.botorch_nuts import fit

    return fit(x, y)


FITTERS: dict[str, Callable] = {
    "gpnuts `SaasGP`, warm starts": fit_gpnuts,
    "MAP `SingleTaskGP`": lambda x, y, _: fit_map(SingleTaskGP(x, y)),
    "BoTorch SAAS": fit_botorch,
}


def campaign(method: str, seed: int, iterations: int) -> Iterator[tuple[float, float, float]]:
    """Yield each iteration's seconds in the fit and in the acquisition, and the regret after it."""
    torch.manual_seed(seed)
    x = torch.quasirandom.SobolEngine(DIM, True, seed).draw(INITIAL, dtype=torch.float64)
    bounds, model = torch.tensor([[0.0], [1.0]]).double().expand(2, DIM), None
    for _ in range(iterations):
        y = objective(x)
        y, start = (y - y.mean()) / y.std(), time.perf_counter()
        model = FITTERS[method](x, y, model)
        fitted = time.perf_counter()
        acquisition = LogExpectedImprovement(model, y.max())
        x = torch.cat([x, optimize_acqf(acquisition, bounds, 1, 4, 256)[0]])
        regret = BRANIN.optimal_value - objective(x).max().item()
        yield fitted - start, time.perf_counter() - fitted, regret


def history(method: str, seed: int) -> list:
    return list(campaign(method, seed, ITERATIONS))


def regret() -> str:
    figure, rows = Figure(figsize=(7, 3.6), layout="constrained"), []
    axes = figure.subplots()
    for method, seeds, colour in zip(
        FITTERS, (5, 5, 1), ("#0072b2", "#e69f00", "#999999"), strict=True
    ):
        if FITTERS[method] is fit_botorch:
            runs = np.array([run_job(python_of("botorch"), "campaigns.history", method, 0)])
        else:
            runs = np.array([history(method, seed) for seed in range(seeds)])
        clocks, regrets = runs[..., :2].sum(-1).cumsum(-1), runs[..., 2]
        axes.plot(clocks.T, regrets.T, color=colour, alpha=0.25, linewidth=1)
        label = method.replace("`", "")
        axes.plot(np.median(clocks, 0), np.median(regrets, 0), color=colour, label=label)
        fit, acquisition = np.median(runs[..., :2].sum(1), 0)
        spread = f"{np.median(regrets[:, -1]):.2g} ({regrets[:, -1].max():.2g})"
        rows.append((method, seeds, spread, f"{fit:.1f} s", f"{acquisition:.1f} s"))
    axes.set(xscale="log", yscale="log", xlabel="seconds", ylabel="regret")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs" / "regret.png", dpi=120)
    return table(("Model", "Seeds", "Final regret: median (worst)", "Fits", "Acquisition"), rows)


def long_loop() -> str:
    rows = []
    for count, _ in enumerate(campaign(next(iter(FITTERS)), 0, 100), 1):
        if count == 1:
            known = set(cache.directory().iterdir())
        if count in (1, 10, 25, 50, 75, 100):
            megabytes = f"{psutil.Process().memory_info().rss / 1e6:.0f} MB"
            rows.append((count, megabytes, len(set(cache.directory().iterdir()) - known)))
    return table(("Iteration", "Resident memory", "New compilations"), rows)


def acquisition() -> str:
    python = python_of("botorch")
    rows = [
        (label, f"{ours:.3g}", f"{theirs:.3g}", ratio(theirs, ours))
        for label, ours, theirs in run_job(python, "peers.botorch_acquisition.compare")
    ]
    return table(("What", "gpnuts", "BoTorch SAAS", "Faster than BoTorch by"), rows)
