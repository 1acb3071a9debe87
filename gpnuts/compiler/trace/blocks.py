"""Computes a block of a matrix without the rest of it, by slicing the operands instead.

Prediction needs the test rows of a joint covariance, and the model's code computes all rows.
"""

import math

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Axis, Node
from gpnuts.compiler.primitives.distance import cross_distance

Window = tuple[range, ...]
"""The indices that are wanted along each dimension."""

_MAX_DEPTH = 200  # Bounds Python's recursion.


class Slicer:
    """Moves slices from the results of a graph towards its inputs."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[Node, Window], Node] = {}
        self._depth = 0

    def __call__(self, node: Node) -> Node:
        """Return a node with the same values, which computes little that it does not return."""
        return self._view(node, _whole(node)) if node.op == "view" else node

    def _block(self, node: Node, window: Window) -> Node:
        if window == _whole(node):
            return self(node)
        if (node, window) not in self._blocks:
            rule = getattr(self, f"_{node.op}", None) if self._depth < _MAX_DEPTH else None
            self._depth += 1
            block = rule(node, window) if rule else None
            self._depth -= 1
            axes = [Axis(dim, 1, wanted.start) for dim, wanted in enumerate(window)]
            self._blocks[node, window] = block or g.view(node, _shape(window), axes)
        return self._blocks[node, window]

    def _constant(self, node: Node, window: Window) -> Node:
        return node.graph.constant(node.value[tuple(slice(x.start, x.stop) for x in window)])

    def _iota(self, node: Node, window: Window) -> Node:
        index = node.graph.node("iota", _shape(window), static=node.static)
        return index + window[node.static].start

    def _pointwise(self, node: Node, window: Window) -> Node:
        return g.pointwise(node.static, *(self._block(x, window) for x in node.inputs))

    def _view(self, node: Node, window: Window) -> Node:
        axes, read = g.axes_of(node), []
        for source, step, start in axes:
            wanted = range(1) if source is None else window[source]
            read.append(range(start + step * wanted[0], start + step * wanted[-1] + 1))
        block = self._block(node.inputs[0], tuple(read))
        return g.view(block, _shape(window), [axis._replace(start=0) for axis in axes])

    def _reshape(self, node: Node, window: Window) -> Node | None:
        """Follow each window to a dimension of the input, if it covers whole steps along one."""
        source = node.inputs[0]
        read = list(_whole(source))
        for dim, wanted in enumerate(window):
            if len(wanted) == node.shape[dim]:
                continue
            extent, stride = math.prod(node.shape[dim:]), math.prod(node.shape[dim + 1 :])
            dims = [d for d in range(len(read)) if math.prod(source.shape[d:]) == extent]
            if not dims:
                return None
            step = math.prod(source.shape[dims[-1] + 1 :])
            if wanted.start * stride % step or wanted.stop * stride % step:
                return None
            read[dims[-1]] = range(wanted.start * stride // step, wanted.stop * stride // step)
        return g.reshape(self._block(source, tuple(read)), _shape(window))

    def _cat(self, node: Node, window: Window) -> Node:
        dim, parts = node.static, []
        for part, start in zip(node.inputs, node.offsets, strict=True):
            first, stop = window[dim].start - start, window[dim].stop - start
            if wanted := range(max(first, 0), min(stop, part.shape[dim])):
                parts.append(self._block(part, (*window[:dim], wanted, *window[dim + 1 :])))
        return g.cat(parts, dim)

    def _take(self, node: Node, window: Window) -> Node:
        return g.take(node.inputs[0], self._block(node.inputs[1], window))

    def _reduce(self, node: Node, window: Window) -> Node:
        (how, dims), whole = node.static, _whole(node.inputs[0])
        read = tuple(whole[dim] if dim in dims else wanted for dim, wanted in enumerate(window))
        return g.reduce(how, self._block(node.inputs[0], read), dims, keep=True)

    def _matmul(self, node: Node, window: Window) -> Node:
        left, right = self._rows_and_columns(node.inputs[0], g.transpose(node.inputs[1]), window)
        return node.graph.node("matmul", _shape(window), [left, g.transpose(right)])

    def _distance(self, node: Node, window: Window) -> Node:
        points = g.transpose(node.inputs[0])
        return cross_distance(*self._rows_and_columns(points, points, window))

    def _cross_distance(self, node: Node, window: Window) -> Node:
        return cross_distance(*self._rows_and_columns(node.inputs[0], node.inputs[1], window))

    def _rows_and_columns(self, left: Node, right: Node, window: Window) -> tuple[Node, Node]:
        """Slice the operands of a product in which rows of `left` meet rows of `right`."""
        *batch, rows, columns = window
        inner = range(left.shape[-1])
        return self._block(left, (*batch, rows, inner)), self._block(
            right, (*batch, columns, inner)
        )


def _whole(node: Node) -> Window:
    return tuple(map(range, node.shape))


def _shape(window: Window) -> g.Shape:
    return tuple(map(len, window))
