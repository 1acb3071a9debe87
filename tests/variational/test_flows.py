"""The flow captures what a Gaussian cannot, and NUTS in its coordinates is exact."""

import functools

import pytest
import torch
import torch.distributions as dist

import gpnuts.ppl as bm
from gpnuts import GPNutsError, GPNutsWarning
from gpnuts.variational.automatic import import_zuko
from tests.ppl.programs import assert_mean
from tests.variational import models as m
from tests.variational.models import BANANA, across, bend, fitted, unconverged, variable

zuko = import_zuko()
FLOW_RUN = {"num_steps": 10_000, "rates": (0.003, 0.001), "num_samples": 32}


@functools.cache
def banana_flow():
    return fitted(bm.vi.AutoregressiveFlow(*BANANA, seed=0), **FLOW_RUN)


@unconverged
@pytest.mark.parametrize("dim", [1, 4])
@pytest.mark.parametrize("flow", [None, zuko.flows.NSF, zuko.flows.NICE])
def test_the_log_determinant_is_autograds(flow, dim):
    if flow is zuko.flows.NICE and dim == 1:
        pytest.skip("Coupling needs two coordinates.")
    latent = variable(lambda: dist.Gamma(2 * torch.ones(dim), 1.0))
    world = bm.vi.AutoregressiveFlow([latent()], {}, flow=flow, seed=0).initialize_world()
    params = {node: x + 0.2 * torch.randn_like(x) for node, x in world.params.items()}
    noise = torch.randn(dim, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(
        lambda x: world.guide.transport(params, x)[0], noise
    )
    torch.testing.assert_close(world.guide.transport(params, noise)[1], jacobian.slogdet()[1])


def test_the_flow_captures_a_banana_that_advi_cannot():
    grid, weights, _ = m.banana_quadrature()
    deviation = (weights @ grid**2).sqrt().item()
    assert banana_flow().quality.effective_share > 0.9
    draws = banana_flow().sample(20_000, seed=0)
    assert draws[across()].std() == pytest.approx(deviation, rel=0.05)
    assert (draws[bend()] - draws[across()] ** 2).std() == pytest.approx(0.2, rel=0.1)
    with pytest.warns(GPNutsWarning, match="Pareto k"):
        draws = fitted(bm.vi.ADVI(*BANANA, seed=0)).sample(20_000, seed=0)
    assert draws[across()].std() < 0.5 * deviation


def test_the_flow_captures_a_funnel_that_advi_cannot():
    height = variable(lambda: dist.Normal(0.0, 3.0))
    spread = variable(lambda: dist.Normal(torch.zeros(9), (height() / 2).exp()))

    def in_the_neck(kind):
        world = fitted(kind([height(), spread()], {}, seed=0), **FLOW_RUN)
        return (world.sample(20_000, seed=0)[height()] < -3).double().mean()

    assert in_the_neck(bm.vi.AutoregressiveFlow) == pytest.approx(0.1587, abs=0.02)
    with pytest.warns(GPNutsWarning, match="Pareto k"):
        assert in_the_neck(bm.vi.ADVI) < 0.01


def nuts(queries, observations, guide=None):
    return bm.GlobalNoUTurnSampler().infer(
        queries, observations, 2000, show_progress_bar=False, seed=0, guide=guide
    )


def assert_banana(samples):
    grid, weights, bends = m.banana_quadrature()
    assert_mean(samples[across()], 0)
    assert_mean(samples[across()] ** 2, weights @ grid**2)
    assert_mean(samples[bend()], weights @ bends)
    assert_mean(samples[across()] > 1.5, weights @ (grid > 1.5).double())


@pytest.mark.filterwarnings("ignore:.*diverge")
def test_nuts_with_the_flow_matches_quadrature():
    samples = nuts(*BANANA, banana_flow())
    assert samples.diagnostics.backend == "native"
    assert_banana(samples)
    rates = [x.min_ess / x.num_gradients for x in (samples.diagnostics, nuts(*BANANA).diagnostics)]
    assert rates[0] > 3 * rates[1]


@pytest.mark.filterwarnings("ignore::gpnuts.GPNutsWarning")
@pytest.mark.parametrize("kind", [bm.vi.ADVI, bm.vi.MAP, bm.vi.AutoregressiveFlow])
def test_nuts_is_exact_with_a_guide_for_other_data(kind):
    fit = kind([m.weights()], {m.response(): m.Y + 1}, seed=0)
    world = fit.infer(300, show_progress_bar=False)
    draws = nuts([m.weights()], {m.response(): m.Y}, world)[m.weights()]
    assert_mean(draws, m.MEAN)
    assert_mean((draws - m.MEAN) ** 2, m.COVARIANCE.diag())


def test_nuts_takes_a_written_guide():
    draws = nuts([m.bias()], {m.flips(): m.FLIPS}, fitted(m.coin()))[m.bias()]
    assert_mean(draws, 16 / 30)
    assert_mean((draws - 16 / 30) ** 2, dist.Beta(16.0, 14.0).variance)


@unconverged
def test_the_flow_keeps_every_constraint():
    # Each is Gaussian in its unconstrained coordinates, so a flow can be exact.
    simplex = dist.LogisticNormal(torch.tensor([0.5, -1.0]), 0.7)
    interval = dist.TransformedDistribution(dist.Normal(-1.0, 1.0), dist.SigmoidTransform())
    priors = simplex, dist.LogNormal(1.0, 0.5), interval
    nodes = [variable(lambda prior=prior: prior)() for prior in priors]
    world = fitted(bm.vi.AutoregressiveFlow(nodes, {}, seed=0), rates=(0.003, 0.001), num_samples=8)
    samples = world.sample(20_000, seed=0)
    for node, prior in zip(nodes, priors, strict=True):
        draws = samples[node][0].float()
        assert prior.support.check(draws).all()
        for level in 0.05, 0.5, 0.95:
            shares = (draws < prior.sample((100_000,)).quantile(level, dim=0)).double().mean(0)
            assert (shares - level).abs().max() < 0.015


@unconverged
def test_a_users_flow_is_compiled_and_left_as_it_was():
    flow = zuko.flows.NSF(2, transforms=1, hidden_features=[8])
    before = {name: x.clone() for name, x in flow.state_dict().items()}
    fit = bm.vi.AutoregressiveFlow([m.weights()], {m.response(): m.Y}, flow=flow, seed=0)
    draws = fitted(fit, **FLOW_RUN).sample(20_000, seed=0)[m.weights()][0]
    torch.testing.assert_close(draws.T.cov(), m.COVARIANCE, rtol=0.15, atol=0)
    torch.testing.assert_close(flow.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(GPNutsError, match="features=1"):
        bm.vi.AutoregressiveFlow([m.bias()], {}, flow=flow)


def test_a_flow_leaves_the_checks_of_distributions_on():
    bm.vi.AutoregressiveFlow([m.bias()], {})
    with pytest.raises(ValueError, match="scale"):
        dist.Normal(0.0, -1.0)
