"""Computes at export all that does not depend on the test point, such as each factor's inverse."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler import Replay
from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node
from gpnuts.compiler.primitives import matrices
from gpnuts.compiler.structure import Recording


def folded(outputs: Sequence[Node]) -> list[Node]:
    """Return the same outputs, with all data as constants and any product's data on its right."""
    outputs = rewritten(outputs, _as_product)
    read = [x for node in g.in_order(outputs) if node.live for x in node.inputs]
    data = [*dict.fromkeys(node for node in (*read, *outputs) if not node.live)]
    constants = {
        node: g.expand(node.graph.constant(compact(values)), node.shape)
        for node, values in zip(data, evaluate(data), strict=True)
    }
    return rewritten(outputs, lambda node: node, constants)


def rewritten(
    outputs: Sequence[Node], rule: Callable[[Node], Node], given: dict[Node, Node] | None = None
) -> list[Node]:
    """Apply a rule to each node that depends on the input, after its operands."""
    new = dict(given or {})
    for node in g.in_order(outputs):
        if node.live:
            new[node] = rule(g.with_inputs(node, [new.get(x, x) for x in node.inputs]))
    return [new.get(node, node) for node in outputs]


def replay_of(outputs: Sequence[Node], **options: Callable[..., Tensor]) -> Replay:
    """Return a function of the input whose results are two zeros, and then the outputs."""
    inputs = [node for node in g.in_order(outputs) if node.op == "input"]
    zero = outputs[0].graph.constant(0)
    recording = Recording.of(inputs, [zero, zero, *outputs], (), [], False)
    return Replay(recording, torch.device("cpu"), options)


def evaluate(nodes: Sequence[Node], *point: Tensor) -> list[np.ndarray]:
    """Return the values of nodes. Those that depend on the input need a point."""
    if not nodes:
        return []
    replay = replay_of(nodes)
    return [x.numpy(force=True) for x in replay(point[: len(replay.input_shapes)])[2:]]


def compact(array: np.ndarray, keep: int = 0) -> np.ndarray:
    """Shorten to 1 each dimension along which an array repeats, other than the last `keep`."""
    for dim in range(array.ndim - keep):
        first = array[(*[slice(None)] * dim, slice(1))]
        if np.array_equal(array, np.broadcast_to(first, array.shape), equal_nan=True):
            array = first
    return array


def _as_product(node: Node) -> Node:
    first, last = (node.inputs[0], node.inputs[-1]) if node.inputs else (node, node)
    match node.op:
        case "distance":
            return node.graph.node("cross_distance", node.shape, [g.transpose(first)] * 2)
        case "cross_distance" | "matmul" if not first.live:
            operands = [last, first] if node.op != "matmul" else map(g.transpose, (last, first))
            return g.transpose(node.graph.node(node.op, g.transpose(node).shape, [*operands]))
        case "solve" if not first.live:  # ONNX has no triangular solve.
            inverse = matrices.solve_triangular(first, g.on_diagonal(first), node.static)
            return _as_product(node.graph.node("matmul", node.shape, [inverse, last]))
        case "reduce" if node.static[0] == "add" and first.static == "mul":
            return _contraction(node)
    return node


def _contraction(total: Node) -> Node:
    """The recorder writes a vector times a matrix as a sum, which would copy it for each point."""
    data, vector = sorted(total.inputs[0].inputs, key=lambda node: node.live)
    if data.live or vector.op != "view":
        return total
    dims, summed = range(len(vector.shape)), list(total.static[1])
    read = {axis.source for axis in g.axes_of(vector)}
    columns = [d for d in dims if d not in (*read, *summed) and vector.shape[d] > 1]
    if not columns:
        return total
    batch = [d for d in dims if d not in (*columns, *summed)]
    order = [*batch, *summed, *columns]
    for dim in columns:
        vector = g.narrow(vector, dim, 0, 1)
    sizes, inner = [data.shape[d] for d in batch], math.prod(data.shape[d] for d in summed)
    outer = math.prod(data.shape[d] for d in columns)
    left = g.reshape(g.permute(vector, order), (*sizes, 1, inner))
    right = g.reshape(g.permute(data, order), (*sizes, inner, outer))
    product = total.graph.node("matmul", (*sizes, 1, outer), [left, right])
    product = g.reshape(product, [total.shape[d] for d in order])
    return g.permute(product, [order.index(d) for d in dims])
