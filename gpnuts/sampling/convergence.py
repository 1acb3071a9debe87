"""The rule that ends sampling, and what to say when it is not met."""

import math
from collections.abc import Sequence

import numpy as np

from gpnuts.hyperposterior import Diagnostics
from gpnuts.report.ess import ess_and_rhat, normal_scores
from gpnuts.sampling.types import Options, Result

GROWTH, MAX_DRAWS = 1.5, 4096
MIN_ESS, MAX_RHAT = 64, 1.1
DIVERGENCES_ALLOWED, DIVERGENT_SHARE_ALLOWED = 2, 0.005  # Their sum passes without a warning.
MIN_ENERGY_MOBILITY = 0.3  # Known as E-BFMI. GP fits have 0.7 or more, and a funnel about 0.1.
MAX_NAMES = 5
SUSPECTS = 4

Quantities = dict[str, np.ndarray]


def draws_per_chain(options: Options) -> list[int]:
    """Return the lengths of a chain at which convergence is judged."""
    totals = [options.num_samples or options.first_draws]
    while options.num_samples is None and totals[-1] < MAX_DRAWS:
        totals.append(min(int(totals[-1] * GROWTH), MAX_DRAWS))
    return sorted({math.ceil(total / options.num_chains) for total in totals})


def diagnose(quantities: Quantities) -> tuple[Quantities, Quantities]:
    """Return the bulk ESS and the R-hat, `[*shape]`, of each quantity `[chain, draw, *shape]`."""
    ess, rhat = {}, {}
    all_ess, all_rhat = ess_and_rhat(scalars(quantities))
    end = 0
    for name, draws in quantities.items():
        span = slice(end, end := end + draws[0, 0].size)
        ess[name] = all_ess[span].reshape(draws.shape[2:])
        rhat[name] = all_rhat[span].reshape(draws.shape[2:])
    return ess, rhat


def diagnostics(results: Sequence[Result]) -> Diagnostics:
    """The totals, and the worst values, over all problems of a model."""
    ess, rhat = (
        np.concatenate([np.ravel(value) for table in tables for value in table.values()])
        for tables in ([result.ess for result in results], [result.rhat for result in results])
    )
    backends = {result.backend for result in results}
    return Diagnostics(
        backend="eager" if "eager" in backends else results[0].backend,
        num_gradients=sum(result.num_gradients for result in results),
        num_warmup_gradients=sum(result.num_warmup_gradients for result in results),
        num_divergences=sum(result.num_divergences for result in results),
        min_ess=float(ess.min()),
        max_rhat=float(rhat.max()),
    )


def first_look(quantities: Quantities) -> tuple[np.ndarray, np.ndarray]:
    """Return the ESS and R-hat of the few most autocorrelated scalars, which is quick."""
    draws = scalars(quantities)
    if not draws.size:
        return np.empty(0), np.empty(0)
    with np.errstate(all="ignore"):
        scores = normal_scores(draws)
        mobility = np.square(np.diff(scores)).sum(axis=(1, 2)) / scores.var(axis=(1, 2))
    return ess_and_rhat(draws[np.argsort(mobility)[:SUSPECTS]])


def unconverged(result: Result) -> list[tuple[float, float, str]]:
    """Return the ESS, R-hat and name of each scalar that misses the rule."""
    return [
        (ess[*index], result.rhat[name][*index], label(name, tuple(index)))
        for name, ess in result.ess.items()
        for index in np.argwhere(misses_rule(ess, result.rhat[name]))
    ]


def diverges(stats: dict[str, np.ndarray]) -> bool:
    """Whether there are more than a stray few divergences."""
    diverging = stats["diverging"]
    return diverging.sum() > DIVERGENCES_ALLOWED + DIVERGENT_SHARE_ALLOWED * diverging.size


def complaint(results: Sequence[Result], quantities: Sequence[Quantities], options: Options) -> str:
    """Return what is wrong with the draws and what to try, or nothing if they are healthy."""
    total = results[0].stats["lp"].size
    sentences = []
    if missed := sorted(entry for result in results for entry in unconverged(result)):
        shown = [f"{name} (ESS {ess:.0f}, R-hat {rhat:.2f})" for ess, rhat, name in missed]
        sentences.append(
            f"The chains have not converged after {total} draws: {listing(shown)}; each should "
            f"have an ESS of at least {MIN_ESS} and an R-hat of at most {MAX_RHAT}. "
            f"Try a larger num_samples or {options.warmup_keyword}."
        )
        if any(rhat > MAX_RHAT for _, rhat, _ in missed):
            sentences.append(
                "If the chains still disagree, the posterior has several modes: tighter priors "
                "or more data choose among them."
            )
        depths = [result.stats["tree_depth"] for result in results]
        if any(np.mean(depth == options.max_tree_depth) > 0.5 for depth in depths):
            sentences.append("Most trajectories reached max_tree_depth, so raise that too.")
    counts = [result.num_divergences for result in results]
    worst = int(np.argmax(counts))
    if diverges(results[worst].stats) or (options.reports_every_divergence and counts[worst]):
        names = most_related(quantities[worst], results[worst].stats["diverging"])
        sentences.append(
            f"{counts[worst]} of {total} transitions diverged, so the draws may be biased. "
            + (f"The divergences depend most on {listing(names)}. " if names else "")
            + f"Try a target_accept_prob above {options.target_accept_prob:g}, tighter priors, or "
            "a non-centred form of a hierarchical prior."
        )
    for result, own in zip(results, quantities, strict=True):
        energy = result.stats["energy"]
        if not sentences and (mobility := energy_mobility(energy)) < MIN_ENERGY_MOBILITY:
            sentences.append(
                f"The chains move slowly between energy levels (E-BFMI {mobility:.2f}), as in a "
                f"funnel, so the draws may be biased. The energy depends most on "
                f"{listing(most_related(own, energy))}. Try a non-centred form of a hierarchical "
                "prior, or lighter tails."
            )
    return " ".join(sentences)


def energy_mobility(energy: np.ndarray) -> float:
    """Return the squared change of the energy `[chain, draw]` in a draw, over its variance."""
    return float(np.square(np.diff(energy)).mean() / energy.var(axis=1).mean())


def most_related(quantities: Quantities, statistic: np.ndarray) -> list[str]:
    """Name the scalars whose ranks correlate most with a statistic `[chain, draw]`."""
    names = [
        label(name, index)
        for name, draws in quantities.items()
        for index in np.ndindex(draws.shape[2:])
    ]
    if not names:
        return []
    offsets = abs(np.tensordot(normal_scores(scalars(quantities)), statistic - statistic.mean()))
    return [names[index] for index in np.argsort(-offsets)[:3]]


def misses_rule(ess: np.ndarray, rhat: np.ndarray) -> np.ndarray:
    """Where the stopping rule is not met, or there are too few draws to tell."""
    return ~((ess >= MIN_ESS) & (rhat <= MAX_RHAT))


def scalars(quantities: Quantities) -> np.ndarray:
    """Line up the entries of all quantities as `[scalar, chain, draw]`."""
    parts = [np.moveaxis(x.reshape(*x.shape[:2], -1), 2, 0) for x in quantities.values() if x.size]
    return np.concatenate(parts, dtype=float) if parts else np.empty((0, 0, 0))


def label(name: str, index: Sequence[int]) -> str:
    """Name one entry of a quantity."""
    return f"{name}[{', '.join(map(str, index))}]" if len(index) else name


def listing(names: list[str]) -> str:
    """Join the first few names."""
    rest = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + rest
