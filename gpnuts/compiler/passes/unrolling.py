"""Takes apart the short dimensions of tensors that also have a long one.

Torch code picks subsets of a few candidates, stacks pairs and reduces over them, on tensors of
Monte Carlo samples. With one node for each position along such a dimension, the moves vanish,
repeated work is merged, and what is left fuses into loops along the samples.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Axis, Node
from gpnuts.compiler.passes.identities import simplified
from gpnuts.compiler.scalars import STOP_GRADIENT

_MAX_PARTS = 12  # Of one dimension: the pairs of four candidates. More take long to compile.

Parts = np.ndarray
"""Nodes, with the rank of the tensor. Each has size 1 where the array has the tensor's size."""


def unrolled(outputs: Sequence[Node], long: int) -> list[Node]:
    """Return outputs with the same values, simplified. `long` is the size of the long dimension."""
    parts: dict[Node, Parts] = {}
    for node in g.in_order(outputs):
        operands = [parts[source] for source in node.inputs]
        result = _apply(node, operands, long) if long in node.shape or node.op == "reduce" else None
        if result is None:
            result = _single(simplified(g.with_inputs(node, [*map(_joined, operands)])))
        parts[node] = result
    return [_joined(parts[output]) for output in outputs]


def _apply(node: Node, operands: list[Parts], long: int) -> Parts | None:
    is_split = any(x.size > 1 for x in operands)
    match node.op:
        case "pointwise" if is_split:
            grid = np.broadcast_shapes(*(x.shape for x in operands))
            apply = np.frompyfunc(functools.partial(_pointwise, node.static), len(operands), 1)
            return apply(*(_split(x, grid) for x in operands))
        case "cat" if node.shape[node.static] == len(operands) <= _MAX_PARTS:
            grid = np.broadcast_shapes(*(x.shape for x in operands))
            return np.concatenate([_split(x, grid) for x in operands], node.static)
        case "gather" if (index := node.inputs[1].value) is not None and index.size <= _MAX_PARTS:
            return _gathered(node, operands[0], index)
        case "view" if is_split:
            return _viewed(node, operands[0])
        case "reshape":
            return _reshaped(node, operands[0], long)
        case "reduce" if is_split:
            return _reduced(node, operands[0])
    return None


def _pointwise(name: str, *operands: Node) -> Node:
    return simplified(g.pointwise(name, *operands))


def _single(node: Node) -> Parts:
    return np.full((1,) * len(node.shape), node, dtype=object)


def _each(parts: Parts, function: "functools.partial[Node]") -> Parts:
    return np.array([*map(function, parts.flat)], dtype=object).reshape(parts.shape)


def _split(parts: Parts, grid: Sequence[int]) -> Parts:
    """Take apart the further dimensions along which `grid` has more than one part."""
    for dim, count in enumerate(grid):
        if count > parts.shape[dim]:
            picks = (functools.partial(g.narrow, dim=dim, start=k, length=1) for k in range(count))
            parts = np.concatenate([_each(parts, pick) for pick in picks], dim)
    return parts


def _joined(parts: Parts, dim: int = 0) -> Node:
    if parts.size == 1:
        return parts.item()
    return g.cat([_joined(x, dim + 1) for x in np.split(parts, parts.shape[dim], dim)], dim)


def _gathered(node: Node, table: Parts, index: np.ndarray) -> Parts | None:
    dim, rank = node.static
    if (size := node.inputs[0].shape[dim]) > _MAX_PARTS:
        return None
    table = _split(table, [size if d == dim else 1 for d in range(table.ndim)])
    shape = table.flat[0].shape
    reshape = functools.partial(g.reshape, shape=(*shape[:dim], *[1] * rank, *shape[dim + 1 :]))
    return _each(table, reshape).take(index.astype(int), dim)


def _viewed(node: Node, parts: Parts) -> Parts:
    axes, grid = g.axes_of(node), [1] * len(node.shape)
    for axis, count in zip(axes, parts.shape, strict=True):
        if count > 1 and axis.source is not None:
            grid[axis.source] = node.shape[axis.source]
    shape = [size if count == 1 else 1 for size, count in zip(node.shape, grid, strict=True)]
    result = np.empty(grid, dtype=object)
    for index in np.ndindex(*grid):
        place, own = [], []
        for axis, count in zip(axes, parts.shape, strict=True):
            start = axis.start + axis.step * (0 if axis.source is None else index[axis.source])
            place.append(start if count > 1 else 0)
            own.append(Axis(None) if count > 1 else axis._replace(start=start))
        result[index] = g.view(parts[tuple(place)], shape, own)
    return result


def _reshaped(node: Node, parts: Parts, long: int) -> Parts | None:
    """Splitting one dimension is a gather, which leaves the long one where it lies in memory."""
    before, after = node.inputs[0].shape, node.shape
    rank = len(after) - len(before) + 1
    for dim, size in enumerate(before):
        is_split = (
            rank > 1 and (*before[:dim], *before[dim + 1 :]) == after[:dim] + after[dim + rank :]
        )
        if is_split and size != long and long in before:
            index = np.arange(size).reshape(after[dim : dim + rank])
            if parts.shape[dim] > 1:
                return _gathered(g.gather(node.inputs[0], dim, index), parts, index)
            return _single(g.gather(_joined(parts), dim, index))
    return None


def _reduced(node: Node, parts: Parts) -> Parts:
    how, dims = node.static
    if looped := [dim for dim in dims if parts.shape[dim] == 1]:
        parts = _each(parts, functools.partial(g.reduce, how, dims=looped, keep=True))
    combine = np.frompyfunc(
        functools.partial(_pointwise, "maximum" if how == "amax" else how), 2, 1
    )
    for dim in set(dims) - set(looped):
        parts = combine.reduce(parts, dim, keepdims=True)
    if how == "maximum" and math.prod(node.inputs[0].shape[d] for d in dims) > 1:
        parts = _each(parts, functools.partial(g.pointwise, STOP_GRADIENT))
    return parts
