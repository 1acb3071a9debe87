"""The data that every tool is given. NumPy alone, so that each peer can import it."""

import numpy as np

_WEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
_SHARPNESS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def hartmann_at(x: np.ndarray) -> np.ndarray:
    """Return Hartmann-6 of the first six columns of `[..., d]`. Its maximum is 3.32237."""
    return np.exp(-(_SHARPNESS * (x[..., None, :6] - _CENTRES) ** 2).sum(-1)) @ _WEIGHTS


def hartmann(n: int, d: int, seed: int) -> tuple:
    """Return `n` uniform points in `d` dimensions, and Hartmann-6 of the first six, standardised.

    With the same seed, a larger `n` adds rows to the same points.
    """
    x = np.random.default_rng(seed).random((n, d))
    y = hartmann_at(x)
    return x, (y - y.mean()) / y.std(ddof=1)


def labels(n: int, d: int, seed: int) -> tuple:
    """Return the points of `hartmann`, and 1 for each whose value is above the median, else 0."""
    x, y = hartmann(n, d, seed)
    return x, (y > np.median(y)).astype(float)
