"""Small models whose posteriors are known."""

import pytest
import torch
import torch.distributions as dist

import gpnuts.ppl as bm

# A few steps, taken for their bits, leave a poor guide.
unconverged = pytest.mark.filterwarnings("ignore:The guide is not to be trusted")

FLIPS = torch.tensor([1.0] * 6 + [0.0] * 4, dtype=torch.float64)
X = torch.tensor([[1.0, -1.0], [1.0, 0.0], [1.0, 0.5], [1.0, 2.0], [1.0, 3.0]]).double()
Y = torch.tensor([-0.5, 0.8, 1.1, 3.0, 3.5], dtype=torch.float64)
COVARIANCE = torch.linalg.inv(torch.eye(2) / 4 + X.T @ X / 0.25)
MEAN = COVARIANCE @ X.T @ Y / 0.25


def variable(function):
    return bm.random_variable(function)


def zeros(*shape):
    return bm.param(lambda: torch.zeros(shape, dtype=torch.float64))


def fitted(fit, num_steps=2000, rates=(0.03, 0.003, 0.0005), **options):
    """Run at falling learning rates on the native backend, and return the world."""
    for rate in rates:
        fit.learning_rate = rate
        with pytest.MonkeyPatch.context() as patch:
            if rate != rates[-1]:
                patch.setattr(bm.vi, "warn", lambda _: None)
            world = fit.infer(num_steps, show_progress_bar=False, **options)
    assert fit.backend == "native"
    return world


bias = variable(lambda: dist.Beta(10.0, 10.0))
flips = variable(lambda: dist.Bernoulli(bias()))
log_counts = bm.param(lambda: torch.tensor([15.0, 15.0], dtype=torch.float64).log())
bias_guide = variable(lambda: dist.Beta(*log_counts().exp()))


def coin(**options):
    return bm.vi.VariationalInfer({bias(): bias_guide()}, {flips(): FLIPS}, seed=0, **options)


weights = variable(lambda: dist.Normal(torch.zeros(2), 2.0))
response = variable(lambda: dist.Normal(X @ weights(), 0.5))
loc, log_scale = zeros(2), zeros(2)
weights_guide = variable(lambda: dist.Normal(loc(), log_scale().exp()))


def regression(**options):
    pairs = {weights(): weights_guide()}
    return bm.vi.VariationalInfer(pairs, {response(): Y}, **{"seed": 0} | options)


across = variable(lambda: dist.Normal(0.0, 1.0))
bend = variable(lambda: dist.Normal(across() ** 2, 0.2))
offset = variable(lambda: dist.Normal(bend(), 3.0))
BANANA = [across(), bend()], {offset(): torch.tensor(2.0, dtype=torch.float64)}


def banana_quadrature():
    """Grid points `across`, their weights, and the mean of `bend` at each."""
    grid = torch.linspace(-6, 6, 24001, dtype=torch.float64)
    log_weights = -(grid**2) / 2 + dist.Normal(grid**2, 9.04**0.5).log_prob(torch.tensor(2.0))
    return grid, log_weights.softmax(0), (9 * grid**2 + 0.04 * 2) / 9.04
