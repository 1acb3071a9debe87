import copy
import io
import pickle

import numpy as np
import pytest
import torch
from botorch.exceptions import InputDataWarning
from botorch.models.transforms import Normalize
from botorch.sampling.pathwise import draw_matheron_paths
from scipy import stats

import gpnuts
from gpnuts import GPNutsError, SaasGP
from gpnuts.models import SaasKernel
from tests.examples import BRIEF, assert_density, ignore_mixing, sine_data
from tests.saas_oracle import FLOOR

LENGTHSCALE = "covar_module.base_kernel.lengthscale"


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    X, Y = sine_data(25, 5)
    return gpnuts.fit_fully_bayesian(SaasGP(X, 50 + 10 * Y), disable_progbar=True)


@pytest.mark.parametrize("warped", [None, [0, 2]])
def test_density_is_that_of_botorchs_saas_model(warped):
    X, Y = sine_data(8, 3)
    model = SaasGP(X, 50 + 10 * Y, use_input_warping=bool(warped), indices_to_warp=warped)
    assert_density(model, X, Y, warped=warped)


def test_without_data_draws_follow_forward_simulation_of_the_prior():
    empty = torch.empty(0, 5, dtype=torch.float64)
    model = SaasGP(empty, empty[:, :1], outcome_transform=None)
    gpnuts.fit_fully_bayesian(model, num_samples=8000, seed=0, disable_progbar=True)
    rng = np.random.default_rng(0)
    tau = 0.1 * abs(rng.standard_cauchy(20_000))
    forward = {
        "covar_module.base_kernel.tau": tau,
        LENGTHSCALE: (tau * abs(rng.standard_cauchy(20_000))) ** -0.5,
        "covar_module.outputscale": rng.gamma(2, 1 / 0.15, 20_000),
        "likelihood.noise_covar.noise": FLOOR + rng.gamma(0.9, 1 / 10, 20_000),
        "mean_module.constant": rng.normal(size=20_000),
    }
    for name, expected in forward.items():
        draws = model.hyperposterior.draws[name].reshape(8000, -1)[::8, 0]
        plotted = model.hyperposterior.priors[name].samples
        assert stats.ks_2samp(draws, expected).pvalue > 1e-3, name
        assert stats.ks_2samp(plotted.reshape(len(plotted), -1)[:, 0], expected).pvalue > 1e-3, name


def test_finds_the_relevant_input_and_predicts_in_the_users_units(fitted):
    assert fitted.hyperposterior.diagnostics.backend == "native"
    assert fitted.hyperposterior.draws[LENGTHSCALE].shape[2:] == (1, 5)
    assert fitted.median_lengthscale[0] < 0.2 * fitted.median_lengthscale[1:].min()
    peak_and_trough = torch.tensor([[np.pi / 12] * 5, [np.pi / 4] * 5], dtype=torch.float64)
    high, low = fitted.posterior(peak_and_trough).mixture_mean.flatten()
    assert high > 60 and low < 40


def test_members_hold_the_derived_lengthscale(fitted):
    held = fitted.covar_module.base_kernel.lengthscale
    torch.testing.assert_close(held, fitted.hyperposterior.members[LENGTHSCALE])


def test_pathwise_samples_have_the_posteriors_mean(fitted):
    X = torch.rand(3, 5, dtype=torch.float64)
    values = draw_matheron_paths(fitted, torch.Size([200]))(X).reshape(200, 16, 3)
    posterior = fitted.posterior(X)
    error = values.mean((0, 1)) - posterior.mixture_mean.flatten()
    assert (error.abs() < 0.5 * posterior.mixture_variance.flatten().sqrt()).all()


@ignore_mixing
def test_warped_model_in_other_units_survives_pickling_and_saving():
    X, Y = sine_data(8, 3)

    def build():
        return SaasGP(100 + 100 * X, Y, use_input_warping=True, input_transform=Normalize(3))

    model = gpnuts.fit_fully_bayesian(pickle.loads(pickle.dumps(build())), **BRIEF)
    buffer, loaded = io.BytesIO(), build()
    torch.save(model.state_dict(), buffer)
    buffer.seek(0)
    gpnuts.load_state_dict(loaded, torch.load(buffer, weights_only=True))
    points = 120 + 60 * torch.rand(4, 3, dtype=torch.float64)
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), loaded):
        torch.testing.assert_close(other.posterior(points).mean, model.posterior(points).mean)


@ignore_mixing
def test_each_output_has_its_own_lengthscales():
    X, Y = sine_data(25, 3)
    model = SaasGP(X, torch.cat([Y, torch.sin(6 * X[:, 2:])], -1), torch.full((25, 2), 0.01).to(X))
    gpnuts.fit_fully_bayesian(model, **BRIEF)
    assert model.median_lengthscale.argmin(-1).tolist() == [0, 2]


def test_lengthscale_can_be_set():
    kernel = SaasKernel(2, batch_shape=torch.Size([3]))
    kernel.tau = torch.tensor([0.1, 1.0, 10.0])
    kernel.lengthscale = torch.tensor([0.5, 2.0])
    torch.testing.assert_close(kernel.lengthscale, torch.tensor([0.5, 2.0]).expand(3, 1, 2))


def test_bad_input_is_named():
    X, Y = sine_data(8, 3)
    with pytest.raises(GPNutsError, match="unsqueeze"):
        SaasGP(X, Y[:, 0])
    with pytest.raises(GPNutsError, match="Normalize"):
        SaasGP(X + 1, Y, use_input_warping=True)
    with pytest.raises(GPNutsError, match="use_input_warping"):
        SaasGP(X, Y, indices_to_warp=[0])
    with pytest.raises(GPNutsError, match="not fitted"):
        SaasGP(X, Y).median_lengthscale  # noqa: B018
    with pytest.warns(InputDataWarning, match="unit cube"):
        SaasGP(X + 1, Y)
