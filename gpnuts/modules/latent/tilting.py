"""Integrals of each observation's likelihood against a normal distribution.

Either may be far narrower than the other, or far from it. So the rule is Gauss-Legendre on panels
whose edges follow the normal, the likelihood's peak and their product.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LogLikelihood = Callable[[Tensor], Tensor]
"""Maps latent values `[k, ...]` to the log density of each observation, `[k, ...]`."""

IMPOSSIBLE = -1e300
"""Stands for a log density that is not finite."""

# In standard deviations.
_ALONG_NORMAL = (-9, -6, -4.5, -3, -1.5, 0, 1.5, 3, 4.5, 6, 9)
_BETWEEN = (-2.25, -0.75, 0.75, 2.25)
_ALONG_PRODUCT = (-7, -4, -2, 0, 2, 4, 7)
_AROUND_PEAK = (0, *(sign * 5.0**-k for k in range(1, 4) for sign in (-1, 1)))
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(5)
_MAX_SHARE, _MAX_REFINEMENTS = 0.25, 12  # A node with more of the mass does not resolve it.


class Tilted(NamedTuple):
    """A normal distribution times a likelihood: the log of its integral, and its moments."""

    log_mass: Tensor
    mean: Tensor
    variance: Tensor


def find_peaks(log_likelihood: LogLikelihood, guess: Tensor) -> Tensor:
    """Return the latent value that suits each observation best; NaN where that is infinite.

    Args:
        log_likelihood: Of the observations.
        guess: The answer if the latent value is their location, in their shape.
    """
    powers = 2.0 ** torch.arange(-4, 31, 1.5).to(guess)
    grid = _column(torch.cat([-powers.flip(0), powers]), guess).expand(-1, *guess.shape)
    candidates = torch.cat([guess[None], grid])
    values = _finite(log_likelihood(candidates))
    height, place = values.max(0, keepdim=True)
    peak = candidates.gather(0, place)
    width = peak.abs().clamp(min=powers[0])
    for _ in range(6):
        candidates = peak + width * _column((0, -1.5, -1, -0.5, 0.5, 1, 1.5), guess)
        height, place = _finite(log_likelihood(candidates)).max(0, keepdim=True)
        peak, width = candidates.gather(0, place), width / 3
    is_open_ended = values[1].maximum(values[-1]) > height[0] - 1e-9
    return peak[0].masked_fill(is_open_ended, math.nan)


def normal_rule(mean: Tensor, variance: Tensor) -> list[Tensor]:
    """Return nodes and log weights, `[k, ...]`, for expectations under each normal distribution."""
    between = mean + variance.sqrt() * _column(_BETWEEN, mean)
    return _rule(mean, variance, torch.zeros_like(mean), between)


def _rule(mean: Tensor, variance: Tensor, peak: Tensor, edges: Tensor) -> list[Tensor]:
    """Take panels that are short near `peak`, and that also end at `edges`, `[j, ...]`."""
    deviation = variance.sqrt()
    # The nodes keep their standard scores, so that gradients pass through their values alone.
    with torch.no_grad():
        along = _column(_ALONG_NORMAL, mean).expand(-1, *mean.shape)
        around = (peak - mean) / deviation + _column(_AROUND_PEAK, mean)
        scores = torch.cat([along, around, (edges - mean) / deviation]).sort(0).values
        half = scores.diff(dim=0).unsqueeze(1) / 2
        scores = (scores[:-1].unsqueeze(1) + half * _column(_NODES + 1, mean)).flatten(end_dim=1)
        widths = (half * _column(_WEIGHTS / math.sqrt(math.tau), mean)).flatten(end_dim=1)
    return [mean + deviation * scores, widths.log() - scores.square() / 2]


def tilt(
    log_likelihood: LogLikelihood,
    mean: Tensor,
    variance: Tensor,
    peak: Tensor,
    earlier: Tilted | None = None,
) -> Tilted:
    """Multiply each normal distribution by its observation's likelihood.

    Args:
        log_likelihood: Of the observations.
        mean: `[...]`.
        variance: `[...]`.
        peak: From `find_peaks`.
        earlier: A result for similar normal distributions, which saves a search.
    """
    # A likelihood without a peak is a step, and the usual links have it near 0.
    peak = peak.nan_to_num(0.0)
    middle, width = (earlier.mean, earlier.variance.sqrt()) if earlier else (mean, variance.sqrt())
    for _ in range(_MAX_REFINEMENTS):
        edges = middle + width * _column(_ALONG_PRODUCT, mean)
        nodes, log_weights = _rule(mean, variance, peak, edges)
        terms = _finite(log_likelihood(nodes)) + log_weights
        top, place = terms.max(0, keepdim=True)
        masses = (terms - top).exp()
        total = masses.sum(0)
        first = (masses * nodes).sum(0) / total
        second = (masses * (nodes - first).square()).sum(0) / total
        if not (is_coarse := total < 1 / _MAX_SHARE).any():
            break
        below, above = (nodes.gather(0, (place + k).clamp(0, len(nodes) - 1)) for k in (-1, 1))
        zoomed = (above - below)[0].maximum(3 * second.sqrt()) / 6
        middle, width = first, zoomed.where(is_coarse, second.sqrt())
    return Tilted(top[0] + total.log(), first, second)


def _column(numbers: object, like: Tensor) -> Tensor:
    return torch.as_tensor(numbers, dtype=like.dtype, device=like.device).view(
        -1, *[1] * like.dim()
    )


def _finite(log_densities: Tensor) -> Tensor:
    return log_densities.nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE)
