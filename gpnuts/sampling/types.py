"""What goes into the sampler and what comes out."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler import BACKENDS, Density
from gpnuts.errors import GPNutsError

MIN_ADAPTIVE_STEPS = 10  # A shorter warm-up has no room to estimate a metric.


@dataclass(frozen=True)
class Options:
    """How to sample. The keywords of `fit_fully_bayesian` mean here what they mean there.

    Attributes:
        num_samples: Draws in total, rounded up to the same number in each chain. `None` draws
            until the chains have converged.
        first_draws: With no `num_samples`, convergence is first judged at this many draws.
        initial_step_size: The step size that a cold chain starts with.
        adapt_step_size: Whether warm-up tunes the step size.
        adapt_mass_matrix: Whether warm-up tunes the metric.
        full_mass_matrix: Whether the metric keeps every correlation, not only the strong ones.
        reports_every_divergence: Whether even a stray one gives a warning.
        warmup_keyword: What the caller's users know `warmup_steps` as.
    """

    num_samples: int | None = None
    warmup_steps: int | None = None
    num_chains: int = 2
    max_tree_depth: int = 8
    target_accept_prob: float = 0.85
    seed: int | None = None
    backend: str = "auto"
    executor: Executor | None = None
    disable_progbar: bool = False
    first_draws: int = 256
    initial_step_size: float = 0.25
    adapt_step_size: bool = True
    adapt_mass_matrix: bool = True
    full_mass_matrix: bool = False
    reports_every_divergence: bool = False
    warmup_keyword: str = "warmup_steps"

    def __post_init__(self) -> None:
        for name, least in ("num_samples", 1), ("warmup_steps", 0), ("seed", 0):
            if getattr(self, name) is not None:
                self._require_integer(name, least)
        self._require_integer("num_chains", 1)
        self._require_integer("max_tree_depth", 1, 30)
        for name, limit in ("target_accept_prob", 1), ("initial_step_size", math.inf):
            value = getattr(self, name)
            valid = isinstance(value, Real) and 0 < float(value) < limit
            self._require(name, valid, f"a number strictly between 0 and {limit}")
        self._require("backend", self.backend in BACKENDS, f"one of {BACKENDS}")
        self._require(
            "executor",
            self.executor is None or isinstance(self.executor, Executor),
            "a concurrent.futures.Executor (with Dask, pass client.get_executor())",
        )

    @property
    def adapts(self) -> bool:
        """Whether warm-up tunes all that it can, and may resume if the draws show the need."""
        is_long_enough = self.warmup_steps is None or self.warmup_steps >= MIN_ADAPTIVE_STEPS
        return is_long_enough and self.adapt_step_size and self.adapt_mass_matrix

    def _require_integer(self, name: str, least: int, most: float = math.inf) -> None:
        value = getattr(self, name)
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        self._require(name, whole and least <= value <= most, f"an integer {span}")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            keyword = self.warmup_keyword if name == "warmup_steps" else name
            raise GPNutsError(f"{keyword} must be {expected}, but it is {getattr(self, name)!r}.")


class Hierarchy(NamedTuple):
    """The part of a problem that lies under priors of sampled scale. See `sampling.evidence`.

    Attributes:
        indices: Its `k` coordinates.
        density: The problem's own, which takes `evidence` too and then also reports the sighting.
        sighting: That of a position in the problem's own coordinates.
    """

    indices: list[int]
    density: Callable[..., tuple[Tensor, Sequence[Tensor]]]
    sighting: Callable[[Tensor], Tensor]


@dataclass
class Problem:
    """One posterior to sample.

    Attributes:
        density: The negative log density and its reports.
        starts: Candidate starting points `[k, dim]`, the best guess first. Some may have no
            finite density.
        identified: Maps the reports, each `[chain, draw, ...]`, to the named quantities that
            ESS and R-hat judge.
        warm: The `warm` of an earlier result with the same coordinates.
        device: Where the inductor backend may run. The density itself is on the CPU.
        multimodal: Whether to spend more on the search for the dominant mode.
        num_probes: This many of the last starts are long shots, to follow only if they score well.
        has_ample_data: Whether gradients are dear, and the posterior is likely to be near Gaussian.
        hierarchy: If there is one, the chains run in coordinates without its funnels.
    """

    density: Density
    starts: np.ndarray
    identified: Callable[[list[np.ndarray]], dict[str, np.ndarray]]
    warm: dict[str, np.ndarray] | None = None
    device: torch.device | str = "cpu"
    multimodal: bool = False
    hierarchy: Hierarchy | None = None
    num_probes: int = 0
    has_ample_data: bool = False


@dataclass
class Result:
    """The draws of one problem.

    Attributes:
        positions: `[chain, draw, dim]`.
        reports: The density's reports, each `[chain, draw, *shape]`.
        stats: Each `[chain, draw]`, under ArviZ's names.
        ess: Bulk ESS of each identified quantity, in its shape; NaN below 4 draws a chain.
        rhat: Rank-normalised split R-hat, likewise.
        backend: The backend that made the draws.
        num_gradients: All gradients, those of warm-up included.
        num_warmup_gradients: Those of the start search and warm-up.
        num_divergences: Divergent transitions after warm-up.
        warm: What a later `Problem` needs to start where this one ended.
    """

    positions: np.ndarray
    reports: list[np.ndarray]
    stats: dict[str, np.ndarray]
    ess: dict[str, np.ndarray]
    rhat: dict[str, np.ndarray]
    backend: str
    num_gradients: int
    num_warmup_gradients: int
    num_divergences: int
    warm: dict[str, np.ndarray]
