"""One compilation serves every number of rows, and never a model that it was not made for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from botorch.models import MixedSingleTaskGP, MultiTaskGP, SingleTaskGP
from botorch.models.transforms.input import Warp
from gpytorch.kernels import Kernel

import gpnuts
from tests.fit import parts
from tests.fit.oracles import SHORT, SHORT_IS_FINE, assert_native_equals_gpytorch, fit
from tests.fit.parts import GP, data, with_labels

D = 3
SIZES = range(2, 2 * D + 4)
MODELS = {
    "SaasGP": lambda n: gpnuts.SaasGP(*data(n, D)),
    "stock": lambda n: SingleTaskGP(*data(n, D)),
    "Warp": lambda n: SingleTaskGP(*data(n, D), input_transform=Warp(D, [0, 2])),
    "mixed": lambda n: MixedSingleTaskGP(*with_labels(n, D - 1), cat_dims=[D - 1]),
    "multitask": lambda n: MultiTaskGP(*with_labels(n, D - 1), task_feature=-1),
    "the user's own": lambda n: GP(*data(n, D), parts.DampedSinc(ard_num_dims=D)),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_number_of_rows_is_right_with_the_same_code(name):
    potentials = [
        assert_native_equals_gpytorch(lambda n=n: MODELS[name](n), count=1) for n in SIZES
    ]
    # The very same string: code that was generated again would only be equal.
    assert all(potential.code is potentials[0].code for potential in potentials)


def check_in_new_process(cache, sizes):
    """Return the cache's files with their identities, after another process has used it."""
    program = (
        "from tests.fit.test_reuse import MODELS, assert_native_equals_gpytorch as check\n"
        f"[check(lambda: build(n), count=1) for build in MODELS.values() for n in {sizes}]"
    )
    environment = os.environ | {"GPNUTS_CACHE_DIR": str(cache)}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=root, check=True)
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache.iterdir()}


@pytest.mark.slow
def test_the_next_process_compiles_nothing(tmp_path):
    first = check_in_new_process(tmp_path, [D])
    assert len(first) >= len(MODELS)
    assert check_in_new_process(tmp_path, list(SIZES)) == first


class Edited(Kernel):
    has_lengthscale = True
    weight = 1.0

    def forward(self, x1, x2, **_):
        return self.profile(
            self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True)
        )


def test_an_edited_class_never_gets_its_old_code(monkeypatch):
    # Other operations, the same with another literal or exponent, and swapped operands.
    profiles = [
        lambda self, r: torch.exp(-r),
        lambda self, r: 1 / (1 + r),
        lambda self, r: 1 / (3 + r),
        lambda self, r: (1 + r) ** -2,
        lambda self, r: (1 + r) ** -3,
        lambda self, r: self.weight * torch.exp(-r),
    ]
    for profile in profiles:
        monkeypatch.setattr(Edited, "profile", profile, raising=False)
        assert_native_equals_gpytorch(lambda: GP(*data(), Edited()), count=1)
    monkeypatch.setattr(Edited, "weight", 2.5)
    assert_native_equals_gpytorch(lambda: GP(*data(), Edited()), count=1)


@pytest.mark.filterwarnings(SHORT_IS_FINE)
@pytest.mark.parametrize("name", MODELS)
def test_the_same_seed_repeats_exactly(name):
    def draws(seed, initial_seed):
        torch.manual_seed(initial_seed)  # Some models start from random values.
        return fit(MODELS[name](9), seed=seed, **SHORT).hyperposterior.draws

    first, again, other = draws(1, 0), draws(1, 5), draws(2, 0)
    assert all(torch.equal(first[key], again[key]) for key in first)
    assert not any(torch.equal(first[key], other[key]) for key in first)
