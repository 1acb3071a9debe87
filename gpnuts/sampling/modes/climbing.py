"""L-BFGS on many points in step. On a small model, SciPy's overhead is ten times the gradient."""

from collections.abc import Callable

import numpy as np

MEMORY = 8
MAX_STEP = 4.0  # In any coordinate.
TOLERANCE = 0.02  # A point has arrived once no entry of its gradient is larger.

Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps positions `[k, dim]` to values `[k]`, +inf where they are not finite, and gradients."""


def climb(evaluate: Evaluate, starts: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Lower a function from each of `starts`, `[k, dim]`; return the values and the positions.

    Each step evaluates it once for each point that has not arrived. A point whose step fails stays
    where it is, and tries a shorter one next.
    """
    positions, shares = starts.copy(), np.ones((len(starts), 1))
    values, gradients = evaluate(starts)
    scales = 1 / np.linalg.norm(gradients, axis=1, keepdims=True).clip(min=1)
    pairs: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    for _ in range(steps):
        if not len(active := np.flatnonzero(abs(gradients).max(axis=1) > TOLERANCE)):
            break
        with np.errstate(all="ignore"):
            moves = -newton_steps(gradients, scales, pairs)
            moves *= shares * np.minimum(1, MAX_STEP / abs(moves).max(axis=1, keepdims=True))
        new_values, new_gradients = np.full_like(values, np.inf), gradients.copy()
        new_values[active], new_gradients[active] = evaluate((positions + moves)[active])
        gains = (new_values < values)[:, None]
        moves, new_gradients = np.where(gains, moves, 0), np.where(gains, new_gradients, gradients)
        with np.errstate(all="ignore"):
            changes = new_gradients - gradients
            curvatures = dot(moves, changes)
            # A pair without positive curvature gets no weight; there, a longer step is due.
            is_convex = curvatures > 0
            pairs = [*pairs[1 - MEMORY :], (moves, changes, np.where(is_convex, 1 / curvatures, 0))]
            scales = np.where(is_convex, curvatures / dot(changes, changes), scales * (1 + gains))
        shares = np.where(gains, np.minimum(4 * shares, 1), shares / 4)
        positions, gradients = positions + moves, new_gradients
        values = np.minimum(values, new_values)
    return values, positions


def newton_steps(gradients: np.ndarray, scales: np.ndarray, pairs: list) -> np.ndarray:
    """Apply each point's inverse Hessian, as its earlier moves and gradient changes estimate it."""
    steps, weights = gradients, []
    for moves, changes, inverse_curvatures in reversed(pairs):
        weights.append(inverse_curvatures * dot(moves, steps))
        steps = steps - weights[-1] * changes
    steps = scales * steps
    for moves, changes, inverse_curvatures in pairs:
        steps = steps + (weights.pop() - inverse_curvatures * dot(changes, steps)) * moves
    return steps


def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the product of each pair of rows, `[k, 1]`."""
    return np.vecdot(left, right)[:, None]
