"""The data and sizes that all tools get in `benchmarks.variational`."""

import numpy as np

FLIPS = np.array([1.0] * 6 + [0.0] * 4)
FEW_ROWS, MANY_ROWS, MINIBATCH = 500, 100_000, 256
HIDDEN = [20, 20]  # In each of the flow's three layers.
FIRST_STEPS, REPEATS = 1000, 5


def regression(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    weights, x = rng.normal(size=10), rng.normal(size=(rows, 10))
    return x, 1.0 * (rng.logistic(size=rows) < x @ weights)
