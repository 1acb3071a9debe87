"""Each kind of model, in both formats, equals its own `posterior` in a process without gpnuts."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from botorch.models import MultiTaskGP, SingleTaskGP, fully_bayesian
from botorch.models.transforms.input import AppendFeatures, Normalize
from botorch.models.transforms.outcome import Bilog, StratifiedStandardize
from gpytorch.kernels import MaternKernel
from gpytorch.models import IndependentModelList

import gpnuts
from tests.adapters.test_botorch_bayesian import FORMS, build
from tests.consumers.kinds import KINDS
from tests.ensemble import zoo
from tests.export import client
from tests.fit.catalogue import BOTORCH_MODELS, KERNELS, USERS_MODELS
from tests.fit.oracles import SHORT, SHORT_IS_FINE, fit, fresh, new_points

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", SHORT_IS_FINE)

CATALOGUE = {cls.__name__: x for cls, x in KERNELS.items()} | BOTORCH_MODELS | USERS_MODELS
BRANCHING = {
    "CylindricalKernel": "cylindrical_kernel.py",
    "GridInterpolationKernel": "interpolation.py",
    "NumPy on the data, autograd.Function": "parts.py",
}


def moments(model, X, noise):
    posterior = model.posterior(X, observation_noise=noise)
    return {
        "mean": posterior.mixture_mean,
        "variance": posterior.mixture_variance,
        "member_mean": posterior.mean,
        "member_variance": posterior.variance,
    }


def assert_files_equal_models(cases, suffix, folder):
    """`cases` yields a name, a model, and the arguments of its `posterior`."""
    expected = {}
    for name, model, *inputs in cases:
        noise = len(expected) % 3 > 0
        path = folder / f"{len(expected)}{suffix}"
        gpnuts.export_predictor(model, path, observation_noise=noise)
        np.save(path.with_suffix(".npy"), torch.cat(inputs, -1).double().numpy())
        expected[path] = {name: moments(model, inputs if inputs[1:] else inputs[0], noise)}
    subprocess.run([sys.executable, "-I", client.__file__, folder, suffix], check=True)
    for path, own in expected.items():
        actual = {key: torch.from_numpy(x) for key, x in np.load(path.with_suffix(".npz")).items()}
        torch.testing.assert_close(
            dict.fromkeys(own, actual), own, rtol=1e-8, atol=1e-8, equal_nan=True
        )


def from_the_zoo(names):
    for name in names:
        model = zoo.fitted(name)[0]
        yield name, model, zoo.points(model, 5)


def lists(names):
    for name in names:
        yield name, KINDS[name]()[0], zoo.rand(5, zoo.D, seed=7)


def from_the_catalogue(names):
    for name in names:
        inputs = [x.flatten(0, 1) for x in new_points(fresh(CATALOGUE[name]))]
        yield name, zoo.fitted(CATALOGUE[name])[0], *inputs


def botorch_bayesian(names):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fully_bayesian, "_HAS_JAX", True)
        patch.setattr(fully_bayesian, "jnp", np, raising=False)
        models = {name: build(name, *zoo.data()) for name in names}
    for name, model in models.items():
        X = new_points(model)[0].flatten(0, 1)
        yield name, fit(model, **SHORT), X


def as_users_bring_them():
    X, Y = zoo.data()
    near = torch.cat([X[:3], X[:2] + 1e-9])
    rough = zoo.fitted(lambda: zoo.stock(covar_module=MaternKernel(0.5)))[0]
    yield "at and beside the data", rough, near
    yield "timestamps", zoo.fitted(lambda: SingleTaskGP(1.7e9 + X, Y))[0], 1.7e9 + near.flip(-1)
    yield "conditioned", rough.condition_on_observations(X[:2] / 2, Y[:2]), X / 2
    yield "one row", zoo.fitted(lambda: zoo.stock(n=1))[0], near
    yield "one member", zoo.fitted("stock", size=1)[0], near
    yield "by quadrature", zoo.fitted(lambda: zoo.stock(outcome_transform=Bilog()))[0], near
    appending = zoo.fitted(lambda: zoo.stock(input_transform=AppendFeatures(zoo.rand(3, 1))))[0]
    yield "appended", appending, near[:, :2]

    def stratified():
        tasks = zoo.labelled(X).roll(-1, -1)
        strata = StratifiedStandardize(1, torch.tensor([0, 1]))
        transforms = {"input_transform": Normalize(3, [0, 2]), "outcome_transform": strata}
        return MultiTaskGP(tasks, Y, 1, **transforms)

    yield "stratified", zoo.fitted(stratified)[0], zoo.labelled(X / 2).roll(-1, -1)


def test_onnx(tmp_path):
    cases = [
        *from_the_zoo(["warped saas", "outputs", "batch, log", "perturbation", "own noise"]),
        *from_the_zoo(["multitask, warp", "task labels", "kronecker", "deep kernel", "sparse"]),
        *lists(["Log with MAP"]),
        *from_the_catalogue(["Hadamard", "RBFKernelGrad", "multi-fidelity, decay"]),
        *botorch_bayesian(["saas-warp"]),
        *as_users_bring_them(),
    ]
    assert_files_equal_models(cases, ".onnx", tmp_path)


EVERY_KIND = {
    "zoo": lambda: from_the_zoo(zoo.MODELS),
    "lists": lambda: lists(KINDS),
    "kernels": lambda: from_the_catalogue({x.__name__ for x in KERNELS} - {*BRANCHING}),
    "BoTorch's models": lambda: from_the_catalogue(BOTORCH_MODELS),
    "users' models": lambda: from_the_catalogue({*USERS_MODELS} - {*BRANCHING}),
    "fully Bayesian": lambda: botorch_bayesian(FORMS),
    "data": as_users_bring_them,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_every_kind(kind, suffix, tmp_path):
    assert_files_equal_models(EVERY_KIND[kind](), suffix, tmp_path)


@pytest.mark.parametrize("name", BRANCHING)
def test_the_rest_are_refused_with_their_line(name, tmp_path):
    with pytest.raises(gpnuts.GPNutsError, match=rf"{BRANCHING[name]}, line \d+"):
        gpnuts.export_predictor(zoo.fitted(CATALOGUE[name])[0], tmp_path / "model.onnx")


def test_views_and_lists_of_gpytorch_export_as_their_ensembles(tmp_path):
    first, second = zoo.fitted("plain")[0], zoo.fitted("deep kernel")[0]
    X, path = zoo.rand(5, zoo.D), tmp_path / "model.onnx"
    expected = [moments(model, X, False)["variance"] for model in (first, second)]
    gpnuts.export_predictor(IndependentModelList(first, second), path)
    np.testing.assert_allclose(client.run(path, X.numpy())["variance"], np.hstack(expected), 1e-8)
    gpnuts.export_predictor(gpnuts.as_single_model(first), path)
    np.testing.assert_allclose(client.run(path, X.numpy())["variance"], expected[0], 1e-8)
