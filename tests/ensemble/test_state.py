"""Saving with `state_dict()` and loading with `gpnuts.load_state_dict`."""

import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.kernels import RBFKernel, RFFKernel, ScaleKernel
from torch.testing import assert_close

from gpnuts import GPNutsError, load_state_dict
from gpnuts.ensemble import convert, is_ensemble, unfit
from tests.ensemble.zoo import (
    D,
    assert_predicts_like,
    build,
    data,
    fitted,
    hyperposterior_of,
    made_up_draws,
    points,
    stock,
)

NEW_PROCESS = """
import sys, torch, gpnuts
from botorch.models import ModelListGP
from tests.ensemble.zoo import build, points

model = ModelListGP(*(build("normalize, warp") for _ in range(11)))
gpnuts.load_state_dict(model, torch.load(sys.argv[1], weights_only=True))
warm = [torch.as_tensor(child.hyperposterior.warm["position"]) for child in model.models]
torch.save([model.posterior(points(model, 3)).mean, warm], sys.argv[1])
"""


def saved(model):
    buffer = io.BytesIO()
    torch.save(model.state_dict(), buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def test_eleven_models_of_seven_members_load_in_a_new_process(tmp_path):
    children = [fitted("normalize, warp", 7, seed=10 * i)[0] for i in range(11)]
    for index, child in enumerate(children):
        child.hyperposterior = replace(child.hyperposterior, warm={"position": np.full(2, index)})
    model, path = ModelListGP(*children), tmp_path / "state.pt"
    torch.save(model.state_dict(), path)
    command = [sys.executable, "-c", NEW_PROCESS, str(path)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    mean, warm = torch.load(path, weights_only=True)
    assert torch.equal(mean, model.posterior(points(model, 3)).mean)
    assert mean.unique().numel() == 7 * 3 * 11
    assert [int(position[0]) for position in warm] == list(range(11))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "kind",
    [
        "outputs, fixed noise",
        "batch, warp",
        "warp, normalize",
        "log",
        "unobserved task",
        "kronecker",
        "tied",
        "shared kernel",
        "own noise",
        "sparse",
    ],
)
def test_a_fresh_or_fitted_model_predicts_identically(kind, size):
    model, _ = fitted(kind, size)
    X, state = points(model, 3), saved(model)
    other, _ = fitted(kind, 2, seed=9)
    other.posterior(X)
    other.load_state_dict(state)
    for loaded in (load_state_dict(build(kind), state), other):
        assert torch.equal(loaded.posterior(X).mean, model.posterior(X).mean)
        assert torch.equal(loaded.posterior(X).variance, model.posterior(X).variance)
        assert_close(loaded.hyperposterior.draws, model.hyperposterior.draws)
        assert not loaded.hyperposterior.stale


@pytest.mark.parametrize("m", [1, 2])
def test_a_model_of_other_rows_takes_the_members_and_the_transforms(m):
    X, Y = data(m=m)

    def on(rows):
        return SingleTaskGP(X[rows], Y[rows], 0.1 * Y[rows], input_transform=Normalize(D))

    model, copies = fitted(lambda: on(slice(None)))
    fold, singles = load_state_dict(on(slice(5)), saved(model)), [on(slice(5)) for _ in copies]
    for single, source in zip(singles, copies, strict=True):
        single.load_state_dict(source.state_dict())  # BoTorch keeps the saved transforms too
    assert fold.hyperposterior.stale
    assert_predicts_like(fold, singles, points(model, 3), observation_noise=True)


def test_held_values_and_random_features_come_from_the_state():
    def make():
        kernel = ScaleKernel(RFFKernel(num_samples=8))
        kernel.raw_outputscale.requires_grad_(False)
        return stock(covar_module=kernel)

    model = make()
    X = points(model, 3)
    model.covar_module.outputscale = 3.0
    model.covar_module(X).to_dense()
    raw = made_up_draws(model, 1)
    convert(model, raw, hyperposterior_of(model, raw))
    loaded = load_state_dict(make(), saved(model))
    assert torch.equal(loaded.posterior(X).mean, model.posterior(X).mean)
    assert unfit(loaded).covar_module.outputscale.item() == pytest.approx(3.0)


def test_lists_may_hold_ordinary_models_and_other_modules_may_hold_ensembles():
    (model, copies), X = fitted("stock"), points(None, 3)
    both = ModelListGP(model, copies[0])
    loaded = load_state_dict(ModelListGP(build("stock"), fitted("stock")[0]), saved(both))
    assert torch.equal(loaded.posterior(X).mean, both.posterior(X).mean)
    function = LogExpectedImprovement(fitted("stock", 2, seed=9)[0], 0.0)
    function.load_state_dict(LogExpectedImprovement(model, 0.0).state_dict())
    assert_predicts_like(function.model, copies, X)


def test_the_format_is_the_documented_one():
    state, unfitted = saved(fitted("outputs, one kernel", 3)[0]), build("outputs, one kernel")
    assert state.keys() - unfitted.state_dict().keys() == {"_gpnuts_format", "_gpnuts_payload"}
    assert state["_gpnuts_format"] == 1
    assert state["covar_module.raw_lengthscale"].shape == (3, 1, 1, 1)
    assert state["mean_module.raw_constant"].shape == (3, 4)
    payload = torch.load(io.BytesIO(state["_gpnuts_payload"].numpy().tobytes()), weights_only=True)
    assert payload.keys() == {"hyperposterior", "unfitted", "data", "inputs", "modules", "adjusted"}
    assert_close(payload["unfitted"], dict(unfitted.named_parameters()))


def without(key):
    return lambda state: {k: v for k, v in state.items() if k != key}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state | {"_gpnuts_format": torch.tensor(2)}, "format version 2"),
        (lambda state: state | {"_gpnuts_payload": state["_gpnuts_payload"][:99]}, "damaged"),
        (lambda state: state | {"covar_module.raw_lengthscale": torch.ones(2)}, "does not fit"),
        (without("covar_module.raw_lengthscale"), "lacks covar_module.raw_lengthscale"),
        (without("outcome_transform.means"), "outcome_transform.means"),
        (lambda _: build("stock").state_dict(), "unfit"),
        (lambda _: "model.pt", "not the state_dict"),
        (lambda _: fitted("outputs")[0].state_dict(), "does not fit"),
        (lambda _: fitted(lambda: stock(covar_module=RBFKernel()))[0].state_dict(), "does not fit"),
        (lambda _: ModelListGP(fitted("stock")[0]).state_dict(), "list"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil, message):
    state = spoil(saved(fitted("stock", 2, seed=9)[0]))
    (model, copies), fresh = fitted("stock"), build("stock")
    for target in (model, fresh):
        with pytest.raises(GPNutsError, match=message):
            load_state_dict(target, state)
    assert_predicts_like(model, copies, points(model, 3))
    assert not is_ensemble(fresh)
    assert_close(fresh.state_dict(), build("stock").state_dict(), rtol=0, atol=0)
