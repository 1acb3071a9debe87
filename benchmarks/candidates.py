"""Large sets of candidates: screening and Thompson sampling, each in a process of its own."""

import statistics
import sys
import threading
import time
import warnings

import psutil
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.generation import MaxPosteriorSampling
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf_discrete

import gpnuts
from benchmarks.environments import run_job
from benchmarks.fits import fit_map
from benchmarks.measure import SAAS_SIZES, SEEDS, data, table

TASKS = {"Screening 50,000 with qLogNEI": 50_000, "4 Thompson draws over 5,000": 5_000}


def cost(task: str, is_ours: bool, n: int, d: int) -> tuple[list[float], float]:
    """Return the seconds of each run, and the most memory that any adds, in GB."""
    warnings.simplefilter("ignore")
    x, y = data(n, d)
    if is_ours:
        model = gpnuts.fit_fully_bayesian(gpnuts.SaasGP(x, y), seed=0, disable_progbar=True)
    else:
        model = fit_map(SingleTaskGP(x, y))

    @torch.no_grad()
    def choose(choices: torch.Tensor) -> None:
        if "Thompson" in task:
            MaxPosteriorSampling(model, replacement=False)(choices, num_samples=4)
        else:
            function = qLogNoisyExpectedImprovement(model, x)
            function = gpnuts.compile_acquisition(function) if is_ours else function
            optimize_acqf_discrete(function, 1, choices)

    choices, process = torch.rand(TASKS[task], d, dtype=torch.float64), psutil.Process()
    choose(choices[:100])  # Fills the caches.
    sizes, done, times = [process.memory_info().rss], threading.Event(), []

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    for seed in SEEDS:
        torch.manual_seed(seed)
        start = time.perf_counter()
        choose(choices)
        times.append(time.perf_counter() - start)
    done.set()
    return times, (max(sizes) - sizes[0]) / 1e9


def candidates() -> str:
    rows = []
    for task in TASKS:
        for n, d in SAAS_SIZES:
            runs = [
                run_job(sys.executable, "candidates.cost", task, k, n, d) for k in (False, True)
            ]
            peer, ours = (statistics.median(times) for times, _ in runs)
            cells = [f"{statistics.median(t):.2f} s ({max(t):.2f}), {gb:.2f} GB" for t, gb in runs]
            rows.append((task, f"{n}, {d}", *cells, f"{ours / peer:.1f}×"))
    return table(("Task", "n, d", "MAP `SingleTaskGP`", "gpnuts `SaasGP`", "Time over MAP's"), rows)
