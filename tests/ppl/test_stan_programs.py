"""Programs from Stan's user's guide, against closed forms and quadrature."""

import numpy as np
import pytest
import torch
import torch.distributions as dist
from scipy import special, stats

import gpnuts.ppl as bm
from gpnuts import GPNutsError
from tests.ppl.programs import assert_mean, infer, variable, weighted_mean

DRAWS = torch.tensor(np.random.default_rng(0).standard_normal(60))


def flat(*shape, **bounds):
    return bm.random_variable(lambda: bm.Flat(shape, **bounds))


def on_grid(log_density, *limits):
    """The posterior mean of each coordinate."""
    points = np.meshgrid(*(np.linspace(*limit, 60) for limit in limits))
    points = np.stack(points, -1).reshape(-1, len(limits))
    return weighted_mean(torch.tensor(points), torch.tensor(log_density(*points.T[..., None])))[0]


def assert_means(samples, means):
    assert_mean(torch.cat([x.reshape(*x.shape[:2], -1) for x in samples.values()], -1), means)


def test_a_regression_with_flat_priors():
    X = torch.stack([torch.ones(20), torch.linspace(100, 300, 20)], -1).double()
    Y = 40 + 0.2 * X[:, 1] + 3 * DRAWS[:20]
    beta, sigma = flat(2), flat(lower=0)
    data = {variable(lambda: dist.Normal(X @ beta(), sigma())): Y}
    samples, least_squares = infer([beta(), sigma()], data), np.linalg.lstsq(X, Y)
    assert_mean(samples[beta()], least_squares[0])
    assert_mean(samples[sigma()] ** 2, least_squares[1] / (20 - 2 - 3))
    mode = bm.vi.MAP([beta()], data, seed=0).infer(3000, show_progress_bar=False)
    np.testing.assert_allclose(mode[beta()], least_squares[0], rtol=0.01)


def test_truncated_data():
    seen = DRAWS[DRAWS < 1]
    mu, sigma = flat(lower=-1, upper=1), flat(lower=0.4, upper=2)
    y = variable(lambda: bm.Truncated(dist.Normal(mu(), sigma()), upper=1))

    def log_density(m, s):
        return stats.truncnorm(-np.inf, (1 - m) / s, m, s).logpdf(seen).sum(-1)

    edges = (-1 + 1 / 60, 1 - 1 / 60), (0.4 + 0.8 / 60, 2 - 0.8 / 60)
    assert_means(infer([mu(), sigma()], {y: seen}), on_grid(log_density, *edges))


def test_censored_data_as_a_factor():
    seen, limits = DRAWS[DRAWS < 0.5], torch.full((int((DRAWS >= 0.5).sum()),), 0.5)
    mu, sigma = flat(), flat(lower=0)
    y = variable(lambda: dist.Normal(mu(), sigma()))
    censored = bm.factor(lambda: bm.Truncated(dist.Normal(mu(), sigma()), limits).log_mass)

    def log_density(m, s):
        return stats.norm(m, s).logpdf(seen).sum(-1) + stats.norm(m, s).logsf(limits).sum(-1)

    means = on_grid(log_density, (-1, 1.5), (0.4, 2.2))
    data = {y: seen, censored(): None}
    assert_means(samples := infer([mu(), sigma()], data), means)
    pointwise = samples.to_inference_data().log_likelihood["observations"]
    assert pointwise.shape == (2, 1000, 60)
    first = (x[0, 0].reshape(1, 1).numpy() for x in samples.values())
    np.testing.assert_allclose(pointwise[0, 0].sum(), log_density(*first))


def test_a_queried_factor_is_part_of_the_prior():
    pair = bm.random_variable(lambda: dist.Normal(torch.zeros(2), 1.0))
    pull = bm.factor(lambda: -((pair().sum() - 3) ** 2) / 2)
    samples = infer([pair(), pull()])
    assert_mean(samples[pair()], 1.0)
    torch.testing.assert_close(samples[pull()], -((samples[pair()].sum(-1) - 3) ** 2) / 2)
    with pytest.raises(GPNutsError, match="cannot be drawn from directly"):
        samples.to_inference_data(prior=True)
    with pytest.raises(GPNutsError, match="List it among the queries"):
        infer([bm.functional(lambda: pull() + 1)()])


def test_ordered_logistic_regression():
    x = torch.linspace(-2, 2, 60, dtype=torch.float64)
    grades = torch.bucketize(x + 1.5 * DRAWS, torch.tensor([-0.7, 0.7], dtype=torch.float64))
    beta, cuts = flat(), bm.random_variable(lambda: bm.Ordered(bm.Flat(2)))

    @bm.random_variable
    def y():
        below = torch.sigmoid(cuts() - beta() * x[:, None])
        return dist.Categorical(below.diff(prepend=0 * x[:, None], append=1 + 0 * x[:, None]))

    def log_density(b, first, second):
        edges = np.hstack([0 * b - np.inf, first, np.maximum(first, second), 0 * b + np.inf])
        above, below = (special.expit(edges[:, grades + k] - b * x.numpy()) for k in (1, 0))
        with np.errstate(divide="ignore"):
            return np.log(above - below).sum(-1)

    means = on_grid(log_density, (0, 3), (-2.7, 0.7), (-0.7, 2.7))
    assert_means(infer([beta(), cuts()], {y(): grades}), means)


def test_a_mixture_with_ordered_means():
    points = DRAWS + 3 * (torch.arange(60) % 2)
    mu = bm.random_variable(lambda: bm.Ordered(dist.Normal(torch.zeros(2), 5.0)))
    halves = dist.Categorical(torch.ones(2))
    y = variable(lambda: dist.MixtureSameFamily(halves, dist.Normal(mu(), 1.0)))

    def log_density(low, high):
        each = np.logaddexp(stats.norm(low).logpdf(points), stats.norm(high).logpdf(points))
        return each.sum(-1) - (low**2 + high**2)[:, 0] / 50

    assert_means(infer([mu()], {y: points}), on_grid(log_density, (-1.2, 1.4), (1.6, 4.5)))


def series(steps, as_functional):
    @bm.random_variable
    def shock(t):
        return dist.Normal(0.0, 1.0)

    @bm.functional
    def summed(t):
        level = summed(t - 1) if t else torch.zeros(())
        level += shock(t)
        return level

    @bm.random_variable
    def walk(t):
        return dist.Normal(walk(t - 1) if t else 0.0, 1.0)

    return [(summed if as_functional else walk)(t) for t in steps]


@pytest.mark.parametrize("as_functional", [False, True])
def test_a_series_of_a_thousand_steps(as_functional):
    last, middle = series([999, 499], as_functional)
    world = bm.World.initialize_world([last, middle], initialize_fn=lambda x: x.mean + 1)
    assert (len(world), world[last], world[middle]) == (1000, 1000, 500)
    assert world.log_prob().item() == pytest.approx(1000 * stats.norm.logpdf(1), rel=1e-4)


@pytest.mark.slow
def test_an_observed_series_of_a_thousand_steps_compiles():
    path = np.zeros(1000)
    for t, shock in enumerate(np.random.default_rng(0).standard_normal(999)):
        path[t + 1] = 0.7 * path[t] + shock
    phi = flat()

    @bm.random_variable
    def y(t):
        return dist.Normal(phi() * y(t - 1) if t else 0.0, 1.0)

    samples = infer([phi()], {y(t): path[t] for t in reversed(range(1000))})
    assert_mean(samples[phi()], path[1:] @ path[:-1] / (path[:-1] @ path[:-1]))


def test_a_long_cycle():
    @bm.random_variable
    def ring(t):
        return dist.Normal(ring((t + 1) % 100), 1.0)

    with pytest.raises(GPNutsError, match=r"cycle: ring\(0,\) -> .* -> ring\(99,\) -> ring\(0,\)"):
        infer([ring(0)])
