"""What earlier releases saved opens, predicts the same and refits."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from botorch.models import fully_bayesian
from torch.testing import assert_close

import gpnuts
import gpnuts.fit  # Loads BoTorch's modules before they are told of JAX.
from tests.saved.models import BRIEF, MODELS, moments

FOLDER = Path(__file__).parent / "version_1"


@pytest.fixture(autouse=True)
def without_jax(monkeypatch):
    monkeypatch.setattr(fully_bayesian, "_HAS_JAX", True)
    monkeypatch.setattr(fully_bayesian, "jnp", np, raising=False)


@pytest.mark.filterwarnings("ignore:.*(not converged|diverged):gpnuts.GPNutsWarning")
@pytest.mark.parametrize("kind", ["model", "state"])
@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_opens_predicts_and_refits(name, kind):
    with gzip.open(FOLDER / f"{name}.pt.gz") as file:
        saved = torch.load(file, weights_only=False)
    model = saved["model"]
    if kind == "state":
        model = gpnuts.load_state_dict(MODELS[name](), saved["state"])
    children = getattr(model, "models", [model])
    assert not any(child.hyperposterior.stale for child in children)
    assert_close(moments(model), saved["moments"], rtol=1e-10, atol=1e-12)
    assert_close(moments(gpnuts.select_members(model, 3)), saved["moments"], rtol=1e-10, atol=1e-12)

    gpnuts.fit_fully_bayesian(model, seed=1, **BRIEF | {"num_members": 4})
    assert moments(model)[0].shape[0] == 4
    unfitted = gpnuts.unfit(model)
    assert [*map(type, unfitted.modules())] == [*map(type, MODELS[name]().modules())]
