"""A recorded graph, split into its structure, which is compiled, and its numbers, which are not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpnuts.compiler.graph import Node, Shape
from gpnuts.errors import GPNutsError

ONE = 0
"""The slot that always holds 1. Every other size and offset has a slot of its own."""


class TraceInvalid(GPNutsError):
    """The compiled code does not, or cannot, compute what the model's Python computes."""


class Operation(NamedTuple):
    """A node with its sizes and offsets replaced by slots, and its inputs by their places."""

    op: str
    shape: tuple[int, ...]
    inputs: tuple[int, ...]
    static: Any
    offsets: tuple[int, ...]


class Structure(NamedTuple):
    """All that the compiler sees, and so the key to its cache.

    Attributes:
        operations: In order of evaluation; the first is the position.
        outputs: The places of the value, the status and each report.
        slots: The number of slots.
    """

    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]
    slots: int


@dataclass
class Recording:
    """One forward pass.

    Attributes:
        structure: What was computed.
        slots: The sizes and offsets that it was computed with.
        constants: The data, folded as far as it goes, by place in the structure.
        report_shapes: The shape of each report.
        guards: Status k means that the line `guards[k - 1]` would now read another value.
    """

    structure: Structure
    slots: list[int]
    constants: dict[int, np.ndarray]
    report_shapes: list[Shape]
    guards: list[str]

    @property
    def largest_gaussian(self) -> int:
        """The most rows in any Gaussian density."""
        operations = self.structure.operations
        residuals = (operations[x.inputs[1]] for x in operations if x.op == "gaussian")
        return max((self.slots[residual.shape[-1]] for residual in residuals), default=0)

    def flipped(self, status: float) -> TraceInvalid:
        """Return the error for a status other than 0."""
        line = self.guards[int(status) - 1]
        return TraceInvalid(f"Python reads or branches on a sampled value at {line}.")

    @classmethod
    def of(cls, position: Node, outputs: Sequence[Node], guards: list[str]) -> "Recording":
        """Collect what `outputs` need."""
        places: dict[Node, int] = {}
        operations: list[Operation] = []
        slots, constants = [1], {}

        def slot(number: int) -> int:
            slots.append(number)
            return len(slots) - 1

        pending = [*reversed(outputs), position]
        while pending:
            node = pending[-1]
            if waiting := [source for source in node.inputs if source not in places]:
                pending += reversed(waiting)
                continue
            if pending.pop() in places:
                continue
            if node.op == "unsupported":
                raise TraceInvalid(f"The compiler lacks the operation {node.static}.")
            places[node] = len(operations)
            if node.op == "constant":
                constants[places[node]] = node.value
            operations.append(
                Operation(
                    node.op,
                    tuple(ONE if size == 1 else slot(size) for size in node.shape),
                    tuple(places[source] for source in node.inputs),
                    node.static,
                    tuple(map(slot, node.offsets)),
                )
            )
        structure = Structure(tuple(operations), tuple(places[x] for x in outputs), len(slots))
        return cls(structure, slots, constants, [x.shape for x in outputs[2:]], guards)
