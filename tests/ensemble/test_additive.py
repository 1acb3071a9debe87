"""The terms of a sum of kernels, against the textbook formula for each member."""

import numpy as np
import pytest
import torch
from botorch.models import ModelListGP
from botorch.models.transforms import Log, Normalize
from botorch.models.transforms.outcome import Bilog, ChainedOutcomeTransform
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import LinearKernel, PeriodicKernel, RBFKernel, RFFKernel, ScaleKernel
from scipy import stats

from gpnuts import GPNutsError, predict_components
from gpnuts.plots import plot_components
from tests.ensemble import zoo
from tests.test_plots import drawn

X = zoo.rand(5, zoo.D, seed=7)


def trend_and_season():
    return ScaleKernel(RBFKernel()) + ScaleKernel(RBFKernel() * PeriodicKernel(active_dims=[0]))


class AddsInForward(zoo.PlainGP):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.line = LinearKernel()

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x) + self.line(x))


class MultipliesInForward(AddsInForward):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x) * self.line(x))


def one_kernel_twice():
    kernel = RBFKernel()
    return zoo.stock(covar_module=kernel + kernel * LinearKernel())


def many_rows_of_low_rank():
    inputs, Y = zoo.data(n=130)
    return zoo.PlainGP(inputs, Y[:, 0], RFFKernel(3, zoo.D) + RFFKernel(4, zoo.D)).double()


SUMS = {
    "in units": lambda: zoo.stock(covar_module=trend_and_season(), input_transform=Normalize(3)),
    "log": lambda: zoo.stock(covar_module=trend_and_season(), outcome_transform=Log()),
    "two transforms": lambda: zoo.stock(
        covar_module=trend_and_season(),
        outcome_transform=ChainedOutcomeTransform(first=Log(), second=Bilog()),
    ),
    "in forward": lambda: zoo.plain(AddsInForward),
    "one kernel twice": one_kernel_twice,
    "low rank": many_rows_of_low_rank,
}


@torch.no_grad()
def textbook(member, paths, points):
    """Return each term's posterior mean and covariance, with any standardising undone."""
    (rows,), n = member.train_inputs, len(member.train_targets)
    joint = torch.cat([rows, getattr(member, "transform_inputs", lambda x: x)(points)])
    terms = [member.get_submodule(path)(joint).to_dense() for path in paths]
    inverse = (sum(terms)[:n, :n] + member.likelihood.noise * torch.eye(n)).inverse()
    weights = inverse @ (member.train_targets - member.mean_module(rows))
    scale = getattr(getattr(member, "outcome_transform", None), "stdvs", torch.ones(1)).item()
    return [
        (scale * k[n:, :n] @ weights, scale**2 * (k[n:, n:] - k[n:, :n] @ inverse @ k[:n, n:]))
        for k in terms
    ]


@pytest.mark.parametrize("name", SUMS)
def test_each_term_is_the_textbooks(name):
    model, copies = zoo.fitted(SUMS[name], size=3)
    before = model.posterior(X).mean
    (_, *paths), (_, *terms) = zip(*predict_components(model, X).items(), strict=True)
    assert len(paths) == 2
    for k, member in enumerate(copies):
        actual = [(x.mean[k, :, 0], x.distribution.covariance_matrix[k]) for x in terms]
        torch.testing.assert_close(actual, textbook(member, paths, X), rtol=1e-8, atol=1e-8)
    assert torch.equal(model.posterior(X).mean, before)


@pytest.mark.parametrize(
    ("factory", "count"),
    [
        ("mixed", 3),
        (lambda: zoo.stock(m=2, batch=(4,), covar_module=ScaleKernel(trend_and_season())), 2),
        (lambda: zoo.multitask(covar_module=trend_and_season()), 2),
    ],
)
def test_the_means_add_up_to_the_models(factory, count):
    model = zoo.fitted(factory)[0]
    points = zoo.points(model, 5)
    components = predict_components(model, points)
    assert len(components) == 1 + count
    total = sum(x.mixture_mean for x in components.values())
    torch.testing.assert_close(total, model.posterior(points).mixture_mean, rtol=1e-9, atol=1e-9)


def test_what_is_no_sum_is_refused():
    for model, words in [
        (zoo.fitted("stock")[0], "no sum"),
        (
            zoo.fitted(lambda: zoo.plain(MultipliesInForward))[0],
            "not the sum of covar_module, line",
        ),
        (ModelListGP(zoo.fitted("tied")[0]), "one of its `models`"),
        (zoo.tied(), "fit_fully_bayesian"),
    ]:
        with pytest.raises(GPNutsError, match=words):
            predict_components(model, X)


def test_the_plot_shows_each_terms_mixture():
    model, copies = zoo.fitted(SUMS["in units"], size=3)
    trend, season = plot_components(model, at=X[0], limits=(X[0, 0].item(), 2.0)).axes
    assert season.get_title("left") == "RBF × Periodic[0]  (covar_module.kernels.1)"
    total = drawn(trend, "mean")[0, 1] + drawn(season, "mean")[0, 1]
    assert total == pytest.approx(model.posterior(X[:1]).mixture_mean.item())
    paths = [f"covar_module.kernels.{k}" for k in (0, 1)]
    means, variances = np.array(
        [[x.item() for x in textbook(m, paths, X[:1])[1]] for m in copies]
    ).T
    band = drawn(season, "90%")
    ends = band[band[:, 0] == band[:, 0].min(), 1]
    levels = [stats.norm(means, variances**0.5).cdf(x).mean() for x in (ends.min(), ends.max())]
    assert levels == pytest.approx([0.05, 0.95], abs=1e-4)
