"""Leave-one-out, predictive groups and held-out densities, against models that are built anew."""

import copy
import gc
import io
import pickle
import weakref

import arviz as az
import cloudpickle
import gpytorch
import numpy as np
import pytest
import torch
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch import kernels
from gpytorch.priors import LogNormalPrior, NormalPrior, SmoothedBoxPrior
from scipy import integrate, stats
from scipy.special import logsumexp
from torch.distributions import MultivariateNormal

import gpnuts
from gpnuts import GPNutsError, GPNutsWarning
from gpnuts.ensemble import convert, observed
from gpnuts.hyperposterior import Hyperposterior
from tests.arviz_versions import IS_VERSION_1, loo_of_each, predictive_plots
from tests.consumers.kinds import KINDS
from tests.ensemble import zoo
from tests.examples import BRIEF, ignore_mixing, sine_data
from tests.fit.oracles import fit


def as_rows(model, values):
    """Return `*batch x n x m` from the layout of an ordinary model's targets."""
    if isinstance(model.likelihood, gpytorch.likelihoods.MultitaskGaussianLikelihood):
        return values
    return (
        values.mT
        if getattr(model, "num_outputs", 1) > 1 and values.dim() > 1
        else values[..., None]
    )


@torch.no_grad()
def joint_less_the_rest(model):
    """Return log p(y) - log p(y without the row) for each row, by GPyTorch's own marginal."""
    model.train()
    inputs = [getattr(model, "transform_inputs", lambda x: x)(x) for x in model.train_inputs]
    marginal = model.likelihood(model.forward(*model.train_inputs), *inputs)
    rank, n = len(marginal.event_shape), marginal.event_shape[0]
    mean, targets = marginal.mean.flatten(-rank), model.train_targets.flatten(-rank)
    row = torch.arange(n).repeat_interleave(mean.shape[-1] // n)

    def log_density(kept):
        kept = kept & ~targets.isnan().reshape(-1, len(row))[0]
        covariance = marginal.covariance_matrix[..., kept, :][..., kept]
        return MultivariateNormal(mean[..., kept], covariance).log_prob(targets[..., kept])

    each = torch.stack([log_density(row >= 0) - log_density(row != i) for i in range(n)], -1)
    return as_rows(model, each).sum(-1) if rank == 1 else each


def log_likelihoods(model):
    return torch.tensor(model.hyperposterior.to_inference_data().log_likelihood["y"].values[0])


def log_stretch(model):
    transform = getattr(model, "outcome_transform", None)
    return transform.stdvs.log().sum(-1) if hasattr(transform, "stdvs") else 0


QUICK = ["warp, outputs", "batch of outputs", "correlated noise", "own noise", "task labels"]
OTHERS = sorted({*zoo.MODELS} - {*QUICK, "log", "batch, log", "sparse", "outliers"})


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)]
)
def test_each_row_given_the_others_is_the_joint_density_less_that_of_the_rest(name):
    model, copies = zoo.fitted(name)
    expected = torch.stack([joint_less_the_rest(copy) for copy in copies]) - log_stretch(model)
    torch.testing.assert_close(log_likelihoods(model), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("name", ["log", "sparse"])
def test_it_is_the_held_out_density_of_a_model_without_the_row(name, monkeypatch):
    monkeypatch.setattr(observed, "_MAX_ELEMENTS", 1)
    model, (X, Y) = zoo.fitted(name)[0], zoo.data()
    actual, targets = log_likelihoods(model), model.train_targets[0]
    np.testing.assert_allclose(model.hyperposterior.to_inference_data().observed_data["y"], Y[:, 0])
    for row in 0, 5:
        rest = torch.arange(len(X)) != row
        model.set_train_data(X[rest], targets[rest], strict=False)
        expected = gpnuts.log_predictive_density(model, X[[row]], Y[[row]])
        assert logsumexp(actual[:, row], b=1 / 4) == pytest.approx(expected.item(), abs=1e-8)


def test_missing_outcomes_are_left_out():
    def build():
        model = zoo.plain_multitask(rank=1)
        model.train_targets[[2, 4, 4], [0, 0, 1]] = torch.nan
        return model

    model, copies = zoo.fitted(build)
    data = model.hyperposterior.to_inference_data(posterior_predictive=True)
    rows = data.log_likelihood["row"].values.tolist()
    assert rows == [0, 1, 2, 3, 5, 6, 7, 8]
    expected = torch.stack([joint_less_the_rest(copy)[rows] for copy in copies])
    torch.testing.assert_close(log_likelihoods(model), expected, rtol=1e-8, atol=1e-8)
    is_missing = data.posterior_predictive["y"].isnull()
    assert (is_missing == data.observed_data["y"].isnull()).all()


def test_a_low_rank_model_gives_what_its_dense_covariance_does(monkeypatch):
    def build():
        X, Y = zoo.data(n=130)
        Y[3] = torch.nan
        return zoo.PlainGP(X, Y[:, 0], kernels.ScaleKernel(kernels.RFFKernel(5, zoo.D))).double()

    model, copies = zoo.fitted(build, size=2)
    monkeypatch.setattr(observed, "DenseTargets", None)
    expected = torch.stack([joint_less_the_rest(copy) for copy in copies])
    torch.testing.assert_close(log_likelihoods(model), expected[:, torch.arange(130) != 3])


@ignore_mixing
def test_botorchs_own_class_gives_what_its_members_do():
    model, copies = KINDS["BoTorch's class"]()
    data = model.hyperposterior.to_inference_data(prior=True, seed=0)
    draws = model.hyperposterior.draws["mean_module.constant"].flatten()
    places = [draws.tolist().index(copy.mean_module.constant.item()) for copy in copies]
    actual = data.log_likelihood["y"].values.reshape(len(draws), -1)[places]
    np.testing.assert_allclose(actual, torch.stack([*map(joint_less_the_rest, copies)]), atol=1e-6)
    assert np.isfinite(data.prior_predictive["y"]).all()
    loaded = pickle.loads(cloudpickle.dumps(model))
    np.testing.assert_allclose(log_likelihoods(loaded), data.log_likelihood["y"][0])


def in_units(X, Y, kernel=None):
    return SingleTaskGP(X, Y, covar_module=kernel, input_transform=Normalize(1, bounds=BOUNDS))


BOUNDS = torch.tensor([[100.0], [200.0]], dtype=torch.float64)


@pytest.fixture(scope="module")
def waves():
    torch.manual_seed(0)
    X = torch.rand(30, 1, dtype=torch.float64)
    X, Y = 100 + 100 * X, 500 + 40 * (6 * X).sin() + 8 * torch.randn_like(X)
    return X, Y, fit(in_units(X, Y), num_samples=512)


def refitted_scores(X, Y, rows):
    """The scale of the outcomes is fixed, so that only the hyperparameters are learned again."""
    scaled, scores = (Y - Y.mean()) / Y.std(), []
    for row in rows:
        rest = torch.arange(len(X)) != row
        model = SingleTaskGP((X[rest] - 100) / 100, scaled[rest], outcome_transform=None)
        fit(model, num_samples=512, num_members=512)
        score = gpnuts.log_predictive_density(model, (X[[row]] - 100) / 100, scaled[[row]])
        scores.append(score.item() - Y.std().log().item())
    return scores


@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
@pytest.mark.parametrize("step", [10, pytest.param(1, marks=pytest.mark.slow)])
def test_loo_equals_actual_refits(waves, step):
    X, Y, model = waves
    each = loo_of_each(model.hyperposterior.to_inference_data())
    np.testing.assert_allclose(each[::step], refitted_scores(X, Y, range(0, 30, step)), atol=0.1)


def test_compare_prefers_the_right_kernel(waves):
    X, Y, model = waves
    line = fit(in_units(X, Y, kernels.LinearKernel()))
    models = {"line": line, "smooth": model}
    table = az.compare({name: x.hyperposterior.to_inference_data() for name, x in models.items()})
    assert list(table.index) == ["smooth", "line"]
    assert table["weight"]["smooth"] > 0.9


def test_replicates_follow_each_row_given_the_others():
    model = zoo.build("correlated noise")
    raw = {name: x.expand(4000, *x.shape[1:]) for name, x in zoo.made_up_draws(model, 1).items()}
    convert(model, raw, zoo.hyperposterior_of(model, raw))
    member = zoo.single_draw("correlated noise", raw, 0)
    data = model.hyperposterior.to_inference_data(posterior_predictive=True, seed=0)
    drawn, (X, Y) = data.posterior_predictive["y"].values[0, :, 0], zoo.data(m=2)
    member.set_train_data(X[1:], Y[1:], strict=False)
    with torch.no_grad():
        expected = member.likelihood(member(X[:1]))
    root = np.linalg.cholesky(expected.covariance_matrix.detach())
    scores = np.linalg.solve(root, (drawn - expected.mean.numpy()).T)
    np.testing.assert_allclose(scores.mean(1), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(scores), np.eye(2), atol=0.08)


@ignore_mixing
def test_the_prior_predictive_has_the_moments_that_the_priors_give():
    kernel = kernels.ScaleKernel(kernels.RBFKernel(), outputscale_prior=LogNormalPrior(1.0, 0.5))
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_prior=LogNormalPrior(0.0, 0.5))
    X, Y = sine_data(8, 1)
    mean = gpytorch.means.ConstantMean(NormalPrior(5.0, 2.0))
    model = fit(
        SingleTaskGP(X, 100 + 10 * Y, None, likelihood, kernel, mean), **BRIEF | {"num_members": 1}
    )
    data = model.hyperposterior.to_inference_data(prior=True, seed=0)
    names = "mean_module.constant", "covar_module.outputscale", "likelihood.noise_covar.noise"
    level, signal, noise = (data.prior[name].values[0] for name in names)
    scores = ((data.prior_predictive["y"].values[0, :, 3] - 100) / 10 - level) / (
        signal + noise
    ) ** 0.5
    assert stats.kstest(scores, "norm").pvalue > 1e-3
    assert stats.kstest(level, stats.norm(5, 2).cdf).pvalue > 1e-3


@ignore_mixing
def test_a_prior_that_cannot_be_simulated_is_named():
    mean = gpytorch.means.ConstantMean(SmoothedBoxPrior(-1.0, 1.0, 0.5))
    model = fit(SingleTaskGP(*sine_data(8, 1), mean_module=mean), **BRIEF)
    with pytest.warns(GPNutsWarning, match="mean_module.constant"):
        data = model.hyperposterior.to_inference_data(prior=True)
    assert "covar_module.lengthscale" in data.prior
    assert not hasattr(data, "prior_predictive")


def test_arviz_draws_its_predictive_plots_and_finds_the_model_calibrated(waves):
    _, Y, model = waves
    before = torch.get_rng_state()
    data = model.hyperposterior.to_inference_data(posterior_predictive=True, prior=True, seed=0)
    assert torch.equal(before, torch.get_rng_state())
    np.testing.assert_allclose(data.observed_data["y"], Y[:, 0])
    levels = az.loo_pit(data)["y"] if IS_VERSION_1 else az.loo_pit(data, y="y")
    assert stats.kstest(levels, "uniform").pvalue > 0.05
    assert all(axes.lines for axes in predictive_plots(data, "y"))


@pytest.mark.skipif(IS_VERSION_1, reason="ArviZ 1 has other functions")
def test_one_output_of_several_can_be_checked():
    X, Y = zoo.data(m=2)
    model = fit(SingleTaskGP(X, Y))
    data = model.hyperposterior.to_inference_data(posterior_predictive=True, seed=0)
    levels = az.loo_pit(data.sel(output=1), y="y")
    assert levels.shape == (len(X),)
    assert stats.kstest(levels, "uniform").pvalue > 1e-3


def test_the_observations_are_those_of_the_fit_and_stay_in_this_process():
    model, X = zoo.fitted("stock")[0], zoo.data()[0]
    expected, kept = log_likelihoods(model), model.hyperposterior
    torch.save(kept.state(), state := io.BytesIO())
    for saved in pickle.dumps(kept), state.getvalue():
        assert X[0].numpy().tobytes() not in saved
        assert model.train_targets[0, :2].numpy().tobytes() not in saved
    for alone in pickle.loads(pickle.dumps(kept)), Hyperposterior.from_state(kept.state()):
        assert not hasattr(alone.to_inference_data(), "observed_data")
        with pytest.raises(GPNutsError, match="saved without its model"):
            alone.to_inference_data(log_likelihood=True)

    loaded = gpnuts.load_state_dict(zoo.build("stock"), model.state_dict())
    for twin in loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        torch.testing.assert_close(log_likelihoods(twin), expected)
        torch.testing.assert_close(log_likelihoods(gpnuts.select_members(twin, 2)), expected)

    model.set_train_data(X / 2, -model.train_targets)
    assert not hasattr(model.hyperposterior.to_inference_data(), "log_likelihood")
    with pytest.raises(GPNutsError, match="Fit the model again"):
        model.hyperposterior.to_inference_data(posterior_predictive=True)
    reference, model = weakref.ref(model), None
    gc.collect()
    assert reference() is None
    np.testing.assert_allclose(kept.to_inference_data().log_likelihood["y"][0], expected)


@pytest.mark.parametrize("kind", ["two outputs", "list with MAP"])
def test_held_out_densities_are_the_mixtures_of_ordinary_models(kind):
    (model, copies), X, Y = KINDS[kind](), zoo.rand(5, zoo.D, seed=7), 2 + zoo.rand(5, 2)
    with torch.no_grad():
        each = [copy.posterior(X, observation_noise=True) for copy in copies]
        densities = [stats.norm(p.mean, p.variance.sqrt()).logpdf(Y) for p in each]
    actual = gpnuts.log_predictive_density(model, X, Y).detach()
    np.testing.assert_allclose(actual, logsumexp(densities, 0, 1 / len(copies)), rtol=1e-8)


def test_a_density_under_log_has_mass_one_and_the_mixtures_mean():
    model, X = zoo.fitted("log")[0], zoo.rand(1, zoo.D, seed=7)
    grid = torch.linspace(0, 25, 2001, dtype=torch.float64)
    density = gpnuts.log_predictive_density(model, X.expand(len(grid), -1), grid).exp()[:, 0]
    mean = model.posterior(X, observation_noise=True).mixture_mean.item()
    moments = [integrate.simpson(density * grid**k, x=grid) for k in (0, 1)]
    assert moments == pytest.approx([1, mean], rel=1e-6)
    odd = gpnuts.log_predictive_density(model, X.expand(2, -1), [-1.0, np.nan])[:, 0]
    np.testing.assert_equal(odd.numpy(), [-np.inf, np.nan])


def test_held_out_rows_may_come_in_any_form_but_the_right_shape(waves):
    model = waves[2]
    X, Y = torch.tensor([[110.0], [150.0]]), torch.tensor([[520.0], [500.0]])
    expected = gpnuts.log_predictive_density(model, X.double(), Y.double())
    for arguments in (X, Y), (X[:, 0].numpy(), Y[:, 0].numpy()), ([110, 150], [520, 500]):
        assert torch.equal(gpnuts.log_predictive_density(model, *arguments), expected)
    with pytest.raises(GPNutsError, match=r"2 x 1 outcomes.*\[1, 2\]"):
        gpnuts.log_predictive_density(model, X, Y.T)
    with pytest.raises(GPNutsError, match="fit_fully_bayesian"):
        gpnuts.log_predictive_density(ModelListGP(zoo.stock()), X, Y)
