"""A step of variational inference, beside NumPyro's inside `lax.scan` and Pyro's."""

import os
import sys

import numpy as np

from benchmarks.environments import python_of, run_job
from benchmarks.measure import ratio, table

STEPS = {"coin": 50_000, "logistic": 50_000, "subsampled": 10_000, "flow": 20_000}
PYRO_STEPS = 100


def variational() -> str:
    rows, peer = [], python_of("botorch")
    env = os.environ | {"PYTHONWARNINGS": "ignore", "JAX_ENABLE_X64": "1"}
    models = list(STEPS)
    run_job(sys.executable, "variational_programs.run", models, [1] * len(STEPS), env=env)
    pyro = run_job(peer, "peers.pyro_svi.run", models, PYRO_STEPS, env=env)
    for (model, steps), slow in zip(STEPS.items(), pyro, strict=True):
        (ours,) = run_job(sys.executable, "variational_programs.run", [model], [steps], env=env)
        theirs = run_job(peer, "peers.numpyro_svi.run", model, steps, env=env)
        own, other = (np.array(x["steps"]) for x in (ours, theirs))
        rows.append(
            (
                model,
                *(f"{1e6 * np.median(x):.3g} ({1e6 * x.max():.3g})" for x in (own, other)),
                *(ratio(np.median(x), np.median(own)) for x in (other, slow)),
                f"{ours['first']:.2f}, {theirs['first']:.2f}",
                f"{ours['loss']:.5g}, {theirs['loss']:.5g}",
            )
        )
    header = (
        *("Model", "gpnuts, µs", "NumPyro, µs", "Faster than NumPyro by", "Than Pyro by"),
        *("First call, s: gpnuts, NumPyro", "Last losses: gpnuts, NumPyro"),
    )
    return table(header, rows)
