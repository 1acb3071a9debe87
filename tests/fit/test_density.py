"""Native value and gradient against GPyTorch with autograd, priors and Jacobians included."""

import gpytorch.kernels as gk
import numpy as np
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.priors import GammaPrior, LogNormalPrior, NormalPrior

import gpnuts
from tests.fit import parts
from tests.fit.oracles import assert_native_equals_gpytorch
from tests.fit.parts import GP, data

D = 3


def lengthscales():
    return {"ard_num_dims": D, "lengthscale_prior": GammaPrior(3.0, 6.0)}


def scaled(kernel):
    return gk.ScaleKernel(kernel, outputscale_prior=GammaPrior(2.0, 0.5))


def rbf():
    return gk.RBFKernel(**lengthscales())


def matern(nu=2.5):
    return gk.MaternKernel(nu, **lengthscales())


def periodic():
    return gk.PeriodicKernel(period_length_prior=LogNormalPrior(0.0, 0.5), **lengthscales())


def rq():
    kernel = gk.RQKernel(**lengthscales())
    kernel.register_prior("alpha_prior", GammaPrior(2.0, 1.0), "alpha")
    return kernel


def linear():
    return gk.LinearKernel(variance_prior=LogNormalPrior(0.0, 1.0))


KERNELS = {
    "RBF": lambda: scaled(rbf()),
    "Matern 5/2": lambda: scaled(matern()),
    "Matern 3/2": lambda: matern(1.5),
    "periodic": lambda: scaled(periodic()),
    "RQ": lambda: scaled(rq()),
    "linear": linear,
    "sum": lambda: scaled(rbf()) + scaled(matern()) + rq() + linear(),
    "product": lambda: scaled(matern() * periodic() * linear()),
    "product of sums": lambda: (rbf() + linear()) * (scaled(periodic()) + rq()),
    "the user's own": lambda: scaled(parts.DampedSinc(**lengthscales())),
}


def with_priors(kernel, n):
    mean = ConstantMean(NormalPrior(0.0, 2.0))
    return GP(*data(n, D), kernel, mean, GaussianLikelihood(GammaPrior(1.5, 8.0)))


@pytest.mark.parametrize("n", [7, 70])
@pytest.mark.parametrize("name", KERNELS)
def test_native_equals_gpytorch(name, n):
    assert_native_equals_gpytorch(lambda: with_priors(KERNELS[name](), n), all_priors_given=True)


class Exponential(gk.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **_):
        gap = (x1.unsqueeze(-2) - x2.unsqueeze(-3)) / self.lengthscale
        return torch.exp(-gap.norm(dim=-1))


def test_matern_one_half_equals_its_formula():
    # GPyTorch is no oracle here: it takes the root of the rounding error on its diagonal.
    formula = assert_native_equals_gpytorch(
        lambda: with_priors(Exponential(**lengthscales()), 20), all_priors_given=True
    )
    potential = gpnuts.compile_potential(with_priors(matern(0.5), 20), "native")
    point = np.random.default_rng(0).normal(size=potential.dim)
    actual, expected = (np.hstack(p.value_and_grad(point)) for p in (potential, formula))
    np.testing.assert_allclose(actual, expected, rtol=1e-8)
