"""Runs the steps of one fit: in bulk with the compiled Adam, or one by one with any optimiser."""

import math
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler import TraceInvalid
from gpnuts.compiler.backends.eager import as_point
from gpnuts.errors import GPNutsError, warn
from gpnuts.runtime.snapshot import Snapshot
from gpnuts.runtime.threads import blas_threads
from gpnuts.variational.adam import Adam, shaped_like
from gpnuts.variational.guide import MAX_FAILURES, Guide, Params, sound_draw
from gpnuts.variational.history import History
from gpnuts.variational.loop import FAILURES, STEPS
from gpnuts.variational.objective import Objective
from gpnuts.variational.staging import Chance
from gpnuts.variational.step import Step
from gpnuts.world import RVIdentifier, World
from gpnuts.world.world import Values

SECONDS_PER_RUN, MAX_RUN = 0.05, 2**16  # Python sees Ctrl-C and shows progress between runs.
_LIBRARIES = ("gpnuts", "torch", "gpytorch", "botorch", "linear_operator", "zuko", "numpy")


class Training:
    """The state of a fit.

    Attributes:
        params: In float64, on the CPU.
        optimizer: The user's, or `None` for Adam at `learning_rate`.
        observations: The user may change them between steps, like anything that the model reads.
    """

    def __init__(self, guide: Guide, observations: Values, rng: np.random.Generator) -> None:
        self.guide, self.observations, self.history = guide, observations, History()
        self.params = {
            node: x.detach().clone().requires_grad_() for node, x in guide.params.items()
        }
        if not self.params:
            raise GPNutsError("No guide uses a param, so there is nothing to fit. See ppl.param.")
        self.optimizer: torch.optim.Optimizer | None = None
        self.learning_rate = math.nan
        self._adam = Adam(sum(x.numel() for x in self.params.values()))
        self._backend, self._changes, self._warned = "auto", 0, False
        self._snapshot: Snapshot | None = None
        self._watched: list = []
        self.reseed(rng)

    def reseed(self, rng: np.random.Generator) -> None:
        """Take all further random numbers from `rng`."""
        self.chance = Chance(rng, subsamples=True)
        self.step: Step | None = None

    def averaged_params(self) -> Params:
        """Return the params' mean over the latest steps, without most of the optimiser's noise."""
        if not self._adam.clock[STEPS]:
            return self.params
        averages = shaped_like(list(self.params.values()), self._adam.average)
        return dict(zip(self.params, averages, strict=True))

    def run(
        self, num_steps: int, num_samples: int, objective: Objective, one_by_one: bool
    ) -> Iterator[np.ndarray]:
        """Take steps, and yield their losses from time to time, or after each if `one_by_one`."""
        params, optimizer, count = list(self.params.values()), self.optimizer, 1
        is_compiled = optimizer is None or (not one_by_one and self._adam.read(optimizer, params))
        is_first = True
        with blas_threads.limit(1):
            while num_steps:
                start, count = time.perf_counter(), min(count, num_steps)
                if optimizer is None:
                    self._adam.settings = (float(self.learning_rate), *self._adam.settings[1:])
                if one_by_one or is_first:
                    self._notice_changes()
                if is_compiled:
                    losses = self._steps(count, num_samples, objective, updates=True)
                else:
                    losses = self._with_torch(num_samples, objective)
                if self._snapshot is None or self.step is None or self.step.backend == "eager":
                    self._watch(objective)  # A model may write to its own modules as it runs.
                num_steps, is_first = num_steps - len(losses), False
                if is_compiled and not one_by_one:
                    pace = SECONDS_PER_RUN / (time.perf_counter() - start)
                    count = min(math.ceil(count * min(pace, 16)), MAX_RUN)
                yield losses

    def _with_torch(self, num_samples: int, objective: Objective) -> np.ndarray:
        assert self.optimizer is not None
        params, losses = list(self.params.values()), list[float]()

        def closure() -> Tensor:
            taken = np.empty(0)
            while not np.isfinite(taken).any():  # An optimiser cannot be told to skip a step.
                taken = self._steps(1, num_samples, objective, updates=False)
            assert self.step is not None
            losses.extend(taken)
            for x, slope in zip(params, shaped_like(params, self.step.slopes.copy()), strict=True):
                x.grad = slope
            return torch.tensor(losses[-1], dtype=torch.float64)

        self.optimizer.step(closure)  # type: ignore[arg-type]
        self.history.add(first := np.array(losses[:1]))
        return first

    def _steps(
        self, count: int, num_samples: int, objective: Objective, updates: bool
    ) -> np.ndarray:
        params = list(self.params.values())
        if self.step is None or self.step.objective != objective:
            backend = "eager" if self._changes > 1 else self._backend
            self.step = Step(self.guide, self.params, objective, self.chance, backend, self._warn)
            self._snapshot = None
        step = self.step
        step.values[:], step.taken = as_point(params), np.empty(0)
        try:
            step.run(count, num_samples, self._adam, updates)
        except TraceInvalid as error:
            self._warn(f"{error} Going on with the slower eager backend.")
            self._backend, self.step = "eager", None
        finally:
            if updates:
                self._keep(step, params)
        if self._adam.clock[FAILURES] >= MAX_FAILURES:
            self._adam.clock[FAILURES] = 0
            raise self._failure()
        return step.taken

    @torch.no_grad()
    def _keep(self, step: Step, params: list[Tensor]) -> None:
        for x, value in zip(params, shaped_like(params, step.values), strict=True):
            x.copy_(value)
        if self.optimizer is not None:
            self._adam.write(self.optimizer, params)
        self.history.add(step.taken)

    def _failure(self) -> GPNutsError:
        with self.chance.running(), torch.enable_grad():
            sound_draw(self.guide, dict(self.params))
            world = self.guide.draw(dict(self.params), True).world
            culprits = [str(node) for node in world if not self._has_gradient(world, node)]
        return GPNutsError(
            f"The loss or its gradient has not been finite for {MAX_FAILURES} steps"
            + (f", first in {culprits[0]}" if culprits else "")
            + ". Look for a logarithm or a root of 0 or less, also in the unused branch of a "
            "torch.where, or lower the learning rate."
        )

    def _has_gradient(self, world: World, node: RVIdentifier) -> bool:
        term = world.log_prob([node])
        if not term.requires_grad:
            return True
        params = list(self.params.values())
        slopes = torch.autograd.grad(term, params, retain_graph=True, materialize_grads=True)
        return all(x.isfinite().all() for x in slopes)

    def _notice_changes(self) -> None:
        """Compiled code holds the data that it saw. What changes at every step runs in torch."""
        is_same = self._watched == [id(self.observations), *self.observations]
        if is_same and self._snapshot and self._snapshot.holds():
            self.step = None if self._changes > 1 else self.step
            self._changes = 0
        else:
            self.guide, self.step = self.guide.given(World(self.observations).observations), None
            self._changes += self._snapshot is not None

    def _watch(self, objective: Objective) -> None:
        nodes = [*self.guide.roots, *self.observations]
        code = [(node.function, node.arguments) for node in nodes]
        self._snapshot = Snapshot((self.observations, code, objective), (), _LIBRARIES)
        self._watched = [id(self.observations), *self.observations]

    def _warn(self, message: str) -> None:
        if not self._warned:
            warn(message)
        self._warned = True
