"""A fit disturbs nothing else in the process, and fits on threads equal serial ones."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import linear_operator.utils.cholesky
import numpy as np
import pytest
import threadpoolctl
import torch
from botorch.models import MultiTaskGP, SingleTaskGP
from botorch.models.transforms.input import Warp
from gpytorch.kernels import RFFKernel
from torch.distributions import Distribution, Normal
from torch.testing import assert_close

import gpnuts
import gpnuts.ppl as bm
from tests.fit.catalogue import sgpr
from tests.fit.oracles import fit
from tests.fit.parts import GP, Gibbs, data, with_labels

pytestmark = pytest.mark.filterwarnings("ignore::gpnuts.GPNutsWarning")

BUILDERS = [
    lambda: SingleTaskGP(*data(12)),
    lambda: SingleTaskGP(*data(20, 3)),
    lambda: SingleTaskGP(*data(12), input_transform=Warp(2, [0, 1])),
    lambda: SingleTaskGP(*data(12), covar_module=Gibbs()),
    lambda: MultiTaskGP(*with_labels(12), -1),
    lambda: gpnuts.SaasGP(*data(12, 4)),
    lambda: GP(*data(12), RFFKernel(4)).float(),
    sgpr,
]


def step(model):
    inputs = model.train_inputs[0][:3].clone()
    return fit(model, num_samples=64).posterior(inputs, observation_noise=True).mean


def shared_state():
    return {
        "generator": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state()[1].tolist(),  # noqa: NPY002
        "warnings": list(warnings.filters),
        "dtype": torch.get_default_dtype(),
        "validation": Distribution._validate_args,
        "lazy kernels": gpytorch.settings.lazily_evaluate_kernels.on(),
        "trace mode": gpytorch.settings.trace_mode.on(),
        "threads": torch.get_num_threads(),
    }


def models():
    torch.manual_seed(0)
    return [build() for build in BUILDERS]


def test_concurrent_fits_equal_serial_ones_and_leave_nothing_changed():
    serial, waiting = [*map(step, models())], models()
    cholesky = linear_operator.utils.cholesky._psd_safe_cholesky
    before, pools = shared_state(), threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as executor:
        assert_close([*executor.map(step, waiting)], serial, rtol=0, atol=0)
    assert (shared_state(), threadpoolctl.threadpool_info()) == (before, pools)
    assert linear_operator.utils.cholesky._psd_safe_cholesky is cholesky


def test_another_thread_sees_no_change_at_any_moment_of_a_fit():
    """The kernel stops the fit at each of its calls, and another thread looks around."""
    seen = []

    def look():
        with pytest.raises(ValueError, match="scale"):
            Normal(0.0, -1.0)
        seen.append((shared_state(), torch.zeros(1).dtype, torch.is_grad_enabled()))

    class Watched(gpytorch.kernels.RBFKernel):
        def forward(self, *args, **kwargs):
            (thread := threading.Thread(target=look)).start()
            thread.join()
            return super().forward(*args, **kwargs)

    step(SingleTaskGP(*data()))  # Libraries add warning filters when they are imported.
    model = SingleTaskGP(*data(), covar_module=Watched())
    before = shared_state()
    step(model)
    assert len(seen) > 5
    assert all(state == (before, torch.float32, True) for state in seen)


@pytest.mark.parametrize("place", range(len(BUILDERS)))
def test_a_fit_neither_reseeds_nor_catches_warnings(place, monkeypatch):
    step(models()[place])
    model, calls = models()[place], []
    enter = warnings.catch_warnings.__enter__
    monkeypatch.setattr(warnings.catch_warnings, "__enter__", lambda x: calls.append(x) or enter(x))
    for name in "manual_seed", "set_rng_state", "set_default_dtype":
        monkeypatch.setattr(torch, name, calls.append)
    step(model)
    monkeypatch.undo()
    assert not calls


def test_programs_on_threads_equal_serial_ones():
    def infer(seed):
        x = bm.random_variable(lambda: Normal(0.0, 1.0))
        y = bm.random_variable(lambda: Normal(x(), 1.0))
        sampler, observed = bm.GlobalNoUTurnSampler(), {y(): torch.tensor(1.0)}
        return sampler.infer([x()], observed, 100, 2, 100, False, seed=seed)[x()]

    serial, before = [*map(infer, range(4))], shared_state()
    with ThreadPoolExecutor(4) as executor:
        assert_close([*executor.map(infer, range(4))], serial, rtol=0, atol=0)
    assert shared_state() == before


def test_threads_may_predict_from_one_model():
    model, points = fit(SingleTaskGP(*data(12))), [data(n)[0] for n in (3, 4, 5, 6) * 3]
    with ThreadPoolExecutor(4) as executor:
        means = [*executor.map(lambda x: model.posterior(x).mean, points)]
    assert_close(means, [model.posterior(x).mean for x in points])
