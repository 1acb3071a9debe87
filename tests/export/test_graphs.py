"""Each operation that the compiler records gives in a file what it gives in torch."""

import math

import pytest
import torch

from gpnuts import GPNutsError
from gpnuts.compiler import record
from gpnuts.compiler.scalars import C_MATH
from gpnuts.export import onnx_file, torch_file
from gpnuts.export.capture import OUTPUTS
from tests.compiler.test_operations import CASES
from tests.compiler.test_random_graphs import random_function

LACKING = {
    "whole line": "i0|i1|erfcx|log_ndtr",
    "unit interval": "erfinv|lgamma|ndtri",
    "factors": "linalg.cholesky",
    "inverses": "linalg.inv",
    "gaussian": "gaussian",
}


def assert_file_equals_function(format, function, X, folder, rtol=1e-12, atol=1e-12):
    nodes = []

    def keep(outputs):
        nodes.extend(outputs)
        return outputs

    record(lambda x: [function(x[0]).reshape(1, -1)], [X[:1]], stops_gradients=False, rewrite=keep)
    shapes = dict.fromkeys(OUTPUTS, ["q", nodes[0].shape[1]])
    metadata = {"version": "0", "inputs": {"X": ["q", X.shape[1]]}, "outputs": shapes}
    path = folder / ("file.onnx" if format is onnx_file else "file.pt2")
    format.write(nodes[:1] * len(OUTPUTS), metadata, path)
    run, expected = format.read(path), torch.stack([function(x).reshape(-1) for x in X]).double()
    for count in 0, 1, len(X):
        actual = run(X[:count])[0]
        torch.testing.assert_close(actual, expected[:count], rtol=rtol, atol=atol, equal_nan=True)


def case(name):
    return lambda x: CASES[name](x.view(3, 5))


@pytest.mark.parametrize("name", CASES)
def test_onnx_equals_torch_or_names_the_operation(name, tmp_path):
    X = torch.randn(4, 15, dtype=torch.float64)
    if name in LACKING:
        with pytest.raises(GPNutsError, match=f"applies ({LACKING[name]}).*ONNX lacks"):
            assert_file_equals_function(onnx_file, case(name), X, tmp_path)
    else:
        assert_file_equals_function(onnx_file, case(name), X, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*CASES} - {"gaussian"}))
def test_pt2_equals_torch(name, tmp_path):
    X = torch.randn(4, 15, dtype=torch.float64)
    assert_file_equals_function(torch_file, case(name), X, tmp_path)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(k, marks=pytest.mark.slow) for k in range(12, 300))]
)
def test_random_graphs(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.compiler.test_random_graphs.gaussian", lambda a: a.cos())
    shape = torch.randint(1, 5, (3,), generator=torch.Generator().manual_seed(seed)).tolist()
    X = torch.randn(4, math.prod(shape), dtype=torch.float64)
    assert_file_equals_function(onnx_file, random_function(seed, shape), X, tmp_path)


FUNCTIONS = {
    **{name: getattr(torch, name) for name in (*C_MATH, "log1p", "sigmoid", "ceil", "trunc")},
    "softplus": lambda x: torch.nn.functional.softplus(x, threshold=40),
    "atan2": lambda x: torch.atan2(x[:, None], x[::97]),
    "fmod": lambda x: torch.fmod(x.clamp(-5, 5), 0.75),
}


@pytest.mark.parametrize("name", sorted({*FUNCTIONS} - {"lgamma"}))
def test_formulas_are_accurate_at_every_magnitude(name, tmp_path):
    exponents = torch.linspace(-30, 2.8, 300, dtype=torch.float64)
    sizes = torch.cat([10**exponents, torch.linspace(0, 8, 321), 1 + 10**exponents])
    X = torch.cat([sizes, -sizes, 1 - sizes])[None]
    X = X.clamp(-1.5, 1.5) if name == "tan" else X
    assert_file_equals_function(onnx_file, FUNCTIONS[name], X, tmp_path, rtol=1e-13, atol=1e-300)
