"""Exported files against the model's own `posterior`, each in a process of its own."""

import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import gpnuts
from benchmarks.environments import run_job
from benchmarks.measure import data, seconds, table

SIZE = 50, 30
CALLS = {1: 1000, 10_000: 10}  # By the number of points.
TOOLS = {"`model.posterior`": ".pt", "ONNX Runtime": ".onnx", "`torch.export`": ".pt2"}


def predictor(path: Path) -> Callable[[torch.Tensor], object]:
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return lambda X: session.run(None, {"X": X.numpy()})
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    model = gpnuts.load_state_dict(gpnuts.SaasGP(*data(*SIZE)), torch.load(path))

    def moments(X: torch.Tensor) -> object:
        posterior = model.posterior(X)
        return posterior.mixture_mean, posterior.mixture_variance

    return moments


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


@torch.no_grad()
def cost(path: str) -> tuple[list[list[float]], float]:
    """Return the seconds of each call for each number of points, and the most memory added."""
    predict = predictor(Path(path))
    points = [torch.rand(count, SIZE[1], dtype=torch.float64) for count in CALLS]
    predict(points[0])  # Fills the caches.
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far.
    before = peak_bytes()
    predict(points[-1])
    memory = peak_bytes() - before
    return [[seconds(predict, X) for _ in range(CALLS[len(X)])] for X in points], memory


def export() -> str:
    model = gpnuts.fit_fully_bayesian(gpnuts.SaasGP(*data(*SIZE)), seed=0, disable_progbar=True)
    rows, medians = [], {}
    with tempfile.TemporaryDirectory() as folder:
        for tool, suffix in TOOLS.items():
            path = Path(folder, f"model{suffix}")
            if suffix == ".pt":
                torch.save(model.state_dict(), path)
            else:
                gpnuts.export_predictor(model, path)
            timings, memory = run_job(sys.executable, "export.cost", str(path))
            cells = []
            for count, times in zip(CALLS, timings, strict=True):
                median, tail = statistics.median(times), np.quantile(times, 0.99)
                peer = medians.setdefault(count, median)
                cells += [f"{1e3 * median:.3g} ms ({1e3 * tail:.3g})", f"{peer / median:.1f}×"]
            size = "" if suffix == ".pt" else f"{path.stat().st_size / 1e6:.2f} MB"
            rows.append((tool, *cells, f"{memory / 1e6:.0f} MB", size))
    faster = "Faster than `posterior` by"
    return table(("", "1 point", faster, "10,000 points", faster, "Memory", "File"), rows)
