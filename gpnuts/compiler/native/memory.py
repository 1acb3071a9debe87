"""Where a program's buffers lie in memory, and the table that tells the machine code.

The table holds the recording's slots, then the address of the zeroed region, its length for the
forward pass and its whole length, then each buffer's address followed by its strides.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpnuts.compiler.native.program import Buffer, Slots

_LINE = 8  # Doubles in a cache line, which is also the widest vector and tile.


class Table:
    """Gives each buffer its entries, as the code that uses it is written."""

    def __init__(self, slots: int) -> None:
        self.zeroed = slots
        self.size = slots + 3
        self.places: dict[Any, int] = {}

    def place(self, buffer: Buffer) -> int:
        if buffer not in self.places:
            if buffer.base:
                self.place(buffer.base)
            self.places[buffer] = self.size
            self.size += 1 + len(buffer.shape)
        return self.places[buffer]

    def arrays(self, backward_from: int) -> list["Array"]:
        """Describe the buffers, the zeroed ones first and each alias after its base.

        Args:
            backward_from: The first place of the buffers that only the backward pass uses.
        """
        ordered = sorted(self.places, key=lambda x: (x.base is not None, not x.zeroed))
        return [
            Array(
                k, x.shape, x.order, x.padded, x.zeroed, k < backward_from, self.places.get(x.base)
            )
            for x, k in zip(ordered, map(self.places.__getitem__, ordered), strict=True)
        ]


class Array(NamedTuple):
    """A buffer as it is cached: `place` and `base` are places in the table."""

    place: int
    shape: Slots
    order: list[int]
    padded: bool
    zeroed: bool
    is_forward: bool
    base: int | None


def _padded(size: int) -> int:
    whole = size + _LINE - size % _LINE
    return whole if whole % 64 else whole + _LINE  # Such a pitch would alias in the cache.


class Layout:
    """The buffers' offsets and strides, in doubles, for one set of sizes."""

    def __init__(self, arrays: list[Array], slots: list[int]) -> None:
        self.shapes = {array.place: [slots[size] for size in array.shape] for array in arrays}
        self.entries = [*slots, 0, 0, 0] + [0] * sum(1 + len(array.shape) for array in arrays)
        self.addresses = [len(slots), *self.shapes]
        self.size = 0
        for array in arrays:
            sizes = list(self.shapes[array.place])
            if array.padded:
                sizes[-2:] = map(_padded, sizes[-2:])
            for rank, dim in enumerate(array.order):
                stride = math.prod(sizes[faster] for faster in array.order[rank + 1 :])
                self.entries[array.place + 1 + dim] = stride
            self.entries[array.place] = self.entries[array.base] if array.base else self.size
            if not array.base:
                self.size += -(-math.prod(sizes) // _LINE) * _LINE
                if array.zeroed:
                    self.entries[len(slots) + 2] = 8 * self.size
                if array.zeroed and array.is_forward:
                    self.entries[len(slots) + 1] = 8 * self.size
        self.size += 2 * _LINE  # For alignment, and the last vector's overrun.


class Memory:
    """The buffers of one caller. Callers with their own may run side by side.

    Attributes:
        address: Of the table.
        arguments: For a call from Python: the addresses of the table, `point`, `gradient` and
            `value`.
    """

    def __init__(self, layout: Layout, inputs: int, gradients: int) -> None:
        self._layout = layout
        block = np.zeros(layout.size)
        self._block = block[-block.ctypes.data // 8 % _LINE :]
        self._table = table = np.array(layout.entries, dtype=np.int64)
        table[layout.addresses] = 8 * table[layout.addresses] + self._block.ctypes.data
        self.point, self.gradient, self.value = np.empty(inputs), np.empty(gradients), np.empty(1)
        self.arguments = [x.ctypes.data for x in (table, self.point, self.gradient, self.value)]
        self.address = self.arguments[0]

    def array(self, place: int) -> np.ndarray:
        """Return the buffer whose entries in the table start at `place`."""
        shape = self._layout.shapes[place]
        offset, *strides = (8 * x for x in self._layout.entries[place : place + 1 + len(shape)])
        return np.ndarray(shape, np.float64, self._block, offset, strides)
