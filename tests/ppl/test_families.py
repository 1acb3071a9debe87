"""Every family of torch.distributions, as a latent variable or as an observation."""

import pytest
import torch
import torch.distributions as dist
from torch import tensor

import gpnuts.ppl as bm
from tests.examples import mostly_slow
from tests.ppl.programs import assert_mean, assert_same_distribution, infer, variable

# Heavy tails and hard edges make a few transitions diverge; the draws are what is judged.
pytestmark = pytest.mark.filterwarnings("ignore:.*diverge:gpnuts.GPNutsWarning")

COVARIANCE = tensor([[2.0, 0.6, 0.1], [0.6, 1.0, -0.3], [0.1, -0.3, 0.5]])
LOC = tensor([1.0, -2.0, 0.5])

# Each takes a positive number near 1, through which its parameters can depend on another variable.
CONTINUOUS = {
    "Beta": lambda a: dist.Beta(2 * a, 5.0),
    "Cauchy": lambda a: dist.Cauchy(1.0, 2 * a),
    "Chi2": lambda a: dist.Chi2(4 * a),
    "ContinuousBernoulli": lambda a: dist.ContinuousBernoulli(logits=2 * a),
    "Dirichlet": lambda a: dist.Dirichlet(a * tensor([2.0, 3.0, 5.0])),
    "Exponential": lambda a: dist.Exponential(3 * a),
    "FisherSnedecor": lambda a: dist.FisherSnedecor(6 * a, 9.0),
    "Gamma": lambda a: dist.Gamma(3 * a, 2.0),
    "GeneralizedPareto": lambda a: dist.GeneralizedPareto(1.0, a, tensor([-0.4, 0.0, 0.3]) * a),
    "Gumbel": lambda a: dist.Gumbel(1.0, 2 * a),
    "HalfCauchy": lambda a: dist.HalfCauchy(2 * a),
    "HalfNormal": lambda a: dist.HalfNormal(2 * a),
    "Independent": lambda a: dist.Independent(dist.Uniform(LOC, 3 + a), 1),
    "InverseGamma": lambda a: dist.InverseGamma(3 * a, 2.0),
    "Kumaraswamy": lambda a: dist.Kumaraswamy(2 * a, 3.0),
    "LKJCholesky": lambda a: dist.LKJCholesky(3, 2 * a),
    "Laplace": lambda a: dist.Laplace(1.0, 2 * a),
    "LogNormal": lambda a: dist.LogNormal(1.0, 0.5 * a),
    "LogisticNormal": lambda a: dist.LogisticNormal(LOC, a * torch.ones(3)),
    "LowRankMultivariateNormal": lambda a: dist.LowRankMultivariateNormal(
        LOC, COVARIANCE[:, :2], a * torch.ones(3)
    ),
    "MixtureSameFamily": lambda a: dist.MixtureSameFamily(
        dist.Categorical(tensor([0.3, 0.7])), dist.Gamma(tensor([2.0, 6.0]), a)
    ),
    "MultivariateNormal": lambda a: dist.MultivariateNormal(LOC, a * COVARIANCE),
    "Normal": lambda a: dist.Normal(1.0, 2 * a),
    "Pareto": lambda a: dist.Pareto(2 * a, 3.0),
    "RelaxedBernoulli": lambda a: dist.RelaxedBernoulli(2 * a, probs=tensor(0.3)),
    "RelaxedOneHotCategorical": lambda a: dist.RelaxedOneHotCategorical(2 * a, logits=LOC),
    "StudentT": lambda a: dist.StudentT(4 * a, 1.0, 2.0),
    "TransformedDistribution": lambda a: dist.TransformedDistribution(
        dist.Exponential(1.0), [dist.AffineTransform(a, -2.0)]
    ),
    "Uniform": lambda a: dist.Uniform(-1.0, 3 * a),
    "VonMises": lambda a: dist.VonMises(3 * a, 8.0),
    "Weibull": lambda a: dist.Weibull(2.0, 1.5 * a),
    "Wishart": lambda a: dist.Wishart(6 * a, COVARIANCE),
}

# Each takes a probability.
DISCRETE = {
    "Bernoulli": (dist.Bernoulli, tensor([1, 0, 1, 1])),
    "Binomial": (lambda p: dist.Binomial(10, p), tensor([3, 0, 10])),
    "Categorical": (lambda p: dist.Categorical(three(p)), tensor([0, 2, 1, 0])),
    "Geometric": (dist.Geometric, tensor([0.0, 4.0])),
    "Multinomial": (lambda p: dist.Multinomial(6, three(p)), tensor([4, 0, 2])),
    "NegativeBinomial": (lambda p: dist.NegativeBinomial(8 * p, p), tensor([0, 7, 2])),
    "OneHotCategorical": (lambda p: dist.OneHotCategorical(three(p)), torch.eye(3)),
    "OneHotCategoricalStraightThrough": (
        lambda p: dist.OneHotCategoricalStraightThrough(three(p)),
        torch.eye(3)[:2],
    ),
    "Poisson": (lambda p: dist.Poisson(10 * p), tensor([0, 5, 3])),
}


def three(p):
    return torch.stack([p, (1 - p) / 4, 3 * (1 - p) / 4], -1)


def exact_draws(name, a):
    if name != "LKJCholesky":
        return CONTINUOUS[name](a).sample((100,))
    # torch's own sampler is biased for this family. A Wishart's correlations follow it exactly.
    matrix = dist.Wishart(4 * a + 2, torch.eye(3)).sample((100,))
    scale = matrix.diagonal(dim1=-2, dim2=-1).sqrt()
    return torch.linalg.cholesky(matrix / scale[..., None] / scale[..., None, :])


def test_the_tables_cover_torch():
    exported = {name: getattr(dist, name) for name in dist.__all__}
    families = {
        name
        for name, item in exported.items()
        if isinstance(item, type) and issubclass(item, dist.Distribution)
    }
    assert families - {"Distribution", "ExponentialFamily"} == {*CONTINUOUS, *DISCRETE}


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("name", mostly_slow(CONTINUOUS))
def test_a_continuous_family_is_latent_under_a_latent_parameter(name):
    a = bm.random_variable(lambda: dist.Uniform(0.7, 1.3))
    x = variable(lambda: CONTINUOUS[name](a()))
    samples = infer([a(), x], num_samples=2000)
    grid = 0.7 + 0.6 * (torch.arange(100) + 0.5) / 100
    assert_same_distribution(samples[x], torch.cat([exact_draws(name, value) for value in grid]))
    # A wrong Jacobian or normaliser would tilt the parent too.
    assert_mean(samples[a()], 1.0)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_discrete_family_is_observed(name):
    family, data = DISCRETE[name]
    p = bm.random_variable(lambda: dist.Beta(2.0, 2.0))
    samples = infer([p()], {variable(lambda: family(p())): data})
    grid = (torch.arange(500) + 0.5) / 500
    log_likelihood = torch.stack([family(value).log_prob(data.float()).sum() for value in grid])
    weights = (log_likelihood + dist.Beta(2.0, 2.0).log_prob(grid)).softmax(0)
    assert_mean(samples[p()], weights @ grid)
    assert_mean(samples[p()] ** 2, weights @ grid**2)


@pytest.mark.slow
def test_an_observation_bounds_the_variable_that_its_support_depends_on():
    # Pareto.log_prob is finite below its scale. The posterior is proportional to s^4 on (0, 2).
    scale = bm.random_variable(lambda: dist.Uniform(0.0, 5.0))
    y = variable(lambda: dist.Pareto(scale(), 2.0))
    draws = infer([scale()], {y: tensor([2.0, 3.0])}, num_samples=4000)[scale()]
    assert draws.max() <= 2
    assert_mean(draws, 2 * 5 / 6)


@pytest.mark.slow
def test_a_start_is_found_when_a_bound_must_reach_distant_data():
    limit = bm.random_variable(lambda: dist.Pareto(1.0, 3.0))
    y = variable(lambda: dist.Uniform(0.0, limit()))
    draws = infer([limit()], {y: tensor([500.0, 20.0, 300.0])}, num_samples=4000)[limit()]
    assert_mean(draws, dist.Pareto(500.0, 6.0).mean)


@pytest.mark.parametrize(
    "components",
    [
        dist.Pareto(tensor([1.0, 1.5]), tensor([1.0, 2.0])),
        dist.Uniform(tensor([0.0, 1.0]), tensor([2.0, 4.0])),
        dist.GeneralizedPareto(tensor([0.0, 0.5]), 1.0, tensor([-0.3, 0.2])),
    ],
    ids=lambda components: type(components).__name__,
)
def test_a_mixture_covers_the_supports_of_all_its_components(components):
    mixture = dist.MixtureSameFamily(dist.Categorical(tensor([0.6, 0.4])), components)
    x = variable(lambda: mixture)
    assert_same_distribution(infer([x], num_samples=4000)[x], mixture.sample((20000,)))


def test_the_comparison_notices_a_missing_jacobian(monkeypatch):
    monkeypatch.setattr(dist.ExpTransform, "log_abs_det_jacobian", lambda self, x, y: 0 * x)
    x = variable(lambda: dist.Gamma(3.0, 2.0))
    draws = infer([x])[x]
    with pytest.raises(AssertionError):
        assert_same_distribution(draws, dist.Gamma(3.0, 2.0).sample((10000,)))
