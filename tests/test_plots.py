import sys

import gpytorch
import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log, Normalize
from gpytorch.constraints import Interval
from gpytorch.priors import LogNormalPrior, NormalPrior, SmoothedBoxPrior
from scipy import stats

import gpnuts
from gpnuts import GPNutsError
from gpnuts.plots import plot_hyperposterior, plot_predictive, plot_relevance
from tests.examples import BRIEF, LENGTHSCALE, MEAN, ignore_mixing, sine_data


def drawn(axes, label):
    (artist,) = (item for item in axes.get_children() if item.get_label() == label)
    return artist.get_xydata() if hasattr(artist, "get_xydata") else artist.get_paths()[0].vertices


def test_posterior_is_drawn_over_its_prior(hyperposterior):
    figure = hyperposterior.plot()
    figure.canvas.draw()
    assert len(figure.axes) == 4 + 1 + 1
    first = figure.axes[0]
    assert first.get_title().endswith("lengthscale[42]") and first.get_xscale() == "log"
    peaks = [max(drawn(first, label), key=lambda xy: xy[1])[0] for label in ("posterior", "prior")]
    np.testing.assert_allclose(np.log(peaks), np.log([0.1, 1.0]), atol=1)
    assert plot_hyperposterior(hyperposterior, [MEAN]).axes[0].get_xscale() == "linear"


@ignore_mixing
def test_each_kernel_of_a_sum_is_named_and_a_sharp_period_fills_its_panel():
    k = gpytorch.kernels
    kernel = k.ScaleKernel(k.RBFKernel()) + k.ScaleKernel(k.RBFKernel() * k.PeriodicKernel())
    model = SingleTaskGP(*sine_data(8, 1), covar_module=kernel)
    hyperposterior = gpnuts.fit_fully_bayesian(model, **BRIEF).hyperposterior
    period = "covar_module.kernels.1.base_kernel.kernels.1.period_length"
    sharp = hyperposterior.draws[period] = 1 + 1e-4 * torch.randn_like(hyperposterior.draws[period])
    assert f"{period}  [Periodic]  ~" in hyperposterior.summary()
    figure = hyperposterior.plot()
    figure.canvas.draw()
    panels = {axes.get_title(): axes for axes in figure.axes}
    assert "kernel 1: scale of RBF, Periodic\noutputscale" in panels
    low, high = panels["kernel 1.1: Periodic\nperiod_length"].get_xlim()
    assert low < sharp.min() < sharp.max() < high < low + 2 * (sharp.max() - sharp.min())
    boxes = [axes.title.get_window_extent() for axes in figure.axes]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_relevance_ranks_the_inputs(hyperposterior):
    (axes,) = plot_relevance(hyperposterior, labels=[f"c{i}" for i in range(100)]).axes
    assert [label.get_text() for label in axes.get_yticklabels()][-2:] == ["c7", "c42"]
    assert drawn(axes, "median")[-2:, 0] == pytest.approx([1, 10], rel=0.1)


@ignore_mixing
def test_predictive_band_is_the_mixtures_in_the_users_units():
    X, Y = sine_data(8, 1)
    X, Y = 100 + 100 * X, torch.cat([Y, 50 - 10 * Y], -1)
    model = gpnuts.fit_fully_bayesian(SingleTaskGP(X, Y, input_transform=Normalize(1)), **BRIEF)
    (axes,) = plot_predictive(model, output=1, observation_noise=True).axes
    np.testing.assert_allclose(drawn(axes, "data"), torch.stack([X[:, 0], Y[:, 1]], -1))
    band = drawn(axes, "90%")
    at_left = band[band[:, 0] == band[:, 0].min(), 1]
    with torch.no_grad():
        posterior = model.posterior(X.min().view(1, 1), observation_noise=True)
    members = stats.norm(posterior.mean[:, 0, 1], posterior.variance[:, 0, 1].sqrt())
    levels = [members.cdf(end).mean() for end in (at_left.min(), at_left.max())]
    assert levels == pytest.approx([0.05, 0.95], abs=0.01)


@ignore_mixing
def test_predictive_of_a_log_outcome_stays_positive():
    X, Y = sine_data(8, 3)
    model = gpnuts.fit_fully_bayesian(SingleTaskGP(X, Y.exp(), outcome_transform=Log()), **BRIEF)
    band = drawn(plot_predictive(model, 2, at=X[0], limits=(-3, 3)).axes[0], "90%")
    assert band[:, 1].min() > 0 and band[:, 0].min() == -3
    for options, words in [({"dim": 3}, "dim=3"), ({"output": 1}, "output=1"), ({"at": X}, "at")]:
        with pytest.raises(GPNutsError, match=words):
            plot_predictive(model, **options)


@ignore_mixing
def test_predictive_along_a_constant_input_has_a_range():
    X, Y = sine_data(8, 2)
    X[:, 1] = 0.25
    model = gpnuts.fit_fully_bayesian(SingleTaskGP(X, Y), **BRIEF)
    band = drawn(plot_predictive(model, 1).axes[0], "90%")
    assert band[:, 0].min() < 0.25 < band[:, 0].max()


@ignore_mixing
def test_plotted_priors_are_truncated_and_pulled_back_to_the_parameter():
    kernel = gpytorch.kernels.RBFKernel(
        ard_num_dims=2,
        lengthscale_prior=NormalPrior(torch.tensor([0.0, 1.0]), 1.0),
        lengthscale_constraint=Interval(0.5, 2.0),
    )
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    likelihood.register_prior("deviation", LogNormalPrior(-1.0, 0.5), lambda m: m.noise.sqrt())
    mean = gpytorch.means.ConstantMean(SmoothedBoxPrior(-1.0, 1.0, 0.5))
    model = SingleTaskGP(*sine_data(8, 2), None, likelihood, kernel, mean)
    generator = torch.get_rng_state()
    priors = gpnuts.fit_fully_bayesian(model, seed=0, **BRIEF).hyperposterior.priors
    assert torch.equal(generator, torch.get_rng_state())
    for samples, expected in [
        (priors[LENGTHSCALE].samples[:, 0, 0], stats.truncnorm(0.5, 2.0)),
        (priors[LENGTHSCALE].samples[:, 0, 1], stats.truncnorm(-0.5, 1.0, loc=1)),
        (priors["likelihood.noise_covar.noise"].samples[:, 0], stats.lognorm(1, 0, np.exp(-2))),
    ]:
        assert stats.kstest(samples.unique(), expected.cdf).pvalue > 1e-3
    assert priors[MEAN].samples is None  # SmoothedBoxPrior cannot sample


def test_mistakes_are_named(hyperposterior, monkeypatch):
    with pytest.raises(GPNutsError, match=MEAN):
        hyperposterior.plot(["mean"])
    with pytest.raises(GPNutsError, match="2 labels"):
        plot_relevance(hyperposterior, labels=["a", "b"])
    with pytest.raises(GPNutsError, match="fit_fully_bayesian"):
        plot_predictive(SingleTaskGP(*sine_data(8, 2)))
    with monkeypatch.context() as patch, pytest.raises(GPNutsError, match=r"gpnuts\[plot\]"):
        patch.setitem(sys.modules, "matplotlib.pyplot", None)
        hyperposterior.plot()
