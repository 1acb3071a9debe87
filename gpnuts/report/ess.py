"""ESS and R-hat, for the stopping rule and for the summary."""

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

ROUNDING = 1e-12  # A quantity with less relative spread is a constant.


def ess_and_rhat(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return bulk ESS and rank-normalised split R-hat of scalars `[scalar, chain, draw]`.

    They equal ArviZ's (Vehtari et al., 2021), which takes one scalar at a time and so longer than a
    small fit. A constant counts as converged.
    """
    count, chains, length = draws.shape
    if length < 8:
        return np.full(count, np.nan), np.full(count, np.nan)
    ess, rhat = np.full(count, float(chains * length)), np.ones(count)
    with np.errstate(all="ignore"):
        varies = np.ptp(draws, axis=(1, 2)) > ROUNDING * abs(draws).max(axis=(1, 2))
        if varies.any():
            halves = np.hstack(
                [draws[varies, :, : length // 2], draws[varies, :, -(length // 2) :]]
            )
            bulk = normal_scores(halves)
            tails = normal_scores(abs(halves - np.median(halves, axis=(1, 2), keepdims=True)))
            ess[varies], rhat[varies] = _ess(bulk), np.fmax(_rhat(bulk), _rhat(tails))
    return ess, rhat


def normal_scores(draws: np.ndarray) -> np.ndarray:
    """Replace draws `[scalar, chain, draw]` by the normal quantiles of their ranks."""
    ranks = rankdata(draws.reshape(len(draws), -1), axis=1)
    return ndtri((ranks - 3 / 8) / (ranks.shape[1] + 1 / 4)).reshape(draws.shape)


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each scalar's variance within chains, and that with the spread between them."""
    within = draws.var(2, ddof=1).mean(1)
    return within, within * (1 - 1 / draws.shape[2]) + draws.mean(2).var(1, ddof=1)


def _rhat(draws: np.ndarray) -> np.ndarray:
    within, pooled = _variances(draws)
    return np.sqrt(pooled / within)


def _ess(draws: np.ndarray) -> np.ndarray:
    """Add up autocorrelations in pairs, for as long as those are positive (Geyer, 1992)."""
    (count, chains, length), (within, pooled) = draws.shape, _variances(draws)
    power = abs(np.fft.rfft(draws - draws.mean(2, keepdims=True), 2 * length)) ** 2
    covariances = np.fft.irfft(power.mean(1))[:, : max(2, (length - 1) // 2 * 2)] / length
    correlations = 1 - (within[:, None] - covariances) / pooled[:, None]
    correlations[:, 0] = 1
    pairs = correlations.reshape(count, -1, 2).sum(2)
    is_summed = np.logical_and.accumulate(pairs > 0, axis=1)
    is_summed[:, -1] = False
    end = np.arange(count), is_summed.sum(1)
    last = correlations[:, ::2][end]
    total = np.minimum.accumulate(pairs, axis=1).sum(1, where=is_summed)
    lag = 2 * total - 1 + np.where(pairs[end] >= 0, last, last.clip(min=0))
    return chains * length / np.maximum(lag, 1 / np.log10(chains * length))
