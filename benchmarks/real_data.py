"""Held-out log predictive density on real data, fully Bayesian beside MAP.

`GPNUTS_BENCHMARK_DATA` names a folder of three CSV files, each with a header row and the target in
its last column:

- `yacht.csv`: Gerritsma, Onnink and Versluis, Yacht Hydrodynamics (UCI, CC BY 4.0).
- `concrete.csv`: Yeh, Concrete Compressive Strength (UCI, CC BY 4.0).
- `mauna_loa_co2.csv`: monthly CO2 by decimal year (Tans, NOAA, and Keeling, Scripps).
"""

import math
import os
from itertools import product
from pathlib import Path

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

import gpnuts
from benchmarks.measure import table

SPLITS = {"yacht": (250, 58), "concrete": (300, 300), "mauna_loa_co2": (300, 24)}
"""The numbers of training and held-out rows."""

UNITS = ("raw", "scaled")


def split(data: Path, name: str) -> tuple[Tensor, Tensor]:
    """Return training and held-out rows: random ones, or for CO2 the months that follow."""
    rows = np.loadtxt(data / f"{name}.csv", delimiter=",", skiprows=1)
    if name != "mauna_loa_co2":
        rows = np.random.default_rng(0).permutation(rows)
    return torch.from_numpy(rows[: sum(SPLITS[name])]).split(SPLITS[name])


def build(rows: Tensor, units: str) -> SingleTaskGP:
    """Return an unfitted model. Only BoTorch's stock model, on scaled tables, has any priors."""
    x, y = rows[:, :-1], rows[:, -1:]
    d = x.shape[-1]
    scaling = (
        {"input_transform": Normalize(d)} if units == "scaled" else {"outcome_transform": None}
    )
    if d == 1:
        kernel = ScaleKernel(RBFKernel()) + ScaleKernel(RBFKernel() * PeriodicKernel())
    elif units == "raw":
        kernel = ScaleKernel(MaternKernel(ard_num_dims=d))
    else:
        return SingleTaskGP(x, y, **scaling)
    return SingleTaskGP(x, y, covar_module=kernel, likelihood=GaussianLikelihood(), **scaling)


def fit_map(model: SingleTaskGP, rows: Tensor, units: str) -> SingleTaskGP:
    """Fit by MAP from the start that a careful user gives: the data's scales, and one year."""
    x, y = rows[:, :-1], rows[:, -1]
    span, variance = (x.amax(0) - x.amin(0), y.var()) if units == "raw" else (1.0, 1.0)
    if units == "raw":
        model.mean_module.constant, model.likelihood.noise = y.mean(), variance / 50
    for kernel in model.covar_module.modules():
        if isinstance(kernel, ScaleKernel):
            kernel.outputscale = variance
        elif isinstance(kernel, PeriodicKernel):
            kernel.period_length = span / (x.max() - x.min())
        elif isinstance(kernel, RBFKernel | MaternKernel) and kernel is not model.covar_module:
            kernel.lengthscale = span / 2
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


@torch.no_grad()
def log_predictive_density(model: SingleTaskGP, rows: Tensor) -> float:
    """Return the mean over rows, in the data's own units. An ensemble predicts a mixture."""
    posterior = model.posterior(rows[:, :-1], observation_noise=True)
    normal = torch.distributions.Normal(posterior.mean, posterior.variance.sqrt())
    by_member = normal.log_prob(rows[:, -1:]).reshape(-1, len(rows))
    return (by_member.logsumexp(0) - math.log(len(by_member))).mean().item()


def compare(data: Path, name: str, units: str) -> dict:
    """Fit one model both ways, with default settings."""
    train, held_out = split(data, name)
    torch.manual_seed(0)
    point = fit_map(build(train, units), train, units)
    model = gpnuts.fit_fully_bayesian(build(train, units), seed=0, disable_progbar=True)
    diagnostics = model.hyperposterior.diagnostics
    return {
        "data": name,
        "units": units,
        "rows": len(train),
        "LPD": round(log_predictive_density(model, held_out), 3),
        "MAP LPD": round(log_predictive_density(point, held_out), 3),
        "min ESS": round(diagnostics.min_ess),
        "max R-hat": round(diagnostics.max_rhat, 3),
        "divergences": diagnostics.num_divergences,
        "gradients": diagnostics.num_gradients,
    }


def real_data() -> str | None:
    """Return one row for each data set, in raw and in scaled units, if their folder is given."""
    if not (folder := os.environ.get("GPNUTS_BENCHMARK_DATA")):
        return None
    rows = [compare(Path(folder), name, units) for name, units in product(SPLITS, UNITS)]
    return table(list(rows[0]), [row.values() for row in rows])
