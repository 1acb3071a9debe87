"""Simulation-based calibration of `fit_fully_bayesian`, with its default sampler and stopping rule.

Draws hyperparameters from the prior and data given them, fits, and counts the thinned draws that
lie below the truth. Under the right posterior that rank is uniform. The priors and the likelihood
are written out here in NumPy, so the check owes nothing to GPyTorch or to gpnuts.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from botorch.exceptions import InputDataWarning
from botorch.models import SingleTaskGP
from gpytorch.means import ConstantMean
from gpytorch.priors import NormalPrior
from scipy import stats
from tqdm.auto import tqdm

import gpnuts
from benchmarks.environments import ROOT
from benchmarks.measure import table

DATA_SETS = 500  # For each model.
ROWS, INPUTS = 40, 16  # Few rows for each input, so that the search for modes matters.
THINNED, BINS = 15, 8  # Ranks run from 0 to 15, two to a bin.
MEAN, NOISE = "mean_module.constant", "likelihood.noise_covar.noise"

Values = dict[str, np.ndarray]


class Case(NamedTuple):
    """A model, with its prior and its kernel written anew."""

    build: Callable[[torch.Tensor, torch.Tensor], SingleTaskGP]
    prior: Callable[[np.random.Generator], Values]
    kernel: Callable[[Values, np.ndarray], np.ndarray]


def distances(inputs: np.ndarray, lengthscale: np.ndarray) -> np.ndarray:
    return np.linalg.norm((inputs[:, None] - inputs) / lengthscale, axis=-1)


def truncated_log_normal(
    rng: np.random.Generator, mean: float, scale: float, floor: float, size: int
) -> np.ndarray:
    lower = (np.log(floor) - mean) / scale
    return np.exp(stats.truncnorm(lower, np.inf, mean, scale).rvs(size, rng))


def stock_model(inputs: torch.Tensor, outcomes: torch.Tensor) -> SingleTaskGP:
    # The default prior of the mean, like Standardize, would depend on the outcomes.
    mean = ConstantMean(NormalPrior(0.0, 1.0))
    return SingleTaskGP(inputs, outcomes, mean_module=mean, outcome_transform=None)


def stock_prior(rng: np.random.Generator) -> Values:
    centre = np.sqrt(2) + np.log(INPUTS) / 2
    return {
        MEAN: rng.normal(size=1),
        NOISE: truncated_log_normal(rng, -4, 1, 1e-4, 1),
        "covar_module.lengthscale": truncated_log_normal(rng, centre, np.sqrt(3), 0.025, INPUTS),
    }


def stock_kernel(values: Values, inputs: np.ndarray) -> np.ndarray:
    return np.exp(-(distances(inputs, values["covar_module.lengthscale"]) ** 2) / 2)


def saas_model(inputs: torch.Tensor, outcomes: torch.Tensor) -> SingleTaskGP:
    return gpnuts.SaasGP(inputs, outcomes, outcome_transform=None)


def saas_prior(rng: np.random.Generator) -> Values:
    tau = 0.1 * abs(rng.standard_cauchy(1))
    local_scale = abs(rng.standard_cauchy(INPUTS))
    return {
        MEAN: rng.normal(size=1),
        NOISE: 1e-4 + rng.gamma(0.9, 1 / 10, 1),
        "covar_module.outputscale": rng.gamma(2, 1 / 0.15, 1),
        "covar_module.base_kernel.tau": tau,
        "covar_module.base_kernel.lengthscale": (tau * local_scale) ** -0.5,
    }


def saas_kernel(values: Values, inputs: np.ndarray) -> np.ndarray:
    r = np.sqrt(5) * distances(inputs, values["covar_module.base_kernel.lengthscale"])
    return values["covar_module.outputscale"] * (1 + r + r**2 / 3) * np.exp(-r)


CASES = {
    "SingleTaskGP": Case(stock_model, stock_prior, stock_kernel),
    "SaasGP": Case(saas_model, saas_prior, saas_kernel),
}


def ranks(case: Case, seed: int) -> dict[str, int]:
    """Simulate and fit one data set. Rank each parameter's first entry, and the log likelihood."""
    rng = np.random.default_rng(seed)
    inputs, truth = rng.random((ROWS, INPUTS)), case.prior(rng)

    def marginal(values: Values) -> stats.rv_continuous:
        covariance = case.kernel(values, inputs) + values[NOISE] * np.eye(ROWS)
        return stats.multivariate_normal(values[MEAN].repeat(ROWS), covariance)

    def summaries(values: Values) -> dict[str, float]:
        first_entries = {name.rpartition(".")[2]: value[0] for name, value in values.items()}
        return first_entries | {"log likelihood": marginal(values).logpdf(outcomes)}

    outcomes = marginal(truth).rvs(random_state=rng)
    model = case.build(torch.tensor(inputs), torch.tensor(outcomes)[:, None])
    gpnuts.fit_fully_bayesian(model, num_members=THINNED, seed=seed, disable_progbar=True)
    members = model.hyperposterior.members
    draws = [
        summaries({name: members[name][index].numpy().ravel() for name in truth})
        for index in range(THINNED)
    ]
    return {
        name: sum(draw[name] < value for draw in draws) for name, value in summaries(truth).items()
    }


def histograms(name: str, data_sets: int) -> tuple[dict[str, np.ndarray], int]:
    """Count the ranks of each quantity in `BINS` bins, and the fits that warn, which stay in."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gpnuts.GPNutsWarning)
        warnings.simplefilter("ignore", InputDataWarning)
        rows = [ranks(CASES[name], seed) for seed in tqdm(range(data_sets), name, disable=None)]
    counts = {
        quantity: np.histogram([row[quantity] for row in rows], BINS, (0, THINNED + 1))[0]
        for quantity in rows[0]
    }
    return counts, sum(entry.category is gpnuts.GPNutsWarning for entry in caught)


def calibration() -> str:
    figure, rows = plt.figure(figsize=(12, 5), layout="constrained"), []
    band = stats.binom(DATA_SETS, 1 / BINS).interval(0.99)
    for name, row in zip(CASES, figure.subfigures(len(CASES)), strict=True):
        counts, warned = histograms(name, DATA_SETS)
        p_values = {quantity: stats.chisquare(x).pvalue for quantity, x in counts.items()}
        rows.append((f"`{name}`", DATA_SETS, warned, len(counts), f"{min(p_values.values()):.2g}"))
        row.suptitle(f"{name}: rank of the truth in {DATA_SETS} data sets, 99% band")
        for quantity, axes in zip(counts, row.subplots(1, len(counts), sharey=True), strict=True):
            axes.axhspan(*band, color="0.88")
            axes.stairs(counts[quantity], np.linspace(0, THINNED + 1, BINS + 1), linewidth=2)
            axes.set_title(f"{quantity}, p = {p_values[quantity]:.2f}", fontsize=10)
    figure.savefig(ROOT / "docs" / "calibration.png", dpi=110)
    return table(("Model", "Data sets", "Warned", "Quantities", "Least p of uniformity"), rows)
