"""The mixture for plain GPyTorch users, awkward data, large problems and the work that is done."""

import gpytorch
import pytest
import torch
from botorch.acquisition import (
    GenericMCObjective,
    LogExpectedImprovement,
    qLogNoisyExpectedImprovement,
)
from botorch.models import ModelListGP, SingleTaskGP
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from gpytorch import kernels, likelihoods
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gpnuts import GPNutsError
from gpnuts.ensemble import convert
from gpnuts.predict import predictor
from tests.ensemble.zoo import (
    D,
    PlainGP,
    assert_members_match,
    assert_predicts_like,
    build,
    data,
    exact_posterior,
    fitted,
    hyperposterior_of,
    plain_multitask,
    points,
    rand,
    stock,
)


class Sizes(TorchDispatchMode):
    """Records the number of elements in every tensor that an operation allocates."""

    def __init__(self):
        super().__init__()
        self.elements = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.elements.append(result.untyped_storage().nbytes() // result.element_size())
        return result


def test_a_plain_float32_model_in_one_dimension_gives_the_mixture():
    x, test = torch.linspace(0, 1, 4), torch.linspace(0, 1, 4) + 0.1
    model, copies = fitted(lambda: PlainGP(x, torch.sin(6 * x)))
    posterior = model.posterior(test, observation_noise=True)
    singles = [copy.likelihood(copy(test)) for copy in copies]
    members = torch.distributions.Normal(
        torch.stack([s.mean for s in singles], -1), torch.stack([s.stddev for s in singles], -1)
    )
    equal = torch.distributions.Categorical(torch.ones(4))
    mixture = torch.distributions.MixtureSameFamily(equal, members)
    levels = torch.tensor([0.05, 0.9])
    assert type(posterior) is GaussianMixturePosterior
    assert_close(posterior.mixture_mean, mixture.mean.unsqueeze(-1))
    assert_close(posterior.mixture_variance, mixture.variance.unsqueeze(-1))
    assert_close(mixture.cdf(posterior.quantile(levels)[..., 0]), levels[:, None].expand(2, 4))
    assert_close(model.likelihood(model(test)).variance, members.variance.T)


def test_the_mixture_under_a_nonlinear_outcome_transform():
    model, _ = fitted("log")
    posterior = model.posterior(points(model, 2))
    samples = posterior.rsample(torch.Size([20000])).flatten(0, 1)
    assert_close(posterior.mixture_mean, samples.mean(0), rtol=0.02, atol=0)
    assert_close(posterior.mixture_variance, samples.var(0), rtol=0.05, atol=0)
    assert_close(posterior.quantile(torch.tensor(0.9)), samples.quantile(0.9, 0), rtol=0.02, atol=0)


def test_float32_with_tiny_noise_duplicates_and_an_offset_predicts_like_float64():
    X, Y = (tensor.float().repeat(2, 1) for tensor in data(30))
    raw = {
        "covar_module.raw_outputscale": torch.tensor([1e3, 1e4]),
        "covar_module.base_kernel.raw_lengthscale": torch.tensor([3.0, 9.0]).view(2, 1, 1),
        "likelihood.noise_covar.raw_noise": torch.full((2, 1), 1e-4),
    }
    posteriors = []
    for dtype in (torch.float32, torch.float64):
        kernel = kernels.ScaleKernel(kernels.RBFKernel())
        inputs, outcomes = X.to(dtype), (Y + 1000).to(dtype)
        model = build(lambda: SingleTaskGP(inputs, outcomes, covar_module=kernel))  # noqa: B023
        convert(model, raw, hyperposterior_of(model, raw))
        posteriors.append(model.posterior(points(model, 5).float().to(dtype)))
    single, double = posteriors
    assert_close(single.mixture_mean.double(), double.mixture_mean, rtol=1e-6, atol=0)
    assert_close(single.mixture_variance.double(), double.mixture_variance, rtol=0.02, atol=0)


@pytest.mark.parametrize("rows", [None, 0, 1])
def test_models_with_no_rows_predict_the_prior_and_can_be_conditioned(rows):
    X, Y = data(3)
    given = (None, None) if rows is None else (X[:rows], Y[:rows, 0])
    model, copies = fitted(lambda: PlainGP(*given).double())
    test = points(model, 4, 2)
    if not rows:
        with gpytorch.settings.prior_mode():
            priors = [exact_posterior(copy, test, observation_noise=True) for copy in copies]
        assert_members_match(model.posterior(test, observation_noise=True), priors)
    for copy in copies:
        copy.set_train_data(X, Y[:, 0], strict=False)
    assert_predicts_like(model.condition_on_observations(X[rows:], Y[rows:]), copies, test)


class TwoInputGP(PlainGP):
    def __init__(self, x, task, y):
        super().__init__((x, task), y)
        self.task_module = kernels.IndexKernel(num_tasks=2)

    def forward(self, x, task):
        return MultivariateNormal(
            self.mean_module(x), self.covar_module(x) * self.task_module(task)
        )


class IndependentTasksGP(PlainGP):
    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


def test_a_forward_of_two_inputs():
    (X, Y), tasks = data(), (torch.arange(9) % 2).unsqueeze(-1)
    model, copies = fitted(lambda: TwoInputGP(X, tasks, Y[:, 0]).double())
    test = points(model, 4), tasks[:4]
    expected = torch.stack([copy(*test).mean for copy in copies])
    assert_close(model.posterior(test).mean, expected.unsqueeze(-1))


@pytest.mark.parametrize("size", [2, 3])
def test_independent_tasks_in_a_batched_kernel(size):
    def make():
        batch = {"batch_shape": torch.Size([2])}
        modules = kernels.RBFKernel(**batch), gpytorch.means.ConstantMean(**batch)
        likelihood = likelihoods.MultitaskGaussianLikelihood(num_tasks=2)
        return IndependentTasksGP(*data(m=2), *modules, likelihood).double()

    model, copies = fitted(make, size)
    X = points(model, 2, 2)
    assert_predicts_like(model, copies, X[0], observation_noise=True)
    one_by_one = [model.posterior(x).distribution.covariance_matrix for x in X]
    assert_close(model.posterior(X).distribution.covariance_matrix, torch.stack(one_by_one))


def test_the_factors_are_reused_by_later_calls_in_any_autograd_mode(monkeypatch):
    model, _ = fitted("warp")
    X = points(model, 3, 1)
    with torch.inference_mode():
        model.posterior(X)
    monkeypatch.setattr(predictor, "psd_safe_cholesky", None)
    for _ in range(2):
        value = LogExpectedImprovement(model, 2.0)(X.requires_grad_()).sum()
        assert torch.autograd.grad(value, X)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(0,), (2, 0)])
def test_no_test_points(shape):
    model, _ = fitted("stock")
    assert model.posterior(points(model, *shape)).mean.shape == (*shape[:-1], 4, shape[-1], 1)


def test_some_outputs_alone():
    model, copies = fitted("outputs, one kernel")
    X = points(model, 2, 3)
    with pytest.raises(GPNutsError, match="output_indices"):
        model.subset_output([1])
    assert_predicts_like(model.subset_output([0, 1, 2, 3]), copies, X)
    model, copies = fitted(lambda: stock(m=3, outcome_transform=None))
    assert_predicts_like(model, copies, X, output_indices=[2, 0])
    model, _ = fitted(plain_multitask)
    assert_close(model.posterior(X, [1]).variance, model.posterior(X).variance[..., [1]])


def test_predictions_are_exact_whatever_gpytorchs_settings():
    model, copies = fitted(lambda: stock(n=60))
    X = points(model, 5)
    references = [copy.posterior(X) for copy in copies]
    settings = gpytorch.settings
    with (
        settings.fast_computations(True, True, True),
        settings.max_cholesky_size(4),
        settings.max_root_decomposition_size(2),
    ):
        posterior = model.posterior(X)
    assert_members_match(posterior, references)


@pytest.mark.parametrize(
    "name", ["stock", "outputs", "batch of outputs", "multitask", "kronecker", "own noise", "log"]
)
def test_chunks_change_no_number(name, monkeypatch):
    monkeypatch.setattr(predictor, "CHUNK", 4)
    model, copies = fitted(name, 2)
    batch = model.batch_shape[:-1]
    for shape in [(5,), (3, *batch, 2), (2, *batch, 5)]:
        assert_predicts_like(model, copies, points(model, *shape), observation_noise=True)


def test_a_deferred_covariance_gives_the_same_samples_and_gradients(monkeypatch):
    model = ModelListGP(fitted("stock")[0], build("stock"))
    X, results = points(model, 2, 1).requires_grad_(), []
    for chunk in (512, 4):
        monkeypatch.setattr(predictor, "CHUNK", chunk)
        for each in (model.models[0], model):
            torch.manual_seed(0)
            objective = GenericMCObjective(lambda Y, X=None: Y.sum(-1))
            function = qLogNoisyExpectedImprovement(
                each, data()[0], objective=objective, prune_baseline=False
            )
            value = function(X)
            results.append([value, *torch.autograd.grad(value.sum(), X)])
    assert_close(results[:2], results[2:])


@pytest.mark.parametrize(
    ("name", "shape"),
    [("stock", (10000,)), ("stock", (10000, 1)), ("outputs", (1500,)), ("own noise", (1500,))],
)
def test_many_points_allocate_nothing_large(name, shape):
    model, copies = fitted(name, 2)
    X = points(model, *shape)
    with Sizes() as sizes:
        posterior = model.posterior(X, observation_noise=True)
        moments = posterior.mixture_mean, posterior.mixture_variance
    assert max(sizes.elements) <= 2 * model.num_outputs * predictor.CHUNK**2
    few = model.posterior(X[-3:], observation_noise=True)
    assert_close([moment[-3:] for moment in moments], [few.mixture_mean, few.mixture_variance])


@pytest.mark.parametrize("count", [258, 1000])
def test_a_list_of_two_ensembles_at_many_points(count):
    model = ModelListGP(fitted("saas", 16)[0], fitted("stock", 16)[0])
    with Sizes() as sizes:
        posterior = model.posterior(points(model, count))
    assert posterior.mean.shape == posterior.variance.shape == (16, count, 2)
    assert max(sizes.elements) <= 2 * 16 * predictor.CHUNK**2


@pytest.mark.parametrize("noisy", [False, True])
def test_acquisition_does_less_work_than_gpytorchs_batched_prediction(noisy):
    """BoTorch's SAAS model is this batched GP with `unsqueeze(-3)` in its `posterior`."""

    class Batched(SingleTaskGP):
        _is_ensemble = True

        def posterior(self, X, **kwargs):
            return GaussianMixturePosterior(super().posterior(X.unsqueeze(-3)).distribution)

    X, Y = data(30)
    model, _ = fitted(lambda: stock(n=30), 16)
    peer = Batched(X.expand(16, -1, -1), Y.expand(16, -1, -1))
    peer.train_inputs = (X,)
    for parameter, members in zip(peer.parameters(), model.parameters(), strict=True):
        parameter.data.copy_(members)
    values, work = [], []
    for each in (model, peer.requires_grad_(False)):
        torch.manual_seed(0)
        function = LogExpectedImprovement(each, 3.0)
        if noisy:
            function = qLogNoisyExpectedImprovement(each, X[:5], prune_baseline=False)
        candidates = rand(40, 1, D, seed=1).requires_grad_()
        function(candidates)
        with Sizes() as sizes:
            values.append(function(candidates))
            values[-1].sum().backward()
        work.append(sum(sizes.elements))
    assert_close(*values)
    assert work[0] < work[1]
