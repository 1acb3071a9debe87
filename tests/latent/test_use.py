"""A latent GP's ensemble in the hands of a user: its life, its inputs and its errors."""

import copy
import io
import pickle

import gpytorch
import onnxruntime
import pytest
import torch
from botorch.acquisition import qKnowledgeGradient, qLogNoisyExpectedImprovement
from botorch.acquisition.objective import GenericMCObjective
from botorch.acquisition.preference import (
    AnalyticExpectedUtilityOfBestOption,
    qExpectedUtilityOfBestOption,
)
from botorch.models import ModelListGP, PairwiseGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.transforms import Normalize, Standardize, Warp
from botorch.models.transforms.input import FilterFeatures
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood, BetaLikelihood, StudentTLikelihood
from gpytorch.models.deep_gps import DeepGP

import gpnuts
from gpnuts import GPNutsError
from gpnuts.plots import plot_predictive
from tests.fit.oracles import SHORT, SHORT_IS_FINE, fit
from tests.fit.test_pipeline import snapshot
from tests.latent.examples import (
    IGNORE_BOTORCH,
    Counts,
    Overdispersed,
    Variational,
    classifier,
    labelled,
    preference_model,
    preferences,
    probit,
)

pytestmark = pytest.mark.filterwarnings(
    "error::gpnuts.GPNutsWarning", SHORT_IS_FINE, *IGNORE_BOTORCH
)

X, Y = labelled()
NEW = torch.rand(3, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(5))
COUNTS = (5 * X[:, 0]).round().long()
BOUNDS = torch.tensor([[0.0, 0.0], [2.0, 3.0]], dtype=torch.float64)


def plain_kernel():
    return ScaleKernel(RBFKernel(ard_num_dims=2))


# How to build each, and the data that it lacks.
KINDS = {
    "classifier": (lambda: classifier(X, Y, input_transform=Normalize(2)), None),
    "counts": (lambda: Variational(X[:4], Overdispersed(), plain_kernel()), (X, COUNTS)),
    "preferences": (lambda: preference_model(input_transform=Normalize(2, bounds=BOUNDS)), None),
    "sparse": (lambda: classifier(*labelled(320), inducing_points=6), None),
    "warped": (
        lambda: SingleTaskVariationalGP(
            X,
            100 + 30 * X[:, :1].sin() + Y,
            likelihood=StudentTLikelihood(),
            input_transform=Warp(2, [0, 1]),
            outcome_transform=Standardize(1),
        ),
        None,
    ),
}
FITTED = {}


def fitted(kind):
    if kind not in FITTED:
        build, data = KINDS[kind]
        FITTED[kind] = fit(build(), data=data, **SHORT)
    return copy.deepcopy(FITTED[kind])


def moments(model, points=NEW):
    normal = model.posterior(points).distribution if hasattr(model, "posterior") else model(points)
    return normal.mean, normal.covariance_matrix


each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
def test_gpytorch_predicts_the_same_from_each_member(kind):
    model = fitted(kind)
    assert model.hyperposterior.diagnostics.backend == "native"
    mean, covariance = moments(model)
    assert mean.shape == (4, 3) and len(mean.unique(dim=0)) > 1
    for k, member in enumerate(gpnuts.member_models(model)):
        assert type(member) is type(KINDS[kind][0]())
        torch.testing.assert_close(moments(member), (mean[k], covariance[k]), rtol=1e-4, atol=1e-4)
    batch = moments(model, torch.stack([NEW.flip(0), NEW]))
    torch.testing.assert_close((batch[0][1], batch[1][1]), (mean, covariance))


@each_kind
def test_a_saved_model_predicts_the_same_and_refits(kind):
    model, file = fitted(kind), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    restored = gpnuts.load_state_dict(KINDS[kind][0](), torch.load(file, weights_only=True))
    torch.testing.assert_close(moments(restored), moments(model))
    assert not restored.hyperposterior.stale
    assert fit(restored, **SHORT).posterior(NEW).mean.isfinite().all()


def test_a_pickled_model_predicts_the_same():
    model = fitted("counts")
    torch.testing.assert_close(moments(pickle.loads(pickle.dumps(model))), moments(model))


@each_kind
def test_unfit_gives_the_model_back(kind):
    model, fresh = gpnuts.unfit(fitted(kind)), KINDS[kind][0]()
    assert [type(x) for x in model.modules()] == [type(x) for x in fresh.modules()]
    assert (
        vars(model).keys() - {"_original_train_inputs", "_has_transformed_inputs"}
        <= vars(fresh).keys()
    )
    for (name, ours), theirs in zip(model.named_parameters(), fresh.parameters(), strict=True):
        assert torch.equal(ours, theirs) or (kind == "sparse" and "inducing" in name)
    assert moments(model.eval())[0].shape == (3,)


@each_kind
def test_a_model_moves_to_float32(kind):
    model = fitted(kind)
    expected = [x.float() for x in moments(model)]
    torch.testing.assert_close(
        [*moments(model.float(), NEW.float())], expected, atol=1e-3, rtol=1e-3
    )


@pytest.mark.cuda
@each_kind
def test_a_model_on_a_gpu_stays_there(kind):
    build, data = KINDS[kind]
    expected = moments(fitted(kind))
    moved = moments(fitted(kind).cuda(), NEW.cuda())
    torch.testing.assert_close([x.cpu() for x in moved], [*expected], atol=1e-4, rtol=1e-4)
    model = fit(build().cuda(), data=data, **SHORT)
    assert all(x.is_cuda for x in model.parameters())
    assert model.posterior(NEW.cuda(), observation_noise=True).mixture_mean.is_cuda


def test_a_classifier_predicts_the_probit_of_its_latent_gaussian():
    model = fitted("classifier")
    latent, labels = model.posterior(NEW), model.posterior(NEW, observation_noise=True)
    expected = probit(latent.mean / (1 + latent.variance).sqrt())
    torch.testing.assert_close(labels.mean, expected, rtol=0, atol=1e-6)
    torch.testing.assert_close(
        labels.mixture_variance, expected.mean(0) * (1 - expected.mean(0)), rtol=0, atol=1e-6
    )
    torch.testing.assert_close(
        labels.log_density(torch.ones(3, 1)).exp(), expected, rtol=0, atol=1e-6
    )
    draws = labels.rsample(torch.Size([4000]))
    assert set(draws.unique().tolist()) == {0, 1}
    torch.testing.assert_close(draws.mean(0), expected, rtol=0, atol=0.04)
    pooled = gpnuts.as_single_model(model).posterior(NEW, observation_noise=True)
    torch.testing.assert_close(pooled.mean, labels.mixture_mean)


def test_a_likelihood_of_the_users_own_sees_one_member_at_a_time():
    model = fitted("counts")
    latent, shapes = model.posterior(NEW), model.hyperposterior.members["likelihood.log_shape"]
    factors = (shapes[:, 0] - shapes[:, 1]).exp()[:, None, None]
    expected = factors * (latent.mean + latent.variance / 2).exp()
    actual = model.posterior(NEW, observation_noise=True).mean
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    assert model.likelihood(model(NEW)).total_count[0, :, 0].equal(shapes[:, 0].exp())


def test_a_density_under_an_outcome_transform_is_in_the_users_units():
    grid = 115 + 10 * torch.linspace(-3, 3, 601, dtype=torch.float64).sinh()
    posterior = fitted("warped").posterior(NEW[:1].expand(601, -1), observation_noise=True)
    density = posterior.log_density(grid[:, None]).exp()[..., 0]
    torch.testing.assert_close(
        torch.trapezoid(density, grid), torch.ones(4).double(), rtol=0, atol=0.02
    )


def test_new_rows_count_as_if_the_model_had_held_them():
    model = fit(classifier(X[:12], Y[:12], inducing_points=3), **SHORT)
    updated = model.condition_on_observations(X[12:], Y[12:].bool())
    whole = gpnuts.load_state_dict(classifier(X, Y, inducing_points=3), model.state_dict())
    torch.testing.assert_close(moments(updated), moments(whole))
    assert updated.hyperposterior.stale and not model.hyperposterior.stale
    model.set_train_data(X, Y)
    torch.testing.assert_close(moments(model), moments(whole))
    with pytest.raises(GPNutsError, match="outside the support"):
        model.condition_on_observations(X[:1], Y[:1] + 2)


def test_a_new_comparison_moves_the_utility():
    model = fitted("preferences")
    updated = model.condition_on_observations(NEW[:2], torch.tensor([[1, 0]] * 3))
    before, after = (x.posterior(NEW[:2]).mean.diff(dim=-2) for x in (model, updated))
    assert (after > before).all() and len(updated.datapoints) == len(model.datapoints) + 2
    assert not fit(updated, **SHORT).hyperposterior.stale


def test_a_warm_start_with_more_rows_is_short():
    rows, labels = labelled(34)
    cold = fit(classifier(rows[:32], labels[:32]))
    warm = fit(classifier(rows, labels), warm_start=cold)
    spent = [x.hyperposterior.diagnostics.num_warmup_gradients for x in (cold, warm)]
    assert spent[1] < spent[0] / 3


def test_a_classifier_is_a_constraint_in_a_list():
    value = X.sum(-1, keepdim=True)
    model = fit(ModelListGP(SingleTaskGP(X, value), classifier(X, Y)), **SHORT)
    both = model.posterior(NEW, observation_noise=True).mixture_mean
    assert both[:, 1:].equal(model.models[1].posterior(NEW, observation_noise=True).mixture_mean)

    def acquisition(model):
        return qLogNoisyExpectedImprovement(
            model,
            X[:4],
            SobolQMCNormalSampler(torch.Size([32]), seed=0),
            GenericMCObjective(lambda Z, X=None: Z[..., 0]),
            constraints=[lambda Z: -Z[..., 1]],
            eta=0.6,
            prune_baseline=False,
        )

    points = NEW[:, None].clone().requires_grad_()
    functions = acquisition(model), gpnuts.compile_acquisition(acquisition(model))
    plain, compiled = ((y := f(points), *torch.autograd.grad(y.sum(), points)) for f in functions)
    torch.testing.assert_close(compiled, plain, rtol=1e-6, atol=1e-8)
    assert plain[1].abs().min() > 0
    with pytest.raises(GPNutsError, match="needs fantasies"):
        qKnowledgeGradient(model.models[1])


def test_eubo_is_the_mean_over_the_members():
    model, pairs = fitted("preferences"), torch.stack([NEW[:2], NEW[1:]])
    each = [AnalyticExpectedUtilityOfBestOption(x)(pairs) for x in gpnuts.member_models(model)]
    function = AnalyticExpectedUtilityOfBestOption(model)
    torch.testing.assert_close(function(pairs), torch.stack(each).mean(0), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gpnuts.compile_acquisition(function)(pairs), function(pairs))
    sampled = qExpectedUtilityOfBestOption(model, sampler=SobolQMCNormalSampler(torch.Size([4096])))
    torch.testing.assert_close(sampled(pairs), function(pairs), rtol=0, atol=0.01)


def test_data_as_users_bring_them_give_the_same_draws():
    rows = X[:, :1].float()

    def draws(X, Y):
        model = fit(Variational(rows[:3].double(), BernoulliLikelihood()), data=(X, Y), **SHORT)
        return model.hyperposterior.draws

    expected = draws(rows.double(), Y)
    for data in (rows[:, 0], Y[:, 0].bool()), (rows.numpy(), Y.long().numpy()):
        torch.testing.assert_close(draws(*data), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("error::gpnuts.GPNutsWarning")
@pytest.mark.parametrize("case", ["one class", "separable", "one row", "contradictory"])
def test_degenerate_data_just_work(case):
    ends = torch.tensor([[0.05, 0.5], [0.95, 0.5]], dtype=torch.float64)
    if case == "contradictory":
        model = fit(PairwiseGP(ends, torch.tensor([[0, 1], [1, 0]] * 3)))
        assert model.posterior(ends).mixture_mean.diff(dim=0).abs() < 1e-3
        return
    rows = X[:1] if case == "one row" else X
    labels = rows[:, :1] > (0.5 if case == "separable" else -1)
    model = classifier(rows, labels.double(), covar_module=plain_kernel(), inducing_points=X[:2])
    low, high = fit(model).posterior(ends, observation_noise=True).mixture_mean
    assert high > (0.6 if case == "one row" else 0.85)
    assert low < 0.15 if case == "separable" else low > 0.6


class Deep(DeepGP):
    pass


class Calling(Variational):
    def __call__(self, x):
        return super().__call__(2 * x)


class Coupled(Counts):
    def forward(self, values):
        return super().forward(values.cumsum(-1))


def with_comparisons(*pairs):
    model = preference_model()
    model.unconsolidated_comparisons = torch.tensor(pairs)
    return model


def plain(likelihood):
    return Variational(X[:3], likelihood)


BAD = {
    "support of BernoulliLikelihood, such as -1": lambda: (classifier(X, 2 * Y - 1), None),
    "support of Counts, such as 0.5": lambda: (plain(Counts()), (X, Y / 2)),
    "support of BetaLikelihood": lambda: (plain(BetaLikelihood()), (X, Y)),
    "targets hold NaN": lambda: (plain(Counts()), (X, Y / Y)),
    r"\[2, 2\], compares a point with itself": lambda: (
        PairwiseGP(preferences()[0], torch.tensor([[0, 1], [2, 2]])),
        None,
    ),
    r"\[0, 10\], names a missing point": lambda: (with_comparisons([0, 1], [0, 10]), None),
    r"holds no training data. Pass data=": lambda: (plain(Counts()), None),
    "SingleTaskVariationalGP holds no training data": lambda: (classifier(X, None), None),
    "PairwiseGP holds no training data": lambda: (PairwiseGP(None, None), None),
    "has no likelihood": lambda: (plain(None), (X, Y)),
    "data must be a pair": lambda: (plain(Counts()), X),
    r"shapes \[16, 2\] and \[15, 1\]": lambda: (plain(Counts()), (X, Y[1:])),
    "inducing points of Variational have 2": lambda: (KINDS["counts"][0](), (X[:, :1], Y)),
    "data is for one variational GP": lambda: (SingleTaskGP(X, Y), (X, Y)),
    "Deep is a deep GP": lambda: (Deep(), (X, Y)),
    "several latent functions": lambda: (SingleTaskVariationalGP(X, X, num_outputs=2), None),
    "SoftmaxLikelihood": lambda: (plain(gpytorch.likelihoods.SoftmaxLikelihood(2, 2)), (X, Y)),
    "Calling overrides __call__": lambda: (Calling(X[:3], Counts()), (X, Y)),
    "its own latent value alone": lambda: (plain(Coupled()), (X, Y)),
    "FilterFeatures cannot be undone": lambda: (
        classifier(X, Y, input_transform=FilterFeatures(torch.tensor([1]))),
        None,
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_model_is_refused_and_left_as_it_was(message):
    model, data = BAD[message]()
    before = snapshot(model)
    with pytest.raises(GPNutsError, match=message):
        fit(model, data=data)
    assert snapshot(model) == before


def test_the_variational_approximation_of_a_fitted_model_refuses_to_predict():
    with pytest.raises(GPNutsError, match="gpnuts.unfit"):
        fitted("classifier").model(NEW)


@each_kind
@pytest.mark.parametrize("noisy", [False, True])
def test_an_exported_file_predicts_the_same(kind, noisy, tmp_path):
    model = fitted(kind)
    gpnuts.export_predictor(model, path := tmp_path / "model.onnx", observation_noise=noisy)
    actual = onnxruntime.InferenceSession(path).run(["mean", "variance"], {"X": NEW.numpy()})
    posterior = model.posterior(NEW, observation_noise=noisy)
    expected = [posterior.mixture_mean, posterior.mixture_variance]
    torch.testing.assert_close([*map(torch.tensor, actual)], expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("kind", ["classifier", "counts"])
def test_a_missing_outcome_scores_nan_and_an_impossible_one_minus_infinity(kind):
    scores = gpnuts.log_predictive_density(fitted(kind), NEW, [0.5, -1, torch.nan])
    assert scores[:2].isneginf().all() and scores[2].isnan()


def test_checks_that_need_gaussian_noise_refuse():
    with pytest.raises(GPNutsError, match="observes comparisons"):
        gpnuts.log_predictive_density(fitted("preferences"), NEW, [0.0, 1.0, 0.0])
    hyperposterior = fitted("classifier").hyperposterior
    assert "log_likelihood" not in hyperposterior.to_inference_data()
    with pytest.raises(GPNutsError, match="only for an exact GP"):
        hyperposterior.to_inference_data(log_likelihood=True)


def test_components_add_up_to_the_latent_function():
    covariance = plain_kernel() + gpytorch.kernels.LinearKernel()
    model = classifier(10 * X, Y, covar_module=covariance, input_transform=Normalize(2))
    parts = gpnuts.predict_components(fit(model, **SHORT), 10 * NEW)
    assert len(parts) == 3
    torch.testing.assert_close(sum(x.mean for x in parts.values()), model.posterior(10 * NEW).mean)


def test_plots_show_labels_with_their_probability_and_no_comparisons():
    model = fit(classifier(X[:, :1], Y), **SHORT)
    lines = {x.get_label(): x for x in plot_predictive(model, observation_noise=True).axes[0].lines}
    grid, mean = map(torch.tensor, lines["mean"].get_data())
    expected = model.posterior(grid[:, None], observation_noise=True).mixture_mean
    torch.testing.assert_close(mean, expected[:, 0])
    assert lines["data"].get_ydata().tolist() == Y[:, 0].tolist()
    points, pairs = preferences()
    figure = plot_predictive(fit(PairwiseGP(points[:, :1], pairs), **SHORT))
    assert "data" not in [line.get_label() for line in figure.axes[0].lines]
