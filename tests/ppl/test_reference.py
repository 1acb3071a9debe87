"""Four posteriors of posteriordb (https://github.com/stan-dev/posteriordb)."""

import json

import pytest
import torch
import torch.distributions as dist

import gpnuts.ppl as bm
from tests.ppl.programs import assert_mean, infer, variable


def half_normal(scale):
    return bm.random_variable(lambda: dist.HalfNormal(scale))


def squared_exponential(x):
    rho, alpha = bm.random_variable(lambda: dist.Gamma(25.0, 4.0)), half_normal(2.0)
    return rho, alpha, lambda: alpha() ** 2 * torch.exp(-0.5 * ((x[:, None] - x) / rho()) ** 2)


def gp_regr(x, y):
    rho, alpha, kernel = squared_exponential(x)
    sigma = half_normal(1.0)
    outcome = variable(lambda: dist.MultivariateNormal(0 * x, kernel() + sigma() * torch.eye(11)))
    return {"rho": rho(), "alpha": alpha(), "sigma": sigma()}, {outcome: y}


def gp_pois_regr(x, k):
    rho, alpha, kernel = squared_exponential(x)
    z = bm.random_variable(lambda: dist.Normal(0 * x, 1.0))
    f = bm.functional(lambda: torch.linalg.cholesky(kernel() + 1e-10 * torch.eye(11)) @ z())
    counts = variable(lambda: dist.Poisson(f().exp()))
    return {"rho": rho(), "alpha": alpha(), "f": f()}, {counts: k}


def autoregression(y):
    lags = torch.stack([y[5 - lag : -lag] for lag in range(1, 6)], -1)
    alpha = bm.random_variable(lambda: dist.Normal(0.0, 10.0))
    beta = bm.random_variable(lambda: dist.Normal(torch.zeros(5), 10.0))
    sigma = bm.random_variable(lambda: dist.HalfCauchy(2.5))
    series = variable(lambda: dist.Normal(alpha() + lags @ beta(), sigma()))
    return {"alpha": alpha(), "beta": beta(), "sigma": sigma()}, {series: y[5:]}


def gauss_mix(y):
    mu = bm.random_variable(lambda: bm.Ordered(dist.Normal(torch.zeros(2), 2.0)))
    sigma = half_normal(torch.full((2,), 2.0))
    theta = bm.random_variable(lambda: dist.Beta(5.0, 5.0))

    @bm.random_variable
    def points():
        weights = dist.Categorical(torch.stack([theta(), 1 - theta()]))
        return dist.MixtureSameFamily(weights, dist.Normal(mu(), sigma()))

    return {"mu": mu(), "sigma": sigma(), "theta": theta()}, {points(): y}


@pytest.mark.parametrize(
    ("name", "model", "target_accept_prob"),
    [
        ("gp_pois_regr-gp_regr", gp_regr, 0.9),
        ("gp_pois_regr-gp_pois_regr", gp_pois_regr, 0.99),
        ("arK-arK", autoregression, 0.8),
        ("low_dim_gauss_mix-low_dim_gauss_mix", gauss_mix, 0.8),
    ],
)
def test_a_reference_posterior(shared, name, model, target_accept_prob):
    case = json.loads((shared / "reference" / f"{name}.json").read_text())
    data = {
        key: torch.tensor(values, dtype=torch.float64)
        for key, values in case["data"].items()
        if isinstance(values, list)
    }
    queries, observations = model(**data)
    samples = infer(queries.values(), observations, 2000, 4, target_accept_prob=target_accept_prob)
    for label, moments in case["reference"].items():
        key, _, index = label.rstrip("]").partition("[")
        draws = samples[queries[key]][..., int(index) - 1] if index else samples[queries[key]]
        assert_mean(draws, moments["mean"], moments["mcse_mean"])
        assert draws.std() == pytest.approx(moments["sd"], rel=0.1)
        if "quadrature" in case:
            assert_mean(draws, case["quadrature"][label]["mean"])
