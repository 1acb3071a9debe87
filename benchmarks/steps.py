"""One step of an optimisation loop: compiled acquisition, and the whole step beside MAP's."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    MCAcquisitionFunction,
    qLogNoisyExpectedImprovement,
)
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.models import ModelListGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.utils.transforms import average_over_ensemble_models, t_batch_mode_transform

import gpnuts
from benchmarks.environments import python_of, run_job
from benchmarks.fits import fit_map
from benchmarks.measure import SAAS_SIZES, SEEDS, best_seconds, data, ratio, seconds, table

STEP_SEEDS = range(7)


class SoftMaxSpread(MCAcquisitionFunction):
    """A Monte Carlo class that neither BoTorch nor gpnuts has."""

    @t_batch_mode_transform()
    @average_over_ensemble_models
    def forward(self, X: torch.Tensor) -> torch.Tensor:
        samples = self.objective(self.get_posterior_samples(self.model.posterior(X)), X=X)
        hopeful = samples + 0.5 * (samples - samples.mean(0)).abs()
        return torch.nn.functional.softplus(hopeful.logsumexp(-1) - 1).mean(0)


def fit(model: torch.nn.Module, **options: object) -> torch.nn.Module:
    return gpnuts.fit_fully_bayesian(model, disable_progbar=True, **options)


def log_ei(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.nn.Module:
    return LogExpectedImprovement(model, y.max())


def log_nei(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.nn.Module:
    return qLogNoisyExpectedImprovement(model, x)


def optimise(function: torch.nn.Module, d: int, q: int = 1, **options: int) -> None:
    bounds = torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, d)
    optimize_acqf(
        function, bounds, q, 20, 1024, options=options, retry_on_optimization_warning=False
    )


def spread(times: Sequence[float]) -> str:
    return f"{statistics.median(times):.3g} s ({max(times):.3g})"


def geometric(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.1f}×"


def compiled() -> str:
    rows = []
    for n, d in SAAS_SIZES:
        models = [(fit(gpnuts.SaasGP(*xy), seed=0), *xy) for xy in (data(n, d, s) for s in SEEDS)]
        for name, build in ("LogEI", log_ei), ("qLogNEI", log_nei):
            rows.append(both_ways(f"{n}, {d}", name, [build(*each) for each in models], d))
        first, x, y = models[0]
        second = fit(gpnuts.SaasGP(x, (4 * x[:, :1]).sin() + x[:, 1:2] * x[:, 2:3]), seed=0)
        torch.manual_seed(0)
        hypervolume = qLogNoisyExpectedHypervolumeImprovement(
            ModelListGP(first, second), [-1.0, -1.0], x, prune_baseline=True
        )
        name = "qLogNEHVI, q = 4"  # Uncompiled, it needs small batches, and an hour to converge.
        rows.append(
            both_ways(f"{n}, {d}", name, [hypervolume], d, 4, maxiter=20, init_batch_limit=32)
        )
        own, points = SoftMaxSpread(first), torch.rand(16, 1, d).double().requires_grad_()
        times = [
            best_seconds(lambda f=f, points=points: f(points).sum().backward())
            for f in (own, gpnuts.compile_acquisition(own))
        ]
        cells = [f"{1e3 * x:.3g} ms" for x in times]
        rows.append((f"{n}, {d}", "A user's class, one call", *cells, ratio(*times)))
    return table(("n, d", "Function", "Uncompiled", "Compiled", "Faster than uncompiled by"), rows)


def both_ways(size: str, name: str, functions: list, d: int, q: int = 1, **options: int) -> tuple:
    plain, fast = [], []
    for seed, function in enumerate(functions):
        gpnuts.compile_acquisition(function)(torch.rand(2, q, d).double())  # Fills the caches.
        for times, each in (plain, function), (fast, gpnuts.compile_acquisition(function)):
            torch.manual_seed(seed)
            times.append(seconds(optimise, each, d, q, **options))
    gain = ratio(statistics.median(plain), statistics.median(fast))
    return size, name, spread(plain), spread(fast), gain


def step_seconds(kind: type | None, build: Callable, n: int, d: int) -> list[float]:
    """Time the step that follows row n + 1. `kind` is a fully Bayesian model's class, or MAP."""
    times = []
    for seed in (0, *STEP_SEEDS):  # The first fills the caches.
        earlier = kind and fit(kind(*data(n, d, seed)), seed=seed)
        x, y = data(n + 1, d, seed)
        torch.manual_seed(seed)
        start = time.perf_counter()
        if kind is None:
            function = build(fit_map(SingleTaskGP(x, y)), x, y)
        else:
            function = gpnuts.compile_acquisition(build(fit(kind(x, y), warm_start=earlier), x, y))
        optimise(function, d)
        times.append(time.perf_counter() - start)
    return times[1:]


def whole_step() -> str:
    rows, gains = [], []
    for n, d in SAAS_SIZES:
        peer, *ours = (step_seconds(k, log_nei, n, d) for k in (None, gpnuts.SaasGP, SingleTaskGP))
        gains.append([statistics.median(peer) / statistics.median(times) for times in ours])
        cells = [f"{spread(x)}, {gain:.1f}×" for x, gain in zip(ours, gains[-1], strict=True)]
        rows.append((f"{n}, {d}", spread(peer), *cells))
    rows.append(("Geometric mean", "", *(f"**{geometric(x)}**" for x in zip(*gains, strict=True))))
    return table(("n, d", "MAP `SingleTaskGP`", "gpnuts `SaasGP`", "gpnuts `SingleTaskGP`"), rows)


def optuna_step() -> str:
    rows = []
    for n, d in SAAS_SIZES:
        peer = run_job(python_of("optuna"), "peers.optuna_gp.step_seconds", n, d, [*STEP_SEEDS])
        ours = step_seconds(gpnuts.SaasGP, log_ei, n, d)
        slower = ratio(statistics.median(ours), statistics.median(peer))
        rows.append((f"{n}, {d}", spread(peer), spread(ours), slower))
    return table(("n, d", "Optuna's `GPSampler`", "gpnuts `SaasGP`", "Slower than Optuna by"), rows)
