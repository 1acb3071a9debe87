"""Runs a recording in torch again: free of writes and of Python, on any device, for any batch.

Each tensor is `[..., *shape]`, where `shape` is that of its node and the dimensions before it
broadcast. A dimension along which a node is constant keeps size 1 until an operation needs more.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from gpnuts.compiler.graph import Shape
from gpnuts.compiler.primitives import PRIMITIVES
from gpnuts.compiler.scalars import SOFTPLUS, STOP_GRADIENT
from gpnuts.compiler.structure import Operation, Recording

Step = Callable[..., Tensor]


class Replay:
    """A recording as a function from its inputs to its outputs, the status among them.

    Args:
        recording: What to run.
        device: Where its data go.
        substitutes: Other torch forms for some primitives, by name.

    Attributes:
        input_shapes: The shape of each input, without a batch.
        result_shapes: Likewise for each output but the status.
        has_guards: Whether the status can be other than 0.
        largest: For each input, the most elements of a tensor that depends on it, without a batch.
    """

    def __init__(
        self,
        recording: Recording,
        device: torch.device,
        substitutes: Mapping[str, Step] | None = None,
    ) -> None:
        self._recording, self._device = recording, device
        self._primitives = {name: x.replay for name, x in PRIMITIVES.items()} | {
            **(substitutes or {})
        }
        operations, self._outputs = recording.structure.operations, recording.structure.outputs
        self.input_shapes = [
            recording.shape(k) for k, x in enumerate(operations) if x.op == "input"
        ]
        self.largest = [math.prod(shape) for shape in self.input_shapes]
        self._held = list(self.input_shapes)  # The shapes, with 1 where a node is constant.
        self._data: dict[int, Tensor] = {}
        depends = [{k} for k in range(len(self.input_shapes))]
        steps = {}
        for place in range(len(depends), len(operations)):
            step, sources = self._step(place, operations[place])
            depends.append(set().union(*(depends[source] for source in sources)))
            if not depends[place]:
                self._data[place] = step(*(self._data[source] for source in sources))
            elif sources:
                steps[place] = step, sources
            for k in depends[place]:
                self.largest[k] = max(self.largest[k], math.prod(self._held[place]))
        first, status, *others = self._outputs
        self.result_shapes = [recording.shape(place) for place in (first, *others)]
        self.has_guards = bool(depends[status])
        # From the end: drop the steps that nothing reads, and free each tensor after its last use.
        needed, self._steps = set(self._outputs), list[tuple[int, Step, Sequence[int], set[int]]]()
        for place, (step, sources) in reversed(steps.items()):
            if place in needed:
                self._steps.insert(0, (place, step, sources, set(sources) - needed))
                needed.update(sources)
        self._data = {place: x for place, x in self._data.items() if place in needed}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs, in float64. Each has the batch of the inputs that it depends on."""
        values = self._data | dict(enumerate(map(_double, inputs)))
        for place, step, sources, finished in self._steps:
            values[place] = step(*[values[source] for source in sources])
            for source in finished:
                del values[source]
        return [_whole(values[place], self._recording.shape(place)) for place in self._outputs]

    def _step(self, place: int, operation: Operation) -> tuple[Step, Sequence[int]]:
        """Return what computes an operation, and the places of its arguments."""
        recording, (op, _, sources, static, offsets) = self._recording, operation
        shape = held = recording.shape(place)
        step: Step
        if op == "constant":
            step = partial(torch.tensor, recording.constants[place], device=self._device)
        elif op == "iota":
            held = tuple(n if dim == static else 1 for dim, n in enumerate(shape))
            step = partial(torch.arange(shape[static], device=self._device).double().view, held)
        elif op == "view":
            starts = [recording.slots[start] for start in offsets]
            step, held = _view(self._held[sources[0]], shape, static, starts)
        elif op == "pointwise":
            held = _broadcast(*(self._held[source] for source in sources))
            step, sources = self._pointwise(static, sources)
        else:
            run = self._primitives.get(op) or partial(_RUN[op], shape)
            shapes = [recording.shape(source) for source in sources]

            def step(*operands: Tensor) -> Tensor:
                return run(static, *map(_whole, operands, shapes))

            if op in ("reshape", "take", "scatter"):
                static = len(shapes[0] if op == "reshape" else shapes[1])
        self._held.append(held)
        return step, sources

    def _pointwise(self, name: str, sources: tuple[int, ...]) -> tuple[Step, tuple[int, ...]]:
        """Comparisons give booleans, which are cast only where arithmetic reads them."""
        if name == "where":
            test = self._recording.structure.operations[sources[0]]
            if test.static == "lt" and test.inputs == (sources[2], sources[1]):
                return lambda x, low: _double(x).clamp_min(_double(low)), test.inputs
            return lambda c, x, y: torch.where(c.bool(), _double(x), _double(y)), sources
        if name == STOP_GRADIENT:
            return Tensor.detach, sources
        if name == SOFTPLUS:
            return partial(torch.nn.functional.softplus, threshold=40), sources
        function = getattr(torch, name, None) or getattr(torch.ops.aten, name)
        return lambda *operands: function(*map(_double, operands)), sources


def _double(x: Tensor) -> Tensor:
    # A cast that does nothing would still be two operations in an exported program.
    return x if x.dtype is torch.float64 else x.double()


def _broadcast(*shapes: Sequence[int]) -> Shape:
    """Unlike NumPy's, this leaves the symbolic sizes of `torch.export` as they are."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in columns)[::-1]


def _whole(x: Tensor, shape: Shape) -> Tensor:
    full = (*x.shape[: x.dim() - len(shape)], *shape)
    return _double(x) if x.shape == full else _double(x).expand(full)


def _view(held: Shape, shape: Shape, axes: Any, starts: list[int]) -> tuple[Step, Shape]:
    """Return a step that slices, reorders and pads only if it must, and the shape it gives."""
    index: list[int | slice] = []
    sources = []
    for size, (source, step, _), start in zip(held, axes, starts, strict=True):
        if size == 1 or source is None:
            index.append(0 if size == 1 else start)
        else:
            index.append(slice(start, start + step * shape[source], step))
            sources.append(source)
    result = tuple(n if dim in sources else 1 for dim, n in enumerate(shape))
    is_whole, order = math.prod(result) == math.prod(held), sorted(set(sources))

    def view(x: Tensor) -> Tensor:
        batch = x.shape[: x.dim() - len(held)]
        if sources != order:
            x = torch.einsum(x[(..., *index)], [..., *sources], [..., *order])
        elif not is_whole:
            x = x[(..., *index)]
        return x if x.shape == (*batch, *result) else x.reshape((*batch, *result))

    return view, result


def _reduce(shape: Shape, static: tuple[str, tuple[int, ...]], x: Tensor) -> Tensor:
    combine, dims = static[0], [dim - len(shape) for dim in static[1]]
    if combine == "mul":  # The backward pass of `prod` branches on its values.
        sign = 1 - 2 * ((x < 0).sum(dims, keepdim=True) % 2)
        return sign * x.abs().log().sum(dims, keepdim=True).exp()
    if combine == "add":
        return x.sum(dims, keepdim=True)
    return (x if combine == "amax" else x.detach()).amax(dims, keepdim=True)


def _gather(shape: Shape, static: tuple[int, int], x: Tensor, index: Tensor) -> Tensor:
    subscript: Any = (..., index.long(), *[slice(None)] * (len(shape) - sum(static)))
    return x[subscript]


def _cat(shape: Shape, dim: int, *parts: Tensor) -> Tensor:
    batch = _broadcast(*(x.shape[: -len(shape)] for x in parts))
    return torch.cat([x.expand(*batch, *[-1] * len(shape)) for x in parts], dim - len(shape))


def _take(shape: Shape, rank: int, x: Tensor, index: Tensor) -> Tensor:
    if index.dim() == rank:
        return x[..., index.long()]
    index = index.long().reshape(*index.shape[: index.dim() - rank], math.prod(shape))
    batch = _broadcast(x.shape[:-1], index.shape[:-1])
    return x.expand(*batch, -1).gather(-1, index.expand(*batch, -1)).view(*batch, *shape)


def _scatter(shape: Shape, rank: int, x: Tensor, index: Tensor) -> Tensor:
    flat = x.reshape(*x.shape[: x.dim() - rank], math.prod(x.shape[x.dim() - rank :]))
    return flat.new_zeros(*flat.shape[:-1], *shape).index_add(-1, index.long().flatten(), flat)


_RUN: dict[str, Callable[..., Tensor]] = {
    "reshape": lambda shape, rank, x: x.reshape((*x.shape[: x.dim() - rank], *shape)),
    "reduce": _reduce,
    "cat": _cat,
    "take": _take,
    "gather": _gather,
    "scatter": _scatter,
}
