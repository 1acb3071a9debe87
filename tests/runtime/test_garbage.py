"""A long loop does not keep the factors of its earlier models."""

import gc
import weakref

import pytest
from botorch.models import SingleTaskGP

import gpnuts
from gpnuts.runtime import garbage
from tests.examples import BRIEF, ignore_mixing, sine_data


@pytest.fixture
def no_automatic_collection():
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    yield
    gc.set_threshold(*thresholds)


@ignore_mixing
def test_a_replaced_model_is_freed_once_enough_bytes_follow(monkeypatch, no_automatic_collection):
    X, Y = sine_data(60, 2)
    monkeypatch.setattr(garbage, "MAX_UNCOLLECTED_BYTES", 1_000_000)
    model, models = None, []
    for _ in range(12):  # Each holds factors of over 0.1 MB.
        model = gpnuts.fit_fully_bayesian(SingleTaskGP(X, Y), warm_start=model, **BRIEF)
        model.posterior(X[:1])
        models.append(weakref.ref(model))
    assert models[0]() is None
