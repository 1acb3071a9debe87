"""SGPR on many rows: a gradient beside GPyTorch's, and the growth of a whole fit."""

import statistics
import sys

import gpytorch
import torch
from botorch.models import SingleTaskGP
from gpytorch.kernels import InducingPointKernel, RBFKernel, ScaleKernel
from threadpoolctl import threadpool_limits

from benchmarks.environments import run_job
from benchmarks.export import peak_bytes
from benchmarks.gradients import compiled_gradient, gpytorch_gradient
from benchmarks.measure import data, ratio, seconds, table, timed_fit

D = 2
GRADIENT_SIZES = (2_000, 20), (10_000, 50)
FIT_ROWS, FIT_POINTS = (10_000, 30_000, 100_000), 20


def sgpr(n: int, m: int) -> SingleTaskGP:
    x = data(n, 6)[0][:, :D]
    noise = torch.randn(n, 1, dtype=x.dtype, generator=torch.Generator().manual_seed(0))
    y = (9 * x[:, :1]).sin() * (7 * x[:, 1:]).cos() + 0.2 * noise
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    kernel = InducingPointKernel(ScaleKernel(RBFKernel(D)), x[:m].clone(), likelihood)
    return SingleTaskGP(x, y, likelihood=likelihood, covar_module=kernel)


def sgpr_gradient() -> str:
    rows = []
    for n, m in GRADIENT_SIZES:
        model = sgpr(n, m)
        model.covar_module.inducing_points.requires_grad_(False)
        # BoTorch turns these off, and GPyTorch would then factorise the dense covariance.
        with threadpool_limits(1), gpytorch.settings.fast_computations():
            gradients = compiled_gradient(model), gpytorch_gradient(model)
            times = [[seconds(gradient) for _ in range(41)][1:] for gradient in gradients]
        cells = [f"{1e3 * statistics.median(x):.3g} ms ({1e3 * max(x):.3g})" for x in times]
        rows.append((f"{n:,}, {m}", *cells, ratio(*map(statistics.median, times[::-1]))))
    return table(("n, m", "gpnuts", "GPyTorch", "Faster than GPyTorch by"), rows)


def whole_fit(n: int) -> tuple[float, int, int]:
    """Return the seconds, the gradients and the process's peak memory, with one prediction."""
    fit = timed_fit(model := sgpr(n, FIT_POINTS), seed=0)
    elapsed = fit["seconds"] + seconds(model.posterior, model.train_inputs[0][:100])
    return elapsed, fit["gradients"], peak_bytes()


def sgpr_fit() -> str:
    rows = []
    for n in FIT_ROWS:
        elapsed, gradients, memory = run_job(sys.executable, "low_rank.whole_fit", n)
        cells = f"{elapsed:.1f} s", f"{1e3 * elapsed / n:.2f} ms", f"{gradients:,}"
        rows.append((f"{n:,}", *cells, f"{memory / 1e9:.2f} GB"))
    return table(("Rows", "Time", "For each row", "Gradients", "Peak memory"), rows)
