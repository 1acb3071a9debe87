"""The likelihood is GPyTorch's exact marginal likelihood, whole, dense and in float64."""

import copy

import gpytorch
import numpy as np
import pytest
import torch
from botorch.models import (
    KroneckerMultiTaskGP,
    MixedSingleTaskGP,
    MultiTaskGP,
    SingleTaskGP,
    SingleTaskMultiFidelityGP,
)
from botorch.models.map_saas import AdditiveMapSaasSingleTaskGP
from botorch.models.transforms.input import ChainedInputTransform, Normalize, Warp
from gpytorch import kernels
from gpytorch.constraints import Positive
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.priors import GammaPrior, NormalPrior
from linear_operator import operators, to_linear_operator
from scipy import stats

import gpnuts
from gpnuts import GPNutsError, GPNutsWarning
from gpnuts.modules.dense import dense
from gpnuts.world import FlatPotential
from tests.adapters.helpers import (
    LENGTHSCALE,
    NOISE,
    PlainGP,
    data,
    gaussian,
    priors_of,
    random_worlds,
    rbf,
    values_of,
)

X, Y = data(10, 3, 2)
TASKS = torch.cat([X[:, :2], torch.arange(10)[:, None] % 2], -1)


class IndependentTasks(PlainGP):
    def __init__(self, interleaved):
        kernel = kernels.RBFKernel(batch_shape=torch.Size([2]))
        super().__init__(X, Y, kernel, MultitaskGaussianLikelihood(2))
        self.interleaved = interleaved

    def forward(self, x):
        batch = gpytorch.distributions.MultivariateNormal(
            x.new_zeros(2, len(x)), self.covar_module(x)
        )
        if self.interleaved:
            return MultitaskMultivariateNormal.from_batch_mvn(batch)
        return MultitaskMultivariateNormal.from_independent_mvns([batch[0], batch[1]])


def sparse_gp():
    likelihood = GaussianLikelihood()
    kernel = kernels.InducingPointKernel(kernels.RBFKernel(), X[:3].clone(), likelihood)
    kernel.inducing_points.requires_grad_(False)
    return PlainGP(X, Y[:, 0], kernel, likelihood)


MODELS = {
    "stock": lambda: SingleTaskGP(X, Y[:, :1]),
    "outputs with fixed noise": lambda: SingleTaskGP(X, Y, 0.1 * X[:, :2]),
    "chained warp": lambda: SingleTaskGP(
        100 + 100 * X,
        Y[:, :1],
        input_transform=ChainedInputTransform(a=Normalize(3), b=Warp(3, [0, 2])),
    ).eval(),
    "bounds learned after a warp": lambda: SingleTaskGP(
        X, Y[:, :1], input_transform=ChainedInputTransform(a=Warp(3, [0, 2]), b=Normalize(3))
    ),
    "mixed": lambda: MixedSingleTaskGP(TASKS, Y[:, :1], [2]),
    "multi-task": lambda: MultiTaskGP(TASKS, Y[:, :1], -1, all_tasks=[0, 1, 2]),
    "kronecker": lambda: KroneckerMultiTaskGP(X, Y),
    "correlated noise": lambda: KroneckerMultiTaskGP(X, Y, likelihood_rank=1),
    "multi-fidelity": lambda: SingleTaskMultiFidelityGP(X, Y[:, :1], data_fidelities=[2]),
    "additive SAAS": lambda: AdditiveMapSaasSingleTaskGP(X, Y[:, :1], num_taus=2),
    "independent tasks": lambda: IndependentTasks(interleaved=True),
    "interpolated": lambda: PlainGP(
        X[:, :1], Y[:, 0], kernels.GridInterpolationKernel(kernels.RBFKernel(), 12, 1, [(0, 1)])
    ),
    "inducing points": sparse_gp,
}


def set_values(model, values):
    for path, parameter in model.named_parameters():
        if (name := path.replace("raw_", "")) in values:
            constraint = model.constraint_for_parameter_name(path)
            parameter.data = (
                constraint.inverse_transform(values[name]) if constraint else values[name]
            )


def log_likelihood(world):
    return world.log_prob(n for n in world.observations if "factor" not in repr(n)).item()


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_gpytorchs_own(name):
    model = MODELS[name]()
    for world in random_worlds(model, count=2):
        set_values(model.train(), values_of(world))
        inputs = model.train_inputs
        marginal = model.likelihood(model(*inputs), *inputs)
        expected = marginal.log_prob(model.train_targets).sum()
        expected += sum(term.loss(*inputs) for term in model.added_loss_terms())
        assert log_likelihood(world) == pytest.approx(expected.item(), rel=1e-9)


def test_warped_multi_task_inputs_compile_although_the_model_reads_its_task_column():
    model = MultiTaskGP(TASKS, Y[:, :1], -1, input_transform=Warp(3, [0, 1]))
    native, eager = (gpnuts.compile_potential(model, backend) for backend in ("native", "eager"))
    point = np.linspace(-1, 0.5, native.dim)
    np.testing.assert_allclose(*(np.hstack(p.value_and_grad(point)) for p in (native, eager)))


def test_tasks_that_are_not_interleaved_are_matched_with_their_targets():
    for world in random_worlds(IndependentTasks(interleaved=False)):
        values = values_of(world)
        noise = (values["likelihood.task_noises"] + values["likelihood.noise"]).numpy()
        covariances = [
            rbf(X, values[LENGTHSCALE][t].item()) + noise[t] * np.eye(10) for t in (0, 1)
        ]
        assert log_likelihood(world) == pytest.approx(sum(map(gaussian, Y.T, covariances)))


def test_sums_and_products_of_low_rank_kernels_get_no_jitter():
    linear = [kernels.LinearKernel().requires_grad_(False) for _ in range(3)]
    likelihood = GaussianLikelihood(noise_constraint=Positive())
    world = gpnuts.to_world(PlainGP(X, Y[:, 0], linear[0] * linear[1] + linear[2], likelihood))
    (noise,) = world.latent_nodes
    gram = np.log(2) * (X @ X.T).numpy()
    expected = gaussian(Y[:, 0], gram * gram + gram + 1e-6 * np.eye(10))
    world = world.replace({noise: X.new_full((1,), 1e-6)})
    assert log_likelihood(world) == pytest.approx(expected, rel=1e-7)


def test_the_gradient_is_that_of_an_independent_log_posterior():
    x, y = data()
    base = kernels.RBFKernel(lengthscale_prior=GammaPrior(3.0, 6.0))
    kernel = kernels.ScaleKernel(base, GammaPrior(2.0, 1.0))
    likelihood = GaussianLikelihood(GammaPrior(1.0, 4.0), Positive())
    potential = gpnuts.compile_potential(PlainGP(x, y, kernel, likelihood))

    def expected(u):
        lengthscale, outputscale, noise = np.exp(u)
        prior = stats.gamma([3, 2, 1], scale=[1 / 6, 1, 1 / 4]).logpdf(np.exp(u)) + u
        return -gaussian(y, outputscale * rbf(x, lengthscale) + noise * np.eye(8)) - prior.sum()

    point = np.array([-1.0, 0.3, -2.0])
    differences = [(expected(point + h) - expected(point - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    value, gradient = potential.value_and_grad(point)
    assert value == pytest.approx(expected(point), rel=1e-10)
    np.testing.assert_allclose(gradient, differences, rtol=1e-6)


def test_a_float32_model_is_evaluated_in_float64():
    class Projected(kernels.RBFKernel):
        def forward(self, x1, x2, **options):
            return super().forward(x1 @ torch.eye(3), x2 @ torch.eye(3), **options)

    x, y = X.float(), Y[:, 0].float()
    (world,) = random_worlds(PlainGP(x, y, Projected()), count=1)
    values = values_of(world)
    covariance = rbf(x.double(), values[LENGTHSCALE].item()) + values[NOISE].item() * np.eye(10)
    assert log_likelihood(world) == pytest.approx(gaussian(y.double(), covariance), rel=1e-12)
    assert torch.get_default_dtype() == torch.float32


def test_gpytorchs_approximations_stay_out():
    model = MODELS["stock"]()
    with gpytorch.settings.max_cholesky_size(1), gpytorch.settings.fast_computations():
        approximate = gpnuts.to_world(model).log_prob()
    assert approximate == gpnuts.to_world(model).log_prob()


def test_a_failed_factorisation_has_zero_density():
    x, y = data()
    likelihood = GaussianLikelihood(noise_constraint=Positive())
    potential = gpnuts.compile_potential(PlainGP(x.repeat(2, 1), y.repeat(2), None, likelihood))
    assert potential.value_and_grad(np.array([3.0, -200.0]))[0] == np.inf


def operator_cases():
    generator = torch.Generator().manual_seed(0)

    def matrix(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    blocks, other = to_linear_operator(matrix(2, 3, 4, 4)), to_linear_operator(matrix(2, 1, 2, 2))
    diagonals = [operators.DiagLinearOperator(matrix(2, size)) for size in (3, 2)]
    left, right = (torch.randint(4, (2, 3, n, 2), generator=generator) for n in (5, 6))
    mask = torch.tensor([True, False, True, True])
    return [
        operators.KroneckerProductLinearOperator(blocks, other, other),
        operators.KroneckerProductDiagLinearOperator(*diagonals),
        operators.InterpolatedLinearOperator(
            blocks, left, matrix(2, 3, 5, 2), right, matrix(2, 3, 6, 2)
        ),
        operators.ToeplitzLinearOperator(matrix(2, 5)),
        operators.BatchRepeatLinearOperator(blocks, torch.Size([2, 1, 2])),
        operators.MaskedLinearOperator(blocks, mask, ~mask),
        operators.BlockDiagLinearOperator(blocks),
        operators.BlockInterleavedLinearOperator(blocks),
        operators.ConstantMulLinearOperator(blocks, matrix(2, 3)),
        operators.SumLinearOperator(blocks, blocks),
    ]


@pytest.mark.parametrize("operator", operator_cases(), ids=lambda operator: type(operator).__name__)
def test_dense_equals_to_dense(operator):
    torch.testing.assert_close(dense(operator), operator.to_dense())


class DeepKernelGP(PlainGP):
    def __init__(self):
        super().__init__(X, Y[:, 0])
        layers = torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout()
        self.features = torch.nn.Sequential(*layers).double()

    def forward(self, x):
        return super().forward(self.features(x))


def test_layers_are_held_with_a_warning_and_run_in_eval_mode():
    model = DeepKernelGP()
    with pytest.warns(GPNutsWarning, match="features.0.weight, features.0.bias, features.1.weight"):
        (world,) = random_worlds(model, count=1)
    values = values_of(world)
    assert set(values) == {LENGTHSCALE, NOISE}
    features = copy.deepcopy(model.features).eval()(X).detach()
    covariance = rbf(features, values[LENGTHSCALE].item()) + values[NOISE].item() * np.eye(10)
    assert log_likelihood(world) == pytest.approx(gaussian(Y[:, 0], covariance))


def test_a_weight_with_a_prior_is_sampled_and_frozen_ones_are_held_silently():
    model = DeepKernelGP()
    model.features.requires_grad_(False)[0].weight.requires_grad_()
    model.register_prior("weight_prior", NormalPrior(0.0, 1.0), lambda m: m.features[0].weight)
    roles = {name: info.role for name, info in priors_of(model).items()}
    assert (roles["features.0.weight"], roles["features.0.bias"]) == ("user", "held")


def test_inducing_points_are_not_sampled_and_the_users_likelihood_is_not_shared():
    model = sparse_gp()
    model.covar_module.inducing_points.requires_grad_()
    noise = model.likelihood.raw_noise
    assert FlatPotential(gpnuts.to_world(model)).dim == 2
    assert model.likelihood.raw_noise is noise and noise.requires_grad


@pytest.mark.parametrize("draw", [torch.rand, lambda n: torch.tensor(np.random.rand(n))])
def test_a_random_operation_is_an_error(draw):
    class Jittered(PlainGP):
        def forward(self, x):
            return super().forward(x + draw(len(x))[:, None])

    state = torch.get_rng_state()
    with pytest.raises(GPNutsError, match="random operation"):
        gpnuts.to_world(Jittered(X, Y[:, 0]))
    assert torch.equal(state, torch.get_rng_state())


def test_a_parameter_that_the_model_hides_in_a_list_is_refused():
    class Hiding(PlainGP):
        def forward(self, x):
            return super().forward(x * self.hidden[0])

    model = Hiding(X, Y[:, 0])
    model.hidden = [torch.nn.Parameter(torch.ones(3))]
    with pytest.raises(GPNutsError, match="trainable tensor"):
        gpnuts.to_world(model)
