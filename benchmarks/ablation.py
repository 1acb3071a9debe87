"""Why a fully Bayesian `SingleTaskGP` optimises no better than MAP: its members, or its prior."""

import math
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from botorch import test_functions
from botorch.models import SingleTaskGP
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import RBFKernel
from gpytorch.priors import LogNormalPrior

from benchmarks.environments import run_job
from benchmarks.measure import table
from benchmarks.objectives import Objective
from benchmarks.study import Loop, interval, run

SEEDS = range(6)
FUNCTIONS = (
    test_functions.Levy(6),
    test_functions.StyblinskiTang(4),
    test_functions.Michalewicz(5),
)


def with_the_prior_that_map_sees(x: torch.Tensor, y: torch.Tensor) -> SingleTaskGP:
    """The stock model, with the lengthscales' median where the stock prior has its mode."""
    prior = LogNormalPrior(math.sqrt(2) + math.log(x.shape[-1]) / 2 - 3, math.sqrt(3))
    kernel = RBFKernel(
        x.shape[-1], lengthscale_prior=prior, lengthscale_constraint=GreaterThan(0.025)
    )
    return SingleTaskGP(x, y, covar_module=kernel)


VARIANTS = {
    "MAP": lambda: Loop(None),
    "Defaults": lambda: Loop(SingleTaskGP),
    "64 members, and so four times the samples": lambda: Loop(SingleTaskGP, num_members=64),
    "Lengthscales 20 times shorter a priori": lambda: Loop(with_the_prior_that_map_sees),
}


def on_unit_cube(function: test_functions.SyntheticTestFunction) -> Objective:
    low, high = function.bounds

    def value(x: np.ndarray) -> list[float]:
        return [-function(low + (high - low) * torch.tensor(x).clamp(0, 1)).item()]

    return Objective(value, function.dim, 0.0, -function.optimal_value)


def log_regrets(variant: str) -> list[float]:
    warnings.simplefilter("ignore")
    return [
        math.log(objective.best - run(objective, VARIANTS[variant](), seed)[-1][1])
        for objective in map(on_unit_cube, FUNCTIONS)
        for seed in SEEDS
    ]


def ablation() -> str:
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        peer, *ours = pool.map(
            lambda name: run_job(sys.executable, "ablation.log_regrets", name, env=env), VARIANTS
        )
    cells = ["{:.2f} ({:.2f} to {:.2f})".format(*interval(np.subtract(x, peer))) for x in ours]
    return table(
        ("`SingleTaskGP` with", "Regret over MAP's"), zip([*VARIANTS][1:], cells, strict=True)
    )
