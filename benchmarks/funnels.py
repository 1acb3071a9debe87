"""Hierarchies in their centred form, beside the non-centred form and the exact tail probability."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from botorch.models import ModelListGP, SingleTaskGP
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from gpytorch.priors import HalfNormalPrior, NormalPrior
from scipy import special, stats
from torch.distributions import HalfCauchy, Normal

import gpnuts
from benchmarks.measure import table
from gpnuts import ppl

SEEDS = range(30)
EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12], dtype=torch.float64)
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18], dtype=torch.float64)
NUM_GPS, NOISE = 6, 0.05

Run = tuple[torch.Tensor, Any]
"""Whether each draw lies in the tail, `[chain, draw]`, and the diagnostics."""


def infer(scale: Any, bound: float, others: list, observations: dict, seed: int) -> Run:
    samples = ppl.GlobalNoUTurnSampler().infer(
        [scale, *others], observations, 1000, show_progress_bar=False, seed=seed
    )
    return samples[scale] < bound, samples.diagnostics


def neal(is_centred: bool, seed: int) -> Run:
    v = ppl.random_variable(lambda: Normal(0.0, 3.0))
    x = ppl.random_variable(lambda: Normal(torch.zeros(9), (v() / 2).exp() if is_centred else 1.0))
    return infer(v(), -3, [x()], {}, seed)


def schools(is_centred: bool, seed: int, errors: torch.Tensor = ERRORS, bound: float = 1) -> Run:
    mu = ppl.random_variable(lambda: Normal(0.0, 5.0))
    tau = ppl.random_variable(lambda: HalfCauchy(5.0))
    centred = ppl.random_variable(lambda: Normal(mu().expand(8), tau()))
    white = ppl.random_variable(lambda: Normal(torch.zeros(8), 1.0))
    y = ppl.random_variable(
        lambda: Normal(centred() if is_centred else mu() + tau() * white(), errors)
    )
    return infer(tau(), bound, [], {y(): EFFECTS}, seed)


def schools_tail(errors: torch.Tensor = ERRORS, bound: float = 1) -> float:
    tau = np.tan((np.arange(4000) + 0.5) / 4000 * np.pi / 2) * 5  # The prior's quantiles.
    covariances = [np.diag(errors.numpy() ** 2 + t**2) + 25 for t in tau]
    log_weights = [stats.multivariate_normal(cov=c).logpdf(EFFECTS.numpy()) for c in covariances]
    return special.softmax(log_weights)[tau < bound].sum()


def curves() -> list[tuple[torch.Tensor, torch.Tensor]]:
    rng = np.random.default_rng(0)
    x = rng.random((NUM_GPS, 8, 1))
    y = np.sin(5 * x + 6 * rng.random((NUM_GPS, 1, 1))) + NOISE**0.5 * rng.normal(size=x.shape)
    return list(zip(torch.tensor(x), torch.tensor(y), strict=True))


class PooledKernel(RBFKernel):
    """Its log lengthscale is Normal(mu, tau), where all kernels share those two."""

    def __init__(self, mu: torch.nn.Parameter, tau: torch.nn.Parameter) -> None:
        super().__init__()
        self.mu, self.tau = mu, tau
        self.register_prior("pooled_prior", NormalPrior(0.0, 1.0), type(self).score)

    def score(self) -> torch.Tensor:
        return (self.lengthscale.log() - self.mu) / self.tau


class NonCentredKernel(PooledKernel):
    def score(self) -> torch.Tensor:
        return self.raw_lengthscale

    @property
    def lengthscale(self) -> torch.Tensor:
        return (self.mu + self.tau * self.raw_lengthscale).exp()

    def register_constraint(self, *arguments: Any) -> None:
        """The raw value is a score, which has no bounds."""


def pooled_gps(kernel: type = PooledKernel) -> ModelListGP:
    mu, tau = (torch.nn.Parameter(torch.tensor(x, dtype=torch.float64)) for x in (-1.0, 0.5))
    models = [
        SingleTaskGP(x, y, 0 * y + NOISE, None, kernel(mu, tau), ZeroMean(), None)
        for x, y in curves()
    ]
    models[0].covar_module.register_prior("mu_prior", NormalPrior(-1.0, 1.0), "mu")
    models[0].covar_module.register_prior("tau_prior", HalfNormalPrior(1.0), "tau")
    return ModelListGP(*models)


def gps(is_centred: bool, seed: int) -> Run:
    model = pooled_gps(PooledKernel if is_centred else NonCentredKernel)
    gpnuts.fit_fully_bayesian(model, seed=seed, disable_progbar=True)
    hyperposterior = model.models[0].hyperposterior
    return hyperposterior.draws["covar_module.tau"] < 0.1, hyperposterior.diagnostics


def gps_tail() -> float:
    """By quadrature: each GP's likelihood depends on its own lengthscale alone."""
    grid, levels = np.linspace(-8, 5, 521), (np.arange(400) + 0.5) / 400
    mu, tau = np.linspace(-4, 2, 121), stats.halfnorm.ppf(levels)
    points = mu[:, None, None] + tau[:, None] * stats.norm.ppf(levels)
    weights = stats.norm.pdf(mu, -1)[:, None]
    for x, y in curves():
        kernels = np.exp(-((x - x.T).numpy() ** 2) / 2 / np.exp(2 * grid)[:, None, None])
        likelihood = [
            stats.multivariate_normal(cov=k + NOISE * np.eye(len(x))).pdf(y[:, 0]) for k in kernels
        ]
        weights = weights * np.interp(points, grid, likelihood).mean(-1)
    return weights[:, tau < 0.1].sum() / weights.sum()


FUNNELS: dict[str, tuple[Callable[[bool, int], Run], Callable[[], float]]] = {
    "Neal's funnel in 10 dimensions, v < −3": (neal, lambda: stats.norm.cdf(-1)),
    "Eight schools, τ < 1": (schools, schools_tail),
    "Six GPs with pooled lengthscales, τ < 0.1": (gps, gps_tail),
}


def funnels() -> str:
    rows = []
    for name, (run, exact) in FUNNELS.items():
        centred, by_hand = ([run(form, seed) for seed in SEEDS] for form in (True, False))
        tails = np.array([tail.double().mean() for tail, _ in centred])
        ours, theirs = (np.array([d.num_gradients for _, d in x]) for x in (centred, by_hand))
        costs = ours / np.median(theirs)
        rows.append(
            (
                name,
                f"{exact():.3f}",
                f"{tails.mean():.3f} ± {stats.sem(tails):.3f}",
                f"{tails.min():.3f} to {tails.max():.3f}",
                f"{np.median(costs):.1f}× ({costs.max():.1f})",
            )
        )
    return table(("Probability", "Exact", "gpnuts", "Single seeds", "Gradients"), rows)
