"""A recorded graph, split into its structure, which is compiled, and its numbers, which are not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpnuts.compiler.graph import Node, Shape, in_order
from gpnuts.errors import GPNutsError

ONE = 0
"""The slot that always holds 1. Every other size and offset has a slot of its own."""

LONG_WIDTH = 16
"""The size of a long dimension is a multiple of this, which its loops take at a time."""

MANY = 128
"""A dimension of this size repays loops that are wider, and that take longer to compile."""

SINGULAR = -2
"""The status where all guards hold, but a Gaussian's covariance has a pivot of at most 0."""


class TraceInvalid(GPNutsError):
    """The compiled code does not, or cannot, compute what the function's Python computes."""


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
        operations: In order of evaluation; the inputs come first.
        outputs: The places of the first output, the status and the other outputs. The status is 0
            or `SINGULAR` while all guards hold.
        differentiated: The inputs that the first output is differentiated by.
        slots: The number of slots.
        long: The slots of the dimensions that loops should run along innermost.
        large: The slots of the dimensions that loops should prefer, where the layouts allow.
    """

    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]
    differentiated: tuple[int, ...]
    slots: int
    long: tuple[int, ...] = ()
    large: tuple[int, ...] = ()


@dataclass
class Recording:
    """One forward pass.

    Attributes:
        structure: What was computed.
        slots: The sizes and offsets that it was computed with.
        constants: The data, folded as far as it goes, by place in the structure.
        guards: Status k means that the line `guards[k - 1]` would now read another value.
        has_own_gradients: Whether an `autograd.Function` or a hook took part. A recording has the
            gradient of the forward pass in their place.
    """

    structure: Structure
    slots: list[int]
    constants: dict[int, np.ndarray]
    guards: list[str]
    has_own_gradients: bool

    def shape(self, place: int) -> Shape:
        """Return the shape of an operation's result."""
        return tuple(self.slots[size] for size in self.structure.operations[place].shape)

    def with_long_loops(self, size: int) -> "Recording":
        """Return a recording whose loops run innermost along any dimension of this size."""
        sizes = (slot for operation in self.structure.operations for slot in operation.shape)
        long = tuple(slot for slot in sizes if self.slots[slot] == size and size % LONG_WIDTH == 0)
        return replace(self, structure=self.structure._replace(long=long))

    def with_large_loops(self) -> "Recording":
        """Return a recording whose loops favour its large dimensions, such as a table's rows."""
        if self.largest_gaussian:  # That is then most of the work, and one binary serves every n.
            return self
        sizes = (slot for operation in self.structure.operations for slot in operation.shape)
        large = tuple(slot for slot in sizes if self.slots[slot] >= MANY)
        return replace(self, structure=self.structure._replace(large=large))

    @property
    def largest_gaussian(self) -> int:
        """The most rows in any Gaussian density."""
        operations = self.structure.operations
        residuals = (operations[x.inputs[1]] for x in operations if x.op == "gaussian")
        return max((self.slots[residual.shape[-1]] for residual in residuals), default=0)

    def guard_error(self, status: float) -> TraceInvalid:
        """Return the error for a status above 0."""
        line = self.guards[int(status) - 1]
        return TraceInvalid(f"Python reads or branches on a sampled value at {line}.")

    @classmethod
    def of(
        cls,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        differentiated: Sequence[int],
        guards: list[str],
        has_own_gradients: bool,
    ) -> "Recording":
        """Collect what `outputs` need."""
        places: dict[Node, int] = {}
        operations: list[Operation] = []
        slots, constants = [1], {}

        def slot(number: int) -> int:
            slots.append(number)
            return len(slots) - 1

        for node in in_order([*inputs, *outputs]):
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
        results = tuple(places[x] for x in outputs)
        structure = Structure(tuple(operations), results, tuple(differentiated), len(slots))
        return cls(structure, slots, constants, guards, has_own_gradients)
