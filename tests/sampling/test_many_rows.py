"""With many rows, a fit starts from the Laplace approximation and ends with the same posterior."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from scipy import special, stats

import gpnuts
from benchmarks.posteriors import series, sparse
from tests.examples import LENGTHSCALE, MEAN
from tests.ppl.programs import assert_mean
from tests.sampling.problems import normal, problem, run


def test_a_stock_model_matches_importance_sampling_in_few_gradients():
    data = sparse(rng := np.random.default_rng(0), 260, 2, most=2)
    potential, options = gpnuts.compile_potential(SingleTaskGP(*data)), {"disable_progbar": True}
    fits = [
        gpnuts.fit_fully_bayesian(SingleTaskGP(*data), seed=seed, **options).hyperposterior
        for seed in range(6)
    ]
    assert max(fit.diagnostics.num_warmup_gradients for fit in fits) < 1000
    assert np.median([fit.diagnostics.num_gradients for fit in fits]) < 2000
    lengthscales, noises, means = (
        torch.cat([fit.draws[name][:, :64].reshape(2, 64, -1) for fit in fits])
        for name in (LENGTHSCALE, "likelihood.noise_covar.noise", MEAN)
    )
    draws = torch.cat([lengthscales - 0.025, noises - 1e-4], -1).log()
    # The coordinates are those three logarithms, and the mean in units of the data's deviation.
    flat = torch.cat([draws, means], -1).flatten(0, 1)
    proposal = stats.multivariate_t(flat.mean(0), 2 * flat.T.cov(), df=4, seed=rng)
    points = proposal.rvs(1500)
    energies = np.array([potential.value_and_grad(point)[0] for point in points])
    weights = special.softmax(-energies - proposal.logpdf(points))
    mean = weights @ points[:, :3]
    assert_mean(draws, mean, np.sqrt(weights**2 @ (points[:, :3] - mean) ** 2))


def test_a_ridge_is_whitened_from_the_start():
    def energy(x):
        return ((x[0] - x[1]) * 1e3).square() / 2 + (x[0] + x[1] + x[2]).square() + x[2].square()

    result = run(replace(problem(energy, np.ones((1, 3))), has_ample_data=True), num_samples=2000)
    assert result.num_warmup_gradients < 400 and result.stats["n_steps"].mean() < 7
    assert_mean(result.positions[..., 2] ** 2, 0.5)


def test_a_skewed_posterior_is_redrawn_whole_and_keeps_its_tail_also_after_a_warm_start():
    def energy(x):  # Of the logarithms of Gamma(10) variables.
        return (x.exp() - 10 * x).sum()

    target = replace(problem(energy, np.ones((1, 4))), has_ample_data=True)
    cold = run(target, num_samples=20000)
    for result in cold, run(replace(target, warm=cold.warm), num_samples=20000):
        assert result.stats["n_steps"].max() == 1 and result.ess["x"].min() > 5000
        assert_mean(result.positions, special.digamma(10))
        assert_mean(1.0 * (result.positions < np.log(stats.gamma.ppf(0.01, 10))), 0.01)


def test_a_posterior_that_is_far_from_gaussian_keeps_its_trajectories():
    def energy(x):
        return (1 + x**2).sqrt().sum()

    result = run(replace(problem(energy, np.ones((1, 14))), has_ample_data=True))
    assert result.stats["n_steps"].mean() > 3


def test_a_posterior_that_is_unlike_its_mode_gets_a_full_warm_up():
    def energy(x):  # A sharp tip, and far wider than that.
        return (x / 10).square().sum() / 2 - torch.log1p(100 * (-(x * 30).square().sum()).exp())

    result = run(replace(problem(energy, np.full((1, 2), 0.01)), has_ample_data=True))
    assert_mean(result.positions**2, 100)


@pytest.mark.parametrize("warmup_steps", [0, 5, 12, 200])
def test_any_length_of_warm_up(warmup_steps):
    target = replace(normal([0.0] * 3, [1.0] * 3), has_ample_data=True)
    assert_mean(run(target, warmup_steps=warmup_steps, num_samples=2000).positions ** 2, 1)


def test_there_are_draws_for_all_members():
    model = SingleTaskGP(*sparse(np.random.default_rng(0), 256, 2, most=2))
    gpnuts.fit_fully_bayesian(model, num_members=200, seed=0, disable_progbar=True)
    assert model.hyperposterior.sample_stats["lp"].numel() >= 200


@pytest.mark.parametrize(("rows", "others"), [(120, 0), (300, 0), (300, 3)])
def test_a_wave_far_faster_than_any_guess_is_not_taken_for_noise(rows, others):
    x, y = series(np.random.default_rng(0), rows, [rows / 15], 0.3)
    model = gpnuts.SaasGP(torch.cat([x, torch.rand(rows, others)], 1), y)
    gpnuts.fit_fully_bayesian(model, seed=0, disable_progbar=True)
    assert model.likelihood.noise.max() < 0.4
