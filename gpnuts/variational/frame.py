"""Where an automatic guide starts, and the units that its params are measured in.

Adam moves each param about equally far in a step. So the guide starts at a diagonal Gaussian that
L-BFGS has fitted on a few fixed draws (Giordano et al., 2024), and takes that one's deviations as
its units. The mode would be a worse start: it may lie far down a funnel.
"""

import math
from contextlib import suppress

import numpy as np
from scipy.optimize import minimize

from gpnuts.compiler import Density, Potential, TraceInvalid, compile_density
from gpnuts.sampling import finite_start

PAIRS = 3  # Of opposite draws.
MAX_ROUNDS, ROUND_LENGTH, MIN_GAIN = 8, 80, 0.1  # Each round works in the last one's units.
FIRST_DEVIATION = 0.1


def starting_frame(density: Density, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return that Gaussian's means and deviations, each `[dim]`."""
    start = finite_start(density, starts)
    with suppress(TraceInvalid):
        return _fitted(compile_density(density, start, "native"), start)
    return _fitted(compile_density(density, start, "eager"), start)


def _fitted(potential: Potential, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    noise = np.random.default_rng(0).standard_normal((PAIRS, len(mean)))
    noise = np.vstack([noise, -noise]) / np.sqrt(np.square(noise).mean(0))
    deviations = np.full(len(mean), FIRST_DEVIATION)

    def moved(change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift, growth = change.reshape(2, -1)
        return mean + deviations * shift, deviations * np.exp(growth)

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        centre, spread = moved(change)
        draws = map(potential.value_and_grad, centre + spread * noise)
        values, gradients = map(np.array, zip(*draws, strict=True))
        value = values.mean() - np.log(spread).sum()
        widening = spread * (gradients * noise).mean(0) - 1
        slopes = np.hstack([deviations * gradients.mean(0), widening])
        # A line search backs away from a steep wall, but gives up at an infinite one.
        is_finite = math.isfinite(value) and np.isfinite(slopes).all()
        return (value, slopes) if is_finite else (2 * abs(best) + 1, np.zeros_like(change))

    still, best = np.zeros(2 * len(mean)), math.inf
    with np.errstate(all="ignore"):
        for _ in range(MAX_ROUNDS):
            if math.isinf(best) and math.isinf(best := loss(still)[0]):
                deviations = deviations / 2  # The draws reach beyond where the density is finite.
                continue
            options = {"maxfun": ROUND_LENGTH, "gtol": 0.01}
            found = minimize(loss, still, jac=True, method="L-BFGS-B", options=options)
            (mean, deviations), gain, best = moved(found.x), best - found.fun, found.fun
            if gain < MIN_GAIN:
                break
    return mean, deviations
