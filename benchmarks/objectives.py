"""Functions to maximise on the unit cube. The last one reads the diabetes data of scikit-learn.

That data set is from Efron, Hastie, Johnstone and Tibshirani, "Least Angle Regression" (2004).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.problems import hartmann_at

HARTMANN_BEST = 3.32237


class Objective(NamedTuple):
    """A function from a point to its value, and then any constraints, which hold at or below 0.

    Attributes:
        noise: The standard deviation of the noise on each of those.
        best: The greatest feasible value. `None`: take the greatest that any run has found.
        worst: What a run that has no feasible point counts as.
    """

    function: Callable[[np.ndarray], list[float]]
    dim: int
    noise: float
    best: float | None
    worst: float = -np.inf


def branin(x: np.ndarray) -> list[float]:
    a, b = 15 * x[0] - 5, 15 * x[1]
    bowl = (b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6) ** 2
    return [-(bowl + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10)]


def ackley(x: np.ndarray) -> list[float]:
    z = 15 * x - 5
    cone, ripple = np.exp(-0.2 * np.sqrt(np.mean(z**2))), np.exp(np.mean(np.cos(2 * np.pi * z)))
    return [20 * cone + ripple - 20 - np.e]


@functools.cache
def diabetes() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True)
    return (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()


def ridge_score(x: np.ndarray) -> list[float]:
    """Leave-one-out R² of kernel ridge regression, by ten lengthscales and the penalty."""
    features, y = diabetes()
    scaled = features / 10 ** (2.5 * x[:10] - 0.5)
    norms = np.square(scaled).sum(1)
    gram = np.exp(scaled @ scaled.T - (norms[:, None] + norms) / 2)
    inverse = np.linalg.inv(gram + 10 ** (4 * x[10] - 3) * np.eye(len(y)))
    return [max(0.0, 1 - np.mean(np.square(inverse @ y / inverse.diagonal())))]


OBJECTIVES = {
    "Hartmann-6, noisy": Objective(lambda x: [hartmann_at(x)], 6, 0.2, HARTMANN_BEST),
    "Ackley-5, noisy": Objective(ackley, 5, 0.3, 0.0),
    "Branin in 30 dimensions": Objective(branin, 30, 0.0, -0.397887),
    "Hartmann-6 in 20, noisy": Objective(lambda x: [hartmann_at(x)], 20, 0.05, HARTMANN_BEST),
    "Hartmann-6, constrained": Objective(
        lambda x: [hartmann_at(x), np.linalg.norm(x) - 1], 6, 0.05, HARTMANN_BEST, worst=0.0
    ),
    "Ridge regression, diabetes": Objective(ridge_score, 11, 0.0, None),
}
