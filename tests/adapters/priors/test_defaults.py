"""A parameter without a prior gets a proper one, in the units of the data."""

import numpy as np
import pytest
import torch
from botorch.models import KroneckerMultiTaskGP, MixedSingleTaskGP, MultiTaskGP, SingleTaskGP
from botorch.models.transforms.input import Warp
from gpytorch import kernels
from gpytorch.constraints import GreaterThan, Interval, LessThan, Positive
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean, LinearMean
from scipy import stats

import gpnuts
from gpnuts.adapters.priors.defaults import median
from gpnuts.world import FlatPotential
from tests.adapters.helpers import (
    LENGTHSCALE,
    NOISE,
    PlainGP,
    adapter_of,
    assert_log_density,
    data,
    gaussian,
    priors_of,
    rbf,
    sampled_cdf,
    values_of,
    without_data,
)

X, Y = data(10, 3, 2)
TASKS = torch.cat([X[:, :2], torch.arange(10)[:, None] % 2], -1)


def test_the_common_defaults_are_the_documented_ones():
    x, y = 50 * X.numpy(), 7 + 3 * Y[:, 0].numpy()
    kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=3))
    model = PlainGP(torch.tensor(x), torch.tensor(y), kernel, mean=ConstantMean())

    def expected(values):
        lengthscale = values["covar_module.base_kernel.lengthscale"]
        outputscale, constant = values["covar_module.outputscale"], values["mean_module.constant"]
        return (
            gaussian(y, outputscale * rbf(x, lengthscale) + values[NOISE] * np.eye(10), constant)
            + stats.lognorm(3**0.5, 0, np.ptp(x, axis=0) * 3**0.5 / 2).logpdf(lengthscale).sum()
            + stats.lognorm(2, 0, y.var()).logpdf(outputscale)
            + stats.lognorm(2.5, 0, y.var() / 50).logpdf(values[NOISE])
            + stats.norm(y.mean(), 2 * y.std()).logpdf(constant)
        )

    assert_log_density(model, expected)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: kernels.ScaleKernel(
            kernels.MaternKernel() + kernels.ScaleKernel(kernels.RQKernel())
        ),
        lambda: (
            kernels.ScaleKernel(kernels.RBFKernel()) * kernels.ScaleKernel(kernels.PeriodicKernel())
        ),
        lambda: kernels.LinearKernel() + kernels.ConstantKernel(),
        lambda: kernels.ScaleKernel(kernels.PolynomialKernel(2)),
        lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=3),
    ],
)
def test_a_change_of_units_only_shifts_the_density(kernel):
    densities = []
    for x_unit, y_unit in (1, 1), (1e3, 1e-2):
        likelihood = GaussianLikelihood(noise_constraint=Positive())
        model = PlainGP(x_unit * X, y_unit * Y[:, 0], kernel(), likelihood, LinearMean(3))
        posterior = adapter_of(model).posterior
        center = posterior.position(
            {s.parameter: median(s.default) for s in posterior.sites.values()}
        )
        steps = np.random.default_rng(0).normal(size=(3, len(center)))
        densities.append([posterior.density(center + torch.tensor(s))[0].item() for s in steps])
    np.testing.assert_allclose(np.diff(densities, axis=0), 10 * np.log(1e-2), rtol=1e-6)


@pytest.mark.parametrize(
    ("constraint", "cdf"),
    [
        (None, stats.norm(3, 6).cdf),
        (Positive(initial_value=3.0), stats.lognorm(2, 0, 3).cdf),
        (GreaterThan(1.0, initial_value=3.0), stats.lognorm(2, 1, 2).cdf),
        (LessThan(5.0, initial_value=3.0), lambda x: stats.lognorm(2, 0, 2).cdf(5 - x)),
        (Interval(2.0, 6.0), stats.uniform(2, 4).cdf),
    ],
)
def test_an_unknown_parameter_is_centered_on_its_own_value(constraint, cdf):
    kernel = kernels.RBFKernel().requires_grad_(False)
    kernel.raw_shape = torch.nn.Parameter(torch.tensor(3.0))
    if constraint is not None:
        kernel.register_constraint("raw_shape", constraint)
    values, mass = sampled_cdf(without_data(kernel))
    np.testing.assert_allclose(mass, cdf(values), atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: MixedSingleTaskGP(TASKS, Y[:, :1], [2]),
        lambda: MultiTaskGP(TASKS, Y[:, :1], -1, all_tasks=[0, 1, 2]),
        lambda: KroneckerMultiTaskGP(X, Y, likelihood_rank=1),
        lambda: SingleTaskGP(X, Y[:, :1], input_transform=Warp(3, [0, 1])),
    ],
)
def test_the_density_of_botorchs_models_falls_off_along_every_coordinate(build):
    world = gpnuts.to_world(build())
    potential = FlatPotential(world)
    start = potential.flatten(world)
    with torch.no_grad():
        for step in torch.cat([torch.eye(potential.dim), -torch.eye(potential.dim)]):
            near, far = (potential.evaluate(start + size * step)[0] for size in (12, 24))
            assert far > near + 5 or not far.isfinite()


def test_roles_tell_where_each_prior_came_from():
    model = MultiTaskGP(TASKS, Y[:, :1], -1)
    model.likelihood.requires_grad_(False)
    assert {name: info.role for name, info in priors_of(model).items()} == {
        "mean_module.base_means.0.constant": "default",
        "mean_module.base_means.1.constant": "default",
        "covar_module.kernels.0.lengthscale": "user",
        "covar_module.kernels.1.var": "factor",
        "covar_module.kernels.1.covar_factor": "factor",
        NOISE: "held",
    }


def test_a_held_parameter_keeps_its_value():
    model = PlainGP(X, Y[:, 0])
    model.likelihood.requires_grad_(False).noise = 0.3
    world = gpnuts.to_world(model)
    covariance = rbf(
        X, values_of(world)[LENGTHSCALE].item()
    ) + model.likelihood.noise.item() * np.eye(10)
    assert world.log_prob(world.observations).item() == pytest.approx(gaussian(Y[:, 0], covariance))


def test_rounding_error_is_not_shown_as_the_mean_of_a_prior():
    model = gpnuts.fit_fully_bayesian(SingleTaskGP(X, Y[:, :1] + 0.3), disable_progbar=True)
    assert model.train_targets.mean() != 0
    assert model.hyperposterior.priors["mean_module.constant"].prior == "Normal(0, 1.9)"
