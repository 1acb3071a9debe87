"""Every member predicts what a single-draw copy of the model does."""

import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log
from torch.testing import assert_close

from gpnuts.ensemble import convert
from gpnuts.predict.mapping import Members
from tests.ensemble.zoo import (
    MODELS,
    IndexingKernel,
    assert_predicts_like,
    build,
    data,
    fitted,
    hyperposterior_of,
    made_up_draws,
    points,
    stock,
)


@pytest.mark.parametrize("name", MODELS)
def test_members_equal_single_draw_copies(name):
    model, copies = fitted(name)
    batch = model.batch_shape[:-1]
    for shape in [(9,), (4, *batch, 4), (1, 2, *batch, 1), (12, *batch, 3)]:
        for noise in (False, True):
            assert_predicts_like(model, copies, points(model, *shape), observation_noise=noise)


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize("name", ["stock", "own kernel", "own mean", "parameter in forward"])
def test_a_size_that_equals_another_dimension_fools_nothing(name, size):
    model, copies = fitted(name, size)
    for shape in [(size,), (size, size), (1,)]:
        assert_predicts_like(model, copies, points(model, *shape), observation_noise=True)


@pytest.mark.parametrize(
    "name",
    [
        "stock",
        "saas",
        "warp",
        "outputs",
        "mixed",
        "deep kernel",
        "multitask",
        "task labels",
        "kronecker",
        "sparse",
        "own kernel",
        "own mean",
        "own noise",
        "own transform",
        "caching kernel",
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_these_models_run_from_a_recording(name, dtype, monkeypatch):
    model, _ = fitted(lambda: build(name).to(dtype))
    monkeypatch.setattr(Members, "loop", None)
    assert model.posterior(points(model, 3).to(dtype), observation_noise=True).mean.dtype == dtype


def test_a_kernel_that_indexes_its_parameter_in_float32_and_at_short_lengthscales():
    def make():
        model = stock(covar_module=IndexingKernel())
        model.covar_module.a.data.fill_(3e3)
        return model

    model, copies = fitted(make)
    X = data()[0][:3] + 0.01
    assert_predicts_like(model, copies, X)
    single = build(make).float()
    raw = made_up_draws(single, 4)
    convert(single, raw, hyperposterior_of(single, raw))
    spread = [m.posterior(X.to(m.train_targets)).mean.std(0).double() for m in (single, model)]
    assert_close(*spread, rtol=0.05, atol=0)


def test_a_conversion_factorises_nothing(monkeypatch):
    for name in ("cholesky", "cholesky_ex"):
        monkeypatch.setattr(torch.linalg, name, lambda *args, **kwargs: pytest.fail("factorised"))
    assert fitted(lambda: stock(n=200))[0].num_mcmc_samples == 4


class OwnPosteriorGP(SingleTaskGP):
    def posterior(self, X, **kwargs):
        return super().posterior(X * self.covar_module.lengthscale.max(), **kwargs)


class ShiftedGP(SingleTaskGP):
    def posterior(self, X, **kwargs):
        return super().posterior(X + 0.1, **kwargs)

    def __call__(self, X):
        return super().__call__(X) + 1.0


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("transform", [None, Log()])
@pytest.mark.parametrize("cls", [ShiftedGP, OwnPosteriorGP])
def test_the_users_overrides_run_for_each_member(cls, transform, m):
    model, copies = fitted(lambda: cls(*data(m=m), outcome_transform=transform))
    for shape in (3,), (4, 3):
        assert_predicts_like(model, copies, points(model, *shape), observation_noise=True)
