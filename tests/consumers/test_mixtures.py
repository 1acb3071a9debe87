"""Lists and nonlinear outcome transforms give the moments and quantiles of the mixture."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from botorch.acquisition import PosteriorMean, qSimpleRegret
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.models import ModelList, ModelListGP, SingleTaskGP
from botorch.models.transforms import Bilog, ChainedOutcomeTransform, Log, Power, Standardize
from botorch.sampling import SobolQMCNormalSampler
from scipy import integrate, stats
from torch.testing import assert_close

import gpnuts
from gpnuts import GPNutsError
from tests.consumers.kinds import (
    NORMAL_LISTS,
    OTHER_LISTS,
    WEIGHTS,
    S,
    average,
    candidates,
    deterministic,
    first,
    listed,
    moments,
    ordinary,
    sampler,
    shared,
)
from tests.ensemble.zoo import D, data, fitted, rand, stock
from tests.examples import BRIEF, ignore_mixing

pytestmark = [ignore_mixing, pytest.mark.filterwarnings("ignore:.*not standardized")]

X, LEVELS = 2 * rand(3, D, seed=7), torch.tensor([0.05, 0.5, 0.9], dtype=torch.float64)


def transformed(*transforms, shift=0.0, batch=()):
    def factory():
        inputs, Y = data(batch=batch)
        chain = ChainedOutcomeTransform(**{f"t{i}": build() for i, build in enumerate(transforms)})
        return SingleTaskGP(inputs, Y + shift, outcome_transform=chain)

    return factory


def standardize():
    return Standardize(1)


TRANSFORMED = {
    "Bilog": transformed(Bilog, shift=-2),
    "Bilog, Standardize": transformed(Bilog, standardize, shift=-2),
    "Standardize, Bilog": transformed(standardize, Bilog),
    "square root": transformed(lambda: Power(0.5), shift=-0.9),  # much of the normal is below 0
    "square": transformed(lambda: Power(2.0), standardize, shift=9),  # NaN in the far tail
    "reciprocal": transformed(lambda: Power(-1.0), standardize, shift=30),  # it falls
    "Log, Log": transformed(Log, Log, standardize, shift=9),
}


def samples_of(copies, X, count=2**15, **kwargs):
    draw = SobolQMCNormalSampler(torch.Size([count]), seed=0)
    return torch.cat([draw(copy.posterior(X, **kwargs)) for copy in copies]).detach()


def assert_quantiles(quantiles, samples, tolerance=2e-3):
    below = (samples.unsqueeze(1) <= quantiles).double().mean(0)
    assert_close(below.movedim(0, -1), LEVELS.expand(*below.shape[1:], -1), atol=tolerance, rtol=0)


def integrated(copy, x, power):
    """E[outcome ** power] of an ordinary model at one point, by adaptive quadrature."""
    posterior, transform = copy.posterior(x[None]), copy.outcome_transform
    while hasattr(posterior, "_posterior"):
        posterior = posterior._posterior
    links = [*transform.values()]
    links = links[:-1] if isinstance(links[-1], Standardize) else links  # BoTorch has undone it
    mean, sd = posterior.mean.item(), posterior.variance.sqrt().item()

    def integrand(z):
        value = torch.tensor([[mean + sd * z]], dtype=torch.float64)
        for link in reversed(links):
            value = link.untransform(value)[0]
        return value.item() ** power * stats.norm.pdf(z)

    return integrate.quad(integrand, -9, 11, points=[np.clip(-mean / sd, -8, 8)])[0]


@pytest.mark.parametrize("name", TRANSFORMED)
def test_moments_and_quantiles_under_a_transform(name):
    model, copies = fitted(TRANSFORMED[name], S)
    posterior = model.posterior(X)
    mean, square = (np.mean([integrated(c, X[0], power) for c in copies]) for power in (1, 2))
    assert posterior.mixture_mean[0].item() == pytest.approx(mean, rel=1e-5, abs=1e-5)
    assert posterior.mixture_variance[0].item() == pytest.approx(square - mean**2, rel=1e-4)
    assert_quantiles(posterior.quantile(LEVELS), samples_of(copies, X))
    assert_close(posterior.quantile(LEVELS[0]), posterior.quantile(LEVELS)[0])


def test_a_root_of_negative_values_truncates_the_normal_and_keeps_the_gradient():
    model, copies = fitted(transformed(lambda: Power(2.0), shift=-0.9), S)
    samples = torch.stack([samples_of([each], X) for each in copies], dim=1)
    assert samples.isnan().double().mean() > 0.1
    inputs, step = X.clone().requires_grad_(), 1e-7 * rand(*X.shape)
    posterior = model.posterior(inputs)
    assert_close(posterior.mean, samples.nanmean(0), rtol=0.03, atol=0)
    (gradient,) = torch.autograd.grad(posterior.mixture_variance.sum(), inputs)
    up, down = (model.posterior(X + s).mixture_variance.sum() for s in (step, -step))
    assert_close((gradient * step).sum(), (up - down) / 2, rtol=1e-4, atol=0)


def test_a_batch_of_data_sets_and_float32_under_bilog():
    model, copies = fitted(transformed(Bilog, shift=-2, batch=(S,)), S)
    samples, posterior = samples_of(copies, X), model.posterior(X)
    assert_close(posterior.mixture_mean, samples.mean(0), atol=0.01, rtol=0)
    assert_quantiles(posterior.quantile(LEVELS), samples)
    single = model.float().posterior(X.float())
    assert_close(single.mixture_variance, posterior.mixture_variance.float(), rtol=1e-4, atol=0)


LISTS = (NORMAL_LISTS | OTHER_LISTS) | {
    "Bilog with Log": lambda: listed(
        ModelListGP, fitted(TRANSFORMED["Bilog"], S), fitted("log", S)
    ),
    "MAP Bilog": lambda: listed(ModelListGP, ordinary(TRANSFORMED["Bilog"]), first()),
    "two outputs with MAP": lambda: listed(ModelListGP, shared("two outputs"), ordinary("stock")),
    "two outputs with Log": lambda: listed(ModelListGP, shared("two outputs"), fitted("log", S)),
    "nested": lambda: listed(ModelList, OTHER_LISTS["Log with MAP"](), first()),
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_gives_the_mixture(kind):
    model, copies = LISTS[kind]()
    inputs = torch.stack([X, X / 2])
    posterior = model.posterior(inputs)
    samples = torch.cat([c.posterior(inputs).rsample(torch.Size([2**16])) for c in copies]).detach()
    error = 5 * samples.std(0) / len(samples) ** 0.5 + 1e-9
    assert ((posterior.mixture_mean - samples.mean(0)).abs() < error).all()
    assert_close(posterior.mixture_variance, samples.var(0), rtol=0.15, atol=1e-12)
    quantiles, varies = posterior.quantile(LEVELS), samples.std(0)[0, 0] > 1e-9
    assert_quantiles(quantiles[..., varies], samples[..., varies], 0.01)
    assert_close(quantiles[..., ~varies], samples[:3, ..., ~varies])
    shape = (2, S, 3, model.num_outputs)
    assert posterior.mean.shape == posterior.rsample()[0].shape == shape
    assert posterior._extended_shape() == shape and model.batch_shape == (S,)


@pytest.mark.parametrize("kind", NORMAL_LISTS | OTHER_LISTS)
def test_quantiles_of_a_scalarised_list(kind):
    model, copies = shared(kind)
    inputs = X if kind in NORMAL_LISTS else X[:S, None]  # BoTorch takes the others one at a time
    transform = ScalarizedPosteriorTransform(WEIGHTS, offset=1.0)
    posterior = model.posterior(inputs, posterior_transform=transform)
    singles = [copy.posterior(inputs, posterior_transform=transform) for copy in copies]
    quantiles = posterior.quantile(LEVELS)
    below = average(torch.special.ndtr((quantiles - p.mean) / p.variance.sqrt()) for p in singles)
    assert_close(below.movedim(0, -1), LEVELS.expand(*below.shape[1:], -1), atol=2e-6, rtol=0)
    assert_close(posterior.mixture_mean, average(p.mean for p in singles))


@pytest.mark.parametrize("kind", ["list with MAP", "Log with MAP", "list with deterministic"])
def test_some_outputs_and_given_noise(kind):
    model, copies = shared(kind)
    mean, variance = moments(copies, X)
    assert_close(model.posterior(X, [1]).mixture_variance, variance[:, 1:])
    alone = model.posterior(X, [0])
    assert_close(alone.mean, mean[:, :1])
    assert not hasattr(alone, "mixture_mean")
    if "MAP" in kind:
        noise = rand(S, 3, 2)
        noisy = [c.posterior(X.expand(S, -1, -1), None, noise).variance for c in copies]
        actual = model.posterior(X.expand(S, -1, -1), None, noise).variance
        assert_close(actual, torch.stack(noisy, dim=-3))


def test_the_variance_of_a_list_survives_a_large_mean():
    model, copies = listed(ModelListGP, fitted(transformed(standardize, shift=1e9), S), first())
    assert_close(model.posterior(X).mixture_variance, moments(copies, X)[1], rtol=1e-5, atol=0)


def test_ensembles_of_different_sizes_name_the_fix():
    model = ModelListGP(first()[0], fitted("stock", S + 1)[0])
    with pytest.raises(GPNutsError, match=rf"select_members\(model, {S}\)"):
        model.posterior(X)
    assert gpnuts.select_members(model, S).posterior(X).mean.shape == (S, 3, 2)


@pytest.mark.parametrize("kind", ["list with MAP", "list with Log", "Log with MAP"])
def test_fantasies_of_a_list(kind):
    model, copies = shared(kind)

    def variance_and_mean(model):
        draw = SobolQMCNormalSampler(torch.Size([S]), seed=0)
        posterior = model.fantasize(candidates(S, S), draw).posterior(X)
        return torch.stack([posterior.variance, posterior.mean])

    assert_close(variance_and_mean(model), torch.stack([*map(variance_and_mean, copies)], dim=-3))


def test_a_list_with_a_map_model_takes_the_same_new_rows_for_all_members():
    model, copies = listed(ModelListGP, ordinary("stock"), fitted("stock", S))
    model.posterior(X), moments(copies, X)  # GPyTorch conditions only after a prediction
    rows, Y = [X / 2] * 2, 2 + rand(3, 2)
    expected = moments([each.condition_on_observations(rows, Y) for each in copies], X)
    posterior = model.condition_on_observations(rows, Y).posterior(X)
    assert_close((posterior.mixture_mean, posterior.mixture_variance), expected)
    with pytest.raises(GPNutsError, match="fantasize"):
        model.condition_on_observations(rows, Y.expand(S, -1, -1))


def unfitted():
    return ModelListGP(stock(outcome_transform=Log()), stock())


@pytest.mark.parametrize("how", ["as a whole", "built afterwards"])
def test_a_fitted_list_is_copied_saved_and_unfitted(how):
    model = unfitted()
    if how == "as a whole":
        gpnuts.fit_fully_bayesian(model, **BRIEF)
    else:
        model = ModelListGP(*(gpnuts.fit_fully_bayesian(m, **BRIEF) for m in model.models))
    expected = moments(gpnuts.member_models(model), X)
    loaded = gpnuts.load_state_dict(unfitted(), model.state_dict())
    reloaded = gpnuts.select_members(copy.deepcopy(model), 2)
    reloaded.load_state_dict(model.state_dict())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded, reloaded):
        posterior = each.posterior(X)
        assert_close((posterior.mixture_mean, posterior.mixture_variance), expected)
    assert type(gpnuts.member_models(model)[0]) is ModelListGP
    assert type(gpnuts.unfit(model)) is ModelListGP
    assert_close(model.posterior(X).mean, unfitted().posterior(X).mean)


def test_a_list_whose_models_were_fitted_and_unfitted_one_by_one():
    model = unfitted()
    gpnuts.fit_fully_bayesian(model.models[0], **BRIEF)

    def value(model):
        return qSimpleRegret(model, sampler(model), LinearMCObjective(WEIGHTS))(X)

    assert_close(value(model), average(map(value, gpnuts.member_models(model))))
    gpnuts.unfit(model.models[0])
    assert_close(value(model), value(unfitted()))


def test_a_subclass_of_a_list_keeps_its_own_posterior():
    class Shifted(ModelListGP):
        def posterior(self, X):
            return super().posterior(X + 1)

    model, copies = listed(Shifted, first(), fitted("log", S))
    assert_close(model.posterior(X).mixture_variance, moments(copies, X)[1])


def test_an_analytic_function_of_a_list_with_a_deterministic_model():
    model, copies = listed(ModelList, first(), deterministic())

    def value(model):
        return PosteriorMean(model, ScalarizedPosteriorTransform(WEIGHTS))(X[:S, None])

    assert_close(value(model), average(map(value, copies)))


def test_a_process_that_only_unpickles_a_model_is_protected_too(tmp_path):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(fitted("log", S)[0]))
    script = """
import pickle, botorch
model = pickle.load(open("model.pkl", "rb"))
print(botorch.models.ModelListGP(model, model).posterior(model.train_inputs[0]).mixture_mean.shape)
botorch.acquisition.qKnowledgeGradient(model)
"""
    path = f"import sys; sys.path[:] = {sys.path!r}"
    command = [sys.executable, "-c", path + script]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert "[9, 2]" in run.stdout and "gpnuts.acquisition.qKnowledgeGradient" in run.stderr
