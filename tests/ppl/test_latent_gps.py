"""GPs that are not exact, against importance sampling from their priors."""

import pytest
import torch
import torch.distributions as dist
from torch import tensor

import gpnuts.ppl as bm
from tests.ppl.programs import assert_mean, infer, variable, weighted_mean

X = tensor([0.0, 0.4, 1.1, 2.0])
NUM_PRIOR_DRAWS = 200_000
LIKELIHOODS = {
    "Poisson": (lambda f: dist.Poisson(f.exp()), tensor([0, 1, 4, 2])),
    "Bernoulli": (lambda f: dist.Bernoulli(logits=3 * f), tensor([0.0, 0.0, 1.0, 1.0])),
    "StudentT": (lambda f: dist.StudentT(4.0, f, 0.7), tensor([-0.5, 3.0, 0.2, 1.0])),
}


def covariance(lengthscale):
    distance = (X[:, None] - X) / lengthscale[..., None, None]
    return torch.exp(-0.5 * distance**2) + 0.05 * torch.eye(len(X))


@bm.random_variable
def lengthscale():
    return dist.LogNormal(0.0, 0.5)


@bm.random_variable
def white():
    return dist.Normal(torch.zeros(len(X)), 1.0)


@bm.functional
def non_centred():
    return torch.linalg.cholesky(covariance(lengthscale())) @ white()


@bm.random_variable
def centred():
    return dist.MultivariateNormal(torch.zeros(len(X)), covariance(lengthscale()))


@bm.random_variable
def by_its_factor():
    factor = torch.linalg.cholesky(covariance(lengthscale()))
    return dist.MultivariateNormal(torch.zeros(len(X)), scale_tril=factor)


@pytest.mark.parametrize(
    ("name", "f"),
    [
        *[(name, non_centred) for name in LIKELIHOODS],
        ("Poisson", centred),
        ("StudentT", by_its_factor),
    ],
)
def test_a_latent_gp(name, f):
    likelihood, data = LIKELIHOODS[name]
    y = variable(lambda: likelihood(f()))
    samples = infer([lengthscale(), f()], {y: data}, 2000, target_accept_prob=0.95)
    scales = dist.LogNormal(0.0, 0.5).sample((NUM_PRIOR_DRAWS,))
    values = dist.MultivariateNormal(torch.zeros(len(X)), covariance(scales)).sample()
    log_weights = likelihood(values).log_prob(data).sum(-1)
    assert_mean(samples[lengthscale()], *weighted_mean(scales, log_weights))
    assert_mean(samples[f()], *weighted_mean(values, log_weights))
    assert_mean(samples[f()] ** 2, *weighted_mean(values**2, log_weights))


def test_several_gps_share_a_hierarchical_prior():
    data = tensor([[0.1, 0.3, 0.4, 0.2], [1.0, 1.2, 0.9, 1.1], [-1.0, 0.5, -0.6, 1.0]])

    @bm.random_variable
    def own_lengthscale():
        with bm.plate("curves", 3):
            return dist.LogNormal(lengthscale().log(), 0.5)

    y = variable(lambda: dist.MultivariateNormal(torch.zeros(4), covariance(own_lengthscale())))
    samples = infer([lengthscale(), own_lengthscale()], {y: data}, 2000, target_accept_prob=0.95)
    shared = dist.LogNormal(0.0, 0.5).sample((NUM_PRIOR_DRAWS, 1))
    own = dist.LogNormal(shared.log().expand(-1, 3), 0.5).sample()
    log_weights = dist.MultivariateNormal(torch.zeros(4), covariance(own)).log_prob(data).sum(-1)
    assert_mean(samples[lengthscale()], *weighted_mean(shared[:, 0], log_weights))
    assert_mean(samples[own_lengthscale()], *weighted_mean(own, log_weights))
