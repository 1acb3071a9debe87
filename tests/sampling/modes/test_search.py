"""Climbs reach their modes, and chains start in those that matter."""

import gpytorch
import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from scipy.optimize import rosen, rosen_der

import gpnuts
from gpnuts.sampling.modes.climbing import TOLERANCE, climb
from gpnuts.sampling.modes.search import Search
from tests.sampling.problems import hartmann


def valley(positions):
    return rosen(positions.T), rosen_der(positions.T).T


def test_each_point_climbs_to_the_optimum_as_if_it_were_alone():
    starts = np.random.default_rng(0).normal(size=(6, 2))
    values, ends = climb(valley, starts, 150)
    assert abs(valley(ends)[1]).max() <= TOLERANCE and values.max() < 1e-3
    np.testing.assert_array_equal(values, valley(ends)[0])
    np.testing.assert_array_equal(climb(valley, starts[2:3], 150)[1], ends[2:3])


def test_a_climb_backs_off_from_where_the_density_is_not_finite():
    def barrier(positions):
        with np.errstate(all="ignore"):
            values = np.nan_to_num(100 * positions - np.log(positions), nan=np.inf)[:, 0]
        return values, np.where(positions > 0, 100 - 1 / positions, np.nan)

    np.testing.assert_allclose(climb(barrier, np.array([[0.5], [30.0]]), 60)[1], 0.01, rtol=1e-3)


def test_threads_change_no_start():
    potential = gpnuts.compile_potential(SingleTaskGP(*hartmann(30, 6, 0)))
    candidates = np.random.default_rng(0).normal(size=(9, potential.dim))
    searches = Search(potential), Search(potential, threads=2)
    np.testing.assert_equal(*(s.modes(s.screen(candidates)) for s in searches))


class Plain(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


@pytest.mark.parametrize("seed", range(4))
def test_a_fast_wave_is_not_taken_for_noise(seed):
    # The most probable starts all lead to the mode in which it is, some 100 nats below the best.
    rng = np.random.default_rng(14)
    x = torch.tensor(rng.random(60))
    y = torch.sin(5 * x) + 0.6 * torch.sin(55 * x) + torch.tensor(rng.normal(0, 0.01, 60))
    model = gpnuts.fit_fully_bayesian(Plain(x, y), seed=seed, disable_progbar=True)
    assert model.hyperposterior.draws["likelihood.noise_covar.noise"].max() < 1e-3


@pytest.mark.parametrize("warmup_steps", [None, 100])
@pytest.mark.parametrize(("n", "d", "seed"), [(30, 20, 1052), (50, 30, 1082)])
def test_two_inputs_that_matter_only_together_are_found_among_many(n, d, seed, warmup_steps):
    # Climbs that treat the inputs alike end 20 nats or more below, on inputs that fit by chance.
    rng = np.random.default_rng(seed)
    x, noise = torch.tensor(rng.random((n, d))), torch.tensor(rng.normal(0, 0.1, (n, 1)))
    model = SingleTaskGP(x, torch.sin(9 * x[:, :1]) * torch.cos(5 * x[:, 1:2]) + noise)
    gpnuts.fit_fully_bayesian(model, warmup_steps=warmup_steps, seed=0, disable_progbar=True)
    lengthscales = model.hyperposterior.draws["covar_module.lengthscale"].reshape(-1, d)
    assert lengthscales[:, :2].max() < 0.5 and lengthscales[:, 2:].median(dim=0).values.min() > 2


@pytest.mark.parametrize("kind", [SingleTaskGP, gpnuts.SaasGP])
@pytest.mark.parametrize("seed", range(3))
def test_a_fast_wave_in_one_input_is_found_beside_a_trend_in_another(kind, seed):
    rng = np.random.default_rng(seed)
    x, noise = torch.tensor(rng.random((140, 5))), torch.tensor(rng.normal(0, 0.1, (140, 1)))
    model = kind(x, 3 * x[:, :1] + 0.5 * torch.sin(30 * x[:, 1:2]) + noise)
    gpnuts.fit_fully_bayesian(model, seed=0, disable_progbar=True)
    assert model.likelihood.noise.max() < 0.04  # It is 0.011, and 0.15 with the wave.
