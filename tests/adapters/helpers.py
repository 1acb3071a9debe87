"""Small models, and ways to read the density that a fit would sample."""

import gpytorch
import numpy as np
import torch
from arviz_stats.base import array_stats
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from scipy import integrate

import gpnuts
from gpnuts.adapters import results
from gpnuts.adapters.adapter import adapt
from gpnuts.ensemble import sources_of
from gpnuts.world import FlatPotential

LENGTHSCALE = "covar_module.lengthscale"
NOISE = "likelihood.noise_covar.noise"


class PlainGP(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel=None, likelihood=None, mean=None):
        super().__init__(x, y, likelihood or GaussianLikelihood())
        self.mean_module = mean or ZeroMean()
        self.covar_module = kernel or RBFKernel()
        self.to(y)

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


def data(n=8, d=1, m=None):
    generator = torch.Generator().manual_seed(1)
    x = torch.rand(n, d, generator=generator, dtype=torch.float64)
    noise = 0.1 * torch.randn(n, m or 1, generator=generator, dtype=torch.float64)
    y = torch.sin((4 + torch.arange(m or 1)) * x[:, :1]) + noise
    return x, (y if m else y[:, 0])


def double(*numbers):
    return [torch.tensor(number, dtype=torch.float64) for number in numbers]


def without_data(kernel, d=1):
    """A model in which only the kernel's parameters are sampled, from their prior."""
    model = PlainGP(*data(0, d), kernel)
    model.likelihood.requires_grad_(False)
    return model


def fit(model, **options):
    return gpnuts.fit_fully_bayesian(model, **{"seed": 0, "disable_progbar": True, **options})


def adapter_of(model):
    return adapt(sources_of([model]))[0]


def priors_of(model):
    return results.priors(adapter_of(model).posterior)


def values_of(world):
    return {node.arguments[0]: world[node].detach() for node in world.latent_nodes}


def random_worlds(model, count=3, spread=0.5):
    """Worlds at random points near the model's starting point."""
    world = gpnuts.to_world(model)
    potential, generator = FlatPotential(world), torch.Generator().manual_seed(2)
    start = potential.flatten(world)
    steps = torch.randn(count, potential.dim, generator=generator, dtype=torch.float64)
    return [potential.evaluate(start + spread * step)[1] for step in steps]


def assert_log_density(model, expected):
    """The joint log density on the natural scale is `expected(values as NumPy, by name)`."""
    for world in random_worlds(model):
        values = {name: value.numpy() for name, value in values_of(world).items()}
        np.testing.assert_allclose(world.log_prob().item(), np.sum(expected(values)), rtol=1e-9)


def sampled_cdf(model, limit=25.0):
    """The values of a model's one free number, and the mass below each, by quadrature.

    The mass is not normalised: without data or truncation, it ends at 1.
    """
    potential = FlatPotential(gpnuts.to_world(model))
    assert potential.dim == 1
    grid = np.sinh(np.linspace(-1, 1, 301) * np.arcsinh(limit))
    with torch.no_grad():
        found = [potential.evaluate(torch.tensor([point])) for point in grid]
    density = np.nan_to_num([(-value).exp().item() for value, _ in found], posinf=0)
    values = np.array([next(iter(values_of(world).values())).item() for _, world in found])
    return values, integrate.cumulative_simpson(density, x=grid, initial=0)


def z_score(draws, expected, its_error=0.0):
    """How many Monte Carlo errors the mean of `[chain, draw]` lies from `expected`."""
    draws = np.asarray(draws, dtype=float)
    error = draws.std() / np.sqrt(array_stats.ess(draws, method="mean"))
    return abs(draws.mean() - expected) / np.hypot(error, its_error)


def rbf(x, lengthscale):
    scaled = np.asarray(x) / np.ravel(lengthscale)
    return np.exp(-0.5 * ((scaled[:, None] - scaled[None]) ** 2).sum(-1))


def gaussian(y, covariance, mean=0.0):
    residual = np.asarray(y) - mean
    quadratic = residual @ np.linalg.solve(covariance, residual)
    return -0.5 * (quadratic + np.linalg.slogdet(2 * np.pi * covariance)[1])
