"""Generated GP posteriors that are hard to sample. Those with an odd number are held out."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from botorch.models import SingleTaskGP
from gpytorch import kernels
from gpytorch.priors import HalfNormalPrior, NormalPrior

import gpnuts
from gpnuts.adapters.adapter import adapt
from gpnuts.ensemble import sources_of
from gpnuts.sampling import Problem

EACH = 30
CAMPAIGNS = Path(__file__).with_name("campaigns.npz")
Generator = np.random.Generator


def tensors(x: np.ndarray, y: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(x), torch.tensor(y)[:, None]


def sparse(rng: Generator, n: int, d: int, most: int = 4) -> tuple[torch.Tensor, torch.Tensor]:
    """A smooth random function of two to `most` of the inputs, with some noise."""
    x, active = rng.random((n, d)), rng.choice(d, rng.integers(2, most + 1), replace=False)
    waves = rng.normal(0, rng.uniform(1.5, 4, len(active)), (50, len(active)))
    y = np.cos(x[:, active] @ waves.T + rng.uniform(0, 2 * np.pi, 50)).sum(1)
    return tensors(x, y / y.std() + rng.normal(0, 10 ** rng.uniform(-2, -0.5), n))


def series(rng: Generator, n: int, cycles: list[float], noise: float) -> tuple:
    x = rng.random((n, 1))
    y = sum(rng.uniform(0.5, 1) * np.sin(2 * np.pi * (f * x[:, 0] + rng.random())) for f in cycles)
    return tensors(x, y + rng.normal(0, noise, n))


def wide(rng: Generator, _: int) -> SingleTaskGP:
    d = rng.integers(10, 31)
    return SingleTaskGP(*sparse(rng, min(60, int(d * rng.uniform(1.5, 3))), d, most=7))


def saas(rng: Generator, _: int) -> SingleTaskGP:
    return gpnuts.SaasGP(*sparse(rng, rng.integers(20, 61), rng.integers(10, 41)))


def signal_or_noise(rng: Generator, _: int) -> SingleTaskGP:
    n = rng.integers(10, 41)
    x, y = series(rng, n, [n / rng.uniform(3, 8)], rng.uniform(0.1, 0.7))
    return SingleTaskGP(torch.cat([x, torch.tensor(rng.random((n, rng.integers(3))))], 1), y)


def periodic(rng: Generator, _: int) -> SingleTaskGP:
    data = series(rng, rng.integers(15, 41), [rng.uniform(2, 6)], rng.uniform(0.2, 0.7))
    return SingleTaskGP(*data, covar_module=kernels.ScaleKernel(kernels.PeriodicKernel()))


def spectral(rng: Generator, _: int) -> SingleTaskGP:
    data = series(rng, rng.integers(20, 36), rng.uniform(1, 7, 2), rng.uniform(0.1, 0.4))
    return SingleTaskGP(*data, covar_module=kernels.SpectralMixtureKernel(2))


def pooled_score(kernel: kernels.Kernel) -> torch.Tensor:
    return (kernel.lengthscale.log() - kernel.mu) / kernel.tau


def hierarchical(rng: Generator, _: int) -> SingleTaskGP:
    d = rng.integers(4, 9)
    kernel = kernels.MaternKernel(ard_num_dims=d)
    kernel.mu, kernel.tau = (torch.nn.Parameter(torch.tensor(x)) for x in (0.0, 1.0))
    kernel.register_prior("mu_prior", NormalPrior(0.0, 1.0), "mu")
    kernel.register_prior("tau_prior", HalfNormalPrior(1.0), "tau")
    kernel.register_prior("pooled_prior", NormalPrior(0.0, 1.0), pooled_score)
    return SingleTaskGP(*sparse(rng, rng.integers(15, 41), d), covar_module=kernel)


@functools.cache
def campaigns() -> list[np.ndarray]:
    """The rows of one MAP loop on each objective. They are stored, as no loop repeats exactly."""
    if not CAMPAIGNS.exists():
        from benchmarks import study

        loops = {name: study.Loop(None) for name in [*study.OBJECTIVES][:5]}
        for name, loop in loops.items():
            study.run(study.OBJECTIVES[name], loop, seed=0)
        tables = [[[*x, y[0]] for x, y in loop.rows] for loop in loops.values()]
        np.savez_compressed(CAMPAIGNS, *map(np.float32, tables))
    return [rows.astype(float) for rows in np.load(CAMPAIGNS).values()]


def optimisation(rng: Generator, number: int) -> SingleTaskGP:
    rows = campaigns()[number % 5][: rng.integers(15, 51)]
    return (gpnuts.SaasGP if number % 3 == 0 else SingleTaskGP)(*tensors(rows[:, :-1], rows[:, -1]))


KINDS: dict[str, Callable[[Generator, int], SingleTaskGP]] = {
    "Wide ARD": wide,
    "SAAS": saas,
    "Signal or noise": signal_or_noise,
    "Periodic": periodic,
    "Spectral mixture": spectral,
    "Hierarchical": hierarchical,
    "Optimisation runs": optimisation,
}


def model_of(kind: str, number: int) -> SingleTaskGP:
    return KINDS[kind](np.random.default_rng([[*KINDS].index(kind), number]), number)


def problem_of(kind: str, number: int) -> Problem:
    return adapt(sources_of([model_of(kind, number)]))[0].problems(None)[0]


def compared(problem: Problem, reports: list[np.ndarray]) -> np.ndarray:
    """Return `[scalar, chain, draw]`: the identified quantities, positive ones as logarithms."""
    signed = ("constant", ".mu", "log likelihood")
    parts = [
        (x if name.endswith(signed) else np.log(x)).reshape(*x.shape[:2], -1)
        for name, x in problem.identified(reports).items()
    ]
    return np.moveaxis(np.dstack(parts), 2, 0)
