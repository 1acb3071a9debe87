"""A step of variational inference, beside NumPyro's inside `lax.scan` and Pyro's."""

import os
import sys

import numpy as np

from benchmarks.environments import python_of, run_job
from benchmarks.measure import ratio, table

STEPS = {"coin": 50_000, "logistic": 50_000, "subsampled": 50_000, "flow": 20_000}
PYRO_STEPS, NUMPYRO_SECONDS = 100, 0.3


def variational() -> str:
    rows, peer = [], python_of("botorch")
    env = os.environ | {"PYTHONWARNINGS": "ignore"}
    models = list(STEPS)
    run_job(sys.executable, "variational_programs.run", models, [1] * len(STEPS), env=env)
    pyro = run_job(peer, "peers.pyro_svi.run", models, PYRO_STEPS, env=env)
    for (model, steps), slow in zip(STEPS.items(), pyro, strict=True):
        (ours,) = run_job(sys.executable, "variational_programs.run", [model], [steps], env=env)
        double, single = (
            run_job(peer, "peers.numpyro_svi.run", model, NUMPYRO_SECONDS, env=env | precision)
            for precision in ({"JAX_ENABLE_X64": "1"}, {})
        )
        times = [np.array(x["steps"]) for x in (ours, double, single)]
        own, *others = map(np.median, [*times, slow])
        rows.append(
            (
                model,
                *(f"{1e6 * np.median(x):.3g} ({1e6 * x.max():.3g})" for x in times),
                *(ratio(x, own) for x in others),
                f"{ours['first']:.2f}, {min(double['first'], single['first']):.2f}",
                f"{ours['loss']:.5g}, {double['loss']:.5g}",
            )
        )
    header = (
        *("Model", "gpnuts, µs", "NumPyro in float64, µs", "In float32, µs"),
        *("Faster than NumPyro in float64", "Than in float32", "Than Pyro"),
        *("First call, s: gpnuts, NumPyro", "Last losses: gpnuts, NumPyro"),
    )
    return table(header, rows)
