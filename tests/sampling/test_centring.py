"""Hierarchies are right as they are written, with little data and with much."""

import gpytorch
import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.map_saas import add_saas_prior
from gpytorch import priors
from gpytorch.constraints import Interval
from gpytorch.kernels import RBFKernel
from torch import distributions as dist
from torch.testing import assert_close

import gpnuts
import gpnuts.ppl as bm
from benchmarks import funnels
from gpnuts.adapters.adapter import adapt
from gpnuts.ensemble import sources_of
from gpnuts.sampling.evidence import better_evidence, recentred
from gpnuts.world import DenseNormal, FlatPotential, World
from tests.examples import ignore_mixing
from tests.ppl.programs import assert_mean, infer


@ignore_mixing  # Eight schools has a stray divergence in either form.
@pytest.mark.parametrize("name", funnels.FUNNELS)
def test_tails_are_right_at_about_the_cost_of_the_non_centred_form(name):
    run, exact = funnels.FUNNELS[name]
    centred, by_hand = ([run(form, seed) for seed in range(4)] for form in (True, False))
    shortest = min(tail.shape[1] for tail, _ in centred)
    assert_mean(torch.cat([tail[:, :shortest] for tail, _ in centred]), exact())
    ours, theirs = (sum(each.num_gradients for _, each in runs) for runs in (centred, by_hand))
    assert ours < 3 * theirs


def test_strong_data_do_not_turn_the_funnel_around():
    errors = funnels.ERRORS / 100
    tail, diagnostics = funnels.schools(True, 0, errors, bound=9)
    assert_mean(tail, funnels.schools_tail(errors, bound=9), 1e-3)
    assert diagnostics.min_ess > 2000 and diagnostics.num_gradients < 60_000


def covariance(scale):
    return scale**2 * (0.5 + torch.eye(4) / 2)


FAMILIES = {
    "Normal": lambda s: dist.Normal(s.log().expand(4), s),
    "StudentT": lambda s: dist.StudentT(5.0, torch.zeros(4), s),
    "Independent": lambda s: dist.Independent(dist.Laplace(torch.zeros(2, 2), s), 1),
    "LogNormal": lambda s: dist.LogNormal(torch.zeros(4), s.clamp(max=20)),
    "transformed": lambda s: dist.TransformedDistribution(
        dist.Normal(torch.zeros(4), s), [dist.AffineTransform(1.0, -2.0)]
    ),
    "Gamma": lambda s: dist.Gamma(1 + s.expand(4) ** 2, s),
    "InverseGamma": lambda s: dist.InverseGamma(1 + s.expand(4) ** 2, s),
    "Beta": lambda s: dist.Beta(1 + s.expand(4) ** 2, 1 + 3 * s**2),
    "Dirichlet": lambda s: dist.Dirichlet(1 + torch.arange(1, 6) * s**2),
    "MultivariateNormal": lambda s: dist.MultivariateNormal(torch.ones(4), covariance(s)),
    "DenseNormal": lambda s: DenseNormal(torch.ones(4), covariance(s)),
    "GPyTorch": lambda s: gpytorch.distributions.MultivariateNormal(torch.ones(4), covariance(s)),
}


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def hierarchy(family):
    log_scale = bm.random_variable(lambda: dist.Normal(0.0, 2.0))
    return log_scale(), bm.random_variable(lambda: FAMILIES[family](log_scale().exp()))()


@ignore_mixing
@pytest.mark.parametrize("family", FAMILIES)
def test_without_data_a_scale_follows_its_prior_into_both_tails(family, float64):
    samples = infer(queries := hierarchy(family))
    assert_mean(samples[queries[0]] < -2, 0.158655)
    assert_mean(samples[queries[0]] > 2, 0.158655)
    assert samples.diagnostics.min_ess > 500


@pytest.mark.parametrize("family", FAMILIES)
def test_any_evidence_leaves_the_density_as_it_is(family, float64):
    potential = FlatPotential(World.initialize_world(hierarchy(family)))
    scores, evidence = torch.randn(5), torch.rand(2, 4) * 3
    assert (indices := potential.find_funnels(scores)) == [1, 2, 3, 4]

    def plain(scores):
        (sighting,) = potential.evaluate(scores, evidence)[1].sightings()
        return scores.index_put((torch.tensor(indices),), sighting[0])

    log_jacobian = torch.autograd.functional.jacobian(plain, scores).slogdet()[1]
    expected = potential.evaluate(plain(scores))[0] - log_jacobian
    assert_close(potential.evaluate(scores, evidence)[0], expected)


def test_the_evidence_is_that_of_the_data():
    rng, precision = np.random.default_rng(0), np.array([0, 4.0, 400.0])
    loc, scale = rng.normal(size=(2000, 1)), rng.lognormal(size=(2000, 1))
    variance = 1 / (scale**-2 + precision)
    value = rng.normal(variance * (loc / scale**2 + 3 * precision), variance**0.5)
    sightings = np.stack(np.broadcast_arrays(value, loc, scale), 1)
    evidence = better_evidence(sightings, np.zeros((2, 3)))
    np.testing.assert_allclose(evidence, [precision, [0, 3, 3]], rtol=0.5)
    assert better_evidence(sightings, evidence) is None


class OwnPrior(priors.Prior):
    support, arg_constraints = dist.constraints.positive, {}

    def __init__(self, width):
        torch.nn.Module.__init__(self)
        self.width = width

    def log_prob(self, value):
        return dist.LogNormal(0.0, self.width).log_prob(value)


def with_prior(way, constraint=None):
    kernel = RBFKernel(ard_num_dims=3, lengthscale_constraint=constraint)
    kernel.width = torch.nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
    kernel.register_prior("width_prior", priors.LogNormalPrior(-2.0, 1.0), "width")
    kernel.register_prior("pooled_prior", *WAYS[way](kernel))
    X = torch.rand(1, 3, dtype=torch.float64)  # One row says nothing about the lengthscales.
    return SingleTaskGP(X, X[:, :1], covar_module=kernel, outcome_transform=None)


WAYS = {
    "closure": lambda _: (priors.NormalPrior(0.0, 1.0), lambda m: m.lengthscale.log() / m.width),
    "power": lambda _: (priors.LogNormalPrior(0.0, 1.0), lambda m: m.lengthscale ** (1 / m.width)),
    "linear": lambda _: (priors.NormalPrior(0.0, 1.0), lambda m: (m.lengthscale - 20) / m.width),
    "held": lambda k: (priors.LogNormalPrior(torch.tensor(0.0).double(), k.width), "lengthscale"),
    "subclass": lambda k: (OwnPrior(k.width), "lengthscale"),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("constraint", [None, Interval(1e-4, 1e4)])
def test_gpytorch_priors_however_they_are_written(way, constraint):
    model = with_prior(way, constraint)
    gpnuts.fit_fully_bayesian(model, num_samples=2000, seed=0, disable_progbar=True)
    assert_mean(model.hyperposterior.draws["covar_module.width"].log() < -3, 0.158655)
    diagnostics = model.hyperposterior.diagnostics
    assert diagnostics.backend == "native" and diagnostics.min_ess > 500


def problem_of(model):
    return adapt(sources_of([model]))[0].problems(None)[0]


def test_starts_keep_their_values():
    problem = problem_of(with_prior("closure"))
    moved = recentred(problem, np.array([[0.0, 1.0, 50.0], [0.0, 2.0, -1.0]]))
    for old, new in zip(*map(torch.tensor, (problem.starts, moved.starts)), strict=True):
        assert_close(problem.density(old)[1], moved.density(new)[1][:-1])


def test_a_prior_that_only_moves_with_its_parent_is_left_alone():
    X, kernel = torch.rand(5, 3, dtype=torch.float64), add_saas_prior(RBFKernel(ard_num_dims=3))
    assert problem_of(SingleTaskGP(X, X[:, :1], covar_module=kernel)).hierarchy is None


@pytest.mark.parametrize("has_evidence", [True, False])
def test_a_refit_starts_warm_unless_the_saved_fit_had_plain_coordinates(has_evidence):
    model = gpnuts.fit_fully_bayesian(funnels.pooled_gps(), seed=0, disable_progbar=True)
    cold = model.models[0].hyperposterior
    if not has_evidence:
        del cold.warm["states"][0]["evidence"]
    again = funnels.pooled_gps()
    gpnuts.fit_fully_bayesian(again, warm_start=model, seed=1, disable_progbar=True)
    warm = again.models[0].hyperposterior
    spent = [each.diagnostics.num_warmup_gradients for each in (cold, warm)]
    assert (spent[1] < spent[0] / 3) == has_evidence
    assert_mean(warm.draws["covar_module.tau"] < 0.1, funnels.gps_tail())
