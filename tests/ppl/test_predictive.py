"""Simulation and ArviZ data of programs, against closed forms."""

import arviz as az
import numpy as np
import pytest
import torch
import torch.distributions as dist
from scipy import stats

import gpnuts.ppl as bm
from gpnuts import GPNutsError, GPNutsWarning
from tests.arviz_versions import loo_of_each, predictive_plots
from tests.ppl.programs import assert_mean, assert_same_distribution, infer, variable

Y = torch.tensor(np.random.default_rng(0).normal(1, 1, 12), dtype=torch.float32)
MEAN, VARIANCE = Y.sum() / 13, 1 / 13


@bm.random_variable
def mu():
    return dist.Normal(0.0, 1.0)


@bm.random_variable
def y():
    return dist.Normal(mu(), 1.0)


@bm.random_variable
def row(i):
    return dist.Normal(mu(), 1.0)


@bm.functional
def doubled():
    return 2 * mu()


@pytest.fixture(scope="module")
def samples():
    return infer([doubled()], {y(): Y}, 2000)


def test_loo_is_what_refits_without_each_row_predict(samples):
    exact = stats.norm((Y.sum() - Y) / 12, np.sqrt(1 + 1 / 12)).logpdf(Y)
    data = samples.to_inference_data()
    np.testing.assert_allclose(loo_of_each(data), exact, atol=0.04)
    np.testing.assert_array_equal(data.observed_data["y()"], Y)
    rows = infer([mu()], {row(i): x for i, x in enumerate(Y)}, 2000).to_inference_data()
    np.testing.assert_allclose(loo_of_each(rows), exact, atol=0.04)
    assert rows.observed_data["row"].sel(row_dim_0="row(3,)") == Y[3].item()
    wide = infer([mu()], {variable(lambda: dist.Normal(mu(), 4.0)): Y}).to_inference_data()
    assert list(az.compare({"wide": wide, "rows": rows}).index) == ["rows", "wide"]


def test_one_multivariate_normal_gives_each_row_given_the_others():
    covariance = 0.6 ** (torch.arange(12.0)[:, None] - torch.arange(12.0)).abs()
    node = variable(lambda: dist.MultivariateNormal(mu().expand(12), covariance))
    draws = bm.MonteCarloSamples({mu(): torch.tensor([[0.0, 0.5]])}, observations={node: Y})

    def joint(rows):
        return stats.multivariate_normal(0.5 + 0 * Y[rows], covariance[rows][:, rows]).logpdf(
            Y[rows]
        )

    exact = [joint(torch.arange(12)) - joint(torch.arange(12) != i) for i in range(12)]
    actual = draws.to_inference_data().log_likelihood["<lambda>()"][0, 1]
    np.testing.assert_allclose(actual, exact, atol=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_predictive_groups_and_arviz_plots(samples):
    data = samples.to_inference_data(posterior_predictive=True, prior=True, seed=0)
    assert_mean((data.posterior_predictive["y()"] - MEAN.item()) ** 2, 1 + VARIANCE)
    assert_mean(data.prior["doubled()"] ** 2, 4.0)
    assert_mean(data.prior_predictive["y()"].mean("y()_dim_0") ** 2, 1 + 1 / 12)
    assert all(axes.lines for axes in predictive_plots(data, "y()"))


def test_simulating_uses_latent_variables_that_were_not_queried(samples):
    spread = bm.functional(lambda: y().var())
    state = torch.get_rng_state()
    drawn = bm.simulate([mu(), y(), spread()], samples, seed=0)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(2 * drawn[mu()], samples[doubled()])
    assert_mean(drawn[y()], MEAN)
    torch.testing.assert_close(drawn[spread()], drawn[y()].var(-1))
    assert torch.equal(bm.simulate([spread()], samples, seed=0)[spread()], drawn[spread()])
    assert not torch.equal(bm.simulate([y()], samples)[y()], bm.simulate([y()], samples)[y()])
    assert bm.simulate([y()], samples.get_chain(1))[y()].shape == (1, 2000, 12)
    data = drawn.to_inference_data()
    np.testing.assert_array_equal(data.posterior_predictive["y()"], drawn[y()])
    np.testing.assert_array_equal(data.posterior["doubled()"], samples[doubled()])


def test_a_forecast_starts_from_the_data():
    @bm.random_variable
    def walk(t):
        return dist.Normal(mu() + (walk(t - 1) if t else 0), 1.0)

    draws = {mu(): torch.ones(2, 500)}
    seen = bm.MonteCarloSamples(draws, observations={walk(0): 0.0, walk(1): 50.0})
    assert_mean(bm.simulate([walk(4)], seen, seed=0)[walk(4)], 53.0)
    assert_mean(bm.simulate([walk(4)], draws, seed=0)[walk(4)], 5.0)


FAMILIES = {
    "Bernoulli": lambda: dist.Bernoulli(0.3),
    "Binomial": lambda: dist.Binomial(7, 0.3),
    "Poisson": lambda: dist.Poisson(3.0),
    "NegativeBinomial": lambda: dist.NegativeBinomial(4.0, 0.3),
    "Categorical": lambda: dist.Categorical(torch.tensor([0.2, 0.5, 0.3])),
    "Beta": lambda: dist.Beta(2.0, 3.0),
    "Uniform": lambda: dist.Uniform(1.0, 3.0),
    "Exponential": lambda: dist.Exponential(2.0),
    "HalfCauchy": lambda: dist.HalfCauchy(2.0),
    "StudentT": lambda: dist.StudentT(4.0),
    "Laplace": lambda: dist.Laplace(0.0, 1.0),
    "MultivariateNormal": lambda: dist.MultivariateNormal(torch.ones(2), torch.eye(2) + 1),
    "Mixture": lambda: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Normal(torch.tensor([0.0, 4.0]), 1.0)
    ),
    "LKJ": lambda: dist.LKJCholesky(3),
    "Truncated": lambda: bm.Truncated(dist.StudentT(3.0), 0.0),
    "Ordered": lambda: bm.Ordered(dist.Normal(torch.zeros(3), 1.0)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_prior_is_drawn_in_batches(name):
    runs = []
    node = variable(lambda: runs.append(0) or FAMILIES[name]())
    drawn = bm.simulate([node], num_samples=1000, seed=0)[node]
    torch.manual_seed(1)
    exact = FAMILIES[name]().sample((5000,))
    assert (drawn.dtype, drawn.shape[2:]) == (exact.dtype, exact.shape[1:])
    assert_mean(drawn.atan(), exact.atan().mean(0), 1e-6 + exact.atan().std(0) / 70)
    assert_mean(drawn.cos(), exact.cos().mean(0), 1e-6 + exact.cos().std(0) / 70)
    assert len(runs) < 10


def test_a_model_that_branches_is_drawn_one_by_one():
    node = variable(lambda: dist.Normal(5.0 if mu() > 0 else -5.0, 1.0))
    drawn = bm.simulate([mu(), node], num_samples=400, seed=0)
    torch.manual_seed(0)
    assert_same_distribution(drawn[node] - 5 * drawn[mu()].sign(), torch.randn(5000))
    assert drawn.to_inference_data().prior_predictive["mu()"].shape == (1, 400)


def test_a_likelihood_that_cannot_be_found_again_is_left_out():
    scale = torch.ones(())
    samples = infer([mu()], {variable(lambda: dist.Normal(mu(), scale)): Y})
    scale += 1
    with pytest.warns(GPNutsWarning, match="has changed since"):
        assert "log_likelihood" not in samples.to_inference_data()
    partial = bm.MonteCarloSamples({doubled(): torch.zeros(1, 5)}, observations={y(): Y})
    assert "log_likelihood" not in partial.to_inference_data()
    with pytest.raises(GPNutsError, match=r"mu\(\), which has no draws"):
        partial.to_inference_data(log_likelihood=True)


def test_the_summary_has_the_posteriors_quantiles(samples):
    lines = samples.summary().splitlines()
    exact = stats.norm(2 * MEAN, 2 * VARIANCE**0.5).ppf([0.5, 0.05, 0.95])
    assert lines[1] == "doubled()"
    np.testing.assert_allclose([float(x) for x in lines[2].split()[:3]], exact, atol=0.08)
    assert "on native" in lines[-2]


def test_samples_from_draws_as_bean_machine_makes_them():
    draws = torch.arange(10.0).view(2, 5)
    for given in {mu(): draws}, [{mu(): chain} for chain in draws], {mu(): draws.numpy()}:
        samples = bm.MonteCarloSamples(given, 3)
        assert (samples.num_chains, samples.get_num_samples()) == (2, 2)
        assert samples.get(mu(), chain=1).tolist() == [8, 9]
        assert samples.get(y(), "none") == "none"
        np.testing.assert_array_equal(samples.to_xarray()["mu()"], draws[:, 3:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bm.MonteCarloSamples({mu(): torch.zeros(5)}), r"draws\[None\]"),
        (lambda: bm.MonteCarloSamples({mu: torch.zeros(1, 5)}), "keys are calls"),
        (lambda: bm.MonteCarloSamples([{mu(): [1.0]}, {y(): [1.0]}]), "same variables"),
        (lambda: bm.simulate([y], num_samples=1), "list of calls"),
        (lambda: bm.simulate([y()]), "either a posterior"),
        (lambda: bm.simulate([y()], 100), "Pass as posterior"),
        (lambda: bm.simulate([y()], num_samples=0), "positive integer"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(GPNutsError, match=message):
        call()
