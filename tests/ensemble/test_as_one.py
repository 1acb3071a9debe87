"""An ensemble as one model has the mixture's moments and samples, and no member dimension."""

import math

import pytest
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    qExpectedImprovement,
    qLogNoisyExpectedImprovement,
)
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.get_sampler import get_sampler
from torch.testing import assert_close

from gpnuts import GPNutsError, as_single_model
from gpnuts.predict import pooled, predictor
from tests.consumers.kinds import KINDS, moments, shared
from tests.ensemble.zoo import D, data, exact_posterior, fitted, points, rand
from tests.examples import ignore_mixing

pytestmark = [ignore_mixing, pytest.mark.filterwarnings("ignore::UserWarning:botorch")]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [2048, 2047])
def test_moments_and_samples_are_the_mixtures(kind, count):
    (model, copies), X = shared(kind), rand(2, 3, D)
    posterior, (mean, variance) = as_single_model(model).posterior(X), moments(copies, X)
    assert_close((posterior.mean, posterior.variance), (mean, variance))
    shape = torch.Size([count])
    for samples in get_sampler(posterior, shape)(posterior), posterior.rsample(shape):
        assert samples.shape == (count, *mean.shape)
        assert ((samples.mean(0) - mean).abs() <= 4.5 * (variance / count).sqrt() + 1e-12).all()
        assert_close(samples.var(0), variance, rtol=0.25, atol=1e-12)


@pytest.mark.parametrize("kind", ["stock", "outputs"])
def test_the_distribution_has_the_mixtures_covariance(kind):
    model, X = fitted(kind)[0], rand(3, D)
    posterior = as_single_model(model).posterior(X)
    samples = posterior.rsample(torch.Size([100_000])).flatten(1)
    assert_close(posterior.mvn.covariance_matrix, samples.T.cov(), atol=0.01, rtol=0)
    lower = posterior.quantile(torch.tensor(0.1)).flatten()
    assert_close((samples < lower).double().mean(0), 0.1 + 0 * lower, atol=0.005, rtol=0)


def test_one_budget_of_samples_serves_many_members():
    model, X = fitted("stock", 64)[0], rand(5, 1, D)
    sampler = SobolQMCNormalSampler(torch.Size([4096]), seed=0)
    shared_out = qExpectedImprovement(as_single_model(model), 2.5, sampler)(X)
    assert_close(shared_out, LogExpectedImprovement(model, 2.5)(X).exp(), rtol=0.03, atol=1e-3)


def test_code_that_knows_no_ensembles():
    (model, copies), (X, Y) = fitted("saas", 5), data()
    single, bounds = as_single_model(model), torch.tensor([[0.0] * D, [1.0] * D]).double()
    assert single.posterior(X).mean.argmax() == moments(copies, X)[0].argmax()
    assert single.covar_module.base_kernel.lengthscale.squeeze().shape == (D,)
    assert_close(single.likelihood.noise, model.likelihood.noise.median(0).values)
    assert_close(single.train_targets, copies[0].train_targets)
    assert (single.num_outputs, single.batch_shape) == (1, ())
    assert MaxPosteriorSampling(single, replacement=False)(rand(100, D), 4).shape == (4, D)
    for function in qLogNoisyExpectedImprovement(single, X), PathwiseThompsonSampling(single):
        assert optimize_acqf(function, bounds, 2, 2, 8, options={"maxiter": 3})[0].shape == (2, D)
    after = single.condition_on_observations(X[:1] / 2, Y[:1])
    expected = model.condition_on_observations(X[:1] / 2, Y[:1]).posterior(X).mixture_mean
    assert_close(after.posterior(X).mean, expected)


def test_what_has_no_members_is_refused():
    with pytest.raises(GPNutsError, match="fit_fully_bayesian"):
        as_single_model(SingleTaskGP(*data()))


@pytest.mark.parametrize(
    "kind", ["stock", "log", "outputs", "multitask", "kronecker", "batch", "list"]
)
def test_samples_of_many_points_build_only_the_members_that_are_drawn(kind, monkeypatch):
    monkeypatch.setattr(predictor, "CHUNK", 4)
    monkeypatch.setattr(pooled, "_FEW_POINTS", 4)
    model, copies = fitted("stock" if kind == "list" else kind)
    if kind == "list":
        model, copies = ModelListGP(model, model), [ModelListGP(x, x) for x in copies]
    X, sizes, build = points(model, 10), [], predictor.Predictor._covariance
    spy = lambda self, test: sizes.append(self.members.size) or build(self, test)  # noqa: E731
    monkeypatch.setattr(predictor.Predictor, "_covariance", spy)
    monkeypatch.setattr(torch, "randint", lambda _, shape: 1 + 2 * (torch.arange(*shape) % 2))
    samples = as_single_model(model).posterior(X).rsample(torch.Size([count := 40_000]))
    assert set(sizes) == {1}
    for own, copy in (samples[::2], copies[1]), (samples[1::2], copies[3]):
        theirs = exact_posterior(copy, X).rsample(torch.Size([count // 2])).detach()
        own, theirs = (x.log().flatten(1) if kind == "log" else x.flatten(1) for x in (own, theirs))
        tolerance = 8 / math.sqrt(count // 2) * theirs.std(0).max()
        assert_close(own.mean(0), theirs.mean(0), atol=tolerance, rtol=0)
        assert_close(
            own.T.cov(), theirs.T.cov(), atol=1.5 * tolerance * theirs.std(0).max(), rtol=0
        )
