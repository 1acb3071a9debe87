"""Whole fits, beside BoTorch's NUTS and MAP fits, nutpie, Pyro and Bean Machine."""

import os
import statistics
import sys
import tempfile

import gpytorch
import numpy as np
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from matplotlib.figure import Figure

import gpnuts
from benchmarks.environments import ROOT, python_of, run_job
from benchmarks.measure import (
    SAAS_SIZES,
    SEEDS,
    best_seconds,
    data,
    describe,
    median,
    min_ess,
    ratio,
    seconds,
    table,
    timed_fit,
)
from benchmarks.rbf_model import RbfGP

DATA_SETS = [*range(5)]
MAP_SIZES = [
    *((n, d, 10) for n, d in SAAS_SIZES),
    (400, 6, 3),
    (400, 20, 3),
    (900, 6, 3),
    (2000, 6, 1),
]


def saas_fits(n: int, d: int, seeds: list[int] = SEEDS, **options: int) -> list[dict]:
    timed_fit(gpnuts.SaasGP(*data(8, 7)), seed=0)  # Fills the caches.
    return [timed_fit(gpnuts.SaasGP(*data(n, d, seed)), seed=seed, **options) for seed in seeds]


def fit_map(model: SingleTaskGP) -> SingleTaskGP:
    fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def map_seconds(n: int, d: int) -> float:
    fit_map(SingleTaskGP(*data(8, 7)))
    return statistics.median(seconds(fit_map, SingleTaskGP(*data(n, d, k))) for k in DATA_SETS)


def default_fit() -> str:
    rows, times = [], []
    for n, d in SAAS_SIZES:
        ours, theirs = (
            saas_fits(n, d, DATA_SETS),
            run_job(python_of("botorch"), "peers.botorch_nuts.saas", n, d, DATA_SETS),
        )
        times.append((median(theirs), median(ours), map_seconds(n, d)))
        speedup, map_time = ratio(*times[-1][:2]), f"{times[-1][2]:.2g} s"
        slowest = ", ".join(f"{max(x['seconds'] for x in fits):.3g} s" for fits in (ours, theirs))
        rows.append((f"{n}, {d}", describe(ours), describe(theirs), slowest, speedup, map_time))
    _draw(np.array(times))
    mean = statistics.geometric_mean(theirs / ours for theirs, ours, _ in times)
    header = (
        *("n, d", "gpnuts", "BoTorch NUTS", "The slowest of each"),
        *("Faster than BoTorch's NUTS by", "MAP fit of `SingleTaskGP`"),
    )
    return f"{table(header, rows)}\n\nGeometric mean: **{mean:.0f}×**."


def _draw(times: np.ndarray) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(times))
    series = {"BoTorch NUTS": "#999999", "gpnuts": "#0072b2", "MAP fit of SingleTaskGP": "#e69f00"}
    for k, (label, colour) in enumerate(series.items()):
        bars = axes.bar(places + 0.28 * (k - 1), times[:, k], 0.26, label=label, color=colour)
        axes.bar_label(bars, [f"{x:.2g}" if x < 10 else f"{x:.0f}" for x in times[:, k]])
    axes.set_xticks(places, [f"n = {n}, d = {d}" for n, d in SAAS_SIZES])
    axes.set(yscale="log", ylabel="seconds for a default fit")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs" / "fits.png", dpi=120)


def nutpie() -> str | None:
    if not (python := python_of("pymc")):
        return None

    def ess_rate(fits: list[dict]) -> float:
        return median(fits, lambda fit: min_ess(fit) / fit["seconds"])

    rows = []
    for n, d in SAAS_SIZES:
        ours = saas_fits(n, d, num_samples=2000)
        potential, point = (
            gpnuts.compile_potential(gpnuts.SaasGP(*data(n, d))),
            np.full(d + 4, -1.0),
        )
        gradient = best_seconds(lambda p=potential, x=point: p.value_and_grad(x))
        single_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # Its two chains fill the cores.
        peer = run_job(python, "peers.pymc_nutpie.saas", n, d, SEEDS, env=single_thread)
        fits = peer["fits"].values()
        rows.append(
            (
                *(f"{n}, {d}", describe(ours), *map(describe, fits)),
                ratio(ess_rate(ours), max(map(ess_rate, fits))),
                f"{1e6 * gradient:.0f} µs, {1e6 * peer['gradient']:.0f} µs",
                ratio(peer["gradient"], gradient),
            )
        )
    header = (
        *("n, d", "gpnuts", "nutpie, diagonal", "nutpie, low rank", "ESS/s over nutpie's better"),
        *("Gradient: gpnuts, PyMC", "Faster than PyMC's by"),
    )
    return f"{table(header, rows)}\n\nPyMC {peer['versions'][0]}, nutpie {peer['versions'][1]}."


def against_map() -> str:
    rows, kinds = [], (SingleTaskGP, gpnuts.SaasGP)
    fit_map(SingleTaskGP(*data(8, 7)))
    for n, d, count in MAP_SIZES:
        peer = np.array([seconds(fit_map, SingleTaskGP(*data(n, d, k))) for k in range(count)])
        cells = []
        for kind in kinds if n <= 1000 else kinds[:1]:
            timed_fit(kind(*data(8, 7)), seed=0)  # Fills the caches.
            cold, warm = [], []
            for seed in range(count):
                cold.append(timed_fit(earlier := kind(*data(n - 1, d, seed)), seed=seed))
                warm.append(timed_fit(kind(*data(n, d, seed)), seed=seed, warm_start=earlier))
            for fits in cold, warm:
                shares = np.quantile([fit["seconds"] for fit in fits] / peer, [0.5, 0.9])
                cells.append("{:.2f} ({:.2f})".format(*shares))
        rows.append((f"{n:,}, {d}", count, f"{np.median(peer):.2g} s", *[*cells, "", ""][:4]))
    fits = [f"`{kind.__name__}`, {start}" for kind in kinds for start in ("cold", "warm")]
    return table(("n, d", "Data sets", "MAP fit", *fits), rows)


def rbf() -> str:
    def model(seed: int) -> RbfGP:
        x, y = data(30, 6, seed)
        return RbfGP(x, y[:, 0])

    timed_fit(model(0))
    ours = [timed_fit(model(seed), seed=seed) for seed in SEEDS]
    rows = [("gpnuts, defaults", describe(ours), "")]
    for label, peer, job in (
        ("GPyTorch's Pyro recipe", "botorch", "peers.pyro_recipe.rbf"),
        ("Bean Machine with NNC", "beanmachine", "peers.bean_machine.rbf"),
    ):
        if python := python_of(peer):
            theirs = [run_job(python, job, 30, 6, seed, 256) for seed in SEEDS]
            rows.append((label, describe(theirs), ratio(median(theirs), median(ours))))
    return table(("Tool", "Time", "gpnuts is faster than it by"), rows)


def first_calls() -> list[float]:
    """Time this process's first fit, then a new kernel structure's first and second."""

    def fit(model: SingleTaskGP) -> float:
        return seconds(lambda: gpnuts.fit_fully_bayesian(model, seed=0, disable_progbar=True))

    def other() -> SingleTaskGP:
        kernels = gpytorch.kernels
        kernel = kernels.ScaleKernel(kernels.RQKernel(ard_num_dims=6)) + kernels.LinearKernel()
        return SingleTaskGP(*data(30, 6), covar_module=kernel)

    return [fit(gpnuts.SaasGP(*data(50, 30))), fit(other()), fit(other())]


def fixed_costs() -> str:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"GPNUTS_CACHE_DIR": folder, "NUMBA_CACHE_DIR": folder}
        empty, warm = (run_job(sys.executable, "fits.first_calls", env=env) for _ in range(2))
    (peer,) = run_job(python_of("botorch"), "peers.botorch_nuts.saas", 50, 30, [0])
    rows = [
        ("First fit after installing, SAAS at (50, 30)", empty[0]),
        ("BoTorch's first fit of the same", peer["seconds"]),
        ("First fit of a later process, SAAS at (50, 30)", warm[0]),
        ("Extra for the first fit of a new kernel structure", empty[1] - empty[2]),
    ]
    for n, d in SAAS_SIZES:
        options = {"num_samples": 16, "warmup_steps": 0, "max_tree_depth": 1, "seed": 0}
        times = [timed_fit(gpnuts.SaasGP(*data(n, d)), **options)["seconds"] for _ in range(5)]
        rows.append((f"A repeated call that hardly samples, ({n}, {d})", statistics.median(times)))
    return table(("What", "Seconds"), [(label, f"{x:.3g}") for label, x in rows])
