"""Compiled code equals the model, also where the model's code is awkward to compile."""

import gpytorch
import gpytorch.kernels as gk
import numpy as np
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from gpytorch.priors import NormalPrior

import gpnuts
from gpnuts import GPNutsError, GPNutsWarning
from gpnuts.compiler.backends.eager import Eager
from gpnuts.world import FlatPotential
from tests.compiler.test_backends import call
from tests.examples import mostly_slow
from tests.fit.catalogue import BOTORCH_MODELS, KERNELS, MEANS, USERS_MODELS
from tests.fit.oracles import fit, fresh, holding, log_likelihood
from tests.fit.parts import GP, add_parameter, data

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def sgpr(points=12, rows=60):
    x = torch.linspace(0, 1, rows, dtype=torch.float64)[:, None]
    noise = torch.randn(rows, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    likelihood, inducing = GaussianLikelihood(), torch.linspace(0, 1, points).double()[:, None]
    kernel = gk.InducingPointKernel(gk.ScaleKernel(gk.RBFKernel()), inducing, likelihood)
    kernel.inducing_points.requires_grad_(False)
    return GP(x, x + 0.3 * x**2 + 0.05 * noise, kernel, likelihood=likelihood)


def ski(size=100, d=1):
    return GP(*data(80, d), gk.ScaleKernel(gk.GridInterpolationKernel(gk.RBFKernel(), size, d)))


@pytest.mark.slow
def test_a_factorisation_that_needs_jitter_stays_native():
    name = "covar_module.base_kernel.base_kernel.lengthscale"
    native, eager = (fit(sgpr(), backend=b, num_samples=400) for b in ("auto", "eager"))
    assert native.hyperposterior.diagnostics.backend == "native"
    draws = [model.hyperposterior.draws[name].flatten().numpy() for model in (native, eager)]
    np.testing.assert_allclose(*(np.quantile(x, [0.05, 0.5, 0.95]) for x in draws), rtol=0.25)
    assert np.quantile(draws[0], 0.95) > 2  # GPyTorch needs jitter from about 0.65.


class Scaled(gk.Kernel):
    """A fixed RBF kernel times `factor(s)`, with s ~ N(0, 1)."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        add_parameter(self, "s", 1.0, NormalPrior(0.0, 1.0))

    def forward(self, x1, x2, **_):
        return self.factor(self.s) * torch.exp(-8 * (x1 - x2.mT) ** 2)


def scaled(factor):
    model = GP(*data(8, 1), Scaled(factor), ZeroMean())
    model.likelihood.noise = 0.05
    model.likelihood.requires_grad_(False)
    return model


@torch.no_grad()
def assert_matches_quadrature(model, factor, statistic, tolerance):
    grid, copy = torch.linspace(-4.99, 4.99, 500, dtype=torch.float64), scaled(factor)
    log_mass = torch.stack([log_likelihood(holding(copy, {"covar_module.s": s})) for s in grid])
    expected = (log_mass - grid**2 / 2).softmax(0) @ statistic(grid).double()
    draws = model.hyperposterior.draws["covar_module.s"]
    assert statistic(draws).double().mean() == pytest.approx(expected.item(), abs=tolerance)


BRANCHES = {
    "sqrt": lambda s: 1 + (s.sqrt() if s > 0 else (-s).sqrt()),
    "log": lambda s: 1 + (s.log() if s > 0 else (-s).log()).sigmoid(),
    "nan check": lambda s: 1 + (s.abs().sqrt() if s.sqrt().isnan() else s.sqrt()),
}


@pytest.mark.parametrize("name", mostly_slow(BRANCHES))
def test_a_branch_is_followed_where_the_recorded_one_is_nan(name):
    with pytest.warns(GPNutsWarning, match="test_fidelity.py"):
        model = fit(scaled(BRANCHES[name]), num_samples=500)
    below = (model.hyperposterior.draws["covar_module.s"] < 0).double().mean()
    assert below == pytest.approx(0.5, abs=0.12)


class SafeRoot(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(context, gradient):
        (root,) = context.saved_tensors
        return torch.where(root > 0, gradient / (2 * root), 0.0)


def by_detach(squares):
    return torch.where(squares > 0, squares, squares.detach()).sqrt()


def by_hook(squares):
    if squares.requires_grad:
        squares.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
    return squares.sqrt()


class Exponential(gk.Kernel):
    has_lengthscale = True

    def __init__(self, root):
        super().__init__()
        self.root = root

    def forward(self, x1, x2, **_):
        gaps = (x1.unsqueeze(-2) - x2.unsqueeze(-3)) / self.lengthscale
        return torch.exp(-self.root(gaps.square().sum(-1)))


@pytest.mark.parametrize("root", [SafeRoot.apply, by_detach, by_hook])
def test_a_protected_square_root_has_the_gradient_of_matern_one_half(root):
    ours, stock = (GP(*data(), kernel) for kernel in (Exponential(root), gk.MaternKernel(0.5)))
    point = np.array([0.3, -0.2, 0.1])
    results = [gpnuts.compile_potential(m, "native").value_and_grad(point) for m in (ours, stock)]
    np.testing.assert_allclose(np.hstack(results[0]), np.hstack(results[1]), rtol=1e-6)
    assert fit(ours).hyperposterior.diagnostics.backend == "native"


CUT_GRADIENTS = {
    "torch.tensor": lambda s: torch.tensor([[s * s, 0.1], [0.1, 1.0]]).sum(),
    "new_tensor": lambda s: s.new_tensor([s * s, 1.2]).sum(),
    "detach": lambda s: 1.2 + s * s.detach(),
}


@pytest.mark.parametrize("name", CUT_GRADIENTS)
def test_a_gradient_that_autograd_cuts_is_the_derivative(name):
    model = scaled(CUT_GRADIENTS[name])
    for backend in "native", "eager":
        potential, point = gpnuts.compile_potential(model, backend), np.array([0.7])
        above, below = (potential.value_and_grad(point + step)[0] for step in (1e-5, -1e-5))
        assert potential.value_and_grad(point)[1] == pytest.approx((above - below) / 2e-5, rel=1e-5)
    assert_matches_quadrature(fit(model, num_samples=2000), lambda s: 1.2 + s * s, abs, 0.08)


class Ranked(gk.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **_):
        squares = ((x1 - x2.mT) / self.lengthscale).square()
        ordered = squares.flatten().sort().values
        return torch.exp(-squares / (1 + ordered.cumsum(0)[len(ordered) // 2] / len(ordered)))


def test_sorting_all_distances_compiles_to_little_work():
    model, point = GP(*data(200, 1), Ranked()), np.array([-1.0, 0.1, 0.2])
    native, eager = (gpnuts.compile_potential(model, backend) for backend in ("auto", "eager"))
    assert native.backend == "native"
    assert native.bytes_per_chain < 100 * 8 * 200**2  # Comparing all pairs would take 200**4.
    np.testing.assert_allclose(*(np.hstack(p.value_and_grad(point)) for p in (native, eager)))


def test_inputs_that_are_not_tensors_are_refused():
    class Graphs:
        data = ("CCO", "CCN", "CCC")

    class GraphGP(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(None, None, GaussianLikelihood())
            self.train_inputs, self.train_targets = (Graphs(),), torch.zeros(3)

    with pytest.raises(GPNutsError, match="Graphs"):
        fit(GraphGP())


@pytest.mark.parametrize("rows", [30, 520])
def test_a_singular_covariance_is_settled_without_python(rows, monkeypatch):
    likelihood = GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    potential = gpnuts.compile_potential(GP(*data(rows, 1), likelihood=likelihood))
    singular = np.array([2.0, 20.0, -40.0, 0.0])
    assert potential.value_and_grad(singular)[0] == np.inf
    asked = []
    monkeypatch.setattr(Eager, "outputs", lambda *_: asked.append(1) or [np.array(np.inf)])
    assert call(potential.evaluator(), singular)[:2] == (0, np.inf)
    assert not asked
    call(potential.evaluator(), np.array([-800.0, 0.0, 0.0, 0.0]))  # The distances overflow.
    assert asked


ZOO = (
    {cls.__name__: build for cls, build in (MEANS | KERNELS).items()}
    | BOTORCH_MODELS
    | USERS_MODELS
    | {"SGPR, 12 points": sgpr, "SGPR, 50 points": lambda: sgpr(50, 200)}
    | {"SKI, 100 knots": ski, "SKI, 20 x 20 knots": lambda: ski(20, 2)}
)


@pytest.mark.parametrize("name", mostly_slow(ZOO))
def test_auto_equals_eager_across_the_prior(name):
    model = fresh(ZOO[name])
    auto, eager = (gpnuts.compile_potential(model, backend) for backend in ("auto", "eager"))
    assert auto.backend == "native"
    generator, world = np.random.default_rng(0), gpnuts.to_world(model)
    start, compared = FlatPotential(world).flatten(world).numpy(), 0
    # The coordinates are logarithms or logits, so these reach past any prior's tails.
    for scale in [0.3, 1, 1, 2, 2, 3, 3, 5, 8]:
        point = start + scale * generator.standard_normal(auto.dim)
        ours, theirs = (np.hstack(p.value_and_grad(point)) for p in (auto, eager))
        assert np.isfinite(ours[0]) == np.isfinite(theirs[0])
        if np.isfinite(theirs[0]):
            # Under bad conditioning, each side changes with the last bits of its input.
            jolts = 1e-13 * generator.standard_normal((4, auto.dim))
            noise = max(
                abs(np.hstack(potential.value_and_grad(point + jolt)) - centre).max()
                for potential, centre in ((auto, ours), (eager, theirs))
                for jolt in jolts
            )
            assert np.isfinite(ours).all()
            np.testing.assert_array_less(abs(ours - theirs), 1e-7 * (1 + abs(theirs)) + 100 * noise)
            compared += 1
    assert compared >= 5
