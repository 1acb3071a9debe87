"""The contract of `fit_fully_bayesian`: options, odd and bad input, warm starts, atomicity."""

import copy
import pickle

import gpytorch
import numpy as np
import psutil
import pytest
import torch
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
from botorch.models.transforms.input import Normalize
from gpytorch import kernels
from gpytorch.constraints import GreaterThan, Positive
from gpytorch.likelihoods import (
    BernoulliLikelihood,
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
)
from gpytorch.means import ConstantMean, LinearMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import LogNormalPrior, UniformPrior

import gpnuts
from gpnuts import GPNutsError, ensemble
from gpnuts.adapters.checks import MAX_OBSERVATIONS
from tests.adapters.helpers import LENGTHSCALE, NOISE, PlainGP, adapter_of, data, fit

X, Y = data(12, 2, 1)
CONSTANT = "mean_module.constant"
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(diverge|converge|R-hat|ESS):gpnuts.GPNutsWarning"
)


def snapshot(model):
    """All that a fit may change: classes, modes, parameters by identity, and every value."""
    modules = [(type(module), module.training) for module in model.modules()]
    parameters = [(id(p), p.requires_grad) for p in model.parameters()]
    tensors = [*model.parameters(), *model.buffers(), *(getattr(model, "train_inputs", None) or ())]
    values = pickle.dumps([t.detach().numpy() for t in tensors if torch.is_tensor(t)])
    return (
        modules,
        parameters,
        values,
        [id(getattr(m, "hyperposterior", None)) for m in model.modules()],
    )


def test_draws_members_and_model_agree():
    kernel = kernels.ScaleKernel(kernels.RBFKernel(2))
    model = fit(
        PlainGP(X, Y[:, 0], kernel, mean=ConstantMean()),
        num_samples=60,
        num_chains=3,
        num_members=6,
    )
    draws, members = model.hyperposterior.draws, model.hyperposterior.members
    assert {name: value.shape for name, value in draws.items()} == {
        NOISE: (3, 20, 1),
        CONSTANT: (3, 20),
        "covar_module.outputscale": (3, 20),
        "covar_module.base_kernel.lengthscale": (3, 20, 1, 2),
    }
    for name, value in members.items():
        torch.testing.assert_close(value, draws[name][:, [5, 15]].flatten(0, 1))
        module, _, attribute = name.rpartition(".")
        torch.testing.assert_close(getattr(model.get_submodule(module), attribute), value)


def test_draws_hold_the_attribute_where_a_kernel_applies_its_own_transform():
    class Scaled(kernels.RBFKernel):
        def __init__(self):
            super().__init__()
            self.raw_gain = torch.nn.Parameter(torch.zeros(1, 1))
            self.register_prior("gain_prior", UniformPrior(2.0, 3.0), "gain")

        @property
        def gain(self):
            return self.raw_gain.exp()

        def forward(self, x1, x2, **options):
            return super().forward(x1 * self.gain, x2 * self.gain, **options)

    gain = fit(PlainGP(X, Y[:, 0], Scaled())).hyperposterior.draws["covar_module.gain"]
    assert 2 < gain.min() < 2.2 and 2.8 < gain.max() < 3


@pytest.mark.parametrize("way", ["model", "parameter", "prior"])
def test_a_refit_still_follows_what_a_prior_has_captured(way):
    model = PlainGP(X, Y[:, 0], kernels.RBFKernel(2))
    shift = model.covar_module.shift = torch.nn.Parameter(X.new_zeros(()))
    prior, closure = {
        "model": (
            LogNormalPrior(0.0, 1.0),
            lambda m: m.lengthscale / model.covar_module.shift.exp(),
        ),
        "parameter": (LogNormalPrior(0.0, 1.0), lambda m: m.lengthscale / shift.exp()),
        "prior": (LogNormalPrior(shift, X.new_ones(2)), "lengthscale"),
    }[way]
    model.covar_module.register_prior("lengthscale_prior", prior, closure)
    point = np.array([0.1, -0.2, 0.7, -2.0])
    before = gpnuts.compile_potential(model, "eager").value_and_grad(point)
    after = gpnuts.compile_potential(fit(model), "eager").value_and_grad(point)
    np.testing.assert_allclose(np.hstack(after), np.hstack(before))
    assert "given shift" in model.hyperposterior.priors[LENGTHSCALE].prior


def test_a_kernel_borrowed_from_a_fitted_model_is_read_in_its_own_shape():
    kernel = fit(SingleTaskGP(X, Y)).covar_module
    draws = fit(SingleTaskGP(X, -Y, covar_module=kernel)).hyperposterior.draws
    assert draws[LENGTHSCALE].shape[2:] == (1, 2)


def test_a_constraint_with_a_mismatched_inverse():
    model = fit(PlainGP(X, Y[:, 0], kernels.RBFKernel(lengthscale_constraint=Positive(torch.exp))))
    torch.testing.assert_close(
        model.covar_module.lengthscale, model.hyperposterior.members[LENGTHSCALE]
    )
    with pytest.raises(GPNutsError, match="covar_module.lengthscale.*inv_transform"):
        fit(PlainGP(X, Y[:, 0], kernels.RBFKernel(lengthscale_constraint=Positive(torch.cosh))))


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 16),
        ({"num_samples": 8}, 8),
        ({"thinning": 100}, 3),
        (
            {
                "warmup_steps": 32,
                "num_samples": 16,
                "thinning": 5,
                "max_tree_depth": 6,
                "jit_compile": True,
            },
            4,
        ),
    ],
)
def test_the_number_of_members(options, count):
    assert fit(SingleTaskGP(X, Y), **options).batch_shape == (count,)


def test_a_seed_fixes_the_draws_whatever_the_random_initial_values():
    def draws(seed):
        return fit(PlainGP(X, Y[:, 0], mean=LinearMean(2)), seed=seed).hyperposterior.draws[NOISE]

    assert torch.equal(draws(1), draws(1))
    assert not torch.equal(draws(1), draws(2))


ODD = {
    "no rows": lambda: SingleTaskGP(X[:0], Y[:0], outcome_transform=None),
    "one row": lambda: SingleTaskGP(X[:1], Y[:1]),
    "constant targets": lambda: SingleTaskGP(X, 0 * Y + 3),
    "constant targets, no priors": lambda: PlainGP(X, 0 * Y[:, 0] + 3, mean=ConstantMean()),
    "constant column": lambda: PlainGP(X * torch.tensor([1, 0]), Y[:, 0], kernels.RBFKernel(2)),
    "duplicate rows": lambda: SingleTaskGP(X.repeat(2, 1), Y.repeat(2, 1)),
    "tiny fixed noise": lambda: SingleTaskGP(X, Y, 0 * Y + 1e-12),
    "float32": lambda: SingleTaskGP(X.float(), Y.float()),
    "data with gradients": lambda: SingleTaskGP(X.clone().requires_grad_(), Y),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_input_just_works(name):
    model = ODD[name]()
    dtype = model.train_targets.dtype
    hyperposterior = fit(model).hyperposterior
    assert hyperposterior.diagnostics.backend == "native"
    assert hyperposterior.diagnostics.min_ess >= 64 and hyperposterior.diagnostics.max_rhat <= 1.1
    mean = model.posterior(X[:3].to(dtype) + 0.01).mixture_mean
    assert mean.dtype == hyperposterior.draws[LENGTHSCALE].dtype == dtype
    assert mean.isfinite().all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_need_not_be_enabled(mode):
    expected = fit(gpnuts.SaasGP(X, Y)).hyperposterior.draws[NOISE]
    model = gpnuts.SaasGP(X, Y)
    with mode():
        assert torch.equal(fit(model).hyperposterior.draws[NOISE], expected)
        assert not torch.is_grad_enabled()


@pytest.mark.cuda
def test_a_model_on_the_gpu_stays_there():
    kernel = kernels.ScaleKernel(
        kernels.RBFKernel(lengthscale_prior=LogNormalPrior(0.0, 1.0)), UniformPrior(0.5, 2.0)
    )
    on_cpu = fit(SingleTaskGP(X, Y, covar_module=copy.deepcopy(kernel)))
    model = fit(SingleTaskGP(X.cuda(), Y.cuda(), covar_module=kernel))
    assert model.hyperposterior.draws[NOISE].is_cuda
    mean = model.posterior(X.cuda()).mixture_mean
    assert mean.is_cuda
    torch.testing.assert_close(mean.cpu(), on_cpu.posterior(X).mixture_mean, atol=0.1, rtol=0)


def test_members_predict_with_the_state_that_was_sampled():
    def build(x):
        kernel = kernels.RFFKernel(8)
        return SingleTaskGP(x, Y, covar_module=kernel, input_transform=Normalize(2))

    moved = build(X)
    moved.set_train_data(10 * X, strict=False)
    means = [fit(model).posterior(10 * X[:3]).mean for model in (moved, build(10 * X))]
    torch.testing.assert_close(*means)


def with_data(x=X, y=Y[:, 0]):
    model = SingleTaskGP(X, Y)
    model.set_train_data(x, y, strict=False)
    return model


def with_likelihood(likelihood):
    model = SingleTaskGP(X, Y)
    model.likelihood = likelihood
    return model


def with_nan_parameter():
    model = SingleTaskGP(X, Y)
    model.covar_module.raw_lengthscale.data.fill_(np.nan)
    return model


class Negated(kernels.RBFKernel):
    def forward(self, x1, x2, **options):
        return -10 * super().forward(x1, x2, **options)


def sharing_list():
    kernel = kernels.RBFKernel()
    return ModelListGP(*(SingleTaskGP(X, y, covar_module=kernel) for y in (Y, X)))


def one_spoilt(tensor, value):
    return tensor.index_fill(0, torch.tensor([3]), value)


LARGE = torch.zeros(MAX_OBSERVATIONS + 1, dtype=torch.float64)
BAD = {
    "inputs hold NaN": lambda: with_data(x=one_spoilt(X, np.nan)),
    "targets hold NaN or infinite": lambda: with_data(y=one_spoilt(Y[:, 0], np.inf)),
    "noise variances hold NaN": lambda: with_likelihood(
        FixedNoiseGaussianLikelihood(Y[:, 0] * np.nan)
    ),
    r"targets have shape \[11\]": lambda: with_data(y=Y[1:, 0]),
    r"targets have shape \[12, 1\]": lambda: PlainGP(X, Y),
    r"fixed noise has shape \[3\]": lambda: with_likelihood(FixedNoiseGaussianLikelihood(X[:3, 0])),
    "fails on its own training data": lambda: PlainGP(X, Y[:, 0], kernels.RBFKernel(3)),
    "no training data": lambda: gpytorch.models.ExactGP(None, None, GaussianLikelihood()),
    "raw_lengthscale is NaN": with_nan_parameter,
    "BernoulliLikelihood is not Gaussian": lambda: with_likelihood(BernoulliLikelihood()),
    "use mll.model": lambda: ExactMarginalLogLikelihood(GaussianLikelihood(), SingleTaskGP(X, Y)),
    "Linear is not a GP": lambda: torch.nn.Linear(1, 1),
    "gpnuts.SaasGP": lambda: EnsembleMapSaasSingleTaskGP(X, Y),
    "KeOps": lambda: PlainGP(X, Y[:, 0], kernels.keops.RBFKernel()),
    "nothing to sample": lambda: SingleTaskGP(X, Y).requires_grad_(False),
    "finite": lambda: PlainGP(X, Y[:, 0], Negated(), FixedNoiseGaussianLikelihood(X[:, 0])),
    "the limit is 10,000.*InducingPointKernel": lambda: PlainGP(LARGE, LARGE),
    "share a parameter must have the same": sharing_list,
    "training inputs": lambda: ModelListGP(SingleTaskGP(X, Y), with_data(x=one_spoilt(X, np.inf))),
}


@pytest.mark.parametrize("message", BAD)
@pytest.mark.parametrize("function", [fit, gpnuts.compile_potential])
def test_a_bad_model_is_refused_and_left_as_it_was(message, function):
    model = BAD[message]()
    before = snapshot(model)
    with pytest.raises(GPNutsError, match=message):
        function(model)
    assert snapshot(model) == before


def test_a_problem_beyond_the_free_memory_is_refused(monkeypatch):
    scarce = psutil.virtual_memory()._replace(available=10**8)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    with pytest.raises(GPNutsError, match="GB are free"):
        fit(PlainGP(LARGE[:5000], LARGE[:5000]))


@pytest.mark.parametrize(
    "options",
    [
        {"num_members": 0},
        {"num_members": 2.5},
        {"thinning": 0},
        {"num_members": 16, "thinning": 16},
        {"num_members": 9, "num_samples": 8},
        {"num_samples": 0},
        {"backend": "jax"},
        {"warm_start": "yesterday"},
        {"warm_start": SingleTaskGP(X, Y)},
    ],
)
def test_senseless_options_are_named(options):
    with pytest.raises(GPNutsError, match=next(iter(options))):
        fit(SingleTaskGP(X, Y), **options)


@pytest.mark.parametrize("fitted", [False, True])
def test_an_interrupt_leaves_every_model_of_a_list_as_it_was(monkeypatch, fitted):
    model = ModelListGP(*(SingleTaskGP(X, y, input_transform=Normalize(2)) for y in (Y, -Y)))
    model = fit(model) if fitted else model
    before = snapshot(model)

    def interrupted(child, *arguments):
        if child is model.models[1]:
            raise KeyboardInterrupt
        ensemble.install(child, *arguments)

    monkeypatch.setattr("gpnuts.fit.install", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(model, num_members=3)
    assert snapshot(model) == before


def test_global_settings_stay_as_they_were():
    def settings():
        flags = gpytorch.settings.trace_mode, gpytorch.settings.lazily_evaluate_kernels
        return (
            [flag.on() for flag in flags],
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.distributions.Distribution._validate_args,
            torch.get_rng_state().tolist(),
        )

    model = SingleTaskGP(X.float(), Y.float())
    before = settings()
    fit(model)
    assert settings() == before


def test_each_model_of_a_list_gets_its_own_hyperposterior():
    model = fit(ModelListGP(SingleTaskGP(X, Y), SingleTaskGP(X[:9], -Y[:9], 0.1 * X[:9, :1])))
    assert [NOISE in child.hyperposterior.draws for child in model.models] == [True, False]
    assert gpnuts.compile_potential(model, "eager").dim == 4 + 3


def warmup_cost(model, **options):
    return fit(model, **options).hyperposterior.diagnostics.num_warmup_gradients


@pytest.mark.parametrize("m", [1, 2])
def test_warm_starts_shorten_the_warm_up(m):
    x, y = data(31, 2, m)
    earlier = fit(SingleTaskGP(x[:-1], y[:-1]))
    cold = warmup_cost(SingleTaskGP(x, y))
    assert warmup_cost(SingleTaskGP(x, y), warm_start=earlier) < cold / 3
    assert warmup_cost(SingleTaskGP(x, y), warm_start=earlier.hyperposterior) < cold / 3
    assert warmup_cost(earlier) < cold / 3


@pytest.mark.parametrize(("shift", "keeps_frame"), [(0.1, True), (1e4, False)])
def test_a_warm_start_keeps_its_coordinates_until_the_units_change(shift, keeps_frame):
    def build(y):
        return PlainGP(X, y, mean=ConstantMean())

    earlier = fit(build(Y[:, 0])).hyperposterior
    adapter = adapter_of(build(Y[:, 0] + shift))
    adapter.problems(earlier)
    center = adapter.posterior.sites[CONSTANT].mapping.center
    assert center.item() == pytest.approx(Y.mean().item() + (0 if keeps_frame else shift))
    warm = fit(build(Y[:, 0] + shift), warm_start=earlier).hyperposterior
    assert warm.draws[CONSTANT].mean() - shift == pytest.approx(
        earlier.draws[CONSTANT].mean(), abs=0.25
    )


@pytest.mark.parametrize(
    "other",
    [
        lambda: SingleTaskGP(X[:, :1], Y),
        lambda: SingleTaskGP(X, Y, Y**2),
        lambda: SingleTaskGP(X, Y, covar_module=kernels.MaternKernel(ard_num_dims=2)),
        lambda: ModelListGP(SingleTaskGP(X, Y), SingleTaskGP(X, Y)),
    ],
)
def test_a_warm_start_of_another_structure_is_an_error(other):
    with pytest.raises(GPNutsError, match="another structure"):
        fit(other(), warm_start=fit(SingleTaskGP(X, Y)))


def test_a_warm_start_survives_a_tighter_bound():
    def build(floor):
        return PlainGP(X, Y[:, 0], likelihood=GaussianLikelihood(None, GreaterThan(floor)))

    assert fit(build(0.5), warm_start=fit(build(1e-4))).hyperposterior.draws[NOISE].min() > 0.5


def test_convergence_is_judged_on_what_the_data_can_identify():
    kernel = kernels.RBFKernel() + kernels.RBFKernel() + kernels.SpectralMixtureKernel(2, 2)
    kernel = kernel * kernels.IndexKernel(2, rank=2, active_dims=[0])
    posterior = adapter_of(PlainGP(X, Y[:, 0], kernel)).posterior
    values = posterior.values(
        posterior.potential.evaluate(torch.randn(posterior.potential.dim).double())[1]
    )
    first, second = (p for p in values if p.attribute == "lengthscale")
    relabelled = values | {first: values[second], second: values[first]}
    for parameter, value in values.items():
        if parameter.attribute.startswith("mixture"):
            relabelled[parameter] = value.flip(0)
        if parameter.attribute == "covar_factor":
            relabelled[parameter] = -value.flip(-1)

    def identified(values):
        reports = posterior.density(posterior.position(values))[1]
        return posterior.quantities.identified([r[None, None].numpy() for r in reports], "")

    torch.testing.assert_close(identified(relabelled), identified(values))
    assert "covar_module.kernels.1.covar_matrix" in identified(values)
