"""The small tensor graph that ATen operations are recorded into.

Every value is a float64 tensor; booleans are 0 and 1. A node's `op` is one of:

| op | meaning | `static` | `offsets` |
|---|---|---|---|
| input, constant | leaves | input: its number | |
| iota | the index along one dimension | the dimension | |
| pointwise | a scalar function of same-shaped inputs | its name | |
| view | an affine re-indexing | an `Axis` per input dimension | an axis's start |
| reshape, cat, take, scatter | data movement | cat: the dimension | cat: each start |
| gather | one dimension read at indices | the dimension, the indices' rank | |
| reduce | over dimensions, which stay with size 1 | how, the dimensions | |
| a key of `PRIMITIVES` | linear algebra, sorting | options | |
| unsupported | fails the compilation if the result needs it | the ATen name | |
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Axis(NamedTuple):
    """Where a view reads one dimension of its input: at `start + step * index[source]`."""

    source: int | None
    step: int = 1
    start: int = 0


@dataclass(eq=False, slots=True)
class Node:
    """One tensor.

    Attributes:
        token: Nodes with the same one hold the same values.
        live: Whether it depends on an input. All other nodes are data.
        value: The array of a constant.
    """

    graph: Graph
    op: str
    shape: Shape
    inputs: tuple[Node, ...]
    static: Any
    offsets: tuple[int, ...]
    token: int
    live: bool
    value: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: Operand) -> Node:
        return pointwise("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return pointwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return pointwise("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return pointwise("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return pointwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return pointwise("div", other, self)

    def __neg__(self) -> Node:
        return pointwise("neg", self)

    def __lt__(self, other: Operand) -> Node:
        return pointwise("lt", self, other)

    def __gt__(self, other: Operand) -> Node:
        return pointwise("lt", other, self)

    def __le__(self, other: Operand) -> Node:
        return pointwise("le", self, other)

    def __ge__(self, other: Operand) -> Node:
        return pointwise("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | float


class Graph:
    """Makes nodes, merging common subexpressions.

    Attributes:
        largest: The most elements that any node has computed since this was last set to 0.
        gaussians: The nodes that factorise a covariance.
    """

    def __init__(self) -> None:
        self.largest = 0
        self.gaussians: list[Node] = []
        self._tokens: dict[Hashable, int] = {}
        self._merged: dict[int, Node] = {}

    def node(
        self,
        op: str,
        shape: Iterable[int],
        inputs: Sequence[Node] = (),
        static: Hashable = None,
        offsets: tuple[int, ...] = (),
    ) -> Node:
        shape = tuple(shape)
        token = self._token((op, shape, static, offsets, *(node.token for node in inputs)))
        if token in self._merged:
            return self._merged[token]
        live = op in ("input", "unsupported") or any(node.live for node in inputs)
        node = Node(self, op, shape, tuple(inputs), static, offsets, token, live)
        if op != "view":
            self.largest = max(self.largest, node.size)
        # Data is never merged: two arrays that are equal by chance must not change the structure.
        if live:
            self._merged[token] = node
        return node

    def constant(self, value: Any) -> Node:
        """Return a leaf that holds a copy of `value`."""
        array = np.array(value, dtype=np.float64, order="C")
        token = self._token((array.shape, hashlib.sha256(array.data).digest()))
        return Node(self, "constant", array.shape, (), None, (), token, False, array)

    def blank(self, shape: Shape) -> Node:
        """Return a leaf whose value is yet to be set."""
        return Node(self, "constant", shape, (), None, (), self._token(object()), False)

    def _token(self, key: Hashable) -> int:
        return self._tokens.setdefault(key, len(self._tokens))


def broadcast_shape(*shapes: Shape) -> Shape:
    return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """Return all that the outputs depend on, each node after its inputs."""
    seen: dict[Node, None] = {}
    pending = list(reversed(outputs))
    while pending:
        if waiting := [source for source in pending[-1].inputs if source not in seen]:
            pending += reversed(waiting)
        else:
            seen[pending.pop()] = None
    return list(seen)


def with_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    """Return the same operation on other inputs of the same shapes."""
    if tuple(inputs) == node.inputs:
        return node
    if node.op == "view":
        return view(inputs[0], node.shape, axes_of(node))
    return node.graph.node(node.op, node.shape, inputs, node.static, node.offsets)


def pointwise(name: str, *operands: Operand) -> Node:
    """Apply a scalar function, with broadcasting."""
    graph = next(operand.graph for operand in operands if isinstance(operand, Node))
    nodes = [x if isinstance(x, Node) else graph.constant(x) for x in operands]
    shape = broadcast_shape(*(node.shape for node in nodes))
    return graph.node("pointwise", shape, [expand(node, shape) for node in nodes], name)


def where(condition: Operand, then: Operand, otherwise: Operand) -> Node:
    return pointwise("where", condition, then, otherwise)


def iota(like: Node, dim: int) -> Node:
    """Return each element's index along `dim`, in the shape of `like`."""
    return like.graph.node("iota", like.shape, static=dim % len(like.shape))


def axes_of(node: Node) -> list[Axis]:
    """Return the axes of a view."""
    return [
        Axis(source, step, start)
        for (source, step, _), start in zip(node.static, node.offsets, strict=True)
    ]


def view(x: Node, shape: Iterable[int], axes: Sequence[Axis]) -> Node:
    """Re-index `x` into `shape`, with one axis for each dimension of `x`."""
    shape = tuple(shape)
    axes = [
        Axis(None, 1, axis.start) if axis.source is None or shape[axis.source] == 1 else axis
        for axis in axes
    ]
    if x.op == "view":
        axes = [
            inner
            if inner.source is None
            else Axis(
                (outer := axes[inner.source]).source,
                1 if outer.source is None else inner.step * outer.step,
                inner.start + inner.step * outer.start,
            )
            for inner in axes_of(x)
        ]
        x = x.inputs[0]
    if shape == x.shape and all(a == Axis(d) or shape[d] == 1 for d, a in enumerate(axes)):
        return x
    static = tuple((axis.source, axis.step, axis.start != 0) for axis in axes)
    return x.graph.node("view", shape, [x], static, tuple(axis.start for axis in axes))


def expand(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    added = len(shape) - len(x.shape)
    return view(x, shape, [Axis(None if n == 1 else d + added) for d, n in enumerate(x.shape)])


def permute(x: Node, dims: Sequence[int]) -> Node:
    dims = [dim % len(dims) for dim in dims]
    return view(x, [x.shape[d] for d in dims], [Axis(dims.index(d)) for d in range(len(dims))])


def transpose(x: Node, first: int = -1, second: int = -2) -> Node:
    dims = list(range(len(x.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


def narrow(x: Node, dim: int, start: int, length: int, step: int = 1) -> Node:
    shape, axes = list(x.shape), [Axis(d) for d in range(len(x.shape))]
    shape[dim], axes[dim] = length, Axis(dim % len(shape), step, start)
    return view(x, shape, axes)


def reshape(x: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    if x.op == "reshape":
        x = x.inputs[0]
    if [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
        return x.graph.node("reshape", shape, [x])
    sources = iter(d for d, n in enumerate(shape) if n != 1)
    return view(x, shape, [Axis(None if n == 1 else next(sources)) for n in x.shape])


def unsqueeze(x: Node, dim: int) -> Node:
    dim %= len(x.shape) + 1
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def cat(parts: Sequence[Node], dim: int = 0) -> Node:
    parts = [part for part in parts if part.size]
    if len(parts) == 1:
        return parts[0]
    shape, starts = list(parts[0].shape), []
    shape[dim] = 0
    for part in parts:
        starts.append(shape[dim])
        shape[dim] += part.shape[dim]
    return parts[0].graph.node("cat", shape, parts, dim % len(shape), tuple(starts))


def flatten(x: Node) -> Node:
    return reshape(x, (x.size,))


def take(x: Node, index: np.ndarray | Node) -> Node:
    """Read `x` at the flat positions `index`."""
    index = index if isinstance(index, Node) else x.graph.constant(index)
    if x.value is not None and len(x.shape) > 1:  # Reshaping would copy the table in each call.
        x = x.graph.constant(x.value.ravel())
    return x.graph.node("take", index.shape, [flatten(x), index])


def gather(x: Node, dim: int, index: np.ndarray) -> Node:
    """Read one dimension of `x` at `index`, whose dimensions take its place."""
    dim %= len(x.shape)
    shape, positions = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]), index % x.shape[dim]
    return x.graph.node("gather", shape, [x, x.graph.constant(positions)], (dim, index.ndim))


def take_along(x: Node, dim: int, index: Node) -> Node:
    """Read `x` as `torch.gather` does."""
    if not x.shape:
        return x
    positions = index * math.prod(x.shape[dim:][1:])
    for other in set(range(len(x.shape))) - {dim % len(x.shape)}:
        positions += iota(index, other) * math.prod(x.shape[other + 1 :])
    return take(x, positions)


def scatter(x: Node, index: np.ndarray, shape: Shape) -> Node:
    """Add each element of `x` into zeros of `shape`, at its flat position in `index`."""
    inputs = [expand(x, index.shape), x.graph.constant(index)]
    return reshape(x.graph.node("scatter", (math.prod(shape),), inputs), shape)


def reduce(how: str, x: Node, dims: int | Sequence[int] | None = None, keep: bool = False) -> Node:
    """Combine over `dims`, or over all dimensions.

    `how` is "add", "mul", "amax", or "maximum", which is "amax" without a gradient.
    """
    rank = len(x.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    reduced = {dim % rank for dim in listed} if rank else set()
    if looped := tuple(d for d in sorted(reduced) if x.shape[d] != 1):
        shape = [1 if d in reduced else n for d, n in enumerate(x.shape)]
        x = x.graph.node("reduce", shape, [x], (how, looped))
    return x if keep else reshape(x, [n for d, n in enumerate(x.shape) if d not in reduced])


def total(x: Node, dims: int | Sequence[int] | None = None, keep: bool = False) -> Node:
    return reduce("add", x, dims, keep)


def same_batch(*matrices: Node) -> list[Node]:
    """Broadcast all but the last two dimensions."""
    batch = broadcast_shape(*(x.shape[:-2] for x in matrices))
    return [expand(x, batch + x.shape[-2:]) for x in matrices]


def on_diagonal(like: Node) -> Node:
    return pointwise("eq", iota(like, -1), iota(like, -2))


def diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    dim1, dim2 = dim1 % len(x.shape), dim2 % len(x.shape)
    starts = {dim1: max(-offset, 0), dim2: max(offset, 0)}
    kept = [d for d in range(len(x.shape)) if d not in starts]
    shape = [*(x.shape[d] for d in kept), min(x.shape[d] - start for d, start in starts.items())]
    axes = [
        Axis(len(kept), 1, starts[d]) if d in starts else Axis(kept.index(d))
        for d in range(len(x.shape))
    ]
    return view(x, shape, axes)


def known_values(node: Node) -> np.ndarray | None:
    """Return the values of a constant, or of a broadcast one."""
    if node.op == "view":
        source = node.inputs[0]
        fits = len(source.shape) <= len(node.shape) and all(
            n in (1, m) for n, m in zip(source.shape[::-1], node.shape[::-1], strict=False)
        )
        if fits and source.op == "constant" and expand(source, node.shape).token == node.token:
            return np.broadcast_to(source.value, node.shape)
    return node.value
