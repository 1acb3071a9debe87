from pathlib import Path

import matplotlib
import pytest
import torch
from botorch.acquisition.multi_objective import logei

from gpnuts.hyperposterior import Diagnostics, Hyperposterior, PriorInfo
from tests.examples import LENGTHSCALE, MEAN, NOISE

matplotlib.use("Agg")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture
def shared():
    """The folder of data sets and reference posteriors that may lie beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("no ../shared folder with data sets and reference posteriors")
    return SHARED


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_extension_build(request, monkeypatch):
    """BoTorch's hypervolume acquisitions would compile C++ for a minute."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(logei, "_load_attempted", True)


@pytest.fixture
def hyperposterior():
    """Made-up draws of 100 lengthscales, of which number 42 is shortest and number 7 next."""
    lengthscale = 10 * (0.3 * torch.randn(2, 200, 1, 100, dtype=torch.float64)).exp()
    lengthscale[..., 42] /= 100
    lengthscale[..., 7] /= 10
    draws = {
        LENGTHSCALE: lengthscale,
        NOISE: torch.rand(2, 200, 1, dtype=torch.float64),
        MEAN: torch.randn(2, 200, dtype=torch.float64),
    }
    prior_samples = (2 * torch.randn(300, 1, 100)).exp()
    return Hyperposterior(
        draws=draws,
        members={name: values[:, ::25].flatten(0, 1) for name, values in draws.items()},
        priors={
            LENGTHSCALE: PriorInfo("user", "LogNormal(0, 2)", 0.0, samples=prior_samples),
            NOISE: PriorInfo("user", "Uniform(0, 1)", torch.zeros(1), torch.ones(1)),
            MEAN: PriorInfo("default", "Normal(0, <1>)"),
            "layer.weight": PriorInfo("held"),
        },
        diagnostics=Diagnostics("native", 12345, 5000, 3, 101.0, 1.02),
        sample_stats={"energy": torch.randn(2, 200), "diverging": torch.rand(2, 200) < 0.01},
    )


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
