"""ESS and R-hat, for the stopping rule and for the summary."""

import numpy as np
from arviz_stats.base.array import BaseArray
from scipy.special import ndtri
from scipy.stats import rankdata

ROUNDING = 1e-12  # A quantity with less relative spread is a constant.


class _Stats(BaseArray):
    def autocov(self, ary: np.ndarray, axis: int = -1) -> np.ndarray:
        """ArviZ's own method turns off the warnings of all threads, and a race leaves them off."""
        length = ary.shape[axis]
        power = abs(np.fft.rfft(ary - ary.mean(axis, keepdims=True), 2 * length, axis)) ** 2
        return np.fft.irfft(power, axis=axis).take(np.arange(length), axis) / length


_STATS = _Stats()


def ess_and_rhat(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return bulk ESS and rank-normalised split R-hat of scalars `[scalar, chain, draw]`.

    ArviZ would rank one scalar at a time, which takes longer than a small fit. So all are ranked
    here at once, and ArviZ gets their normal scores. A constant counts as converged.
    """
    count, chains, length = draws.shape
    if length < 4:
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
            ess[varies] = _STATS.ess(bulk, method="identity")
            rhat[varies] = np.fmax(*_STATS.rhat(np.stack([bulk, tails]), method="identity"))
    return ess, rhat


def normal_scores(draws: np.ndarray) -> np.ndarray:
    """Replace draws `[scalar, chain, draw]` by the normal quantiles of their ranks."""
    ranks = rankdata(draws.reshape(len(draws), -1), axis=1)
    return ndtri((ranks - 3 / 8) / (ranks.shape[1] + 1 / 4)).reshape(draws.shape)
