"""BoTorch's own fully Bayesian classes, constructed with NumPy in the place of JAX."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from botorch.models import ModelListGP, SingleTaskGP, fully_bayesian
from botorch.models.fully_bayesian import (
    FullyBayesianLinearSingleTaskGP,
    FullyBayesianSingleTaskGP,
    SaasFullyBayesianSingleTaskGP,
    SaasPyroModel,
)
from botorch.models.fully_bayesian_multitask import (
    MultitaskSaasPyroModel,
    SaasFullyBayesianMultiTaskGP,
)
from botorch.models.transforms import Normalize, Standardize, Warp

import gpnuts
from gpnuts import GPNutsError, GPNutsWarning
from tests.examples import BRIEF, assert_density, ignore_mixing, sine_data
from tests.saas_oracle import prior_moments

TASKS = np.arange(9) % 3
BOUNDS = torch.tensor([[100.0] * 3, [200.0] * 3], dtype=torch.float64)


@pytest.fixture(autouse=True)
def without_jax(monkeypatch):
    monkeypatch.setattr(fully_bayesian, "_HAS_JAX", True)
    monkeypatch.setattr(fully_bayesian, "jnp", np, raising=False)


def multi_task(X, Y, Yvar=None, **kwargs):
    """The task is column 1, with the values 1, 3 and 5; task 7 has no data."""
    tasks = 2 * torch.from_numpy(TASKS).to(X).unsqueeze(-1) + 1
    X = torch.cat([X[:, :1], tasks, X[:, 1:]], -1)
    return SaasFullyBayesianMultiTaskGP(X, Y, 1, Yvar, rank=2, all_tasks=[1, 3, 5, 7], **kwargs)


WARP = {"use_input_warping": True, "indices_to_warp": [0, 2]}
FORMS = {
    "saas": (SaasFullyBayesianSingleTaskGP, {}, {}),
    "saas-warp": (SaasFullyBayesianSingleTaskGP, WARP, {"warped": [0, 2]}),
    "matern-known-noise": (FullyBayesianSingleTaskGP, {}, {"known_noise": 0.05}),
    "linear": (FullyBayesianLinearSingleTaskGP, {}, {"linear": True}),
    "linear-warp": (FullyBayesianLinearSingleTaskGP, WARP, {"linear": True, "warped": [0, 2]}),
    "multi-task": (multi_task, {}, {"tasks": TASKS}),
}


def build(name, X, Y):
    constructor, options, form = FORMS[name]
    noise = torch.full_like(Y, form["known_noise"]) if "known_noise" in form else None
    return constructor(X, Y, noise, **options)


def transformed(X, Y, cls=SaasFullyBayesianSingleTaskGP):
    transforms = {
        "input_transform": Normalize(3, bounds=BOUNDS),
        "outcome_transform": Standardize(1),
    }
    return cls(100 + 100 * X, 50 + 10 * Y, **transforms, **WARP)


def mean_at(model, X):
    return model.posterior(X).mean.detach()


@pytest.mark.parametrize("name", FORMS)
def test_density_is_that_of_the_pyro_model(name):
    X, Y = sine_data(9, 3)
    assert_density(build(name, X, Y), X, Y, **FORMS[name][2])


@ignore_mixing
@pytest.mark.parametrize("name", FORMS)
def test_predicts_with_the_model_that_was_sampled(name):
    X, Y = sine_data(9, 3)
    model = build(name, X, Y)
    inputs, original = model.train_inputs[0], type(model)
    gpnuts.fit_fully_bayesian(model, **BRIEF)
    assert isinstance(model, original) and model.num_mcmc_samples == 4
    assert model.hyperposterior.diagnostics.backend == "native"
    members, priors = model.hyperposterior.members, model.hyperposterior.priors
    for member, predicted in enumerate(mean_at(model, inputs)):
        values = {
            name.rpartition(".")[2]: value[member].numpy()
            for name, value in members.items()
            if priors[name].role != "derived"
        }
        mean, covariance, noise = prior_moments(values, X.numpy(), **FORMS[name][2])
        expected = mean + covariance @ np.linalg.solve(covariance + noise, Y[:, 0].numpy() - mean)
        np.testing.assert_allclose(predicted[:, 0], expected, atol=1e-6)


@ignore_mixing
@pytest.mark.parametrize("cls", [SaasFullyBayesianSingleTaskGP, FullyBayesianLinearSingleTaskGP])
def test_refit_replaces_the_warp_and_unfit_removes_it(cls):
    X, Y = sine_data(9, 3)
    model = transformed(X, Y, cls)
    given, potential = model.input_transform, gpnuts.compile_potential(model, "eager")
    for _ in range(2):  # as BoTorch's own fitter leaves it
        model.load_mcmc_samples(
            {
                key: value[:, :2] if key in ("c0", "c1") else value
                for key, value in model.pyro_model.get_dummy_mcmc_samples(3, dtype=X.dtype).items()
            }
        )
    for num_members in (4, 2):
        gpnuts.fit_fully_bayesian(model, **BRIEF | {"num_members": num_members})
        assert sum(isinstance(module, Warp) for module in model.modules()) == 1
        assert mean_at(model, 100 + 100 * X).shape == (num_members, 9, 1)
    point = np.full(potential.dim, 0.3)
    after = gpnuts.compile_potential(model, "eager")
    assert after.value_and_grad(point)[0] == potential.value_and_grad(point)[0]

    gpnuts.unfit(model)
    assert type(model) is cls and model.input_transform is given
    assert model.covar_module is None and not hasattr(model, "hyperposterior")


@ignore_mixing
@pytest.mark.parametrize("name", ["transformed", "matern-known-noise", "multi-task"])
def test_survives_train_copying_and_saving(name):
    X, Y = sine_data(9, 3)

    def fresh():
        return transformed(X, Y) if name == "transformed" else build(name, X, Y)

    inputs = fresh().train_inputs[0]
    model = gpnuts.fit_fully_bayesian(fresh(), **BRIEF)
    buffer = io.BytesIO()
    torch.save(model.state_dict(), buffer)
    buffer.seek(0)
    state = torch.load(buffer, weights_only=True)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies += [gpnuts.load_state_dict(fresh(), state), copy.deepcopy(model).train().eval()]
    copies[0].load_state_dict(state)
    for other in copies:
        torch.testing.assert_close(mean_at(other, inputs), mean_at(model, inputs))
        assert other.hyperposterior.summary() == model.hyperposterior.summary()
    if name != "transformed":  # BoTorch cannot load a warp of some of the inputs
        by_botorch = fresh()
        by_botorch.load_state_dict(state)
        torch.testing.assert_close(mean_at(by_botorch, inputs), mean_at(model, inputs))


@ignore_mixing
def test_conditioned_model_is_stale_and_refits_on_all_rows():
    X, Y = sine_data(10, 3)
    model = gpnuts.fit_fully_bayesian(build("saas", X[:9], Y[:9]), **BRIEF)
    with torch.no_grad():
        model.posterior(X)
        conditioned = model.condition_on_observations(X[9:], Y[9:])
    assert conditioned.hyperposterior.stale and not model.hyperposterior.stale
    assert_density(conditioned, X, Y)
    gpnuts.fit_fully_bayesian(conditioned, **BRIEF | {"num_members": 2})
    assert mean_at(conditioned, X).shape == (2, 10, 1) and not conditioned.hyperposterior.stale


@ignore_mixing
def test_fits_and_loads_inside_a_list_in_float32():
    X, Y = (tensor.float() for tensor in sine_data(9, 3))

    def fresh():
        return ModelListGP(build("saas-warp", X, Y), SingleTaskGP(X, -Y))

    model = gpnuts.fit_fully_bayesian(fresh(), **BRIEF)
    loaded = gpnuts.load_state_dict(fresh(), model.state_dict())
    assert mean_at(model, X).dtype == torch.float32
    torch.testing.assert_close(mean_at(loaded, X), mean_at(model, X))


@ignore_mixing
def test_failed_load_leaves_the_earlier_fit(monkeypatch):
    X, Y = sine_data(9, 3)
    model = gpnuts.fit_fully_bayesian(build("saas-warp", X, Y), **BRIEF)
    before, hyperposterior = mean_at(model, X), model.hyperposterior

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(SaasPyroModel, "load_mcmc_samples", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gpnuts.fit_fully_bayesian(model, **BRIEF)
    assert model.hyperposterior is hyperposterior and torch.equal(mean_at(model, X), before)


@ignore_mixing
def test_multi_task_warp_is_not_sampled_because_it_never_predicts():
    X, Y = sine_data(9, 3)
    model = multi_task(X, Y, pyro_model=MultitaskSaasPyroModel(use_input_warping=True))
    with pytest.warns(GPNutsWarning, match="without its warp"):
        gpnuts.fit_fully_bayesian(model, **BRIEF)
    assert not any("concentration" in name for name in model.hyperposterior.draws)


def test_unknown_pyro_model_is_refused_by_name():
    class SparserPyroModel(SaasPyroModel):
        pass

    class SparserGP(SaasFullyBayesianSingleTaskGP):
        _pyro_model_class = SparserPyroModel

    with pytest.raises(GPNutsError, match="SparserPyroModel"):
        gpnuts.fit_fully_bayesian(SparserGP(*sine_data(9, 3)))


@ignore_mixing
@pytest.mark.cuda
@pytest.mark.parametrize("name", ["saas-warp", "multi-task"])
def test_stays_on_the_gpu(name):
    model = build(name, *(tensor.cuda() for tensor in sine_data(9, 3)))
    inputs = model.train_inputs[0]
    gpnuts.fit_fully_bayesian(model, **BRIEF)
    assert mean_at(model, inputs).is_cuda and "lengthscale" in model.hyperposterior.summary()
