"""Threads, executors, Ctrl-C, BLAS's threads and the kernel's disk cache."""

import _thread
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
import torch
from botorch.models import SingleTaskGP
from gpytorch.priors import GammaPrior

import gpnuts
from gpnuts.compiler import Potential
from gpnuts.sampling import workers
from gpnuts.sampling.nuts import kernel
from gpnuts.sampling.nuts.chain import Runner
from tests.sampling.problems import normal, run


def blas_threads():
    return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}


@pytest.mark.parametrize("cores", [1, 8])
def test_the_number_of_cores_does_not_change_the_draws(monkeypatch, cores):
    expected = run(normal(), normal(), num_chains=3)
    monkeypatch.setattr(workers, "count_cores", lambda: cores)
    results = run(normal(), normal(), num_chains=3)
    np.testing.assert_array_equal([r.positions for r in results], [r.positions for r in expected])
    assert not np.array_equal(results[0].positions, results[1].positions)


def test_the_chains_of_all_problems_run_at_once(monkeypatch):
    everyone, run_chain = threading.Barrier(6, timeout=60), workers.run_chain
    monkeypatch.setattr(workers, "count_cores", lambda: 6)
    monkeypatch.setattr(workers, "run_chain", lambda *a: (everyone.wait(), run_chain(*a))[1])
    assert len(run(normal(), normal(), normal())) == 3


@pytest.mark.parametrize(("large", "expected"), [(False, 1), (True, 2)])
def test_chains_share_the_cores_with_blas_and_restore_it(monkeypatch, large, expected):
    seen, advance = set(), Runner.run
    monkeypatch.setattr(workers, "count_cores", lambda: 4)
    flag = property(lambda _: large, lambda *_: None)
    monkeypatch.setattr(Potential, "uses_blas_threads", flag, raising=False)
    monkeypatch.setattr(
        Runner, "run", lambda *a, **k: seen.update(blas_threads()) or advance(*a, **k)
    )
    with threadpoolctl.threadpool_limits(3, "blas"):
        run(normal())
        assert (seen, blas_threads()) == ({expected}, {3})


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_ctrl_c_stops_chains_that_would_run_for_hours(monkeypatch, request, backend):
    # A shell starts its background jobs with the signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    started, advance = threading.Semaphore(), Runner.run

    def interrupt_once(*arguments, **keywords):
        if started.acquire(blocking=False):
            threading.Timer(0.2, _thread.interrupt_main).start()
        return advance(*arguments, **keywords)

    monkeypatch.setattr(Runner, "run", interrupt_once)
    options = {"warmup_steps": 0, "initial_step_size": 1e-9, "max_tree_depth": 30}
    with pytest.raises(KeyboardInterrupt):
        run(normal(), backend=backend, **options)
    assert not any(thread.name.startswith(workers.THREAD_NAME) for thread in threading.enumerate())


def test_the_progress_bar_counts_every_transition(capsys):
    run(normal(), warmup_steps=50, num_samples=400, disable_progbar=False)
    assert "500/500" in capsys.readouterr().err
    run(normal())
    assert capsys.readouterr() == ("", "")


class Repeating(ThreadPoolExecutor):
    """Runs each task twice, as a scheduler does when it loses a result."""

    def submit(self, function, *arguments):
        super().submit(function, *arguments).result()
        return super().submit(function, *arguments)


class Cancelling(Executor):
    def submit(self, function, *arguments):
        future = Future()
        future.cancel()
        return future


def test_tasks_are_pure():
    with Repeating(2) as executor:
        repeated = run(normal(), executor=executor)
    np.testing.assert_array_equal(repeated.positions, run(normal()).positions)


def test_a_cancelled_task_ends_the_fit():
    with pytest.raises(CancelledError):
        run(normal(), executor=Cancelling())


def fit_with_a_lambda(**options):
    inputs = torch.linspace(0, 1, 12, dtype=torch.float64)[:, None]
    model = SingleTaskGP(inputs, torch.cat([inputs.mul(6).sin(), inputs.square()], dim=1))
    model.likelihood.register_prior("sd_prior", GammaPrior(2.0, 9.0), lambda m: m.noise.sqrt())
    return gpnuts.fit_fully_bayesian(model, seed=3, disable_progbar=True, **options).hyperposterior


def die_once(marker, function, *arguments):
    """Run a task, but end the first worker that finishes one before it can answer."""
    result = function(*arguments)
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return result
    return os._exit(1)


class Fatal(Executor):
    def __init__(self, executor, marker):
        self._executor, self._marker = executor, marker

    def submit(self, function, *arguments):
        return self._executor.submit(die_once, self._marker, function, *arguments)


@pytest.mark.slow
def test_a_dask_cluster_gives_the_local_draws_even_if_a_worker_dies(tmp_path):
    distributed = pytest.importorskip("distributed")
    local, local_eager = fit_with_a_lambda(), run(normal(), backend="eager")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=str(tmp_path),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        executor = client.get_executor()
        eager = run(normal(), backend="eager", executor=executor)
        fits = [fit_with_a_lambda(executor=e) for e in (executor, Fatal(executor, tmp_path / "x"))]
    assert (tmp_path / "x").exists()
    np.testing.assert_array_equal(eager.positions, local_eager.positions)
    for remote in fits:
        assert remote.diagnostics == local.diagnostics
        assert all(torch.equal(remote.draws[name], local.draws[name]) for name in local.draws)


LOAD_KERNEL = """
import runpy, sys
function = runpy.run_path(sys.argv[1], run_name="__main__")["compiled_run"]()
print(len(function.signatures), sum(function.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_the_kernel_survives_a_corrupt_or_unusable_cache(tmp_path):
    def load(cache):
        """Return how many versions a new process has, and how many came from the disk."""
        settings = {
            "NUMBA_CACHE_DIR": str(cache),
            "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        }
        command = [sys.executable, "-c", LOAD_KERNEL, kernel.__file__]
        return subprocess.check_output(command, env=os.environ | settings, text=True).split()

    assert load(tmp_path) == ["1", "0"]
    files = list(tmp_path.rglob("*.nb?"))
    for file in files:
        file.write_bytes(file.read_bytes()[:50])
    assert load(tmp_path) == ["1", "0"]
    assert load(tmp_path) == ["1", "1"]
    assert load(files[0] / "not a folder") == ["1", "0"]
