"""Conditioning and fantasies equal those of single-draw models."""

import pytest
import torch
from botorch.models import ModelListGP
from botorch.sampling import SobolQMCNormalSampler
from torch.testing import assert_close

from gpnuts import GPNutsError
from gpnuts.ensemble import unfit
from tests.ensemble.zoo import assert_predicts_like, fitted, points, rand, with_noise_as_data

S = 2
KINDS = [
    "stock",
    "fixed noise",
    "normalize",
    "warp",
    "outputs",
    "outputs, fixed noise",
    "warp, outputs",
    "batch",
    "log",
    "own kernel",
    "own noise",
]


def sampler():
    return SobolQMCNormalSampler(torch.Size([2]), seed=0)


def append(copy, X, targets, noise=None):
    """Give a single-draw model more rows by hand, so that it factorises all of them anew."""
    copy.train()
    dim = -2 if copy.train_targets.dim() == copy.train_inputs[0].dim() else -1
    inputs = torch.cat(
        [copy.train_inputs[0], X.expand(*copy.train_inputs[0].shape[:-2], -1, -1)], -2
    )
    copy.set_train_data(inputs, torch.cat([copy.train_targets, targets], dim), strict=False)
    if noise is not None:
        copy.likelihood.noise = torch.cat([copy.likelihood.noise, noise], -1)
    copy.eval()


@pytest.mark.parametrize("kind", [*KINDS, "multitask", "kronecker", "plain", "plain multitask"])
def test_conditioning_twice_equals_a_model_of_the_joined_data(kind):
    original, copies = fitted(kind, S)
    model, m = original, 1 if kind == "multitask" else original.num_outputs
    test = points(model, 3)
    before = original.posterior(test).mean
    for seed in (1, 2):
        X, Y = points(model, 2, seed=seed), 2 + rand(*model.batch_shape[:-1], 2, m, seed=seed)
        noise = 0.05 + rand(2, m) if "fixed" in kind else None
        model = model.condition_on_observations(X, Y, noise=noise)
        for copy in copies:
            scaled = copy.outcome_transform(Y)[0] if hasattr(copy, "outcome_transform") else Y
            if kind not in ("kronecker", "plain multitask"):
                scaled = scaled.mT.squeeze(-2) if m == 1 else scaled.mT
            append(copy, X, scaled, None if noise is None else noise.mT.squeeze(0))
        assert_predicts_like(model, copies, test, observation_noise=True)
    assert model.hyperposterior.stale and not original.hyperposterior.stale
    assert torch.equal(original.posterior(test).mean, before)
    assert_close(unfit(model).train_targets, copies[0].train_targets)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "warp, outputs"])
def test_fantasies(kind):
    model, copies = fitted(kind, S)
    batch = (S, *model.batch_shape[:-1])
    X, test = points(model, *batch, 2, seed=1), points(model, 2, *batch, 2)
    fantasy = model.fantasize(X, sampler())
    assert fantasy.batch_shape == (2, *batch, S)
    singles = [copy.fantasize(X, sampler()) for copy in copies]
    assert_predicts_like(fantasy, singles, test, observation_noise=True)
    one = model.fantasize(X[:1], sampler()).posterior(test[:, :1])  # GPyTorch fails on this size
    assert_close(one.mean, fantasy.posterior(test).mean[:, :1])
    none = model.fantasize(X[0], sampler()).posterior(test[:, 0])
    assert_close(none.mean, one.mean[:, 0])
    with pytest.raises(GPNutsError, match="fantasies"):
        unfit(fantasy)


def test_fantasies_of_fantasies_and_of_nothing():
    model, copies = fitted("stock", S)
    first, second = points(model, S, 1, seed=1), points(model, 2, S, 1, seed=2)
    deep = [m.fantasize(first, sampler()).fantasize(second, sampler()) for m in (model, *copies)]
    assert_predicts_like(deep[0], deep[1:], points(model, 3))
    empty = model.fantasize(points(model, S, 0), sampler())
    assert_close(empty.posterior(first).mean, model.posterior(first).mean.expand(2, -1, -1, -1, -1))


@pytest.mark.parametrize("kind", ["stock", "fixed noise", "outputs, fixed noise"])
def test_given_noise_belongs_to_the_t_batch_and_not_to_the_members(kind):
    model, copies = fitted(kind, S)
    X, noise = points(model, S, 2), rand(S, 2, model.num_outputs)
    assert_predicts_like(model, copies, X, observation_noise=noise)
    copies = [*map(with_noise_as_data, copies)] if kind == "stock" else copies
    fantasies = [m.fantasize(X, sampler(), observation_noise=noise) for m in (model, *copies)]
    assert_predicts_like(fantasies[0], fantasies[1:], points(model, 3, seed=1))


@pytest.mark.parametrize("kind", ["plain", "plain multitask"])
def test_given_noise_is_added_for_plain_models(kind):
    model, _ = fitted(kind, S)
    X, noise = points(model, S, 2), rand(S, 2, model.num_outputs)
    added = model.posterior(X, observation_noise=noise).variance - model.posterior(X).variance
    assert_close(added, noise.unsqueeze(1).expand_as(added))


def test_each_member_can_take_its_own_outcomes():
    model, copies = fitted("stock", S)
    X, test = points(model, 2, seed=1), points(model, 3)
    believed = model.condition_on_observations(X, model.posterior(X).mean)
    singles = [copy.condition_on_observations(X, copy.posterior(X).mean) for copy in copies]
    assert_predicts_like(believed, singles, test)


def test_a_list_conditions_its_children_on_untransformed_inputs():
    children = [fitted(kind, S)[0] for kind in ("normalize", "warp")]
    X, Y, test = points(None, 2, seed=1), 2 + rand(2, 2), points(None, 3)
    conditioned = ModelListGP(*children).condition_on_observations([X, X], Y)
    for index, child in enumerate(children):
        expected = child.condition_on_observations(X, Y[:, [index]]).posterior(test)
        assert_close(conditioned.models[index].posterior(test).mean, expected.mean)


def test_unclear_or_incomplete_observations_are_refused():
    model, _ = fitted("fixed noise", S)
    X, noise = points(model, S, 2), rand(2, 1)
    with pytest.raises(GPNutsError, match="members or a t-batch"):
        model.condition_on_observations(X, model.posterior(X).mean, noise)
    with pytest.raises(GPNutsError, match="dimension -3"):
        model.condition_on_observations(X[0], rand(3, 2, 1), noise)
    with pytest.raises(GPNutsError, match="fixed observation noise"):
        model.condition_on_observations(X[0], rand(2, 1))
    with pytest.raises(GPNutsError, match="rows"):
        model.condition_on_observations(X[0], rand(3, 1), noise)
