"""Where an automatic guide starts, and the units that its params are measured in.

Adam moves each param about equally far in a step. So the guide starts at the best diagonal Gaussian
along an optimiser's path, as in Pathfinder (Zhang et al., 2022), and takes that one's deviations as
its units. The mode itself may lie far down a funnel.
"""

import math
from contextlib import suppress

import numpy as np
from scipy.optimize import minimize

from gpnuts.compiler import Density, Potential, TraceInvalid, compile_density
from gpnuts.sampling import finite_start

MAX_GRADIENTS = 200
PAIRS, ROUNDS = 2, 2  # Of opposite points, for each estimate of the deviations.
FIRST_DEVIATION = 1e-3


def starting_frame(density: Density, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return that Gaussian's means and deviations, each `[dim]`."""
    start = finite_start(density, starts)
    with suppress(TraceInvalid):
        return _best_on_path(compile_density(density, start, "native"), start)
    return _best_on_path(compile_density(density, start, "eager"), start)


def _best_on_path(potential: Potential, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def finite(position: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = potential.value_and_grad(position)
        is_finite = math.isfinite(value) and np.isfinite(gradient).all()
        # A line search backs away from a steep wall, but gives up at an infinite one.
        return (value, gradient) if is_finite else (wall, np.zeros_like(position))

    path, wall = [start], 2 * abs(potential.value_and_grad(start)[0]) + 1
    options = {"maxfun": MAX_GRADIENTS}
    minimize(finite, start, jac=True, method="L-BFGS-B", callback=path.append, options=options)
    places = {0, len(path) - 1, *(3**k for k in range(MAX_GRADIENTS) if 3**k < len(path))}
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (PAIRS, len(start)))
    fits = [(*_fitted(potential, path[k], np.vstack([signs, -signs])), k) for k in sorted(places)]
    _, deviations, best = max(fits, key=lambda fit: fit[0])
    return path[best], deviations


def _fitted(potential: Potential, mean: np.ndarray, signs: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the best ELBO that was found at this mean, and the deviations that gave it."""
    deviations, fits = np.full(len(mean), FIRST_DEVIATION), []
    with np.errstate(all="ignore"):
        for _ in range(ROUNDS + 1):
            values, gradients = zip(
                *map(potential.value_and_grad, mean + deviations * signs), strict=True
            )
            fits.append((np.log(deviations).sum() - np.mean(values), deviations))
            # The gradient of a Gaussian spreads as its position does, over its variance.
            estimate = np.sqrt(deviations / np.std(gradients, axis=0))
            deviations = np.where(np.isfinite(estimate) & (estimate > 0), estimate, 1.0)
    return max(fits, key=lambda fit: fit[0])
