"""Runs the chains of all problems on threads or an executor, with progress and Ctrl-C."""

import copy
import functools
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext, suppress
from typing import NamedTuple

from tqdm.auto import tqdm

from gpnuts.compiler import Potential
from gpnuts.runtime.limits import count_cores
from gpnuts.runtime.threads import blas_threads
from gpnuts.sampling.nuts.chain import Chain, Draws, Monitor, Runner
from gpnuts.sampling.nuts.kernel import compiled_run
from gpnuts.sampling.types import Options

POLL_SECONDS = 0.1
THREAD_NAME = "gpnuts"

_one_at_a_time = threading.Lock()  # Held by a chain whose potential is not thread-safe.


class Stage(NamedTuple):
    """Work that each chain of a problem does on its own: `action`, of `transitions` transitions."""

    label: str
    potential: Potential
    chains: list[Chain]
    action: Callable[[Runner], Draws]
    transitions: int


class Task(NamedTuple):
    """One chain's part of a stage, once it is submitted."""

    stage: int
    transitions: int
    future: Future[tuple[Chain, Draws]]
    monitor: Monitor


Outcome = list[tuple[Chain, Draws]]
Job = Generator[Stage, Outcome, None]
"""Yields stages, and gets back the moved chains with their draws, or the error of one of them."""


def chains_at_once(potentials: Sequence[Potential], options: Options) -> int:
    """Return how many chains run side by side on this process's own threads."""
    parallel = sum(potential.thread_safe for potential in potentials)
    serial = parallel < len(potentials)
    return min(count_cores(), parallel * options.num_chains + serial)


def run_chain(
    potential: Potential, chain: Chain, action: Callable[[Runner], Draws], monitor: Monitor
) -> tuple[Chain, Draws]:
    """Apply `action` to a copy of `chain`, so that an executor may repeat the task."""
    with nullcontext() if potential.thread_safe else _one_at_a_time, blas_threads.limit(1):
        runner = Runner(copy.deepcopy(chain), potential, monitor)
        draws = action(runner)  # It may give the runner another chain.
        return runner.chain, draws


class Workers(ExitStack):
    """The threads, or the user's executor, and the progress bar of one call of `sample`."""

    def __init__(self, potentials: Sequence[Potential], options: Options) -> None:
        super().__init__()
        compiled_run()  # On this thread, where Ctrl-C can interrupt a first compilation.
        threads = chains_at_once(potentials, options)
        large = any(potential.uses_blas_threads for potential in potentials)
        self.enter_context(blas_threads.limit(count_cores() // threads if large else 1))
        self._bar = self.enter_context(
            tqdm(desc="Warm-up", total=0, disable=options.disable_progbar)
        )
        self._executor = options.executor or self.enter_context(
            ThreadPoolExecutor(threads, THREAD_NAME)
        )

    def finish(self, jobs: Sequence[Job]) -> None:
        """Run jobs side by side. Their own code runs on this thread, while no chain does."""
        resumes: dict[Job, Callable[[], Stage]] = {job: job.__next__ for job in jobs}
        while True:
            stages = {}
            for job, resume in resumes.items():
                with suppress(StopIteration):
                    stages[job] = resume()
            if not stages:
                return
            resumes = {
                job: functools.partial(job.throw, outcome)
                if isinstance(outcome, BaseException)
                else functools.partial(job.send, outcome)
                for job, outcome in zip(stages, self._run(list(stages.values())), strict=True)
            }

    def _run(self, stages: list[Stage]) -> list[Outcome | BaseException]:
        """Run all chains of all stages; a stage in which a chain fails ends with that error."""
        tasks: list[Task] = []
        try:
            for index, (_, potential, chains, action, transitions) in enumerate(stages):
                for chain in chains:
                    monitor = Monitor()
                    future = self._executor.submit(run_chain, potential, chain, action, monitor)
                    tasks.append(Task(index, transitions, future, monitor))
            self._bar.set_description(stages[0].label, refresh=False)
            errors = self._watch(tasks)
        except BaseException:
            for task in tasks:
                task.monitor.stop()
                task.future.cancel()
            raise
        return [
            errors.get(index) or [task.future.result() for task in tasks if task.stage == index]
            for index in range(len(stages))
        ]

    def _watch(self, tasks: list[Task]) -> dict[int, BaseException]:
        """Show progress until all tasks are done, and return the first error of each stage."""
        errors: dict[int, BaseException] = {}
        self._bar.total += sum(task.transitions for task in tasks)
        while tasks:
            wait([task.future for task in tasks], POLL_SECONDS, FIRST_EXCEPTION)
            running = []
            for task in tasks:
                if not task.future.done():
                    running.append(task)
                elif error := task.future.exception():
                    errors.setdefault(task.stage, error)
            for task in running:
                if task.stage in errors:
                    task.monitor.stop()
            tasks = running
            left = sum(task.transitions - task.monitor.transitions for task in tasks)
            self._bar.update(self._bar.total - left - self._bar.n)
        return errors
