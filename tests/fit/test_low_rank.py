"""SGPR and RFF models on many rows, against GPyTorch's dense computations."""

import gpytorch
import numpy as np
import onnxruntime
import pytest
import torch
from botorch.acquisition import UpperConfidenceBound
from botorch.models import SingleTaskGP
from botorch.sampling import SobolQMCNormalSampler
from gpytorch import kernels
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from linear_operator.operators import DenseLinearOperator, LowRankRootLinearOperator

import gpnuts
from gpnuts.compiler import compile_density
from gpnuts.compiler.primitives.gram import low_rank_log_density
from gpnuts.modules import low_rank
from tests.fit.oracles import (
    SHORT,
    SHORT_IS_FINE,
    assert_members_equal_copies,
    assert_native_equals_gpytorch,
    fit,
    fresh,
    log_likelihood,
    moments,
    single_draw,
)
from tests.fit.parts import GP, data

pytestmark = pytest.mark.filterwarnings("error::gpnuts.GPNutsWarning", SHORT_IS_FINE)

N = 150


def sgpr(n=N, likelihood=None, is_held=True):
    x, y = data(n)
    likelihood = likelihood or GaussianLikelihood()
    base = kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=2))
    kernel = kernels.InducingPointKernel(base, x[:9], likelihood)
    kernel.inducing_points.requires_grad_(not is_held)
    return GP(x, y, kernel, likelihood=likelihood)


def features():
    return kernels.ScaleKernel(kernels.RFFKernel(5, num_dims=2))


class Waves(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **_):
        left, right = (
            torch.cat([x.sin(), x.cos()], -1)
            for x in (x1 / self.lengthscale, x2 / self.lengthscale)
        )
        return LowRankRootLinearOperator(left) if x1.equal(x2) else left @ right.mT


def two_outputs():
    x, y = data(N)
    kernel = kernels.RFFKernel(5, num_dims=2, batch_shape=torch.Size([2]))
    return SingleTaskGP(x, torch.cat([y, y.sin()], -1), covar_module=kernel)


MODELS = {
    "SGPR": sgpr,
    "fixed noise": lambda: sgpr(N, FixedNoiseGaussianLikelihood(0.02 + data(N)[0][:, 0] / 10)),
    "RFF": lambda: GP(*data(N), features()),
    "a sum": lambda: GP(*data(N), features() + kernels.LinearKernel()),
    "two outputs": two_outputs,
    "the user's own": lambda: GP(*data(N), Waves()),
}


def dense(model):
    """GPyTorch's own low-rank solves lose digits, so make it take the dense ones."""

    def forward(x, own=model.forward):
        prior = own(x)
        return type(prior)(prior.mean, DenseLinearOperator(prior.covariance_matrix))

    model.forward = forward
    return model


@pytest.mark.filterwarnings("ignore:You have passed data through a FixedNoise")
@pytest.mark.parametrize("name", MODELS)
def test_density_and_members_equal_gpytorch(name):
    assert low_rank.count_features(fresh(MODELS[name])) in range(4, 13)
    potential = assert_native_equals_gpytorch(MODELS[name])
    assert potential.bytes_per_chain < 8 * N * N * (2 if name == "two outputs" else 1) * 1.5
    assert_members_equal_copies(fit(fresh(MODELS[name]), **SHORT), lambda: dense(MODELS[name]()))


@pytest.mark.parametrize("other", [kernels.AdditiveKernel, kernels.ProductKernel])
def test_a_low_rank_kernel_beside_a_dense_one_is_dense(other):
    assert low_rank.count_features(GP(*data(N), other(features(), kernels.RBFKernel()))) is None


@pytest.mark.parametrize(("n", "m"), [(1, 3), (5, 1), (3, 7), (64, 8), (65, 9), (130, 64)])
def test_the_density_equals_a_dense_one_at_every_tile_edge(n, m):
    rows, y = torch.randn(2, n, m, dtype=torch.float64), torch.randn(n, dtype=torch.float64)

    def parts(x):
        return (rows * x[0] + x[1]).sin(), (x[2] * rows[..., 0]).exp(), y - x[3]

    potential = compile_density(
        lambda x: (low_rank_log_density(*parts(x)).sum(), []), np.ones(4), "native"
    )
    leaf = torch.rand(4, dtype=torch.float64, requires_grad=True)
    root, diagonal, residual = parts(leaf)
    normal = torch.distributions.MultivariateNormal(0 * y, root @ root.mT + diagonal.diag_embed())
    expected = normal.log_prob(residual).sum()
    value, gradient = potential.value_and_grad(leaf.detach().numpy())
    assert value == pytest.approx(expected.item(), rel=1e-11)
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, leaf)[0], rtol=1e-9)


def test_gaps_new_rows_and_fantasies_equal_the_dense_way(monkeypatch):
    def results():
        model, new = sgpr(), torch.rand(2, 3, 2, dtype=torch.float64)
        model.train_targets[::7] = torch.nan
        with gpytorch.settings.observation_nan_policy("mask"):
            potential = gpnuts.compile_potential(model, "eager")
            values = {"likelihood.noise_covar.raw_noise": torch.tensor([[-3.0], [-2.0]])}
            gpnuts.ensemble.convert(model, values, stand_in)
        model = model.condition_on_observations(new[0], new[1, :, :1], noise=new[0, :, :1])
        fantasy = model.fantasize(new, SobolQMCNormalSampler(torch.Size([4]), seed=0))
        density = np.hstack(potential.value_and_grad(np.full(potential.dim, -0.5)))
        return density, moments(model.posterior(new)), moments(fantasy.posterior(new.flip(0)))

    stand_in = fit(sgpr(20), **SHORT).hyperposterior
    actual = fresh(results)
    monkeypatch.setattr(low_rank, "FEWEST_ROWS", 1000)
    torch.testing.assert_close(actual, fresh(results), rtol=1e-8, atol=1e-8)


def test_inducing_points_are_placed_by_the_bound_unless_they_are_held():
    def clustered(is_held):
        model = sgpr(is_held=is_held)
        model.covar_module.inducing_points.data = model.covar_module.inducing_points / 5
        return model

    bounds = {}
    for is_held in (True, False):
        model = fit(clustered(is_held))
        member = gpnuts.member_models(model)[0]
        start, points = (x.covar_module.inducing_points for x in (clustered(True), member))
        assert points.equal(start) == is_held
        draw = {name: x[0] for name, x in model.hyperposterior.members.items()}
        copy = single_draw(clustered(True), draw)
        copy.covar_module.inducing_points.data = points.detach()
        bounds[is_held] = log_likelihood(copy)
    assert bounds[False] > bounds[True] + 20


def test_placing_and_loading_leave_the_data_that_the_points_were_sliced_from():
    model = fit(sgpr(is_held=False), **SHORT)
    restored = gpnuts.load_state_dict(sgpr(is_held=False), model.state_dict())
    assert all(x.train_inputs[0].equal(data(N)[0]) for x in (model, restored))
    torch.testing.assert_close(*(moments(x.posterior(data(3)[0])) for x in (model, restored)))


@pytest.mark.parametrize("name", ["SGPR", "RFF"])
def test_compiled_acquisition_and_an_exported_file_predict_the_same(name, tmp_path):
    model, new = fit(MODELS[name](), **SHORT), data(3)[0]
    function = UpperConfidenceBound(model, beta=2.0)
    expected = function(new[:, None])
    torch.testing.assert_close(gpnuts.compile_acquisition(function)(new[:, None]), expected)
    gpnuts.export_predictor(model, path := tmp_path / "model.onnx")
    actual = onnxruntime.InferenceSession(path).run(["mean", "variance"], {"X": new.numpy()})
    posterior = model.posterior(new)
    expected = [posterior.mixture_mean, posterior.mixture_variance]
    torch.testing.assert_close([*map(torch.tensor, actual)], expected, rtol=1e-9, atol=1e-9)


def test_rows_beyond_the_dense_limit_fit_and_predict():
    x = torch.rand(20_000, 1, dtype=torch.float64)
    y, likelihood = torch.sin(6 * x) + 0.1 * torch.randn_like(x), GaussianLikelihood()
    base, points = kernels.ScaleKernel(kernels.RBFKernel()), torch.linspace(0, 1, 8).double()
    kernel = kernels.InducingPointKernel(base, points, likelihood)
    kernel.inducing_points.requires_grad_(False)
    model = fit(GP(x, y, kernel, likelihood=likelihood), num_members=4)
    noise = model.hyperposterior.draws["likelihood.noise_covar.noise"]
    assert noise.sqrt().mean() == pytest.approx(0.1, rel=0.02)
    assert (model.posterior(x[:600]).mixture_mean - torch.sin(6 * x[:600])).abs().max() < 0.02
