"""Copying, moving, new data, unfitting and choosing other members."""

import copy
import io
import pickle

import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelListGP, SingleTaskGP
from gpytorch.kernels import RBFKernel
from gpytorch.mlls import ExactMarginalLogLikelihood, SumMarginalLogLikelihood
from gpytorch.priors import NormalPrior
from torch.testing import assert_close

from gpnuts import GPNutsError
from gpnuts.ensemble import (
    convert,
    is_ensemble,
    member_models,
    select_members,
    unfit,
)
from gpnuts.modules.copying import restored_on_failure
from tests.ensemble.zoo import (
    assert_predicts_like,
    build,
    data,
    fitted,
    hyperposterior_of,
    made_up_draws,
    points,
    single_draw,
    stock,
)

KINDS = [
    "fixed noise",
    "warp, outputs",
    "warp, normalize",
    "own transform",
    "own noise",
    "unobserved task",
    "kronecker",
    "tied",
    "deep kernel",
    "sparse",
]


def assert_same_model(actual, expected):
    assert type(actual) is type(expected) and actual.training == expected.training
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_close(actual.train_inputs, expected.train_inputs, rtol=0, atol=0)
    assert_close(actual.train_targets, expected.train_targets, rtol=0, atol=0)
    for module, other in zip(actual.modules(), expected.modules(), strict=True):
        assert type(module) is type(other)
        assert getattr(module, "batch_shape", None) == getattr(other, "batch_shape", None)
    flags = [[p.requires_grad for p in model.parameters()] for model in (actual, expected)]
    assert flags[0] == flags[1]


@pytest.mark.parametrize("kind", KINDS)
def test_modes_copies_and_dtypes_keep_the_members(kind):
    model, copies = fitted(kind, 2)
    X = points(model, 3)
    model.posterior(X)
    assert_predicts_like(model.train().eval(), copies, X)
    twin = copy.deepcopy(model)
    single = model.float().posterior(X.float())
    assert single.mean.dtype == torch.float32
    assert_close(single.mean.double(), twin.posterior(X).mean, rtol=1e-4, atol=1e-4)
    assert {p.dtype for p in unfit(model).parameters()} == {torch.float32}
    assert_predicts_like(twin, copies, X)
    assert_predicts_like(twin, member_models(twin), X)


@pytest.mark.parametrize("kind", KINDS)
def test_unfit_restores_the_model(kind):
    model = build(kind)
    parameters = list(model.parameters())
    for size in (3, 2):
        raw = made_up_draws(build(kind), size)
        convert(model, raw, hyperposterior_of(build(kind), raw)).posterior(points(model, 3))
    assert_same_model(unfit(copy.deepcopy(model)), build(kind))
    assert model.num_mcmc_samples == 2
    assert_same_model(unfit(model), build(kind))
    assert not hasattr(model, "hyperposterior")
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize("kind", ["stock", "saas", "warp", "own noise", "parameter in forward"])
def test_pickle_and_torch_save(kind):
    model, copies = fitted(kind, 2)
    X, buffer = points(model, 3), io.BytesIO()
    size = len(pickle.dumps(model))
    model.posterior(points(model, 600))
    assert len(pickle.dumps(model)) == size, "caches are not saved"
    torch.save(model, buffer)
    buffer.seek(0)
    for restored in (pickle.loads(pickle.dumps(model)), torch.load(buffer, weights_only=False)):
        assert_predicts_like(restored, copies, X, observation_noise=True)
        assert_close(restored.hyperposterior.members, model.hyperposterior.members)
        assert_same_model(unfit(restored), build(kind))


@pytest.mark.parametrize("kind", ["stock", "normalize, warp", "own kernel", "plain"])
@pytest.mark.parametrize("rows", [9, 5])
def test_new_data_is_used_at_once_and_survives_a_change_of_mode(kind, rows):
    model, copies = fitted(kind, 2)
    (X, Y), test = data(rows, seed=3), points(model, 3)
    model.posterior(test)
    model.set_train_data(X, Y.squeeze(-1), strict=rows == 9)
    for single in copies:
        single.train().set_train_data(X, Y.squeeze(-1), strict=False)
        single.eval()
    assert model.hyperposterior.stale
    assert_predicts_like(model, copies, test)
    assert_predicts_like(model.train().eval(), copies, test)
    assert torch.equal(unfit(model).train_inputs[0], X)


def test_data_that_do_not_match_are_refused():
    model, copies = fitted("fixed noise", 2)
    (X, Y), test = data(5), points(model, 3)
    with pytest.raises(RuntimeError, match="Cannot modify shape"):
        model.set_train_data(data(seed=1)[0], Y.squeeze(-1))
    with pytest.raises(GPNutsError, match="layout"):
        model.set_train_data(X, Y, strict=False)
    assert not model.hyperposterior.stale
    assert_predicts_like(model, copies, test)
    model.set_train_data(X, Y.squeeze(-1), strict=False)
    with pytest.raises(GPNutsError, match="5 targets, 9 fixed noise"):
        model.posterior(test)


def test_no_prediction_comes_from_before_a_value_was_set_by_hand():
    model, copies = fitted(lambda: stock(fixed=True, input_transform=build("warp").input_transform))
    X = points(model, 3)
    edits = [
        lambda m: setattr(m.covar_module, "lengthscale", 0.3),
        lambda m: setattr(m.likelihood, "noise", torch.full((9,), 0.5, dtype=torch.float64)),
        lambda m: m.input_transform.concentration0.data.fill_(2.0),
        lambda m: m.train_targets[..., 0].fill_(4.0),
    ]
    for edit in edits:
        model.posterior(X)
        edit(model)
        for single in copies:
            edit(single.train())
        assert_predicts_like(model, copies, X)


def test_a_map_fit_is_refused_until_unfit():
    model, _ = fitted("stock")
    both = ModelListGP(model, build("stock"))
    for mll in (
        ExactMarginalLogLikelihood(model.likelihood, model),
        SumMarginalLogLikelihood(both.likelihood, both),
    ):
        with pytest.raises(GPNutsError, match="unfit"):
            fit_gpytorch_mll(mll)
    start = unfit(both).models[0].covar_module.lengthscale.clone()
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    assert not torch.equal(model.covar_module.lengthscale, start)


def test_an_interrupt_puts_fitted_and_unfitted_models_back():
    (model, copies), other = fitted("warp"), build("warp")
    raw = made_up_draws(other, 3, seed=5)
    hyperposterior = hyperposterior_of(other, raw)
    with pytest.raises(KeyboardInterrupt), restored_on_failure([model, other]):
        convert(model, raw, hyperposterior)
        convert(other, raw, hyperposterior)
        raise KeyboardInterrupt
    assert_predicts_like(model, copies, points(model, 3))
    assert_same_model(other, build("warp"))


def test_a_kernel_of_a_fitted_model_can_go_into_a_new_one():
    kernel = fitted("stock", 3)[0].covar_module
    model, raw = stock(covar_module=kernel), made_up_draws(build("stock"), 2)
    convert(model, raw, hyperposterior_of(build("stock"), raw))
    assert_predicts_like(model, [single_draw("stock", raw, s) for s in range(2)], points(model, 3))


def test_a_prior_that_follows_a_parameter_follows_it_in_a_copy():
    def hierarchical():
        model = stock(covar_module=RBFKernel())
        prior = NormalPrior(model.mean_module.raw_constant, torch.ones(1))
        model.covar_module.register_prior("lengthscale_prior", prior, "lengthscale")
        return model

    twin = unfit(copy.deepcopy(fitted(hierarchical)[0]))
    assert twin.covar_module.lengthscale_prior.loc is twin.mean_module.raw_constant


def test_the_class_of_a_fitted_model_builds_unfitted_ones():
    assert type(type(fitted("stock")[0])(*data())) is SingleTaskGP


@pytest.mark.parametrize("kind", ["saas", "warp, outputs", "unobserved task", "own kernel"])
def test_members_are_chosen_anew_from_the_draws(kind):
    model, _ = fitted(kind, 2)
    raw = made_up_draws(build(kind), 2000)
    model.hyperposterior = hyperposterior_of(build(kind), raw)
    for members, positions in [(4, [250, 750, 1250, 1750]), ([7, 1999], [7, 1999])]:
        select_members(model, members)
        copies = [single_draw(kind, raw, position) for position in positions]
        assert_predicts_like(model, copies, points(model, 3))
        for name, draws in model.hyperposterior.draws.items():
            assert torch.equal(model.hyperposterior.members[name], draws[0, positions])


@pytest.mark.parametrize("members", [0, 5, [], [4], [-1], 2.0, "all", True])
def test_senseless_members_are_refused(members):
    model, _ = fitted("stock")
    with pytest.raises(GPNutsError, match="There are 4 draws"):
        select_members(model, members)
    assert is_ensemble(model) and model.num_mcmc_samples == 4


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["fixed noise", "warp", "own noise", "multitask"])
def test_a_model_moves_to_the_gpu_and_is_converted_there(kind):
    model, _ = fitted(kind)
    X = points(model, 3)
    expected = model.posterior(X).mean
    assert_close(model.cuda().posterior(X.cuda()).mean, expected.cuda())
    assert_close(select_members(model, 4).posterior(X.cuda()).mean, expected.cuda())
