"""Every exported class runs on the native backend or is refused, as docs/models.md says."""

import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import botorch.models
import gpytorch
import pytest
import torch
from botorch.models import ModelListGP, fully_bayesian, fully_bayesian_multitask
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.kernels.keops.keops_kernel import KeOpsKernel

from gpnuts import GPNutsError
from tests.examples import mostly_slow
from tests.fit.catalogue import (
    BOTORCH_MODELS,
    KERNELS,
    MEANS,
    REFUSED,
    SINCE_GPYTORCH_1_16,
    USERS_MODELS,
)
from tests.fit.oracles import (
    SHORT,
    SHORT_IS_FINE,
    assert_members_equal_copies,
    assert_native_equals_gpytorch,
    fit,
    fresh,
    moments,
    predict,
    single_draw,
)
from tests.fit.parts import GP, data

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", SHORT_IS_FINE)

Kernel, Mean, ExactGP = gpytorch.kernels.Kernel, gpytorch.means.Mean, gpytorch.models.ExactGP
ABSTRACT = {Kernel, KeOpsKernel, Mean, ExactGP, fully_bayesian.AbstractFullyBayesianSingleTaskGP}
# Their constructors ask for JAX, so tests/adapters/test_botorch_bayesian.py covers them.
FULLY_BAYESIAN = {
    fully_bayesian.FullyBayesianLinearSingleTaskGP,
    fully_bayesian.FullyBayesianSingleTaskGP,
    fully_bayesian.SaasFullyBayesianSingleTaskGP,
    fully_bayesian_multitask.SaasFullyBayesianMultiTaskGP,
}
BUILDERS = (
    {cls.__name__: build for cls, build in MEANS.items() if build not in KERNELS.values()}
    | {cls.__name__: build for cls, build in KERNELS.items()}
    | BOTORCH_MODELS
    | USERS_MODELS
)


@functools.cache
def exported(base):
    """Every concrete subclass of `base` in any submodule of the two libraries' model packages."""
    modules = [
        importlib.import_module(found.name)
        for package in (gpytorch.kernels, gpytorch.means, botorch.models)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    classes = {cls for module in modules for _, cls in inspect.getmembers(module, inspect.isclass)}
    return {cls for cls in classes if issubclass(cls, base)} - ABSTRACT


def documented(heading):
    """The class names in the first column of the table under a heading."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return set(re.findall(r"`([\w.]+)`", " ".join(re.findall(r"(?m)^\|(.*?)\|", section))))


def names(classes):
    return {("keops." if issubclass(cls, KeOpsKernel) else "") + cls.__name__ for cls in classes}


@pytest.mark.parametrize(
    ("base", "table", "heading"), [(Kernel, KERNELS, "Kernels"), (Mean, MEANS, "Means")]
)
def test_every_kernel_and_mean_has_a_case_and_is_documented(base, table, heading):
    assert exported(base) - set(REFUSED) == set(table)
    assert all(cls in map(type, build().modules()) for cls, build in table.items())
    absent = {name for name in SINCE_GPYTORCH_1_16 if not hasattr(gpytorch.kernels, name)}
    assert documented(heading) - absent == names(table)


def test_every_model_has_a_case_and_is_documented():
    supported = {type(build()) for build in BOTORCH_MODELS.values()} | FULLY_BAYESIAN
    assert exported(ExactGP) - set(REFUSED) <= supported
    assert documented("Models") == names(supported | {ExactGP, ModelListGP})


def test_every_refusal_is_documented():
    assert documented("Refused") == names(REFUSED)


@pytest.mark.parametrize("cls", REFUSED, ids=lambda cls: names([cls]).pop())
def test_it_is_refused_by_name(cls):
    model = REFUSED[cls]()
    kind = type(model)
    with pytest.raises(GPNutsError, match=cls.__name__):
        fit(model, **SHORT)
    assert type(model) is kind


@pytest.mark.parametrize("name", mostly_slow(BUILDERS))
def test_it_is_native_and_right(name, request):
    if name == "NewtonGirardAdditiveKernel":  # GPyTorch sums it in the default dtype.
        request.addfinalizer(functools.partial(torch.set_default_dtype, torch.get_default_dtype()))
        torch.set_default_dtype(torch.float64)
    assert_native_equals_gpytorch(BUILDERS[name], count=1)
    model = fit(fresh(BUILDERS[name]), **SHORT)
    assert model.hyperposterior.diagnostics.backend == "native"
    assert_members_equal_copies(model, BUILDERS[name])


def test_each_model_of_a_list_is_native_and_right():
    builders = [BOTORCH_MODELS[name] for name in ("stock", "Warp", "fixed noise, Normalize")]
    model = fit(ModelListGP(*map(fresh, builders)), **SHORT)
    for child, build in zip(model.models, builders, strict=True):
        assert child.hyperposterior.diagnostics.backend == "native"
        assert_members_equal_copies(child, build)


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("stretch", [0.4, 3.0])
def test_ski_predicts_on_the_grid_of_the_fit(d, stretch):
    X, y = data(d=d)

    def build(size=12, bounds=None):
        return GP(X, y, gpytorch.kernels.GridInterpolationKernel(MaternKernel(), size, d, bounds))

    assert_native_equals_gpytorch(build)
    model, x = fit(build(), backend="native", **SHORT), 0.5 + stretch * (data(3, d)[0] - 0.5)
    # The same knots, and 15 more on each side, in a kernel whose grid does not move.
    following, wide = build(), build(42, [(0.0, 1.0)] * d)
    following(X).covariance_matrix  # noqa: B018
    steps = torch.arange(-15, 27)
    wide.covar_module.update_grid(
        [g[0] + steps * (g[1] - g[0]) for g in following.covar_module.grid]
    )
    draw = {name: value[-1] for name, value in model.hyperposterior.members.items()}
    expected = predict(single_draw(wide, draw), [x], noisy=False)
    actual = tuple(moment[-1] for moment in moments(model.posterior(x)))
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


def test_ski_follows_the_exact_gp_where_its_grid_has_to_move():
    # GPyTorch's own SKI is no oracle there: it keeps its weights from the earlier grid.
    kernel = gpytorch.kernels.GridInterpolationKernel(RBFKernel(), 200, 1)
    model, x = fit(GP(*data(d=1), kernel), **SHORT), torch.tensor([[0.5], [1.2]]).double()
    members = model.hyperposterior.members.items()
    draw = {name.replace("base_kernel.", ""): value[-1] for name, value in members}
    expected = predict(single_draw(GP(*data(d=1), RBFKernel()), draw), [x], noisy=False)
    actual = tuple(moment[-1] for moment in moments(model.posterior(x)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
