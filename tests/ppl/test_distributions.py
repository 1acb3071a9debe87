"""Flat, truncated and ordered distributions against SciPy."""

import math

import numpy as np
import pytest
import torch
import torch.distributions as dist
from scipy import stats

import gpnuts.ppl as bm
from gpnuts import GPNutsError
from gpnuts.compiler import compile_function
from gpnuts.world import without_validation
from tests.ppl.programs import assert_mean, assert_same_distribution, infer, variable


def number(x):
    return None if x is None else torch.tensor(x, dtype=torch.float64)


FAMILIES = {
    "normal": (dist.Normal, (1.0, 2.0), stats.norm(1, 2)),
    "half normal": (dist.HalfNormal, (2.0,), stats.halfnorm(0, 2)),
    "log normal": (dist.LogNormal, (0.5, 1.0), stats.lognorm(1, 0, math.exp(0.5))),
    "cauchy": (dist.Cauchy, (0.0, 2.5), stats.cauchy(0, 2.5)),
    "student": (dist.StudentT, (3.0, 0.0, 2.5), stats.t(3, 0, 2.5)),
    "heavy student": (dist.StudentT, (0.5, 1.0, 1.0), stats.t(0.5, 1, 1)),
    "light student": (dist.StudentT, (500.0, 1.0, 3.0), stats.t(500, 1, 3)),
    "exponential": (dist.Exponential, (2.0,), stats.expon(0, 0.5)),
    "gamma": (dist.Gamma, (7.0, 3.0), stats.gamma(7, 0, 1 / 3)),
    "steep gamma": (dist.Gamma, (0.1, 0.5), stats.gamma(0.1, 0, 2)),
    "inverse gamma": (dist.InverseGamma, (3.0, 2.0), stats.invgamma(3, 0, 2)),
    "weibull": (dist.Weibull, (2.0, 1.5), stats.weibull_min(1.5, 0, 2)),
    "beta": (dist.Beta, (2.0, 5.0), stats.beta(2, 5)),
}
BOUNDS = [(0.0, None), (None, 0.7), (0.2, 0.9), (-1.0, 3.0), (0.5, math.inf)]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_truncated_family_is_scipys_over_its_mass(name):
    family, parameters, exact = FAMILIES[name]
    torch.manual_seed(0)
    for lower, upper in BOUNDS:
        cut = bm.Truncated(family(*map(number, parameters)), lower, upper)
        below = 0 if lower is None else exact.cdf(lower)
        mass = (1 if upper is None else exact.cdf(upper)) - below
        expected = exact.logpdf(0.6) - math.log(mass)
        assert cut.log_prob(number(0.6)).item() == pytest.approx(expected, abs=1e-8)
        levels = (exact.cdf(cut.sample((200,))) - below) / mass
        assert stats.kstest(levels, "uniform").pvalue > 1e-4


@pytest.mark.parametrize("name", ["normal", "student", "gamma", "weibull", "log normal"])
def test_the_mass_of_a_far_tail_and_its_gradient_compile(name):
    family, parameters, exact = FAMILIES[name]

    def log_mass(x):
        with without_validation:
            return [bm.Truncated(family(*x[1:]), lower=x[0]).log_mass]

    point = number([40.0, *parameters])
    value, (gradient,) = compile_function(log_mass, [point], [0], "native").value_and_grad(point)
    assert value == pytest.approx(exact.logsf(40), rel=1e-9)
    steps = 1e-6 * torch.eye(len(point), dtype=torch.float64)
    slopes = [(log_mass(point + x)[0] - log_mass(point - x)[0]) / 2e-6 for x in steps]
    torch.testing.assert_close(gradient, torch.stack(slopes), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["normal", "gamma"])
def test_draws_far_out_in_a_tail(name):
    family, parameters, exact = FAMILIES[name]
    node = variable(lambda: bm.Truncated(family(*map(number, parameters)), 40.0))
    draws = bm.simulate([node], num_samples=300, seed=0)[node][0]
    assert stats.kstest(exact.sf(draws) / exact.sf(40), "uniform").pvalue > 1e-3


@pytest.mark.parametrize(
    ("lower", "upper"), [(1, None), (None, 3), (2, 4), (0, None), (3, None), (22, None)]
)
def test_truncated_counts(lower, upper):
    torch.manual_seed(0)
    cut = bm.Truncated(dist.Poisson(number(2.5)), lower, upper)
    counts = np.arange(lower or 0, (upper or 60) + 1)
    chances = stats.poisson(2.5).pmf(counts) / stats.poisson(2.5).pmf(counts).sum()
    np.testing.assert_allclose(cut.log_prob(number(counts)).exp(), chances)
    assert_mean(cut.sample((1, 2000)), counts @ chances)


@pytest.mark.parametrize(
    "base",
    [
        dist.Normal(torch.zeros(3), 2.0),
        dist.Gamma(torch.full((3,), 2.0), 1.0),
        dist.Uniform(torch.zeros(3), 2.0),
        bm.Truncated(dist.Normal(torch.zeros(3), 1.0), upper=0.5),
        dist.Normal(torch.tensor([0.5, 0.0, 1.0]), 1.0),
    ],
    ids=["real", "positive", "interval", "bounded above", "unequal"],
)
def test_an_ordered_vector_is_the_draws_that_happen_to_be_in_order(base):
    torch.manual_seed(0)
    exact = base.sample((30_000,))
    exact = exact[(exact.diff() > 0).all(-1)]
    vector = variable(lambda: bm.Ordered(base))
    assert_same_distribution(infer([vector], target_accept_prob=0.95)[vector], exact)
    assert_same_distribution(bm.Ordered(base).sample((1, 2000)), exact)


def test_a_sorted_sample_has_the_density_of_order_statistics():
    ordered = bm.Ordered(dist.Uniform(torch.zeros(3), 1.0))
    values = torch.tensor([[0.1, 0.2, 0.9], [0.2, 0.1, 0.9]])
    torch.testing.assert_close(ordered.log_prob(values).exp(), torch.tensor([6.0, 0.0]))


def test_a_flat_prior_is_not_normalised_by_bounds_that_vary():
    top = bm.random_variable(lambda: bm.Flat(lower=0.0, upper=1.0))
    below = variable(lambda: bm.Flat(2, lower=0.0, upper=top()))
    samples = infer([top(), below])
    assert_mean(samples[top()], stats.beta(3, 1).mean())
    assert_mean(samples[below], 3 / 8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bm.Flat(lower=1, upper=0), "must be below"),
        (lambda: bm.Truncated(dist.Dirichlet(torch.ones(2)), 0.1), "of scalars"),
        (lambda: bm.Truncated(dist.VonMises(0.0, 1.0), 0.1).log_mass, "has no `cdf`"),
        (lambda: bm.Truncated(dist.Poisson(1.0), torch.ones(2)).log_mass, "single numbers"),
        (lambda: bm.Ordered(dist.Normal(0.0, 1.0)), "an element for each"),
        (lambda: bm.Ordered(dist.Uniform(torch.arange(2.0), 3)).onto_support(), "same bounds"),
        (lambda: bm.simulate([variable(lambda: bm.Flat())], num_samples=2), "is improper"),
    ],
)
def test_a_misused_distribution(make, message):
    with pytest.raises(GPNutsError, match=message):
        make()


def test_the_far_tail_of_large_counts_has_its_whole_mass():
    for base, oracle, lower in (
        (dist.Poisson(number(1e4)), stats.poisson(1e4), 10_600),
        (dist.Geometric(number(0.01)), stats.geom(0.01, loc=-1), 2000),
    ):
        assert bm.Truncated(base, lower).log_mass == pytest.approx(oracle.logsf(lower - 1))
