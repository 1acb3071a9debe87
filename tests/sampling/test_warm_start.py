"""Warm starts are cheap, give the same posterior, and follow the data."""

import numpy as np
import pytest
import torch
from arviz_stats.base import array_stats
from botorch.models import SingleTaskGP

import gpnuts
from tests.sampling.problems import mixture, normal, run, run_and_listen


def fit(model, **options):
    return gpnuts.fit_fully_bayesian(model, disable_progbar=True, **options).hyperposterior


def wave(n, d):
    rng = np.random.default_rng(0)
    inputs, noise = rng.random((80, d))[:n], rng.normal(0, 0.1, (80, 1))[:n]
    return torch.tensor(inputs), torch.tensor(np.sin(6 * inputs[:, :1]) + inputs[:, 1:2] + noise)


def assert_same_posterior(first, second):
    for name in first.draws:
        pair = [fit.draws[name].numpy() for fit in (first, second)]
        below = [(draws < np.median(np.hstack(pair), axis=(0, 1))).astype(float) for draws in pair]
        error = np.hypot(*(array_stats.mcse(part, 0, 1) for part in below))
        gap = below[0].mean(axis=(0, 1)) - below[1].mean(axis=(0, 1))
        assert (abs(gap) < 4 * error).all(), name


@pytest.mark.parametrize(("kind", "d"), [(SingleTaskGP, 2), (gpnuts.SaasGP, 20)])
@pytest.mark.parametrize("outlier", [0, 10])
def test_one_new_point_gives_the_cold_posterior(kind, d, outlier):
    earlier = fit(kind(*wave(30, d)), seed=0)
    inputs, outcomes = wave(31, d)
    outcomes[-1] += outlier
    options = {"num_samples": 4000, "target_accept_prob": 0.95}
    cold = fit(kind(inputs, outcomes), seed=1, **options)
    warm = fit(kind(inputs, outcomes), seed=2, warm_start=earlier, **options)
    assert_same_posterior(cold, warm)
    ours, *full = (each.diagnostics.num_warmup_gradients for each in (warm, cold, earlier))
    # A cold warm-up may go on for any number of rounds, so the shorter one is the measure.
    assert ours > min(full) / 2 if outlier else ours < full[0] / 3


@pytest.mark.parametrize(
    "change", [{"mean": (3.0, -2.0, 0.0)}, {"scale": (0.1, 1e-3, 10.0)}, {"scale": (0.1, 1.0, 1e4)}]
)
def test_a_moved_posterior_is_adapted_to_again(change):
    cold = run(normal(**change))
    warm = run(normal(warm=run(normal()).warm, **change))
    assert warm.num_warmup_gradients > cold.num_warmup_gradients / 2
    assert warm.positions.shape[1] == 128
    assert warm.stats["n_steps"].mean() < 8


@pytest.mark.parametrize("num_chains", [1, 5])
def test_the_number_of_chains_may_change(num_chains):
    cold = run(normal(), num_chains=num_chains)
    warm = run(normal(warm=run(normal()).warm), num_chains=num_chains)
    assert len(warm.positions) == num_chains
    assert warm.num_warmup_gradients < cold.num_warmup_gradients / 3


@pytest.mark.parametrize("multimodal", [False, True])
def test_fifty_warm_starts_leave_a_mode_that_fades_without_moving(multimodal):
    warm = None
    for log_odds in np.linspace(-25, 25, 50):
        fading = mixture([-3, 3], [0, log_odds], [-2, 2, -5, 5], warm=warm, multimodal=multimodal)
        result, _ = run_and_listen(fading, num_samples=256)
        warm = result.warm
        if abs(log_odds) > 8:
            assert (np.sign(result.positions) == np.sign(log_odds)).all()


@pytest.mark.slow
def test_fifty_warm_starts_of_a_gp_end_at_the_cold_posterior():
    # The first rows hide the second input's fast wave, which the later ones reveal.
    inputs, outcomes = wave(65, 3)
    inputs[:15, 1] = 0.5
    outcomes = outcomes + 2 * torch.sin(15 * inputs[:, 1:2])
    warm = None
    with pytest.warns(gpnuts.GPNutsWarning):
        for n in range(15, 65):
            model = SingleTaskGP(inputs[:n], outcomes[:n])
            warm = fit(model, seed=n, warm_start=warm, num_samples=64)
    warm = fit(SingleTaskGP(inputs, outcomes), seed=0, warm_start=warm, num_samples=2000)
    assert_same_posterior(warm, fit(SingleTaskGP(inputs, outcomes), seed=1, num_samples=2000))
