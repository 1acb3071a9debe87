"""Data, settings and a check that the tests of whole fits share."""

import pytest
import torch

import gpnuts
from tests.saas_oracle import log_joint

LENGTHSCALE, NOISE, MEAN = "covar_module.lengthscale", "likelihood.noise", "mean_module.constant"

# For tests of plumbing: too few draws to judge, so a fit may warn about its mixing.
BRIEF = {"num_samples": 16, "warmup_steps": 40, "num_members": 4, "disable_progbar": True}
ignore_mixing = pytest.mark.filterwarnings("ignore::gpnuts.errors.GPNutsWarning")


def mostly_slow(cases):
    """Every fourth case runs in the quick tests, and the others in the slow ones."""
    return [pytest.param(x, marks=pytest.mark.slow) if k % 4 else x for k, x in enumerate(cases)]


def sine_data(n, d):
    """Only the first input matters."""
    X = torch.rand(n, d, dtype=torch.float64)
    Y = torch.sin(6 * X[:, :1]) + 0.05 * torch.randn(n, 1, dtype=torch.float64)
    return X, (Y - Y.mean()) / Y.std()


def assert_density(model, X, Y, **form):
    """The World that a fit samples has the oracle's density, at an arbitrary point."""
    world = gpnuts.to_world(model)
    moved = {
        node: world[node] * (1 + torch.rand_like(world[node])) + 0.1 for node in world.latent_nodes
    }
    values = {node.arguments[0].rpartition(".")[2]: value.numpy() for node, value in moved.items()}
    expected = log_joint(values, X.numpy(), Y[:, 0].numpy(), **form)
    assert world.replace(moved).log_prob().item() == pytest.approx(expected, abs=1e-6)
