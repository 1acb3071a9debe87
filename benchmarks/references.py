"""The moments that the generated posteriors should have.

python -m benchmarks.references    # Computes those that references.json lacks.
"""

import json
import warnings
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import quadrature, tempering
from benchmarks.posteriors import EACH, KINDS, model_of, problem_of

REFERENCES = Path(__file__).with_suffix(".json")
AGREEMENT = 0.2  # Between the means of two independent runs, in standard deviations.


def references() -> dict[str, dict]:
    """By kind and number: each quantity's `mean` and `sd`, and the `gap` between the two runs."""
    return json.loads(REFERENCES.read_text()) if REFERENCES.exists() else {}


def reference(kind: str, number: int) -> dict:
    """Lengthen two runs until they agree, or for as long as is allowed."""
    problem = problem_of(kind, number)
    if kind == "Periodic":
        pairs = quadrature.pairs_of_runs(model_of(kind, number), problem)
    else:
        pairs = tempering.pairs_of_runs(problem)
    for values in pairs:
        mean, sd = values.mean((1, 2)), values.std((1, 2))
        if (gap := (np.ptp(values.mean(2), axis=1) / sd).max()) < AGREEMENT:
            break
    found = {"mean": mean, "sd": sd, "gap": gap}
    return {name: np.round(x, 4).tolist() for name, x in found.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    known = references()
    for number, kind in product(range(EACH), KINDS):
        if (name := f"{kind} {number}") not in known:
            known[name] = reference(kind, number)
            print(name, known[name]["gap"], flush=True)
            lines = (f"{json.dumps(key)}: {json.dumps(known[key])}" for key in sorted(known))
            REFERENCES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
