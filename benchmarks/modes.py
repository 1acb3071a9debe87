"""Default fits of the held-out posteriors, against their references."""

import warnings
from typing import NamedTuple

import numpy as np

import gpnuts
from benchmarks.measure import table
from benchmarks.posteriors import EACH, KINDS, compared, problem_of
from benchmarks.references import references
from gpnuts.sampling import Options, Problem, sample

HELD_OUT, SEEDS = range(1, EACH, 2), range(5)
OFF, UNSETTLED = 0.5, 0.4  # In standard deviations: a fit's error, and the gap in a reference.


class Verdict(NamedTuple):
    error: float
    has_warned: bool
    gradients: int


def judge(problem: Problem, reference: dict, seed: int) -> Verdict:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gpnuts.GPNutsWarning)
        (result,) = sample([problem], Options(seed=seed, disable_progbar=True))
    errors = (compared(problem, result.reports).mean((1, 2)) - reference["mean"]) / reference["sd"]
    has_warned = any(entry.category is gpnuts.GPNutsWarning for entry in caught)
    return Verdict(abs(errors).max(), has_warned, result.num_gradients)


def row(name: str, verdicts: list[Verdict]) -> tuple:
    errors, warned, gradients = map(np.array, zip(*verdicts, strict=True))
    costs = [f"{x:,.0f}" for x in np.quantile(gradients, [0.5, 0.9, 1]).round(-2)]
    return name, len(verdicts), ((errors > OFF) & ~warned).sum(), warned.sum(), *costs


def modes() -> str:
    known, verdicts = references(), {}
    for kind in KINDS:
        settled = [k for k in HELD_OUT if known[f"{kind} {k}"]["gap"] < UNSETTLED]
        pairs = [(problem_of(kind, k), known[f"{kind} {k}"]) for k in settled]
        verdicts[kind] = [judge(*pair, seed) for pair in pairs for seed in SEEDS]
    verdicts["**All**"] = sum(verdicts.values(), [])
    header = ("Kind", "Fits", "Off, with no warning", "Warned", "Gradients: median", "90%", "most")
    return table(header, [row(*pair) for pair in verdicts.items()])
