"""Latent GPs against importance sampling, closed forms, quadrature and a reference posterior."""

import json
import math

import numpy as np
import pytest
import torch
import torch.distributions as dist
from botorch.models import PairwiseGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.likelihoods import PairwiseLogitLikelihood
from gpytorch import likelihoods
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.priors import GammaPrior, HalfNormalPrior, LogNormalPrior
from scipy import integrate, stats

import gpnuts
from gpnuts.ensemble import convert
from gpnuts.modules.latent.tilting import find_peaks, tilt
from gpnuts.world import FlatPotential
from tests.fit.oracles import fit
from tests.latent.examples import (
    IGNORE_BOTORCH,
    Counts,
    Variational,
    column,
    kernel,
    prior_draws,
    probit,
)
from tests.ppl.programs import assert_mean, weighted_mean

pytestmark = pytest.mark.filterwarnings("error::gpnuts.GPNutsWarning", *IGNORE_BOTORCH)

X, NEW = column(0.0, 0.25, 0.25, 0.6, 1.0), column(0.1, 0.5, 0.8)
PRIOR = -1.0, 0.5


def with_prior(cls, name):
    likelihood = cls(**{f"{name}_prior": LogNormalPrior(*PRIOR)})
    if hasattr(likelihood, "deg_free"):
        likelihood.deg_free = 4.0
        likelihood.raw_deg_free.requires_grad_(False)
    return likelihood


def beta(f, scale):
    return dist.Beta(f.sigmoid() * scale + 1, (-f).sigmoid() * scale + 1)


# The likelihood, its sampled parameter, the same distribution written out, and the data.
CASES = {
    "Bernoulli": (
        likelihoods.BernoulliLikelihood,
        None,
        lambda f, _: dist.Bernoulli(probit(f)),
        column(1, 1, 1, 0, 0),
    ),
    "Poisson": (Counts, None, lambda f, _: dist.Poisson(f.exp()), column(0, 3, 5, 2, 0)),
    "Student-t": (
        lambda: with_prior(likelihoods.StudentTLikelihood, "noise"),
        "noise",
        lambda f, noise: dist.StudentT(4.0, f, noise.sqrt()),
        column(-0.5, 0.3, 3.0, 0.2, 1.0),
    ),
    "Laplace": (
        lambda: with_prior(likelihoods.LaplaceLikelihood, "noise"),
        "noise",
        lambda f, noise: dist.Laplace(f, noise.sqrt()),
        column(-0.5, 0.3, 1.0, 0.2, 1.0),
    ),
    "Beta": (
        lambda: with_prior(likelihoods.BetaLikelihood, "scale"),
        "scale",
        beta,
        column(0.05, 0.2, 0.1, 0.9, 0.97),
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        *("Bernoulli", "Poisson", "Student-t"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("Laplace", "Beta")),
    ],
)
def test_a_tiny_problem_matches_importance_sampling(name):
    make, parameter, given, Y = CASES[name]
    model = Variational(X[:2], make())
    # Under Laplace noise a member's Gaussian is off by nearly 0.02, so chance must add little.
    fit(model, data=(X, Y), num_samples=3000, num_members=400 if name == "Laplace" else 100)
    assert model.hyperposterior.diagnostics.backend == "native"

    lengthscale, outputscale, f = prior_draws(torch.cat([X, NEW]))
    own = dist.LogNormal(*PRIOR).sample((len(f), 1)).double()
    log_weights = given(f[:, :5], own).log_prob(Y[:, 0]).sum(-1)
    expected = {"kernel.base_kernel.lengthscale": lengthscale, "kernel.outputscale": outputscale}
    expected |= {f"likelihood.{parameter}": own[:, 0]} if parameter else {}
    assert model.hyperposterior.draws.keys() == expected.keys()
    for key, values in expected.items():
        logs = model.hyperposterior.draws[key].log().flatten(1)
        for power in (1, 2):
            assert_mean(logs**power, *weighted_mean(values.log() ** power, log_weights))

    new_Y = Y[[1, 3, 4]]
    density = log_weights.softmax(0) @ given(f[:, 5:], own).log_prob(new_Y[:, 0]).exp()
    actual = gpnuts.log_predictive_density(model, NEW, new_Y).exp()[:, 0]
    torch.testing.assert_close(actual, density, rtol=0, atol=0.02)


@pytest.mark.parametrize("link", ["probit", pytest.param("logit", marks=pytest.mark.slow)])
def test_preferences_match_importance_sampling(link):
    pairs = torch.tensor([[1, 0], [3, 2], [3, 4], [4, 3], [3, 4], [3, 0], [1, 2]])
    likelihood = None
    if link == "logit":  # BoTorch cannot build this one with the last pair, of equal points.
        likelihood, pairs = PairwiseLogitLikelihood(), pairs[:-1]
    model = PairwiseGP(X, pairs, likelihood, kernel())
    fit(model, num_samples=3000, num_members=100)

    def wins(gap):
        return gap.sigmoid() if link == "logit" else probit((gap / math.sqrt(2)).clamp(-3, 3))

    lengthscale, outputscale, f = prior_draws(torch.cat([X, NEW]))
    log_weights = wins(f[:, pairs[:, 0]] - f[:, pairs[:, 1]]).log().sum(-1)
    for key, values in ("base_kernel.lengthscale", lengthscale), ("outputscale", outputscale):
        logs = model.hyperposterior.draws[f"covar_module.{key}"].log().flatten(1)
        assert_mean(logs, *weighted_mean(values.log(), log_weights))
    utility = model.posterior(NEW).rsample(torch.Size([500]))[..., 0]
    actual = wins(utility[..., 1:] - utility[..., :1]).mean((0, 1))
    expected = log_weights.softmax(0) @ wins(f[:, 6:] - f[:, 5:6])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02)


def test_the_reference_posterior_of_a_poisson_gp(shared):
    case = json.loads((shared / "reference" / "gp_pois_regr-gp_pois_regr.json").read_text())
    x, counts = (torch.tensor(case["data"][key]) for key in ("x", "k"))
    covariance = ScaleKernel(RBFKernel(lengthscale_prior=GammaPrior(25.0, 4.0)))
    covariance.register_prior("alpha", HalfNormalPrior(2.0), lambda m: m.outputscale.sqrt())
    model = Variational(x[:3].double(), Counts(), covariance)
    fit(model, data=(x.double(), counts), num_samples=3000, num_members=100)

    draws, reference = model.hyperposterior.draws, case["reference"]
    rho, alpha = draws["kernel.base_kernel.lengthscale"], draws["kernel.outputscale"].sqrt()
    for values, moments in (rho.flatten(1), reference["rho"]), (alpha, reference["alpha"]):
        assert_mean(values, moments["mean"], moments["mcse_mean"])
        assert values.std() == pytest.approx(moments["sd"], rel=0.1)
    posterior = model.posterior(x.double())
    for k, moments in enumerate(reference[f"f[{k + 1}]"] for k in range(len(x))):
        assert_mean(posterior.mean[:, k, 0].view(2, -1), moments["mean"], moments["mcse_mean"])
        assert posterior.mixture_variance[k].sqrt() == pytest.approx(moments["sd"], rel=0.03)


def test_with_gaussian_noise_each_member_is_the_exact_gp(hyperposterior):
    rows = torch.rand(30, 2, dtype=torch.float64)
    Y, new = rows.sum(-1, keepdim=True).mul(4).sin(), torch.rand(2, 3, 2, dtype=torch.float64)
    values = {"lengthscale": 0.2 + torch.rand(3, 1, 2), "noise": 0.01 + torch.rand(3, 1) / 10}

    def posterior(model, prefix):
        paths = f"{prefix}covar_module.raw_lengthscale", "likelihood.noise_covar.raw_noise"
        convert(model, dict(zip(paths, values.values(), strict=True)), hyperposterior)
        normal = model.posterior(new, observation_noise=True).distribution
        return normal.mean, normal.covariance_matrix

    expected = posterior(SingleTaskGP(rows, Y, outcome_transform=None), "")
    actual = posterior(SingleTaskVariationalGP(rows, Y), "model.")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def test_beyond_300_rows_the_target_is_the_bound_of_the_inducing_points():
    rows = torch.rand(301, 1, dtype=torch.float64)
    counts, points = torch.poisson(rows.mul(5).sin().exp())[:, 0], column(0.1, 0.4, 0.6, 0.9)
    model = Variational(points, Counts())
    assert gpnuts.compile_potential(model, "eager", data=(rows[1:], counts[1:])).dim == 2 + 300
    potential = gpnuts.compile_potential(model, "native", data=(rows, counts))
    layout = FlatPotential(gpnuts.to_world(model, data=(rows, counts)))
    assert potential.dim == layout.dim == 2 + 4

    position = torch.tensor([-1.0, -0.3, 0.5, -1.0, 0.2, 0.7], dtype=torch.float64)
    logs, white = position.requires_grad_().split([2, 4])
    lengthscale, outputscale = logs.exp()

    def covariance(a, b):
        return outputscale * torch.exp(-0.5 * ((a - b.T) / lengthscale) ** 2)

    factor = torch.linalg.cholesky(covariance(points, points))
    features = torch.linalg.solve_triangular(factor, covariance(points, rows), upper=False)
    mean, variance = white @ features, outputscale - features.square().sum(0)
    expected = (counts * mean - (mean + variance / 2).exp() - (counts + 1).lgamma()).sum()
    expected += dist.Normal(0.0, 1.0).log_prob(white).sum()
    expected += (
        dist.Normal(torch.tensor([-1.0, 0.5]), torch.tensor([0.5, 0.7])).log_prob(logs).sum()
    )
    value, gradient = potential.value_and_grad(position.detach().numpy())
    assert value == pytest.approx(-expected.item(), rel=1e-6)
    np.testing.assert_allclose(gradient, -torch.autograd.grad(expected, position)[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("given", "y", "mean", "deviation"),
    [
        (lambda f: dist.Poisson(f.exp()), 20_000.0, 0.0, 5.0),
        (lambda f: dist.Poisson(f.exp()), 0.0, 4.0, 0.3),
        (lambda f: dist.StudentT(3.0, f, 0.002), 1.3, 0.0, 1.0),
        (lambda f: dist.Laplace(f, 0.1), 0.4, 0.0, 1.0),
        (lambda f: dist.Normal(f, 0.1), 6.0, 0.0, 0.1),
        (lambda f: dist.Bernoulli(logits=f), 1.0, -20.0, 30.0),
    ],
)
def test_the_quadrature_copes_with_narrow_and_distant_likelihoods(given, y, mean, deviation):
    y, mean, deviation = torch.tensor([[y], [mean], [deviation]], dtype=torch.float64)

    def log_likelihood(f):
        return given(f.clamp(-700, 700)).log_prob(y)

    found = tilt(log_likelihood, mean, deviation**2, find_peaks(log_likelihood, y))
    grid = mean + deviation * torch.linspace(-50, 50, 1_000_001, dtype=torch.float64)
    logs = log_likelihood(grid).numpy() + stats.norm.logpdf(grid, mean, deviation)
    density, grid = np.exp(logs - logs.max()), grid.numpy()
    mass = integrate.trapezoid(density, grid)
    first = integrate.trapezoid(density * grid, grid) / mass
    second = integrate.trapezoid(density * (grid - first) ** 2, grid) / mass
    assert found.log_mass == pytest.approx(math.log(mass) + logs.max(), abs=5e-3)
    assert found.mean == pytest.approx(first, abs=5e-3 * math.sqrt(second))
    assert found.variance == pytest.approx(second, rel=2e-2)
