"""Draws from a fitted guide, and what their importance ratios say about it."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import softmax
from torch import Tensor

from gpnuts.compiler import Compiled, TraceInvalid
from gpnuts.variational.guide import Guide, Params
from gpnuts.variational.noise import Needs
from gpnuts.variational.objective import Objective
from gpnuts.variational.staging import Chance

RATIOS = (400, 4000)  # The fewest and the most. Larger models get fewer.
RATIO_WORK = 10**7
NUMBERS_AT_ONCE = 2**22
MAX_PARETO_K, MIN_EFFECTIVE_SHARE = 0.7, 0.3  # Both mark a Gaussian of about half the width.
NEARLY_EXACT = 0.9  # The shape of a tail says nothing of its weight, which is slight at this share.


class Quality(NamedTuple):
    """How well a guide serves as a proposal for the posterior (Yao et al., 2018).

    Attributes:
        pareto_k: The shape of the tail of the importance ratios.
        effective_share: Their effective sample size, over their number.
        invalid_share: The share of the draws that the model rules out.
    """

    pareto_k: float
    effective_share: float
    invalid_share: float

    def complaint(self) -> str:
        """Return why the guide is not to be trusted, or nothing."""
        if self.invalid_share > 0.01:
            reason = f"the model's density is not finite at {self.invalid_share:.0%} of its draws"
        elif self.pareto_k > MAX_PARETO_K and self.effective_share < NEARLY_EXACT:
            reason = f"its Pareto k is {self.pareto_k:.2f}, so its tails are too light"
        elif self.effective_share < MIN_EFFECTIVE_SHARE:
            reason = (
                f"its Pareto k is {self.pareto_k:.2f}, and importance sampling keeps only "
                f"{self.effective_share:.1%} of its draws"
            )
        else:
            return ""
        return (
            f"The guide is not to be trusted as the posterior: {reason}. Go on at a lower learning "
            "rate, use a richer guide such as AutoregressiveFlow, or pass this world to NUTS as "
            "guide= for exact draws."
        )


class Draws:
    """Samples a guide at fixed params, with all rows of every plate."""

    def __init__(self, guide: Guide, params: Params, objective: Objective) -> None:
        self._guide, self._params, self._objective = guide, params, objective
        self._compiled: dict[str, tuple[Compiled, Needs]] = {}

    def values(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return `count` draws of each of the guide's queries."""
        return self._outputs(count, rng, slice(1, None))

    def quality(self, size: int, rng: np.random.Generator) -> Quality:
        """Judge the guide of a model that has `size` numbers, latent and observed."""
        (log_ratios,) = self._outputs(int(np.clip(RATIO_WORK / size, *RATIOS)), rng, slice(1))
        finite = log_ratios[np.isfinite(log_ratios)]
        invalid_share = 1 - len(finite) / len(log_ratios)
        if len(finite) < RATIOS[0] / 2:
            return Quality(math.inf, 0.0, invalid_share)
        share = float(1 / np.square(softmax(finite)).sum() / len(finite))
        if np.quantile(finite, 0.97) > finite.max() - 1e-9:  # Equal ratios have no tail.
            return Quality(-math.inf, share, invalid_share)
        return Quality(float(array_stats.psislw(-finite)[1]), share, invalid_share)

    def _draw(self) -> list[Tensor]:
        draw = self._guide.draw(dict(self._params), True)
        values = [draw.world.call(query) for query in self._guide.queries]
        return [self._objective.log_ratio(draw), *values]

    def _outputs(self, count: int, rng: np.random.Generator, kept: slice) -> list[np.ndarray]:
        if "eager" not in self._compiled:
            with suppress(TraceInvalid):
                return self._outputs_on("auto", count, rng, kept)
        return self._outputs_on("eager", count, rng, kept)

    def _outputs_on(
        self, backend: str, count: int, rng: np.random.Generator, kept: slice
    ) -> list[np.ndarray]:
        chance, parts = Chance(rng, subsamples=False), []
        if backend not in self._compiled or self._compiled[backend][0].backend == "eager":
            self._compiled[backend] = chance.compile(self._draw, [], backend, lambda _: None)
        compiled, needs = self._compiled[backend]
        while count:
            rows = min(count, math.ceil(NUMBERS_AT_ONCE / len(compiled.eager.start)))
            normals = rng.standard_normal((rows, needs.normals or 1))
            points = np.hstack([normals, rng.random((rows, needs.uniforms or 1))])
            parts.append(compiled.outputs_at(points)[kept])
            count -= rows
        return list(map(np.concatenate, zip(*parts, strict=True)))
