"""Candidate starting values, among which the sampler looks for the dominant mode."""

import numpy as np
import torch
from gpytorch import kernels
from gpytorch.means import LinearMean
from torch import Tensor

from gpnuts.adapters.likelihoods.term import DataTerm
from gpnuts.adapters.parameters import Hyperparameter
from gpnuts.adapters.priors.conditionals import Site
from gpnuts.adapters.priors.defaults import is_cyclic, median

Candidate = dict[Hyperparameter, Tensor]

_NUM_PEAKS = 4
_STEP = 4.0  # Between one lengthscale that is probed and the next.
_NUM_SUBSETS, _SUBSET_SIZE = 64, 4
# With fewer lengthscales, or more rows for each, any climb finds the inputs that matter.
_MANY_INPUTS, _AMPLE_ROWS = 12, 10
# GPyTorch initialises these at random, and a seed alone should fix the draws.
_RANDOM = (LinearMean, kernels.IndexKernel)


def candidates(sites: list[Site], terms: dict[Hyperparameter, DataTerm]) -> dict[str, Candidate]:
    """Natural values for all sampled parameters, by name and best guess first.

    They may be out of bounds.

    Args:
        sites: The sampled parameters.
        terms: For each, the data's density in the model it belongs to.
    """
    typical = {site.parameter: median(site.default) for site in sites}
    own = {
        parameter: value if _is_random(parameter) else parameter.initial
        for parameter, value in typical.items()
    }
    # A factor of zeros is a stationary point, which no gradient leaves.
    for parameter in filter(_is_random, typical):
        if parameter.attribute.endswith("covar_factor"):
            scale = next(site.mapping.scale for site in sites if site.parameter is parameter)
            identity = torch.eye(*parameter.shape[-2:])
            own[parameter] = typical[parameter] = typical[parameter] + scale * (identity + 0.2)
    guess = own | {site.parameter: typical[site.parameter] for site in sites if not site.monotones}
    rough = _rescaled(typical, lengthscale=0.15)
    noisy = _noisy(rough)
    cyclic = [parameter for parameter in typical if is_cyclic(parameter)]
    tuned = [_tuned(cyclic, terms, rank) for rank in range(_NUM_PEAKS + 1 if cyclic else 0)]
    # A trend far from the origin needs large amplitudes, which no climb from small ones reaches.
    loud = _rescaled(guess, outputscale=1e4, variance=1e4)
    seasonal = {
        f"{name}, from peak {rank}": base | peaks
        for name, base in (("guess", guess), ("loud", loud))
        for rank, peaks in enumerate(tuned)
    }
    return seasonal | dict(guess=guess, own=own, typical=typical, rough=rough, noisy=noisy)


def _is_random(parameter: Hyperparameter) -> bool:
    return isinstance(parameter.owner, _RANDOM) or parameter.attribute.endswith("covar_factor")


def _rescaled(candidate: Candidate, **factors: float) -> Candidate:
    return {key: value * factors.get(key.attribute, 1.0) for key, value in candidate.items()}


def _noisy(candidate: Candidate) -> Candidate:
    return _rescaled(candidate, noise=20.0, task_noises=20.0)


def _tuned(
    cyclic: list[Hyperparameter], terms: dict[Hyperparameter, DataTerm], rank: int
) -> Candidate:
    """Hand out the periodogram's peaks to the cyclic components, from peak number `rank` on."""
    values = {}
    for parameter in cyclic:
        term = terms[parameter]
        inputs, targets = term.inputs.get(parameter.owner), term.observations
        if inputs is None or inputs.shape[-2] != targets.shape[-1] or targets.shape[-1] < 4:
            continue
        # A batch that is sampled as one problem starts from its first entry's peaks.
        seen = term.is_observed.reshape(-1, targets.shape[-1])[0]
        if seen.sum() < 4:
            continue
        columns = inputs.reshape(-1, *inputs.shape[-2:])[0, seen].T.numpy()
        series = targets.reshape(-1, len(seen))[0, seen].numpy()
        found = np.stack([_peak_frequencies(column, series) for column in columns], axis=-1)
        peaks = torch.from_numpy(found[:, : parameter.shape[-1]])
        if parameter.attribute == "mixture_means":
            count = parameter.shape[-3]
            # The periodogram leaves out the trend, which takes a component of its own.
            peaks = torch.cat([peaks[:1] / len(series), peaks])
            value = peaks[(rank + torch.arange(count)) % len(peaks), None, :]
        else:
            count, value = 1, 1 / peaks[rank % len(peaks)]
            value = value / 2 if isinstance(parameter.owner, kernels.CosineKernel) else value
        values[parameter] = value.expand(parameter.shape)
        rank += count
    return values


def _peak_frequencies(column: np.ndarray, series: np.ndarray) -> np.ndarray:
    """The strongest frequencies of the detrended series, then half of the first one.

    The strongest may be a harmonic. Binning lets an FFT take unevenly spaced inputs.
    """
    span = np.ptp(column) or 1.0
    position = (column - column.min()) / span
    trend = np.vander(position, 3)
    residual = series - trend @ np.linalg.lstsq(trend, series, rcond=None)[0]
    num_distinct, padding = max(len(np.unique(column)), 4), 16
    bins = 8 * num_distinct
    binned = np.bincount(np.rint(position * bins).astype(int), residual)
    power = np.abs(np.fft.rfft(binned, padding * bins))[: padding * num_distinct // 2]
    is_peak = (power[1:-1] >= power[:-2]) & (power[1:-1] >= power[2:])
    cycles = (1 + np.argsort(-power[1:-1] * is_peak, kind="stable")[:_NUM_PEAKS]) / padding
    return np.append(cycles, cycles[0] / 2) / span


def scatter(positions: np.ndarray, cyclic: list[slice], dim: int) -> np.ndarray:
    """Append copies of `positions`, `[k, ...]`, with noise in the first `dim` but `cyclic`.

    A period must be right to a fraction of a cycle over the whole range, or its peak is missed.
    """
    copies = np.tile(positions, (12 if cyclic else 2, 1))
    noise = np.random.default_rng(0).normal(size=copies.shape)
    noise[:, dim:] = 0
    for span in cyclic:
        noise[: 2 * len(noise) // 3, span] = 0
    return np.concatenate([positions, copies + noise])


def scales(sites: list[Site], rows: int) -> list[Candidate]:
    """Noisy candidates: long lengthscales, then shorter ones as far as the rows resolve."""
    typical = {site.parameter: median(site.default) for site in sites}
    noisy, levels = _noisy(typical), np.emath.logn(_STEP, rows or 1)
    factors = _STEP ** np.r_[1.0, -np.arange(2, round(levels) + 1)]
    shortest = {site.parameter: 1.1 * site.bounds[0] for site in sites}
    return [
        {
            key: value.maximum(shortest[key]) if key.attribute == "lengthscale" else value
            for key, value in _rescaled(noisy, lengthscale=x, local_scale=x**-2).items()
        }
        for x in factors
    ]


def probes(slow: np.ndarray, *fast: np.ndarray) -> np.ndarray:
    """Positions `[k, dim]` in which a single input varies fast, from those of the `scales`.

    From any longer lengthscale, a climb ends by taking such a signal for noise.
    """
    singles = np.eye(len(slow), dtype=bool)
    rows = [np.where(singles[position != slow], position, slow) for position in fast]
    return np.unique(np.vstack([np.empty((0, len(slow))), *rows]), axis=0)


def subsets(typical: np.ndarray, rough: np.ndarray, rows: int) -> np.ndarray:
    """Positions `[k, dim]` that each guess at a few inputs which matter, if that is in doubt.

    With many inputs, a climb that treats them alike ends among those that fit by chance.
    """
    count = np.count_nonzero(rough != typical)
    if count < _MANY_INPUTS or rows >= _AMPLE_ROWS * count:
        return np.empty((0, len(typical)))
    is_short = np.random.default_rng(0).random((_NUM_SUBSETS, len(typical))) < _SUBSET_SIZE / count
    return np.where(is_short, rough, typical)
