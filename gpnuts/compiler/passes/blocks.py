"""Computes a block of a tensor without the rest of it, by slicing the operands instead.

Prediction needs the test rows of a joint covariance, and the model's code computes all rows.
"""

import math

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Axis, Node
from gpnuts.compiler.primitives import matrices
from gpnuts.compiler.primitives.distance import cross_distance

Window = tuple[range, ...]
"""The indices that are wanted along each dimension."""

Reads = list[tuple[Node, Window]]

_MAX_DEPTH = 200  # Bounds Python's recursion.


def without_unused_blocks(outputs: list[Node]) -> list[Node]:
    """Rewrite the outputs that are slices, so that they compute less."""
    slicer = Slicer()
    return [slicer.block(output, whole(output)) for output in outputs]


class Slicer:
    """Moves slices from the results of a graph towards its inputs."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[Node, Window], Node] = {}

    def block(self, node: Node, window: Window, depth: int = 0) -> Node:
        """Return a window of a node, as a node that computes little that it does not return."""
        if window == whole(node) and node.op != "view":
            return node
        if (node, window) not in self._blocks:
            if depth > _MAX_DEPTH or (needed := reads(node, window)) is None:
                self._blocks[node, window] = sliced(node, window)
            else:
                blocks = [self.block(*read, depth + 1) for read in needed]
                self._blocks[node, window] = from_blocks(node, window, blocks)
        return self._blocks[node, window]


def whole(node: Node) -> Window:
    """Return the window that covers a node."""
    return tuple(map(range, node.shape))


def shape_of(window: Window) -> g.Shape:
    """Return the shape of a block."""
    return tuple(map(len, window))


def sliced(node: Node, window: Window) -> Node:
    """Return a window of a node as a view."""
    return g.view(node, shape_of(window), [Axis(d, 1, x.start) for d, x in enumerate(window)])


def reads(node: Node, window: Window) -> Reads | None:
    """Return the blocks of the operands that a window depends on, or `None` if there is no rule."""
    *batch, rows, columns = window if len(window) > 1 else (range(1), range(1))
    sources = node.inputs
    match node.op:
        case "constant" | "iota" | "pointwise":
            return [(source, window) for source in sources]
        case "view":
            spans = [
                (range(1) if a.source is None else window[a.source], a) for a in g.axes_of(node)
            ]
            read = (range(a.start + a.step * x[0], a.start + a.step * x[-1] + 1) for x, a in spans)
            return [(sources[0], tuple(read))]
        case "reshape":
            before = _before_reshape(node, window)
            return None if before is None else [(sources[0], before)]
        case "cat":
            dim, parts = node.static, []
            for part, start in zip(sources, node.offsets, strict=True):
                first, stop = window[dim].start - start, window[dim].stop - start
                if wanted := range(max(first, 0), min(stop, part.shape[dim])):
                    parts.append((part, (*window[:dim], wanted, *window[dim + 1 :])))
            return parts
        case "take":
            return [(sources[0], whole(sources[0])), (sources[1], window)]
        case "gather":
            dim, stop = node.static[0], sum(node.static)
            table = (*window[:dim], range(sources[0].shape[dim]), *window[stop:])
            return [(sources[0], table), (sources[1], window[dim:stop])]
        case "reduce":
            pairs = enumerate(zip(whole(sources[0]), window, strict=True))
            return [(sources[0], tuple(pair[d not in node.static[1]] for d, pair in pairs))]
        case "matmul":
            inner = range(sources[0].shape[-1])
            return [(sources[0], (*batch, rows, inner)), (sources[1], (*batch, inner, columns))]
        case "solve" if len(rows) == node.shape[-2]:
            return [(sources[0], (*batch, rows, rows)), (sources[1], window)]
        case "distance":
            inner = range(sources[0].shape[-2])
            return [(sources[0], (*batch, inner, points)) for points in (rows, columns)]
        case "cross_distance":
            inner = range(sources[0].shape[-1])
            return [(sources[0], (*batch, rows, inner)), (sources[1], (*batch, columns, inner))]
    return None


def from_blocks(node: Node, window: Window, blocks: list[Node]) -> Node:
    """Return a window of a node, given the blocks that `reads` has named."""
    shape = shape_of(window)
    match node.op:
        case "constant":
            return node.graph.constant(node.value[tuple(slice(x.start, x.stop) for x in window)])
        case "iota":
            return node.graph.node("iota", shape, static=node.static) + window[node.static].start
        case "view":
            return g.view(blocks[0], shape, [axis._replace(start=0) for axis in g.axes_of(node)])
        case "reshape":
            return g.reshape(blocks[0], shape)
        case "cat":
            return g.cat(blocks, node.static)
        case "matmul":
            return matrices.matmul(*blocks)
        case "distance":
            return cross_distance(*map(g.transpose, blocks))
    return node.graph.node(node.op, shape, blocks, node.static)


def _before_reshape(node: Node, window: Window) -> Window | None:
    """Follow each window to a dimension of the input, if it covers whole steps along one."""
    source = node.inputs[0]
    read = list(whole(source))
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
    return tuple(read)
