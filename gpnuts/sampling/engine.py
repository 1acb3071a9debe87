"""From densities to draws: compile, warm up, and draw until the chains have converged."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from gpnuts.compiler import Density, Potential, TraceInvalid, compile_density
from gpnuts.errors import GPNutsError, warn
from gpnuts.runtime.limits import free_memory
from gpnuts.sampling import convergence
from gpnuts.sampling.draws import Chains
from gpnuts.sampling.evidence import better_evidence, recentred, with_values
from gpnuts.sampling.schedule import NO_FINITE_START
from gpnuts.sampling.types import Options, Problem, Result
from gpnuts.sampling.workers import Job, Workers, chains_at_once

CHECKED_DRAWS = 3
MAX_PILOTS, PILOT_DRAWS = 2, 64
PILOT = Options(num_samples=2 * PILOT_DRAWS, warmup_steps=50, max_tree_depth=6)


def sample(problems: Sequence[Problem], options: Options) -> list[Result]:
    """Sample independent problems side by side, to the same number of draws.

    Gives one warning if any has not converged or has diverged, and one if compiled code had to
    give way to the eager backend.
    """
    seed = int(torch.randint(2**62, ())) if options.seed is None else int(options.seed)
    fallbacks: list[str] = []

    def warn_once(message: str) -> None:
        if not fallbacks:
            warn(message)
        fallbacks.append(message)

    fits = [Fit(problem, options, [seed, i], warn_once) for i, problem in enumerate(problems)]
    potentials = [fit.chains.potential for fit in fits]
    lengths = convergence.draws_per_chain(options)
    require_memory(potentials, options, lengths[0])
    with Workers(potentials, options) as workers:
        for length in lengths:
            workers.finish([fit.extend(length) for fit in fits])
            if length < lengths[-1] and any(
                convergence.misses_rule(*fit.chains.first_look()).any() for fit in fits
            ):
                continue
            workers.finish([fit.extend(length, verify=True) for fit in fits])
            results = [fit.result() for fit in fits]
            if not any(convergence.unconverged(result) for result in results):
                break
    if message := convergence.complaint(
        results, [fit.chains.quantities() for fit in fits], options
    ):
        warn(message)
    return results


class Fit:
    """One problem's chains, which start again in better coordinates or on the eager backend."""

    def __init__(
        self,
        problem: Problem,
        options: Options,
        seed: list[int],
        on_fallback: Callable[[str], None],
    ) -> None:
        self._given, self._options, self._seed = problem, options, seed
        self._on_fallback, self._backend, self._pilot_gradients = on_fallback, options.backend, 0
        shape = (2, len(problem.hierarchy.indices)) if problem.hierarchy else ()
        earlier = (problem.warm or {}).get("evidence")
        is_alike = getattr(earlier, "shape", ()) == shape  # Or it ran in other coordinates.
        fresh = np.zeros(shape) if problem.hierarchy else None
        self._evidence = earlier if is_alike else fresh
        self._begin(problem.warm if is_alike else None)

    def extend(self, length: int, verify: bool = False) -> Job:
        """Draw up to `length` draws a chain; check some against plain torch if `verify`."""
        try:
            yield from self._extend(length)
            if verify:
                draws = np.concatenate(self.chains.positions)
                chosen = np.linspace(0, len(draws) - 1, min(CHECKED_DRAWS, len(draws)), dtype=int)
                self.chains.potential.verify(draws[chosen])
        except TraceInvalid as error:
            if self._options.backend != "auto":
                raise
            self._on_fallback(f"{error} Starting again on the slower eager backend.")
            self._backend = "eager"
            self._begin(self.chains.problem.warm)
            yield from self._extend(length)

    def result(self) -> Result:
        """Return the draws so far with their diagnostics."""
        chains = self.chains
        ess, rhat = convergence.diagnose(chains.quantities())
        if not np.ptp(chains.positions, axis=(0, 1)).any():  # Stuck, rather than constant.
            ess = {name: np.asarray(np.minimum(value, 1.0)) for name, value in ess.items()}
        coordinates = {} if self._evidence is None else {"evidence": self._evidence}
        return Result(
            positions=chains.positions,
            reports=chains.reports[:-1] if self._given.hierarchy else chains.reports,
            stats=chains.stats,
            ess=ess,
            rhat=rhat,
            backend=chains.potential.backend,
            num_gradients=self._pilot_gradients + chains.tuner.num_gradients,
            num_warmup_gradients=self._pilot_gradients + chains.num_warmup_gradients,
            num_divergences=int(chains.stats["diverging"].sum()),
            warm=chains.tuner.warm_state() | coordinates,
        )

    def _extend(self, length: int) -> Job:
        if not self.chains.stats and self._evidence is not None:
            yield from self._recentre(self._evidence)
        yield from self.chains.extend(length)

    def _recentre(self, evidence: np.ndarray) -> Job:
        """Learn coordinates without a funnel, from the earlier fit or from short runs."""
        for pilot in range(MAX_PILOTS):
            problem, potential = self.chains.problem, self.chains.potential
            if problem.warm:
                points = np.concatenate(problem.warm["visited"][:, :, 0])
                sightings = potential.reports(points)[-1]
            else:
                chains = Chains(problem, potential, PILOT, [*self._seed, pilot + 1])
                yield from chains.extend(PILOT_DRAWS)
                self._pilot_gradients += chains.tuner.num_gradients
                points, sightings = map(np.concatenate, (chains.positions, chains.reports[-1]))
            if (better := better_evidence(sightings, evidence)) is None:
                return
            self._evidence = evidence = better
            self._begin(None, with_values(self._given, points[-1], sightings[-1]))

    def _begin(self, warm: dict[str, np.ndarray] | None, *found: np.ndarray) -> None:
        problem = replace(self._given, warm=warm, starts=np.vstack([*found, self._given.starts]))
        if self._evidence is not None:
            problem = recentred(problem, self._evidence)
        start = finite_start(problem.density, problem.starts)
        potential = compile_density(
            problem.density, start, self._backend, problem.device, self._on_fallback
        )
        self.chains = Chains(problem, potential, self._options, self._seed)


def finite_start(density: Density, starts: np.ndarray) -> np.ndarray:
    """Return the first candidate at which plain torch finds a finite density."""
    for start in starts:
        try:
            with torch.no_grad():
                value, _ = density(torch.tensor(start))
        except torch.linalg.LinAlgError:
            continue
        if np.isfinite(start).all() and math.isfinite(value):
            return start
    raise GPNutsError(NO_FINITE_START.format(len(starts)))


def require_memory(potentials: Sequence[Potential], options: Options, length: int) -> None:
    """Raise unless the running chains' workspaces and `length` draws a chain fit in memory."""
    running = chains_at_once(potentials, options)
    workspaces = running * max(potential.bytes_per_chain for potential in potentials)
    # Positions are held a few times over: by the chains, stacked, and as reports.
    draws = 4 * 8 * options.num_chains * length * sum(potential.dim for potential in potentials)
    free = free_memory()
    if workspaces + draws > free:
        raise GPNutsError(
            f"Sampling needs {workspaces / 1e9:.3g} GB of memory to run {running} chain(s) at once "
            f"and {draws / 1e9:.3g} GB for the draws, but {free / 1e9:.3g} GB is free. "
            "Use fewer rows of data, or lower num_chains or num_samples."
        )
