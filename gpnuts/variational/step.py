"""The compiled loss of one guide and one objective, with the memory that its loop works in."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from gpnuts.compiler import Potential
from gpnuts.errors import GPNutsError
from gpnuts.variational import loop
from gpnuts.variational.adam import Adam
from gpnuts.variational.guide import MAX_FAILURES, Guide, Params, sound_draw
from gpnuts.variational.objective import Objective, kl_reverse
from gpnuts.variational.staging import Chance


class Step:
    """Takes steps in machine code, or in plain torch if the loss cannot be compiled.

    Attributes:
        backend: Which of the two.
        values: The params, end to end, which `run` moves.
        slopes: The last step's gradient for them.
        taken: The losses of the last `run`, even if that raised.
    """

    def __init__(
        self,
        guide: Guide,
        params: Params,
        objective: Objective,
        chance: Chance,
        backend: str,
        on_fallback: Callable[[str], None],
    ) -> None:
        self.objective, self._chance = objective, chance

        def loss(*inputs: Tensor) -> list[Tensor]:
            given = dict(zip(params, inputs, strict=False))
            draw = guide.draw(given, objective.mc_approx.is_reparameterised)
            if new := given.keys() - params.keys():
                raise GPNutsError(
                    f"The param {min(new)} is missing from some runs. Call it in each."
                )
            return [objective.loss(draw, inputs[-1])]

        with chance.running():
            running = objective.first_running(sound_draw(guide, dict(params)))
        inputs = [*(x.detach() for x in params.values()), running]
        compiled, needs = chance.compile(loss, inputs, backend, on_fallback)
        if needs.plates and objective.discrepancy_fn is not kl_reverse:
            raise GPNutsError(
                f"Plate {min(needs.plates)!r} has a subsample_size, which would bias any "
                "discrepancy but kl_reverse. Use that one, or all the rows."
            )
        self.backend, self._evaluator = compiled.backend, Potential(compiled).evaluator()
        self._point = compiled.eager.start.copy()
        self._gradient = np.zeros(len(compiled.eager.coordinates))
        self.values = self._point[: len(self._gradient) - loop.RUNNING]
        self.slopes, self.taken = np.zeros_like(self.values), np.empty(0)
        plates = np.array([*needs.plates.values()], dtype=np.int64).reshape(-1, 2)
        self._needs = needs.normals, needs.uniforms, plates
        self._orders = np.concatenate([np.arange(size) for size in (0, *plates[:, 0])])

    def run(self, count: int, num_samples: int, adam: Adam, updates: bool) -> None:
        """Take `count` steps, or fewer if the loss stays non-finite."""
        evaluator, losses = self._evaluator, np.empty(count)
        done = loop.compiled_run()(
            (evaluator.address, evaluator.fallback_address, evaluator.context),
            self._needs,
            adam.settings if updates else (np.nan,) * 4,
            *(num_samples, MAX_FAILURES, self._chance.rng),
            *(self._point, self._gradient, self.slopes, adam.moments, adam.average),
            *(self._orders, adam.clock, losses),
        )
        self.taken = losses[:done]
        if done < count and adam.clock[loop.FAILURES] < MAX_FAILURES:
            evaluator.raise_error()
