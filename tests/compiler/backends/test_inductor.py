import numpy as np
import pytest
import torch

import gpnuts
from gpnuts import compiler
from gpnuts.compiler import TraceInvalid, compile_density
from gpnuts.compiler.backends import inductor


def saas(n=9, d=3, device="cpu"):
    x = torch.rand(n, d, dtype=torch.float64, device=device)
    return gpnuts.SaasGP(x, (5 * x[:, :1]).sin() + 0.1 * torch.randn_like(x[:, :1]))


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)],
)
def test_inductor_equals_native_and_fits(device):
    model = saas(device=device)
    native, compiled = (gpnuts.compile_potential(model, name) for name in ("native", "inductor"))
    points = np.random.default_rng(0).standard_normal((5, native.dim))
    for point in points:
        expected, actual = native.value_and_grad(point), compiled.value_and_grad(point)
        np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), rtol=1e-9, atol=1e-10)
    for actual, expected in zip(compiled.reports(points), native.reports(points), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9)
    assert compiled.value_and_grad(np.full(native.dim, np.nan))[0] == np.inf

    gpnuts.fit_fully_bayesian(model, backend="inductor", disable_progbar=True)
    assert model.hyperposterior.diagnostics.backend == "inductor"
    assert model.posterior(model.train_inputs[0]).mean.device.type == device


def test_inductor_keeps_the_guards():
    def density(x):
        return (x.square().sum() if x[0] > 0 else -x.sum()), []

    potential = compile_density(density, np.ones(2), "inductor")
    assert potential.value_and_grad(np.array([2.0, 1.0]))[1].tolist() == [4, 2]
    with pytest.raises(TraceInvalid, match="branches on a sampled value"):
        potential.value_and_grad(-np.ones(2))


def test_a_missing_toolchain_is_named(monkeypatch):
    def fail(*_):
        raise RuntimeError("no compiler found")

    monkeypatch.setattr(inductor, "compile_with_inductor", fail)
    with pytest.raises(gpnuts.GPNutsError, match="TorchInductor.*no compiler found"):
        gpnuts.compile_potential(saas(), "inductor")


def test_auto_stays_native_if_the_gpu_cannot_be_compiled_for(monkeypatch):
    def fail(*_):
        raise inductor.InductorFailed("No Triton.")

    def density(x):
        return -compiler.gaussian_log_density(x.exp().diag(), x), []

    monkeypatch.setattr(inductor.Inductor, "__init__", fail)
    assert compile_density(density, np.zeros(599), device="cuda").backend == "native"
    with pytest.warns(gpnuts.GPNutsWarning, match="No Triton"):
        assert compile_density(density, np.zeros(600), device="cuda").backend == "native"


@pytest.mark.cuda
@pytest.mark.parametrize(("n", "backend"), [(20, "native"), (1500, "inductor")])
def test_auto_picks_by_size_for_a_model_on_cuda(n, backend):
    assert gpnuts.compile_potential(saas(n, device="cuda")).backend == backend
