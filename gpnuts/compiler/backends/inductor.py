"""The inductor backend: the AOT graph, compiled by TorchInductor for the CPU or a GPU."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler.potential import Potential
from gpnuts.compiler.trace.aot import joint_graph
from gpnuts.compiler.trace.recorder import Density
from gpnuts.compiler.trace.structure import Recording
from gpnuts.compiler.trace.torch_internals import compile_with_inductor
from gpnuts.errors import GPNutsError


class InductorFailed(GPNutsError):
    """TorchInductor could not compile the graph."""


class InductorPotential(Potential):
    """A potential compiled for one size, which the sampler reaches through a Python callback."""

    backend = "inductor"

    def __init__(
        self, density: Density, start: np.ndarray, recording: Recording, device: torch.device
    ) -> None:
        super().__init__(density, start)
        self._recording = recording
        self._arguments += (recording, device)
        with torch.inference_mode(False):
            self._position = self._tensor(start).to(device)
            try:
                graph = joint_graph(recording, self._position)
                compiled = compile_with_inductor(graph, self._position)
            except RuntimeError as error:
                raise InductorFailed(
                    f"TorchInductor, which needs Triton for a GPU and a C++ compiler for the CPU, "
                    f'failed with: {error}\nbackend="native" needs neither.'
                ) from error
            self._launch: Callable[[], Tensor] = lambda: compiled(self._position)

    def _run(self, position: np.ndarray) -> np.ndarray:
        self._position.copy_(self._tensor(position))
        results = self._launch().cpu().numpy()
        if results[1] and math.isfinite(results[0]):
            raise self._recording.flipped(results[1])
        return results

    def _value_and_grad(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        results = self._run(position)
        return float(results[0]), results[2 : 2 + self.dim]

    def _values_and_reports(self, points: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        results, shapes = np.stack([self._run(x) for x in points]), self._recording.report_shapes
        ends = np.cumsum([2 + self.dim, *map(math.prod, shapes)])
        return results[:, 0], [
            results[:, ends[k] : ends[k + 1]].reshape(len(points), *shape)
            for k, shape in enumerate(shapes)
        ]
