"""The `.pt2` format: a `torch.export` program of torch's own operations."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node
from gpnuts.compiler.primitives.distance import by_differences
from gpnuts.errors import GPNutsError
from gpnuts.export.capture import INPUT, OUTPUTS
from gpnuts.export.folding import folded, replay_of


class _Program(torch.nn.Module):
    def __init__(self, outputs: Sequence[Node]) -> None:
        super().__init__()
        self.shapes = [node.shape for node in outputs]
        self.replay = replay_of(outputs, cross_distance=_squared_distance)

    def forward(self, X: Tensor) -> dict[str, Tensor]:
        results = zip(OUTPUTS, self.replay([X.unsqueeze(-2)])[2:], self.shapes, strict=True)
        return {
            name: x.expand(X.shape[0], *shape).movedim(0, -3).flatten(-3, -2).contiguous()
            for name, x, shape in results
        }


def write(outputs: Sequence[Node], metadata: dict[str, Any], path: Path) -> None:
    """Write the file that computes these functions of one point at each row of its input."""
    outputs = folded(outputs)
    if any(node.op == "jitter" for node in g.in_order(outputs)):
        raise GPNutsError(
            "The model applies psd_safe_cholesky to the test points, whose retries torch.export "
            "lacks. Use torch.linalg.cholesky with a fixed jitter."
        )
    example = torch.zeros(2, metadata["inputs"][INPUT][1], dtype=torch.float64)
    program = torch.export.export(
        _Program(outputs), (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names folders of this computer.
    torch.export.save(program, path, extra_files={"gpnuts": json.dumps(metadata)})


def read(path: Path) -> Callable[[Tensor], list[Tensor]]:
    """Return the file's function."""
    module = torch.export.load(path).module()
    return lambda X: [*map(module(X).get, OUTPUTS)]


def _squared_distance(_: None, left: Tensor, right: Tensor) -> Tensor:
    """Take differences, without holding them all if `right` is the same for each point."""
    if left.dim() == right.dim():
        return by_differences(left, right)
    rows = left.movedim(0, -3).flatten(-3, -2)
    distances = torch.cdist(rows, right, compute_mode="donot_use_mm_for_euclid_dist")
    return distances.square().unflatten(-2, (left.shape[0], left.shape[-2])).movedim(-3, 0)
