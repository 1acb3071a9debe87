"""Latent GPs beside BoTorch's variational fit and NumPyro.

The real data ship with scikit-learn and statsmodels:

- Votes: the American National Election Studies of 1996 (public domain).
- Breast cancer: Wolberg, Street and Mangasarian, Breast Cancer Wisconsin (UCI, CC BY 4.0).
- Doctor visits: the RAND Health Insurance Experiment (public domain).
"""

from collections.abc import Callable

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskVariationalGP
from gpytorch.likelihoods import BernoulliLikelihood, Likelihood, _OneDimensionalLikelihood
from gpytorch.mlls import VariationalELBO
from torch import Tensor

import gpnuts
from benchmarks.environments import python_of, run_job
from benchmarks.measure import SEEDS, median, min_ess, ratio, seconds, table, timed_fit
from benchmarks.problems import labels

SIZE = 100, 6
HELD_OUT, POINTS = 169, 30


class PoissonLikelihood(_OneDimensionalLikelihood):
    def forward(self, values: Tensor) -> torch.distributions.Poisson:
        return torch.distributions.Poisson(values.exp())


def variational_fit(model: SingleTaskVariationalGP) -> None:
    rows = len(model.model.train_targets)
    fit_gpytorch_mll(VariationalELBO(model.likelihood, model.model, rows))


def classifier() -> str:
    def build(seed: int) -> SingleTaskVariationalGP:
        x, y = map(torch.tensor, labels(*SIZE, seed))
        return SingleTaskVariationalGP(x, y[:, None], likelihood=BernoulliLikelihood())

    def ours(seed: int) -> dict:
        fit = timed_fit(model := build(seed), seed=seed)
        # The first prediction finds each member's Gaussian, which is part of the price.
        fit["seconds"] += seconds(model.posterior, model.train_inputs[0][:1])
        return fit

    def rate(fit: dict) -> float:
        return min_ess(fit) / fit["seconds"]

    ours(SEEDS[-1]), variational_fit(build(SEEDS[-1]))  # Fills the caches.
    tools = {
        "gpnuts": [*map(ours, SEEDS)],
        "BoTorch's variational fit": [
            {"seconds": seconds(variational_fit, build(seed))} for seed in SEEDS
        ],
        "NumPyro": run_job(python_of("botorch"), "peers.numpyro_classifier.run", *SIZE, SEEDS),
    }
    rows, own = [], tools["gpnuts"]
    for tool, fits in tools.items():
        time = f"{median(fits):.2f} s ({max(fit['seconds'] for fit in fits):.2f})"
        rows.append([tool, time, f"{median(own) / median(fits):.2f}×", "", "", ""])
        if "draws" in fits[0]:
            rows[-1][3:] = (
                f"{median(fits, min_ess):.0f}, {median(fits, 'divergences'):.0f}",
                f"{median(fits, rate):.1f} ({min(map(rate, fits)):.1f})",
                ratio(median(own, rate), median(fits, rate)),
            )
    header = "Time (slowest)", "Our time over theirs", "ESS, divergences", "ESS/s (lowest)"
    return table(("", *header, "Our ESS/s over theirs"), rows)


def breast_cancer() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    return x[:, :10], y  # The other columns are the spreads and extremes of these.


def votes() -> tuple[np.ndarray, np.ndarray]:
    from statsmodels.datasets import anes96

    data = anes96.load_pandas().data
    columns = ["TVnews", "selfLR", "ClinLR", "DoleLR", "PID", "age", "educ", "income"]
    return data[columns].to_numpy(), data["vote"].to_numpy()


def doctor_visits() -> tuple[np.ndarray, np.ndarray]:
    from statsmodels.datasets import randhie

    data = randhie.load_pandas()
    return data.exog.to_numpy(), data.endog.to_numpy()


REAL: dict[str, tuple[Callable, type[Likelihood]]] = {
    "Votes": (votes, BernoulliLikelihood),
    "Breast cancer": (breast_cancer, BernoulliLikelihood),
    "Doctor visits": (doctor_visits, PoissonLikelihood),
}


def held_out_scores(name: str, rows: int) -> tuple[float, float]:
    """Return our mean log density of held-out rows, and that of the variational fit."""
    load, likelihood = REAL[name]
    x, y = (torch.tensor(column, dtype=torch.float64) for column in load())
    x = (x - x.amin(0)) / (x.amax(0) - x.amin(0))
    order = np.random.default_rng(0).permutation(len(x))
    test, train = order[:HELD_OUT], order[HELD_OUT:][:rows]
    ours, theirs = (
        SingleTaskVariationalGP(x[train], y[train, None], likelihood(), inducing_points=POINTS)
        for _ in range(2)
    )
    gpnuts.fit_fully_bayesian(ours, seed=0, disable_progbar=True)
    variational_fit(theirs)
    with torch.no_grad():
        latent = theirs.posterior(x[test])
        scores = torch.linspace(-8, 8, 4001, dtype=torch.float64)
        values = latent.mean + latent.variance.sqrt() * scores
        terms = theirs.likelihood(values).log_prob(y[test, None]) + (-(scores**2) / 2).log_softmax(
            0
        )
    own = gpnuts.log_predictive_density(ours, x[test], y[test])
    return float(own.mean()), float(terms.logsumexp(-1).mean())


def held_out() -> str:
    rows = [
        (name, count, *(f"{score:.3f}" for score in held_out_scores(name, count)))
        for name in REAL
        for count in (60, 400)
    ]
    return table(("Data", "Rows", "gpnuts", "BoTorch's variational fit"), rows)
