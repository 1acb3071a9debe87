"""A Gaussian over a latent GP's coefficients, given its hyperparameters: expectation propagation.

Each observation's likelihood is replaced by a Gaussian factor, chosen so that the mean and the
variance of its latent value are those that the likelihood itself would give among the other
factors. All are updated at once. No precision is negative, which keeps heavy tails stable.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpnuts.compiler.primitives.gram import coefficient_posterior
from gpnuts.modules.latent.tilting import LogLikelihood, tilt
from gpnuts.modules.latent.whitening import Design, Whitened

TOLERANCE = 1e-3
MAX_SWEEPS = 200
_SHORTEST_STEP = 0.05


class Factors(NamedTuple):
    """exp(pull · f - ½ precision · f²) for the latent value f of each observation, `[n]`."""

    precisions: Tensor
    pulls: Tensor


def condition(prior: Whitened, design: Design, factors: Factors) -> tuple[Tensor, Tensor]:
    """Return `coefficient_posterior` under these factors."""
    precisions, pulls = map(design.by_site, factors)
    return coefficient_posterior(prior.features, precisions, pulls - precisions * prior.offset)


def marginals(prior: Whitened, design: Design, root: Tensor, scores: Tensor) -> list[Tensor]:
    """Return the mean and the explained variance of each latent value, after `condition`."""
    spread = torch.linalg.solve_triangular(root.mT, prior.features, upper=True, left=False)
    mean = prior.offset + (spread @ scores).squeeze(-1)
    return [design.by_observation(x) for x in (mean, spread.square().sum(-1))]


@torch.no_grad()
def propagate(
    prior: Whitened,
    design: Design,
    log_likelihood: LogLikelihood,
    peaks: Tensor,
    start: Factors | None = None,
    tolerance: float = TOLERANCE,
) -> tuple[Factors, float]:
    """Return the factors, and by how many standard deviations a further sweep would move a value.

    Args:
        prior: At the sites.
        design: That of the prior.
        log_likelihood: Of the observations.
        peaks: From `find_peaks`.
        start: Factors from similar hyperparameters.
        tolerance: The move at which to stop.
    """
    factors = start or Factors(torch.zeros_like(peaks), torch.zeros_like(peaks))
    if not len(peaks):
        return factors, 0.0
    unexplained = 0.0 if prior.unexplained is None else prior.unexplained
    mean, variance = marginals(prior, design, *condition(prior, design, factors))
    step, tilted, last_move = 1.0, None, None
    for _ in range(MAX_SWEEPS):
        # Without its own factor, each value has the "cavity" distribution.
        kept = (1 - factors.precisions * variance).clamp(min=1e-14)
        cavity_mean, cavity_variance = (mean - factors.pulls * variance) / kept, variance / kept
        total = (cavity_variance + unexplained).clamp(min=1e-200)
        tilted = tilt(log_likelihood, cavity_mean, total, peaks, tilted)
        left = tilted.variance.clamp(1e-14 * total, total) / total
        precisions = (1 - left) / (unexplained + left * cavity_variance).clamp(min=1e-200)
        slope = (tilted.mean - cavity_mean) / total
        pulls = precisions * cavity_mean + slope * (1 + precisions * cavity_variance)
        factors = Factors(
            factors.precisions.lerp(precisions, step), factors.pulls.lerp(pulls, step)
        )

        old_mean, old_variance = mean, variance
        mean, variance = marginals(prior, design, *condition(prior, design, factors))
        scale = variance + unexplained + 1e-200
        move = torch.cat([(mean - old_mean) / scale.sqrt(), (variance - old_variance) / scale / 2])
        if not (distance := float(move.abs().max()) / step) > tolerance:
            break
        if last_move is not None:  # Shorter steps end an oscillation.
            turn = float(move @ last_move / (last_move @ last_move))
            step = min(max(step / (1 - min(max(turn, -1), 0.2)), _SHORTEST_STEP), 1.0)
        last_move = move
    return factors, distance
