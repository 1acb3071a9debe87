"""Default fits of latent GPs predict well: on real data, and through outliers."""

import pytest
import torch
from botorch.models import SingleTaskGP, SingleTaskVariationalGP
from gpytorch.likelihoods import StudentTLikelihood

from benchmarks import latent
from tests.fit.oracles import fit
from tests.latent.examples import IGNORE_BOTORCH

pytestmark = pytest.mark.filterwarnings("error::gpnuts.GPNutsWarning", *IGNORE_BOTORCH)


@pytest.mark.parametrize("name", ["Votes", pytest.param("Doctor visits", marks=pytest.mark.slow)])
def test_held_out_density_is_at_least_that_of_the_variational_fit(name):
    ours, theirs = latent.held_out_scores(name, 60)
    assert ours >= theirs


def test_student_t_noise_recovers_a_curve_through_outliers():
    X, grid = (torch.linspace(0, 1, n, dtype=torch.float64)[:, None] for n in (50, 101))
    Y = torch.sin(7 * X) + 0.05 * torch.randn_like(X)
    Y[4::10] += torch.tensor([[3.0], [-4.0], [2.5], [5.0], [-3.0]])

    def error(model):
        return (
            (fit(model).posterior(grid).mixture_mean - torch.sin(7 * grid)).square().mean().sqrt()
        )

    robust = error(SingleTaskVariationalGP(X, Y, StudentTLikelihood()))
    assert robust < 0.05
    assert robust < error(SingleTaskGP(X, Y)) / 5
