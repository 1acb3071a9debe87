"""Where a GPU overtakes the native backend."""

import torch

import gpnuts
from benchmarks.gradients import compiled_gradient
from benchmarks.measure import best_seconds, data, describe, seconds, table, timed_fit


def crossover() -> str | None:
    if not torch.cuda.is_available():
        return None
    rows = []
    for n in (100, 500, 1000, 2000, 4000):
        model = gpnuts.SaasGP(*(x.cuda() for x in data(n, 20)))
        compiling = seconds(gpnuts.compile_potential, model, "inductor")
        times = [best_seconds(compiled_gradient(model, name)) for name in ("native", "inductor")]
        rows.append((f"{n:,}", *(f"{1e3 * x:.3g} ms" for x in times), f"{compiling:.0f} s"))
    header = ("n", "`native`, on the host", "`inductor`, on the GPU", "Compiling for the GPU")
    return f"{table(header, rows)}\n\n{torch.cuda.get_device_name()}, torch {torch.__version__}."


def large_fits() -> str | None:
    if not torch.cuda.is_available():
        return None
    rows = []
    for n in (1000, 3000):
        fits = [
            timed_fit(gpnuts.SaasGP(*(x.cuda() for x in data(n, 20))), seed=0, backend=backend)
            for backend in ("auto", "native")[: 2 if n <= 1000 else 1]
        ]
        rows.append((f"{n:,}", *[*(describe([fit]) for fit in fits), ""][:2]))
    return table(("n", "A default fit, on the GPU", "`native`, on the host"), rows)
