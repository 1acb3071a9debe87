"""The inductor backend: a recording's AOT graph, compiled by TorchInductor for the CPU or a GPU."""

import math

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler.backends.replay import Replay
from gpnuts.compiler.primitives.distance import by_differences
from gpnuts.compiler.primitives.gaussian import log_density_and_factor
from gpnuts.compiler.structure import Recording
from gpnuts.compiler.trace.aot import trace
from gpnuts.errors import GPNutsError
from gpnuts.runtime.torch_internals import compile_with_inductor


class InductorFailed(GPNutsError):
    """TorchInductor could not compile the graph."""


def joint_graph(recording: Recording, point: Tensor) -> torch.fx.GraphModule:
    """Trace a recording with its backward pass, for its own sizes and the device of `point`.

    The graph maps the inputs, end to end, to one vector: the first output, the status, the
    gradients and the other outputs.
    """
    replay, differentiated = Replay(recording, point.device), recording.structure.differentiated

    def forward_and_backward(point: Tensor) -> Tensor:
        parts = point.detach().split([math.prod(shape) for shape in replay.input_shapes])
        inputs = [x.view(shape) for x, shape in zip(parts, replay.input_shapes, strict=True)]
        leaves = [inputs[k].requires_grad_() for k in differentiated]
        value, status, *others = replay(inputs)
        connected = value + sum(0 * leaf.sum() for leaf in leaves)  # Even if it is constant.
        gradients = torch.autograd.grad(connected, leaves) if leaves else ()
        return torch.cat([x.detach().reshape(-1) for x in (value, status, *gradients, *others)])

    opened = {
        torch.ops.gpnuts.gaussian.default: log_density_and_factor,
        torch.ops.gpnuts.squared_distance.default: by_differences,
    }
    return trace(forward_and_backward, point, opened=opened)


class Inductor:
    """Code that is compiled for one size, with the methods of `Native`."""

    name = "inductor"

    def __init__(self, recording: Recording, start: np.ndarray, device: torch.device) -> None:
        self.recording, self._arguments = recording, (recording, start, device)
        structure = recording.structure
        self._shapes = [recording.shape(place) for place in structure.outputs]
        sizes = [math.prod(shape) for shape in self._shapes]
        sizes.insert(2, sum(math.prod(recording.shape(k)) for k in structure.differentiated))
        self._ends = np.cumsum(sizes)[:-1]
        with torch.inference_mode(False):
            self._point = torch.tensor(start, device=device)
            try:
                graph = joint_graph(recording, self._point)
                self._compiled = compile_with_inductor(graph, self._point)
            except RuntimeError as error:
                raise InductorFailed(
                    f"TorchInductor, which needs Triton for a GPU and a C++ compiler for the CPU, "
                    f'failed with: {error}\nbackend="native" needs neither.'
                ) from error

    def value_and_grad(self, point: np.ndarray) -> tuple[float, np.ndarray, int]:
        """Return the value, the gradient and the status, which is -1 if either is not finite."""
        value, status, gradient, *_ = np.split(self._run(point), self._ends)
        is_finite = np.isfinite(value).all() and np.isfinite(gradient).all()
        return value.item(), gradient, int(status.item()) or -int(not is_finite)

    def outputs(self, points: np.ndarray) -> list[np.ndarray]:
        """Return the recording's outputs at `points` `[N, size]`, each as `[N, *shape]`."""
        first, status, _, *others = np.hsplit(np.stack([self._run(x) for x in points]), self._ends)
        pairs = zip((first, status, *others), self._shapes, strict=True)
        return [x.reshape(len(points), *shape) for x, shape in pairs]

    def _run(self, point: np.ndarray) -> np.ndarray:
        self._point.copy_(torch.tensor(point, device="cpu"))
        return self._compiled(self._point).cpu().numpy()

    def __reduce__(self) -> tuple[type, tuple]:
        return Inductor, self._arguments
