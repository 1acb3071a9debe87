"""Draws from a periodic kernel's posterior by quadrature, which misses no mode.

Tempering gives too little weight to the narrowest modes of a period, since its replicas seldom
find them. Here Sobol points cover the period and the lengthscale. One eigendecomposition for each
gives the likelihood on a grid of noises and outputscales, with the mean integrated out.
"""

from collections.abc import Iterator

import numpy as np
from botorch.models import SingleTaskGP
from scipy.special import softmax
from scipy.stats import qmc

from benchmarks.posteriors import compared
from gpnuts.compiler import compile_density
from gpnuts.sampling import Problem

NOISE, MEAN, OUTPUTSCALE, LENGTHSCALE, PERIOD = range(5)  # The order of `compared`.
LOG_RATIOS, LOG_OUTPUTSCALES = np.arange(-9, 7, 0.4), np.arange(-6, 4, 0.4)
LOG_LENGTHSCALES = (-8.5, 5.0)
MAX_LOG_PERIOD = 5.0
BATCH, DRAWS, POINTS = 512, 20_000, (2**16, 2**18)

Prior = tuple[np.ndarray, np.ndarray]
"""Increasing values of one of the `compared` quantities, and its log prior density there."""


def priors_of(problem: Problem) -> dict[int, Prior]:
    """Read the independent priors off the potential, along each coordinate."""
    potential, priors = compile_density(problem.density, problem.starts[0]), {}
    for axis in np.eye(potential.dim):
        points = np.outer(np.linspace(-14, 14, 5601), axis)
        *values, log_likelihood = compared(problem, [x[None] for x in potential.reports(points)])
        log_prior = -np.array([potential.value_and_grad(x)[0] for x in points]) - log_likelihood[0]
        moving = int(np.ptp(values, axis=(1, 2)).argmax())
        value = values[moving][0]
        priors[moving] = value, log_prior - np.log(np.gradient(value))
    return priors


def pairs_of_runs(model: SingleTaskGP, problem: Problem) -> Iterator[np.ndarray]:
    """Yield `[scalar, run, draw]` from two independent sets of ever more points."""
    x, y = model.train_inputs[0].numpy(), model.train_targets.numpy()
    priors = priors_of(problem)

    def log_prior(quantity: int, values: np.ndarray) -> np.ndarray:
        return np.interp(values, *priors[quantity], left=-np.inf, right=-np.inf)

    mean_variance = softmax(priors[MEAN][1]) @ priors[MEAN][0] ** 2  # Its prior is N(0, this).
    log_noises, scales = LOG_RATIOS[:, None] + LOG_OUTPUTSCALES, np.exp(LOG_OUTPUTSCALES)
    on_grid = log_prior(NOISE, log_noises) + log_prior(OUTPUTSCALE, LOG_OUTPUTSCALES)
    # Modes are about equally wide in frequency, so short periods get more points.
    periods = np.linspace(priors[PERIOD][0][0], MAX_LOG_PERIOD, 10_000)
    shares = periods - np.exp(-periods)

    def batch(uniform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return each point's log weight, and the scalars at one draw of the rest."""
        lengthscale = np.interp(uniform[:, 0], (0, 1), LOG_LENGTHSCALES)
        period = np.interp(shares[0] + np.ptp(shares) * uniform[:, 1], shares, periods)
        waves = np.sin(np.pi * (x - x.T) / np.exp(period)[:, None, None]) ** 2
        exponents = -2 * waves / np.exp(lengthscale)[:, None, None]
        spectrum, basis = np.linalg.eigh(np.exp(exponents.clip(-25)))  # It may fail on underflow.
        targets, ones = y @ basis, basis.sum(1)
        variances = spectrum[:, None] + np.exp(LOG_RATIOS)[:, None]
        forms = (1 / variances) @ np.stack([targets**2, targets * ones, ones**2], -1)
        yy, yo, oo = np.moveaxis(forms, -1, 0)[..., None] / scales
        volume = np.log(variances).sum(-1, keepdims=True) + len(y) * np.log(2 * np.pi * scales)
        precision = oo + 1 / mean_variance
        log_weights = on_grid - (volume + yy - yo**2 / precision + np.log(precision)) / 2
        top = log_weights.max((1, 2))
        sums = np.exp(log_weights - top[:, None, None]).reshape(len(top), -1).cumsum(1)
        cell = (sums < sums[:, -1:] * rng.random((len(top), 1))).sum(1)
        ratio, scale = np.unravel_index(cell, on_grid.shape)
        yy, yo, oo, volume, precision = (
            part[range(len(top)), ratio, scale] for part in (yy, yo, oo, volume, precision)
        )
        mean = rng.normal(yo / precision, precision**-0.5)
        log_likelihood = -(volume + yy - 2 * mean * yo + mean**2 * oo) / 2
        weight = top + np.log(sums[:, -1]) + log_prior(LENGTHSCALE, lengthscale)
        weight += log_prior(PERIOD, period) - np.log1p(np.exp(-period))
        rest = log_noises[ratio, scale], mean, LOG_OUTPUTSCALES[scale], lengthscale, period
        return np.stack([weight, *rest, log_likelihood])

    def draw(count: int, seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        points = qmc.Sobol(2, seed=rng).random(count).reshape(-1, BATCH, 2)
        weights, *scalars = np.hstack([batch(uniform, rng) for uniform in points])
        return np.array(scalars)[:, rng.choice(count, DRAWS, p=softmax(weights))]

    for count in POINTS:
        yield np.stack([draw(count, seed) for seed in range(2)], axis=1)
