import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gpnuts.compiler import compile_density
from gpnuts.compiler.backends import machine_code
from gpnuts.compiler.cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPNUTS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once_and_is_private(folder):
    assert [cached("key", lambda k=k: k) for k in range(3)] == [0, 0, 0]
    assert cached("another key", lambda: 1) == 1
    for path in (folder, *folder.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x.replace(b"right", b"wrong")]
)
def test_a_damaged_entry_is_built_again(folder, damage):
    cached("key", lambda: "right")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("key", lambda: "rebuilt") == "rebuilt"
    assert cached("key", lambda: "not again") == "rebuilt"


def test_an_entry_under_another_name_is_not_used(folder):
    cached("first", lambda: 1)
    (first,) = folder.iterdir()
    cached("second", lambda: 2)
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert cached("second", lambda: 2) == 2


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_an_entry_that_others_could_write_is_not_used(folder):
    cached("key", lambda: "old")
    next(folder.iterdir()).chmod(0o666)
    assert cached("key", lambda: "new") == "new"


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file is in the way, which stops even root")
    assert [cached("key", lambda k=k: k) for k in range(2)] == [0, 1]


def test_concurrent_writers_leave_one_whole_entry(folder):
    payload = bytes(range(256)) * 4000
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: cached("key", lambda: payload), range(64)))
    assert all(result == payload for result in results)
    assert len(list(folder.iterdir())) == 1


def test_sizes_and_literals_that_coincide_share_one_compilation(monkeypatch):
    def potential(n, d, scale):
        data = torch.randn(n, d, dtype=torch.float64)

        def density(x):
            return (scale * (data * x[:d]).mean(0) + data.shape[0] * x[d:]).square().sum(), []

        point = np.random.default_rng(n).standard_normal(2 * d)
        value, _ = compile_density(density, np.ones(2 * d), "native").value_and_grad(point)
        assert value == pytest.approx(density(torch.tensor(point))[0].item(), rel=1e-12)

    potential(3, 3, 3.0)
    machine_code._load.cache_clear()
    monkeypatch.setattr(machine_code, "build", lambda _: pytest.fail("compiled again"))
    for n, d, scale in [(2, 3, 0.5), (4, 2, 4.0), (6, 3, 1.0), (9, 5, 0.0)]:
        potential(n, d, scale)


def test_a_failed_write_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert cached("key", lambda: 1) == 1
    assert not list(folder.iterdir())
