"""What the file holds, what is refused, and what a failure leaves behind."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.kernels import PolynomialKernel

import gpnuts
from gpnuts import GPNutsError
from gpnuts.export import onnx_file
from tests.ensemble import zoo
from tests.export.client import run

EXAMPLE = Path(__file__).parents[2] / "tutorials" / "node"
X = zoo.rand(5, zoo.D, seed=7)


def with_mean(function):
    class Mean(zoo.VectorMean):
        def forward(self, x):
            return function(x, self.weights)

    return zoo.fitted(lambda: zoo.stock(mean_module=Mean()))[0]


def assert_equals_model(path, model, X):
    posterior, outputs = model.posterior(X), run(path, X.numpy())
    np.testing.assert_allclose(outputs["member_mean"], posterior.mean, rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(outputs["variance"], posterior.mixture_variance, rtol=1e-8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def description(noise):
    shapes = {"mean": ["q", 4], "variance": ["q", 4]}
    shapes |= {"member_mean": [3, "q", 4], "member_variance": [3, "q", 4]}
    return {"version": gpnuts.__version__, "inputs": {"X": ["q", 3]}, "outputs": shapes} | {
        "num_members": 3,
        "observation_noise": noise,
    }


def test_onnx_is_one_file_of_standard_operators_that_describes_itself(path):
    gpnuts.export_predictor(zoo.fitted("outputs", size=3)[0], str(path), observation_noise=True)
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(file := onnx.load(path), full_check=True)
    assert [opset.domain for opset in file.opset_import] == [""]
    assert [json.loads(entry.value) for entry in file.metadata_props] == [description(True)]


def test_pt2_describes_itself_and_names_no_folder(tmp_path):
    path, extra = tmp_path / "model.pt2", {"gpnuts": ""}
    gpnuts.export_predictor(model := zoo.fitted("outputs", size=3)[0], path)
    program = torch.export.load(path, extra_files=extra)
    assert json.loads(extra["gpnuts"]) == description(False)
    assert program.module()(X[:1])["mean"].shape == (1, 4)
    assert_equals_model(path, model, zoo.rand(600, zoo.D))
    with zipfile.ZipFile(path) as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    assert os.fsencode(Path(gpnuts.__file__).parent) not in contents


def test_any_number_of_points_in_any_number_of_chunks(path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_CHUNK_ELEMENTS", 0)
    gpnuts.export_predictor(model := zoo.fitted("warp, outputs")[0], path)
    for count in 1, 15, 16, 17, 32, 33, 1001:
        assert_equals_model(path, model, zoo.rand(count, zoo.D))
    assert run(path, np.empty((0, zoo.D)))["member_mean"].shape == (4, 0, 4)


def test_a_float32_model_gives_the_file_of_its_float64_copy_and_stays_as_it_was(path):
    def build():
        return SingleTaskGP(*(x.float() for x in zoo.data()), input_transform=Normalize(zoo.D))

    model = zoo.fitted(build)[0].train()
    with torch.inference_mode():
        gpnuts.export_predictor(model, path)
    assert model.training
    assert model.train_targets.dtype == torch.float32
    assert_equals_model(path, model.double(), X)


def test_a_nearly_singular_model_is_not_refused_for_its_own_rounding(path):
    def build():
        x = torch.arange(1990.0, 2020.0).double()
        return zoo.PlainGP(x, (x / 5).sin(), PolynomialKernel(1)).double()

    model = zoo.fitted(build)[0]
    model.likelihood.noise = torch.full_like(model.likelihood.noise, 1e-3)
    gpnuts.export_predictor(model, path)
    points = 2000 + X[:, :1]
    expected = model.posterior(points).mixture_mean
    np.testing.assert_allclose(run(path, points.numpy())["mean"], expected, atol=1e-4)


def branches(x, weights):
    if x.max() > 5:
        return -x @ weights
    return x @ weights


def checks_two_things(x, weights):
    if (x > 5).any() and (x < -5).any():
        raise ValueError
    return x @ weights


def reads_a_number(x, weights):
    return x @ weights + 0.0 * x.max().item()


def checks_a_number(x, weights):
    if x.max().item() > 5:
        raise ValueError
    return x @ weights


@pytest.mark.parametrize("function", [branches, checks_two_things, reads_a_number, checks_a_number])
def test_a_branch_on_the_points_is_refused_with_its_line(function, path):
    line = function.__code__.co_firstlineno + 1
    with pytest.raises(GPNutsError, match=re.escape(f"{__file__}, line {line},")):
        gpnuts.export_predictor(with_mean(function), path)
    assert not list(path.parent.iterdir())


def test_a_branch_on_a_parameter_goes_each_members_own_way(path):
    model = with_mean(lambda x, weights: x.sum(-1) * (1 if weights[0] > 0.2 else -1))
    assert {*(model.mean_module.weights.reshape(4, -1)[:, 0] > 0.2).tolist()} == {False, True}
    gpnuts.export_predictor(model, path)
    assert_equals_model(path, model, X)


def raises(x, weights):
    if (x < 0).any() or not (x <= 1).all():
        raise ValueError("Outside the cube.")
    return x @ weights


def asserts(x, weights):
    assert (x <= 1).all()
    return x @ weights


def looks_up(x, weights):
    return weights[(3 * x[..., 0]).long()]


@pytest.mark.parametrize("function", [raises, asserts, looks_up])
def test_a_point_that_the_model_rejects_gives_nan_and_spoils_no_other(function, path):
    gpnuts.export_predictor(model := with_mean(function), path)
    outputs = run(path, np.vstack([X[:1] + 2, X]))
    assert all(np.isnan(x[..., 0, :]).all() for x in outputs.values())
    np.testing.assert_allclose(outputs["mean"][1:], model.posterior(X).mixture_mean, rtol=1e-8)


def test_an_unknown_task_and_a_missing_value_give_nan(path):
    gpnuts.export_predictor(zoo.fitted("task labels")[0], path)
    points = np.array([[0.5, 0.5, 5], [0.5, 0.5, 2], [0.5, 0.5, -1], [np.nan, 0.5, 0]])
    for name in "mean", "variance":
        assert np.isnan(run(path, points)[name][:, 0]).tolist() == [False, True, True, True]


FAILURES = {
    "applies lgamma.*ONNX lacks": lambda x, weights: (1 + x).lgamma() @ weights,
    "lacks the operation.*bessel_j0": lambda x, weights: torch.special.bessel_j0(x) @ weights,
    "other test points": lambda x, weights: (x - x.mean(-2, keepdim=True)) @ weights,
    "their number": lambda x, weights: x @ weights * (x.shape[-2] > 10),
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_failure_names_its_cause_and_keeps_the_old_file(message, path):
    path.write_text("old")
    with pytest.raises(GPNutsError, match=message):
        gpnuts.export_predictor(with_mean(FAILURES[message]), path)
    assert [(x, x.read_text()) for x in path.parent.iterdir()] == [(path, "old")]


def test_a_private_file_stays_private_when_it_is_replaced(path):
    path.touch(0o600)
    gpnuts.export_predictor(model := zoo.fitted("stock")[0], path)
    assert path.stat().st_mode & 0o077 == 0
    assert_equals_model(path, model, X)


def test_bad_arguments_are_named(path, monkeypatch):
    model = zoo.fitted("stock")[0]
    for arguments, message in [
        ((zoo.stock(), path), "fit_fully_bayesian"),
        ((model, path.with_suffix(".pt")), r"\.onnx or \.pt2"),
        ((model, None), r"\.onnx or \.pt2"),
        ((model, path / "model.onnx"), "does not exist"),
        ((model, path, torch.ones(1)), "True or False"),
    ]:
        with pytest.raises(GPNutsError, match=message):
            gpnuts.export_predictor(*arguments)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(GPNutsError, match=r"gpnuts\[onnx\]"):
        gpnuts.export_predictor(model, path)
    assert not list(path.parent.iterdir())


def test_node_prints_the_numbers_that_python_does(tmp_path, monkeypatch, capsys):
    lookup = ["node", "--eval", "require.resolve('onnxruntime-web')"]
    if not shutil.which("node") or subprocess.run(lookup, cwd=EXAMPLE).returncode:
        pytest.skip("needs Node.js, and `npm install` in tutorials/node")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE / "fit.py"))
    printed = (
        capsys.readouterr().out,
        subprocess.check_output(["node", EXAMPLE / "predict.js"], text=True),
    )
    ours, theirs = ([float(x) for x in re.findall(r"-?[\d.]*\d", text)] for text in printed)
    assert len(ours) == 12
    assert theirs == pytest.approx(ours, abs=1e-8)
