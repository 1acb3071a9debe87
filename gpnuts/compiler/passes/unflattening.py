"""Undoes the flattening of batch dimensions around a matrix product.

`matmul` and `einsum` merge the samples with other dimensions and split them again. Each of those
two reshapes would copy the samples into another order in memory.
"""

import math
from collections.abc import Sequence

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Axis, Node, Shape

_MAX_DEPTH = 8  # A flattened product is a few nodes deep.
_MAX_INNER = 32  # A longer product is better left to BLAS.


def unflattened(outputs: Sequence[Node], long: int) -> list[Node]:
    """Return outputs with the same values, in which a dimension of size `long` stays apart."""
    new: dict[Node, Node] = {}
    for node in g.in_order(outputs):
        new[node] = result = g.with_inputs(node, [new[source] for source in node.inputs])
        if node.op == "reshape" and long in node.shape:
            source, after = result.inputs[0], tuple(n for n in node.shape if n != 1)
            for dim, size in enumerate(source.shape):
                first = sum(n != 1 for n in source.shape[:dim])
                stop = len(after) - sum(n != 1 for n in source.shape[dim + 1 :])
                if long in (sizes := after[first:stop]) and math.prod(sizes) == size > long:
                    new[node] = g.reshape(_split(source, dim, sizes, _MAX_DEPTH), node.shape)
    return [new[output] for output in outputs]


def _split(node: Node, dim: int, sizes: Shape, depth: int) -> Node:
    """Return a node with one dimension reshaped to `sizes`, as near to its leaves as possible."""
    shape = (*node.shape[:dim], *sizes, *node.shape[dim + 1 :])
    sources, added = node.inputs, len(sizes) - 1
    match node.op if depth else None:
        case "pointwise":
            return g.pointwise(node.static, *(_split(x, dim, sizes, depth - 1) for x in sources))
        case "reduce":
            how, dims = node.static
            source = _split(sources[0], dim, sizes, depth - 1)
            return g.reduce(how, source, [d + added * (d > dim) for d in dims], keep=True)
        case "matmul" if dim == len(node.shape) - 2 and sources[0].shape[-1] <= _MAX_INNER:
            left = _split(sources[0], dim, sizes, depth - 1)
            *batch, inner, columns = sources[1].shape
            right = g.reshape(sources[1], (*batch, *[1] * len(sizes), inner, columns))
            return g.total(g.unsqueeze(left, -1) * right, -2)
        case "view":
            axes = g.axes_of(node)
            readers = [k for k, axis in enumerate(axes) if axis.source == dim]
            axes = [
                a._replace(source=a.source + added) if a.source and a.source > dim else a
                for a in axes
            ]
            if not readers:
                return g.view(sources[0], shape, axes)
            if len(readers) == 1 and sources[0].shape[k := readers[0]] == node.shape[dim]:
                axes[k : k + 1] = (Axis(dim + offset) for offset in range(len(sizes)))
                return g.view(_split(sources[0], k, sizes, depth - 1), shape, axes)
    return g.reshape(node, shape)
