"""What cannot be compiled gets the right posterior on the eager backend, with one warning."""

import inspect
import re

import numpy as np
import pytest
import torch
from arviz_stats.base import array_stats
from botorch.models import ModelListGP, SingleTaskGP
from gpytorch.kernels import Kernel
from gpytorch.means import ZeroMean
from gpytorch.priors import LogNormalPrior
from scipy import stats

from gpnuts import GPNutsError, GPNutsWarning
from tests.examples import mostly_slow
from tests.fit.oracles import (
    SHORT_IS_FINE,
    assert_members_equal_copies,
    fit,
    holding,
    log_likelihood,
)
from tests.fit.parts import GP, data

NAME = "covar_module.lengthscale"
THRESHOLD = 0.45


def branching(r, lengthscale):
    if lengthscale < THRESHOLD:
        return torch.exp(-(r**2))
    return 1 / (1 + r**2)


def python_number(r, lengthscale):
    return torch.exp(-(r**2)) * (1 + 0.1 * lengthscale.item())


def through_numpy(r, lengthscale):
    return torch.exp(-(r**2)) * (1 + 0.1 * float(lengthscale.detach().numpy().sum()))


def matrix_exponential(r, lengthscale):
    return torch.linalg.matrix_exp(-r[..., None, None].square())[..., 0, 0]


def first_line(function):
    return f"test_fallback.py, line {inspect.getsourcelines(function)[1] + 1}"


CAUSES = {
    branching: first_line(branching),
    python_number: first_line(python_number),
    through_numpy: first_line(through_numpy),
    matrix_exponential: "matrix_exp",
}


class Radial(Kernel):
    has_lengthscale = True

    def __init__(self, profile, **options):
        super().__init__(lengthscale_prior=LogNormalPrior(-1.0, 0.5), **options)
        self.profile = profile

    def forward(self, x1, x2, **_):
        return self.profile((x1 - x2.mT) / self.lengthscale, self.lengthscale)


def build(profile):
    """A model in which only the lengthscale is sampled."""
    model = GP(*data(6, 1), Radial(profile), ZeroMean())
    model.likelihood.noise = 0.05
    model.likelihood.requires_grad_(False)
    return model


@torch.no_grad()
def quadrature(profile):
    """Return lengthscales and their posterior masses."""
    # Midpoints, with the jump of `branching` on the edge between two cells.
    grid, model = THRESHOLD * np.exp(0.04 * (np.arange(-70, 60) + 0.5)), build(profile)
    likelihood = [log_likelihood(holding(model, {NAME: x})).exp() for x in torch.tensor(grid)]
    mass = np.array(likelihood) * stats.norm(-1.0, 0.5).pdf(np.log(grid))
    return grid, mass / mass.sum()


def assert_right_posterior(model, profile):
    grid, mass = quadrature(profile)
    draws = model.hyperposterior.draws[NAME].flatten(1).numpy()
    for statistic in np.log, lambda x: 1.0 * (x < THRESHOLD):
        expected = mass @ statistic(grid)
        variance = mass @ (statistic(grid) - expected) ** 2
        error = np.sqrt(variance / array_stats.ess(statistic(draws), method="mean"))
        assert abs(statistic(draws).mean() - expected) < 4 * error


def fit_with_one_warning(model, cause, **options):
    with pytest.warns(GPNutsWarning) as caught:
        fit(model, **options)
    ours = [warning for warning in caught if warning.category is GPNutsWarning]
    if "num_samples" in options:  # A run of fixed length may also be too short.
        ours = [w for w in ours if not re.search("not converged|diverged", str(w.message))]
    (warning,) = ours
    assert cause in str(warning.message)
    assert warning.filename.endswith("oracles.py")  # The line that called the fit.
    return model


@pytest.mark.parametrize("profile", mostly_slow(CAUSES))
def test_the_posterior_is_right_and_one_warning_names_the_cause(profile):
    model = fit_with_one_warning(build(profile), CAUSES[profile], num_members=3)
    assert model.hyperposterior.diagnostics.backend == "eager"
    assert_right_posterior(model, profile)
    assert_members_equal_copies(model, lambda: build(profile))


@pytest.mark.parametrize("profile", CAUSES)
def test_a_named_backend_raises_and_leaves_the_model_alone(profile):
    model = build(profile)
    with pytest.raises(GPNutsError, match=CAUSES[profile]):
        fit(model, backend="native")
    assert type(model) is GP
    assert not hasattr(model, "hyperposterior")


@pytest.mark.filterwarnings(SHORT_IS_FINE)
def test_a_branch_that_flips_only_at_the_last_draw():
    def late(r, lengthscale):
        return torch.exp(-(r**2)) * (1.5 if abs(lengthscale - special) < 1e-7 else 1.0)

    special = -1.0
    special = fit(build(late), num_samples=256).hyperposterior.draws[NAME][-1, -1].item()
    fit(build(late), num_samples=200, backend="native")
    model = fit_with_one_warning(build(late), first_line(late), num_samples=256)
    assert model.hyperposterior.diagnostics.backend == "eager"
    assert_right_posterior(model, late)


def test_a_branch_that_never_flips_stays_native():
    def checked(r, lengthscale):
        if not torch.all(lengthscale > 0) or torch.isnan(r).any():
            raise ValueError("The lengthscale must be positive.")
        return torch.exp(-(r**2))

    model = fit(build(checked))
    assert model.hyperposterior.diagnostics.backend == "native"
    assert_right_posterior(model, checked)


def test_several_outputs_and_models_share_one_warning():
    def child(m):
        kernel = Radial(matrix_exponential, batch_shape=torch.Size([m] if m > 1 else []))
        return SingleTaskGP(*data(6, 1, m), covar_module=kernel)

    model = ModelListGP(child(2), child(1))
    fit_with_one_warning(model, "matrix_exp", num_samples=2, num_members=2, warmup_steps=2)
    assert {child.hyperposterior.diagnostics.backend for child in model.models} == {"eager"}
