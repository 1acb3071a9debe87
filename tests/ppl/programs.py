"""A quiet sampler, and comparisons in units of Monte Carlo error."""

import numpy as np
from arviz_stats.base import array_stats

import gpnuts.ppl as bm


def infer(queries, observations=None, num_samples=1000, num_chains=2, **settings):
    """Sample on the native backend, with a fixed seed."""
    samples = bm.GlobalNoUTurnSampler(**settings).infer(
        queries, observations or {}, num_samples, num_chains, show_progress_bar=False, seed=0
    )
    assert samples.diagnostics.backend == "native"
    return samples


def variable(function):
    """The identifier of a new random variable."""
    return bm.random_variable(function)()


def z_scores(draws, mean, error=0.0):
    """How far the mean of `draws`, `[chain, draw, ...]`, is from `mean` with standard `error`."""
    draws = np.asarray(draws, dtype=float)
    own_error = array_stats.mcse(draws, chain_axis=0, draw_axis=1)
    return (draws.mean((0, 1)) - np.asarray(mean)) / np.hypot(own_error, np.asarray(error))


def assert_mean(draws, mean, error=0.0):
    z = z_scores(draws, mean, error)
    assert np.abs(z).max() < 4, z


def assert_same_distribution(draws, exact):
    """Compare the mass below three quantiles of each entry with independent draws `[N, ...]`."""
    draws, exact = draws.reshape(*draws.shape[:2], -1), exact.reshape(len(exact), -1)
    varies = exact.std(0) > 1e-6
    for level in 0.1, 0.5, 0.9:
        below = draws[..., varies] < exact[:, varies].quantile(level, dim=0)
        assert_mean(below, level, np.sqrt(level * (1 - level) / len(exact)))


def weighted_mean(values, log_weights):
    """The importance-sampling mean of `values`, `[N, ...]`, and its standard error."""
    weights = log_weights.softmax(0).reshape(-1, *[1] * (values.dim() - 1))
    mean = (weights * values).sum(0)
    return mean, (weights * (values - mean)).square().sum(0).sqrt()
