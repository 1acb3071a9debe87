"""Small problems for the engine, and a way to sample one quietly."""

import warnings

import numpy as np
import torch
from botorch.test_functions import Hartmann

from gpnuts.errors import GPNutsWarning
from gpnuts.sampling import Options, Problem, sample


def problem(energy, starts, **keywords):
    """A problem whose one identified quantity, `x`, is the position."""
    starts = np.array(starts, dtype=float)
    return Problem(lambda x: (energy(x), [x]), starts, lambda r: {"x": r[0]}, **keywords)


def normal(mean=(1.0, -2.0, 0.0), scale=(0.1, 1.0, 10.0), **keywords):
    mean, scale = torch.tensor([mean, scale], dtype=torch.float64)
    starts = np.random.default_rng(0).normal(size=(8, len(mean)))
    return problem(lambda x: ((x - mean) / scale).square().sum() / 2, starts, **keywords)


def mixture(centres, log_weights, starts, scale=0.1, **keywords):
    """Well separated normal modes on a line."""
    centres, log_weights = torch.tensor([centres, log_weights], dtype=torch.float64)

    def energy(x):
        return -torch.logsumexp(log_weights - ((x - centres) / scale).square() / 2, 0)

    return problem(energy, np.array(starts)[:, None], **keywords)


def run(*problems, **options):
    results = sample(problems, Options(**{"seed": 0, "disable_progbar": True} | options))
    return results[0] if len(results) == 1 else results


def run_and_listen(*problems, **options):
    """Also return the text of each warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = run(*problems, **options)
    return results, [str(entry.message) for entry in caught if entry.category is GPNutsWarning]


def hartmann(n, d, seed):
    """Hartmann-6 with `d - 6` inputs that do nothing. A larger `n` only adds rows."""
    inputs = torch.tensor(np.random.default_rng(seed).random((n, d)))
    return inputs, Hartmann(negate=True)(inputs[:, :6])[:, None]
