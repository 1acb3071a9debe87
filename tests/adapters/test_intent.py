"""A model is read as its author meant it: in any units, and with all that it exists for."""

import math
import pickle

import gpytorch
import gpytorch.kernels as gk
import gpytorch.likelihoods as gl
import pytest
import torch
from botorch.models.robust_relevance_pursuit_model import RobustRelevancePursuitSingleTaskGP
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultivariateNormal
from gpytorch.means import ConstantMean, Mean, MultitaskMean
from torch import nn
from torch.testing import assert_close

import gpnuts
from gpnuts import GPNutsWarning
from tests.fit.oracles import fit
from tests.fit.parts import GP

GRID = torch.linspace(0.02, 0.98, 97, dtype=torch.float64)[:, None]


def rows(n, noise):
    generator = torch.Generator().manual_seed(0)
    x = torch.linspace(0, 1, n, dtype=torch.float64)[:, None]
    return x, noise * torch.randn(n, 1, generator=generator, dtype=torch.float64)


def rmse(model, truth, x=GRID):
    return (model.posterior(x).mixture_mean - truth).square().mean().sqrt().item()


class TaskNoise(gpytorch.models.ExactGP):
    def __init__(self, inputs, y, task_first):
        super().__init__(inputs, y, gl.HadamardGaussianLikelihood(2))
        self.mean_module, self.covar_module = ConstantMean(), gk.RBFKernel()
        self.task_covar_module, self.task_first = gk.IndexKernel(2), task_first

    def forward(self, *inputs):
        x, task = reversed(inputs) if self.task_first else inputs
        covariance = self.covar_module(x).mul(self.task_covar_module(task))
        return MultivariateNormal(self.mean_module(x), covariance)


@pytest.mark.parametrize("task_first", [False, True])
def test_each_task_gets_its_own_noise(task_first):
    (x, noise), task = rows(80, 1.0), (torch.arange(80) % 2)[:, None]
    y = (torch.sin(6 * x) + torch.tensor([0.05, 1.0])[task] * noise)[:, 0]
    x, inputs = 2 * x, (lambda x, task: (task, x) if task_first else (x, task))
    model = fit(TaskNoise(inputs(x, task), y, task_first).double())
    variances = model.hyperposterior.draws["likelihood.noise_covar.noise"].flatten(2).mean((0, 1))
    assert variances.tolist() == pytest.approx([0.0025, 1.0], rel=0.5)
    noisy, latent = (
        model.posterior(list(inputs(x[:2], task[:2])), observation_noise=k).variance
        for k in (True, False)
    )
    assert (noisy - latent).mean(0).flatten().tolist() == pytest.approx([0.0025, 1.0], rel=0.5)


def with_outliers(units=1.0):
    x, noise = rows(30, 0.05)
    y = torch.sin(6 * x) + noise
    y[[4, 15, 23]] += torch.tensor([[4.0], [-5.0], [6.0]])
    return RobustRelevancePursuitSingleTaskGP(x, units * y)


@pytest.mark.parametrize("units", [pytest.param(1.0, marks=pytest.mark.slow), 1000.0])
def test_a_fresh_robust_model_finds_its_outliers(units):
    model, truth = fit(with_outliers(units)), units * torch.sin(6 * GRID)
    assert rmse(model, truth) < 0.05 * units
    loaded = gpnuts.load_state_dict(with_outliers(units), model.state_dict())
    for copy in loaded, pickle.loads(pickle.dumps(model)):
        assert_close(copy.posterior(GRID).mean, model.posterior(GRID).mean)
    assert rmse(fit(loaded), truth) < 0.05 * units


class Physics(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(0.0))

    def forward(self, x):
        return self.gain * x[..., 0] ** 2 + self.offset


class Wrapped(Mean):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).reshape(x.shape[:-1])


@pytest.mark.parametrize("nest", [lambda x: x, nn.Sequential], ids=["direct", "in Sequential"])
def test_a_physical_mean_in_a_plain_module_is_sampled(nest):
    x, noise = rows(20, 0.05)
    model = fit(GP(x, 2.5 * x**2 + 0.3 + noise, mean=Wrapped(nest(Physics()))))
    assert sum("gain" in name or "offset" in name for name in model.hyperposterior.draws) == 2
    assert rmse(model, 2.5 * (1.5 * GRID) ** 2 + 0.3, 1.5 * GRID) < 0.15


def test_the_weights_of_a_torch_layer_are_held_until_they_get_a_prior():
    x, noise = rows(20, 0.05)
    model = GP(x, 2.5 * x + noise, mean=Wrapped(nn.Linear(1, 1, bias=False)))
    with pytest.warns(GPNutsWarning, match="register_prior"):
        fit(model)
    assert model.hyperposterior.priors["mean_module.inner.weight"].role == "held"
    prior = gpytorch.priors.NormalPrior(0.0, 5.0)
    gpnuts.unfit(model).register_prior("slope", prior, lambda m: m.mean_module.inner.weight)
    slope = fit(model).hyperposterior.draws["mean_module.inner.weight"]
    assert slope.median().item() == pytest.approx(2.5, abs=0.2)


@pytest.mark.parametrize("units", [1e-6, 1e-3, 1.0, 1e5])
def test_a_stock_model_gives_the_same_fit_in_any_units(units):
    x, noise = rows(30, 0.1)
    model = fit(GP(x, units * (torch.sin(8 * x) + noise)))
    assert rmse(model, units * torch.sin(8 * GRID)) < 0.07 * units
    sd = model.hyperposterior.draws["likelihood.noise_covar.noise"].median().sqrt().item()
    assert sd == pytest.approx(noise.std().item() * units, rel=0.2)


@pytest.mark.parametrize("units", [1e-3, 1.0, 1e5])
def test_noise_free_data_in_any_units(units):
    x = rows(30, 0.0)[0]
    model = fit(GP(x, units * torch.sin(8 * x)))
    assert rmse(model, units * torch.sin(8 * GRID)) < 1e-3 * units
    assert model.posterior(GRID).rsample().isfinite().all()


@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
@pytest.mark.parametrize(("dtype", "units"), [(torch.float32, 1e-3), (torch.float64, 1e-7)])
@pytest.mark.parametrize("tasks", [1, 2])
def test_predicted_variances_scale_with_the_units(dtype, units, tasks):
    def variances(units):
        x, noise = rows(30, 0.1)
        y = (
            torch.sin(8 * x + torch.arange(tasks))
            + torch.cat([noise, noise.flip(0)], -1)[:, :tasks]
        ) * units
        parts = gk.MultitaskKernel(gk.RBFKernel(), 2), MultitaskMean(ConstantMean(), 2)
        model = fit(GP(x, y, *parts[: 2 * (tasks - 1)]).to(dtype), num_members=128)
        points = GRID.to(dtype)
        own = model.likelihood(model(points)).variance
        return torch.stack([model.posterior(points).mixture_variance.mean(), own.mean()]) / units**2

    assert_close(variances(units), variances(1.0), rtol=0.25, atol=0)


def test_a_steep_trend_does_not_raise_the_floor():
    x, noise = rows(40, 0.5)
    model = fit(GP(x, 1000 * x + noise))
    sd = model.hyperposterior.draws["likelihood.noise_covar.noise"].median().sqrt().item()
    assert sd == pytest.approx(noise.std().item(), rel=0.2)


def test_small_units_with_several_tasks():
    x, noise = rows(25, 0.1)
    y, truth = (1e-3 * torch.cat([torch.sin(8 * t), torch.cos(8 * t)], -1) for t in (x, GRID))
    kernel, mean = gk.MultitaskKernel(gk.RBFKernel(), 2), MultitaskMean(ConstantMean(), 2)
    assert rmse(fit(GP(x, y + 1e-3 * noise, kernel, mean)), truth) < 7e-5


def test_a_floor_that_the_user_chose_stays():
    x, noise = rows(30, 0.01)
    likelihood = gl.GaussianLikelihood(noise_constraint=GreaterThan(0.02))
    model = fit(GP(x, torch.sin(8 * x) + noise, likelihood=likelihood))
    assert model.likelihood.noise.min() >= 0.02


@pytest.mark.filterwarnings("ignore:.*(not converged|diverged|mode):gpnuts.GPNutsWarning")
@pytest.mark.parametrize("stretch", [1.0, 100.0])
def test_a_spectral_mixture_stays_below_the_nyquist_frequency(stretch):
    x = rows(15, 0.0)[0]
    y, kernel = torch.sin(2 * math.pi * x), gk.SpectralMixtureKernel(4).double()
    kernel.initialize_from_data(stretch * x, y[:, 0])
    model = fit(GP(stretch * x, y, kernel))
    assert model.hyperposterior.draws["covar_module.mixture_means"].max() <= 7.001 / stretch
    assert rmse(model, torch.sin(2 * math.pi * GRID), stretch * GRID) < 1e-3
    assert model.hyperposterior.diagnostics.num_gradients < 250_000


@pytest.mark.parametrize("policy", ["mask", "fill"])
def test_a_task_with_missing_entries(policy):
    x, noise = rows(24, 0.03)
    y, truth = (torch.cat([torch.sin(6 * t), -2 * torch.sin(6 * t)], -1) for t in (x, GRID))
    y = y + torch.cat([noise, noise.flip(0)], -1)
    y[::2, 1] = math.nan
    kernel, mean = gk.MultitaskKernel(gk.RBFKernel(), 2), MultitaskMean(ConstantMean(), 2)
    with gpytorch.settings.observation_nan_policy(policy):
        model = fit(GP(x, y, kernel, mean))
        assert rmse(model, truth) < 0.04


def test_missing_targets_count_as_rows_left_out():
    x, noise = rows(24, 0.1)
    y, kept = torch.sin(6 * x) + noise, torch.arange(24) % 3 != 1
    likelihood = gl.GaussianLikelihoodWithMissingObs()
    gaps = fit(GP(x, y.where(kept[:, None], math.nan), likelihood=likelihood))
    for k, member in enumerate(gpnuts.member_models(gaps)[:3]):
        member.likelihood = (
            gl.GaussianLikelihood().double().initialize(noise=member.likelihood.noise)
        )
        member.set_train_data(x[kept], y[kept, 0], strict=False)
        expected, actual = member.eval()(GRID), gaps.posterior(GRID)
        assert_close(actual.mean[k, :, 0], expected.mean)
        assert_close(actual.variance[k, :, 0], expected.variance)
    assert rmse(gaps, torch.sin(6 * GRID)) < 0.08
