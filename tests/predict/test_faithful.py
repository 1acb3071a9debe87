"""Each member predicts what its draw implies, whatever happens to the model after the fit."""

import math
import pickle
import subprocess
import sys

import gpytorch.kernels as gk
import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import ChainedInputTransform, Normalize, Round, Warp
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.means import Mean
from gpytorch.priors import LogNormalPrior, NormalPrior
from torch.testing import assert_close

import gpnuts
from gpnuts import GPNutsError
from tests.ensemble.zoo import assert_predicts_like, fitted
from tests.fit.oracles import fit
from tests.fit.parts import GP, add_parameter, data

X, Y = data(14, 1)
GRID = torch.linspace(0, 1, 41, dtype=torch.float64)[:, None]


class Formula(Mean):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        add_parameter(self, "w", [0.5, -0.2], NormalPrior(0.0, 1.0))

    def forward(self, x):
        return self.formula(x[..., 0], self.w)


FORMULAS = {
    "sum in a window": lambda x, w: ((x > 0.55) & (x < 0.7)) * w.sum(),
    "largest far away": lambda x, w: (x > 3) * w.max() + x * w[0],
    "branch on the inputs": lambda x, w: x * w.norm() if (x > 3).any() else x * w[0],
    "softmax over the first axis": lambda x, w: (x > 3) * w.softmax(0)[0],
}


@pytest.mark.parametrize("name", FORMULAS)
def test_code_for_one_member_never_sees_the_others(name):
    kept = (X[:, 0] < 0.5) | (X[:, 0] > 0.75)
    model, copies = fitted(lambda: GP(X[kept], Y[kept], mean=Formula(FORMULAS[name])), 2)
    for points in GRID[:3], GRID, GRID[-3:] + 3, GRID[22:28].view(2, 3, 1):
        assert_predicts_like(model, copies, points)


@pytest.mark.parametrize("offset", [0.0, 1.7e9])
def test_a_periodic_kernel_on_unix_times(offset):
    t = 300 * torch.rand(60, 1, dtype=torch.float64)
    y, new = torch.sin(2 * math.pi * t / 60) + 0.05 * torch.randn_like(t), 300 + 120 * GRID
    kernel = gk.PeriodicKernel(period_length_prior=LogNormalPrior(math.log(60), 0.05))
    kernel.period_length = 60.0
    model = fit(GP(t + offset, y, gk.ScaleKernel(kernel)))
    for points in new, new[:, None]:
        mean = model.posterior(points + offset).mixture_mean.view(-1, 1)
        assert (mean - torch.sin(2 * math.pi * new / 60)).abs().max() < 0.06


def test_a_row_with_huge_given_noise_hardly_moves_the_mean():
    model, x = fit(SingleTaskGP(X, Y)), GRID[20:21]
    after = model.condition_on_observations(x, 10 + 0 * x, noise=1e6 + 0 * x)
    assert_close(after.posterior(x).mean, model.posterior(x).mean, atol=1e-5, rtol=0)


def test_fantasies_with_given_noise_obey_the_law_of_total_variance():
    model, x = fit(SingleTaskGP(X, Y)), 1.2 + GRID[:1]
    sampler = SobolQMCNormalSampler(torch.Size([1024]), seed=0)
    fantasy = model.fantasize(x, sampler, observation_noise=torch.ones_like(x)).posterior(x)
    total = fantasy.mean.var(0) + fantasy.variance.mean(0)
    assert_close(total, model.posterior(x).variance, rtol=0.01, atol=0)


def test_selecting_members_after_conditioning_keeps_the_learned_bounds():
    chain = ChainedInputTransform(warp=Warp(1, [0]), scale=Normalize(1))
    model = fit(SingleTaskGP(0.3 + 0.4 * X, Y, input_transform=chain))
    model = model.condition_on_observations(GRID[[1, 39]], Y[:2])
    before = model.posterior(GRID).mean
    gpnuts.select_members(model, 16)
    assert_close(model.posterior(GRID).mean, before)


@pytest.mark.parametrize("then", [fit, lambda model: gpnuts.select_members(model, 4), gpnuts.unfit])
def test_a_held_value_that_is_set_after_a_fit_stays(then):
    model = SingleTaskGP(X, Y)
    model.likelihood.noise = 0.01
    model.likelihood.requires_grad_(False)
    fit(model).likelihood.noise = 0.5
    then(model)
    assert model.likelihood.noise.flatten().unique().tolist() == pytest.approx([0.5])


def test_a_parameter_can_be_held_after_a_fit():
    model = fit(SingleTaskGP(X, Y))
    model.likelihood.noise = 0.3
    model.likelihood.requires_grad_(False)
    assert "likelihood.noise_covar.noise" not in fit(model).hyperposterior.draws
    assert model.likelihood.noise.flatten().unique().tolist() == pytest.approx([0.3])


@pytest.mark.parametrize("part", ["covar_module", "likelihood", "mean_module"])
def test_fitting_a_model_leaves_another_that_shares_a_module(part):
    first = SingleTaskGP(X, Y)
    second = SingleTaskGP(X, torch.sin(30 * X), **{part: getattr(first, part)})
    before = fit(first).posterior(GRID).mean
    alone = fit(SingleTaskGP(X, torch.sin(30 * X))).posterior(GRID).mixture_mean
    assert_close(fit(second).posterior(GRID).mixture_mean, alone, atol=0.2, rtol=0)
    assert_close(first.train().eval().posterior(GRID).mean, before)


def test_fantasies_are_transformed_as_test_points():
    def build():
        x = torch.arange(0.0, 12.0, 2.0, dtype=torch.float64)[:, None]
        return SingleTaskGP(x, x.sin(), input_transform=Round([0], transform_on_train=False))

    (model, copies), x = fitted(build, 2), torch.tensor([[3.4]], dtype=torch.float64)
    sampler = SobolQMCNormalSampler(torch.Size([2]), seed=0)
    ours, *theirs = (m.fantasize(x, sampler).posterior(x).variance for m in (model, *copies))
    assert_close(ours, torch.stack(theirs, -3))


def test_a_member_pickles_as_an_ordinary_model():
    member = pickle.dumps(gpnuts.member_models(fit(SingleTaskGP(X, Y)))[0])
    assert len(member) < 1.2 * len(pickle.dumps(SingleTaskGP(X, Y)))
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); assert 'gpnuts' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], input=member, check=True)


@pytest.mark.parametrize(
    ("saved", "other"),
    [(gk.RBFKernel, gk.MaternKernel), (gk.MaternKernel, lambda: gk.MaternKernel(0.5))],
)
def test_the_state_of_another_kernel_is_refused(saved, other):
    state = fit(GP(X, Y, saved())).state_dict()
    with pytest.raises(GPNutsError, match="MaternKernel"):
        gpnuts.load_state_dict(GP(X, Y, other()), state)


@pytest.mark.parametrize(("shift", "stale"), [(0.0, False), (60.0, True), (1e-3, True)])
def test_a_state_on_other_timestamps_is_stale(shift, stale):
    state = fit(GP(1.7e9 + 300 * X, Y)).state_dict()
    model = gpnuts.load_state_dict(GP(1.7e9 + 300 * X + shift, Y), state)
    assert model.hyperposterior.stale == stale


def test_numpy_test_points():
    model = fit(SingleTaskGP(X, Y))
    assert_close(model.posterior(np.asarray(GRID)).mean, model.posterior(GRID).mean)
