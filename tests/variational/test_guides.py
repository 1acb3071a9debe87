"""Written and automatic guides reach posteriors that are known in closed form."""

import gpytorch
import numpy as np
import pytest
import torch
import torch.distributions as dist
from botorch.models import SingleTaskGP

import gpnuts
import gpnuts.ppl as bm
from gpnuts import GPNutsWarning
from tests.variational import models as m
from tests.variational.models import COVARIANCE, MEAN, X, Y, fitted, unconverged, variable, zeros

SF = bm.vi.monte_carlo_approximate_sf


def written(latent, guide, observations, **options):
    fit = bm.vi.VariationalInfer({latent(): guide()}, observations, seed=0)
    return fitted(fit, **{"num_samples": 8} | options)


@pytest.mark.parametrize(
    "options",
    [{}, {"mc_approx": SF}, {"discrepancy_fn": bm.vi.kl_forward}],
    ids=["default", "score function", "forward"],
)
def test_a_beta_guide_reaches_the_coins_posterior(options):
    world = fitted(m.coin(), num_samples=8, **options)
    guide = world.get_guide_distribution(m.bias())
    assert dist.kl_divergence(guide, dist.Beta(16.0, 14.0)) < 1e-3
    assert world.pareto_k < 0.5
    assert world.get_param(m.log_counts()).exp().tolist() == pytest.approx([16, 14], rel=0.05)


def test_the_loss_of_an_exact_guide_is_the_negative_log_evidence():
    fitted(fit := m.coin(), num_samples=8)
    log_beta = lambda *x: sum(map(torch.lgamma, x)) - sum(x).lgamma()  # noqa: E731
    evidence = log_beta(*torch.tensor([16.0, 14.0])) - log_beta(*torch.tensor([10.0, 10.0]))
    assert fit.losses[-1000:].mean().item() == pytest.approx(-evidence.item(), abs=2e-3)


def test_a_gamma_guide_reaches_a_poisson_rates_posterior():
    rate, logs = variable(lambda: dist.Gamma(0.5, 1.0)), zeros(2)
    counts = variable(lambda: dist.Poisson(rate()))
    guide = variable(lambda: dist.Gamma(*logs().exp()))
    world = written(rate, guide, {counts(): torch.tensor([0.0, 2.0, 1.0])})
    assert dist.kl_divergence(world.get_guide_distribution(rate()), dist.Gamma(3.5, 4.0)) < 1e-3


def test_a_dirichlet_guide_reaches_a_dies_posterior():
    chances, logs = variable(lambda: dist.Dirichlet(torch.ones(3))), zeros(3)
    rolls = variable(lambda: dist.Categorical(chances()))
    guide = variable(lambda: dist.Dirichlet(logs().exp()))
    world = written(chances, guide, {rolls(): torch.tensor([0, 0, 0, 2, 0, 2])})
    exact = dist.Dirichlet(torch.tensor([5.0, 1.0, 3.0]))
    assert dist.kl_divergence(world.get_guide_distribution(chances()), exact) < 1e-3
    draws = world.sample(20_000, seed=0)[chances()]
    assert draws.shape == (1, 20_000, 3)
    torch.testing.assert_close(draws[0].mean(0).float(), exact.mean, rtol=0, atol=0.01)


def test_a_multivariate_normal_guide_reaches_a_regressions_posterior():
    entries = zeros(2, 2)

    @bm.random_variable
    def guide():
        factor = entries().tril(-1) + entries().diagonal().exp().diag()
        return dist.MultivariateNormal(m.loc(), scale_tril=factor)

    world = written(m.weights, guide, {m.response(): Y})
    exact = dist.MultivariateNormal(MEAN, COVARIANCE)
    assert dist.kl_divergence(world.get_guide_distribution(m.weights()), exact) < 1e-3


def test_a_transformed_guide_reaches_a_log_normal_posterior():
    scale, numbers = variable(lambda: dist.LogNormal(0.0, 1.0)), zeros(2)
    measured = variable(lambda: dist.Normal(scale().log(), 1.0))

    @bm.random_variable
    def guide():
        normal = dist.Normal(numbers()[0], numbers()[1].exp())
        return dist.TransformedDistribution(normal, dist.ExpTransform())

    world = written(scale, guide, {measured(): torch.tensor(2.0)})
    assert world.get_param(numbers()).tolist() == pytest.approx([1, np.log(0.5) / 2], abs=0.02)


@pytest.mark.parametrize("family", [dist.Bernoulli, dist.Categorical])
def test_a_discrete_guide_reaches_bayes_rule(family):
    is_binary = family is dist.Bernoulli
    chance, logits = torch.tensor(0.3 if is_binary else [0.7, 0.3]), zeros(*[2][is_binary:])
    state = variable(lambda: family(chance))
    reading = variable(lambda: dist.Normal(state().double(), 1.0))
    world = written(state, variable(lambda: family(logits=logits())), {reading(): 1.5})
    exact = torch.tensor(np.log(0.3 / 0.7) + 1.0).sigmoid().item()
    assert world.sample(20_000, seed=0)[state()].double().mean() == pytest.approx(exact, abs=0.015)


def test_a_guide_may_read_other_latent_variables():
    first = variable(lambda: dist.Normal(0.0, 1.0))
    second, numbers = variable(lambda: dist.Normal(first(), 1.0)), zeros(3)
    q_second = variable(lambda: dist.Normal(0.0, numbers()[0].exp()))
    q_first = variable(lambda: dist.Normal(numbers()[1] * second(), numbers()[2].exp()))
    fit = bm.vi.VariationalInfer({first(): q_first(), second(): q_second()}, {}, seed=0)
    found = fitted(fit, num_samples=8).get_param(numbers()).tolist()
    assert found == pytest.approx([np.log(2) / 2, 0.5, -np.log(2) / 2], abs=0.02)


@unconverged
@pytest.mark.parametrize("unit", [1.0, 1e4, 1e-4])
def test_advi_reaches_the_best_independent_gaussian_in_any_units(unit):
    weights = variable(lambda: dist.Normal(torch.zeros(2), 2.0 * unit))
    response = variable(lambda: dist.Normal(X @ weights(), 0.5 * unit))
    fit = bm.vi.ADVI([weights()], {response(): unit * Y}, seed=0)
    guide = fit.infer(20_000, show_progress_bar=False).get_guide_distribution(weights())
    deviations = torch.linalg.inv(COVARIANCE).diag().rsqrt()
    assert ((guide.mean / unit - MEAN).abs() < 0.1 * deviations).all()
    torch.testing.assert_close(guide.stddev / unit, deviations, rtol=0.05, atol=0)


def test_advi_finds_a_hierarchy_that_lies_far_from_zero():
    groups = torch.arange(600) % 12
    y = (5000 + 400 * torch.randn(12))[groups] + 100 * torch.randn(600)
    centre, spread = variable(lambda: dist.Normal(0.0, 1e4)), variable(lambda: dist.HalfCauchy(500))
    levels = variable(lambda: dist.Normal(centre().expand(12), spread()))
    noise = variable(lambda: dist.Exponential(0.01))
    response = variable(lambda: dist.Normal(levels()[groups], noise()))
    world = fitted(bm.vi.ADVI([levels()], {response(): y}, seed=0), rates=(0.01,))
    found = world.get_guide_distribution(levels())
    assert (found.mean - y.view(-1, 12).mean(0)).abs().max() < 5  # A third of a standard error.


@unconverged
def test_forward_kl_matches_the_marginal_variances():
    fit = bm.vi.ADVI([m.weights()], {m.response(): Y}, seed=0)
    world = fitted(fit, num_samples=32, discrepancy_fn=bm.vi.kl_forward)
    found = world.get_guide_distribution(m.weights()).variance
    torch.testing.assert_close(found, COVARIANCE.diag(), rtol=0.1, atol=0)


@unconverged
def test_a_subsample_factor_scales_the_observations():
    fit = bm.vi.ADVI([m.bias()], {m.flips(): m.FLIPS}, seed=0)
    draws = fitted(fit, subsample_factor=0.1).sample(20_000, seed=0)[m.bias()]
    exact = dist.Beta(70.0, 50.0)
    assert draws.mean().item() == pytest.approx(exact.mean.item(), abs=0.003)
    assert draws.std().item() == pytest.approx(exact.stddev.item(), abs=0.003)


def test_map_finds_the_mode_on_the_variables_own_scale():
    world = fitted(bm.vi.MAP([m.bias()], {m.flips(): m.FLIPS}, seed=0))
    assert world.get_guide_distribution(m.bias()).v.item() == pytest.approx(15 / 28, abs=1e-4)


def test_a_models_own_param_reaches_its_maximum_marginal_likelihood():
    centre = zeros()
    effects = variable(lambda: dist.Normal(centre().expand(5), 1.0))
    response = variable(lambda: dist.Normal(effects(), 1.0))
    world = fitted(bm.vi.ADVI([effects()], {response(): Y}, seed=0))
    assert world.get_param(centre()).item() == pytest.approx(Y.mean().item(), abs=0.03)


@unconverged
def test_float32_programs_give_the_same_fit_in_their_own_dtype():
    def draws(dtype):
        level = variable(lambda: dist.HalfNormal(torch.tensor(2.0, dtype=dtype)))
        doubled = bm.functional(lambda: 2 * level())
        reading = variable(lambda: dist.Normal(level(), 0.5))
        fit = bm.vi.ADVI([doubled()], {reading(): torch.tensor([1.5, 2.0], dtype=dtype)}, seed=0)
        samples = fit.infer(200, show_progress_bar=False).sample(5, seed=0)
        torch.testing.assert_close(samples[doubled()], 2 * samples[level()])
        return samples[level()]

    torch.testing.assert_close(draws(torch.float32), draws(torch.float64).float())


@pytest.mark.parametrize("width, is_trusted", [(0.3, False), (0.9, True), (1.5, True)])
def test_the_pareto_k_is_that_of_the_ratios_tail(width, is_trusted, recwarn):
    latent, mean = variable(lambda: dist.Normal(0.0, 1.0)), zeros()
    guide = variable(lambda: dist.Normal(mean(), width))
    world = bm.vi.VariationalInfer({latent(): guide()}, {}, seed=0).infer(
        0, show_progress_bar=False
    )
    assert len([x for x in recwarn if x.category is GPNutsWarning]) == (not is_trusted)
    if width < 1:  # The ratios' moments are finite up to 1 / (1 - width²).
        assert world.pareto_k == pytest.approx(1 - width**2, abs=0.2)
    else:
        assert world.pareto_k < 0


@unconverged
@pytest.mark.parametrize("kind", [bm.vi.ADVI, bm.vi.AutoregressiveFlow])
def test_a_gps_hyperparameters_get_a_guide(kind):
    x = torch.rand(25, 1, dtype=torch.float64)
    model = SingleTaskGP(x, (6 * x).sin() + 0.2 * torch.randn_like(x))
    model.mean_module = gpytorch.means.ZeroMean()
    world = gpnuts.to_world(model)
    nodes = list(world.latent_nodes)
    guided = fitted(kind(nodes, world.observations, seed=0), rates=(0.01, 0.002))
    samples = guided.sample(4000, seed=0)
    gpnuts.fit_fully_bayesian(model, num_samples=4000, seed=0, disable_progbar=True)
    exact = sorted((x.log().mean(), x.log().std()) for x in model.hyperposterior.draws.values())
    found = sorted((samples[x].log().mean(), samples[x].log().std()) for x in nodes)
    for (mean, deviation), (own_mean, own_deviation) in zip(exact, found, strict=True):
        assert abs(own_mean - mean) < 0.2 * deviation
        assert 0.8 < own_deviation / deviation < 1.15
