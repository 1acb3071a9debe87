"""Graph nodes for matrix operations, and the pass that recognises pairwise distances."""

import math

import numpy as np
import torch

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Axis, Node

LAPACK_ABOVE = 512
"""Larger covariance matrices go to LAPACK; smaller ones to routines that use no BLAS threads."""


def _same_batch(*matrices: Node) -> list[Node]:
    batch = g.broadcast_shape(*(x.shape[:-2] for x in matrices))
    return [g.expand(x, batch + x.shape[-2:]) for x in matrices]


def on_diagonal(like: Node) -> Node:
    return g.pointwise("eq", g.iota(like, -1), g.iota(like, -2))


def matmul(left: Node, right: Node) -> Node:
    """Multiply `[..., n, k]` by `[..., k, m]`."""
    left, right = _same_batch(left, right)
    shape = left.shape[:-1] + right.shape[-1:]
    if points := _expanded_square(left, right):
        return g.reshape(squared_distance(*points), shape)
    if 1 in (*shape[-2:], left.shape[-1]):
        return g.total(g.unsqueeze(left, -1) * g.unsqueeze(right, -3), -2)
    return left.graph.node("matmul", shape, [left, right])


def cholesky(matrix: Node) -> Node:
    """Return the lower factor, which is NaN where there is none."""
    if matrix.shape[-1] == 1:
        return g.pointwise("sqrt", matrix)
    return matrix.graph.node("cholesky", matrix.shape, [matrix])


def solve_triangular(matrix: Node, right: Node, upper: bool, unit: bool = False) -> Node:
    """Return `matrix⁻¹ right`, reading one triangle of `matrix`."""
    matrix, right = _same_batch(g.where(on_diagonal(matrix), 1, matrix) if unit else matrix, right)
    if matrix.shape[-1] == 1:
        return right / matrix
    return matrix.graph.node("solve", right.shape, [matrix, right], upper)


def inverse_and_determinant(matrix: Node) -> tuple[Node, Node, Node]:
    """Return the inverse, the determinant's sign and the log of its magnitude."""
    *batch, n, _ = matrix.shape
    if n == 1:
        entry = g.reshape(matrix, batch)
        return 1 / matrix, g.pointwise("sign", entry), g.pointwise("log", g.pointwise("abs", entry))
    # One node has one result: the row below the inverse holds the other two.
    packed = matrix.graph.node("lu", (*batch, n + 1, n), [matrix])
    last = g.narrow(packed, -2, n, 1)
    sign, log_magnitude = (g.reshape(g.narrow(last, -1, k, 1), batch) for k in range(2))
    return g.narrow(packed, -2, 0, n), sign, log_magnitude


def gaussian(covariance: Node, residual: Node) -> Node:
    """Return the Gaussian log density `[...]` of `residual` `[..., n]`."""
    *batch, n = residual.shape
    if n == 1:
        variance, residual = g.reshape(covariance, batch), g.reshape(residual, batch)
        core = -0.5 * (residual * residual / variance + g.pointwise("log", variance))
    elif (known := _values(covariance)) is not None:
        factor, failed = torch.linalg.cholesky_ex(torch.tensor(known))
        factor[failed != 0] = math.nan
        root = torch.linalg.solve_triangular(factor, torch.eye(n, dtype=factor.dtype), upper=False)
        whitened = g.total(residual.graph.constant(root.numpy()) * g.unsqueeze(residual, -2), -1)
        log_determinant = residual.graph.constant(factor.diagonal(0, -2, -1).log().sum(-1).numpy())
        core = -0.5 * g.total(whitened * whitened, -1) - log_determinant
    else:
        scratch = n if n <= LAPACK_ABOVE else 0
        core = residual.graph.node("gaussian", batch, [covariance, residual], offsets=(scratch,))
    return core - 0.5 * n * math.log(2 * math.pi)


def squared_distance(left: Node, right: Node) -> Node:
    """Return |a - b|² for the rows a of `left` `[..., n, k]` and b of `right` `[..., m, k]`."""
    if left.token != right.token or 1 in left.shape[-2:]:
        difference = g.unsqueeze(left, -2) - g.unsqueeze(right, -3)
        return g.total(difference * difference, -1)
    # The gradient is a difference of products, which needs centred points to be accurate.
    scaled = _scaled_data(left)
    points = scaled or left - g.total(left, -2, keep=True) / left.shape[-2]
    shape = left.shape[:-1] + left.shape[-2:-1]
    return left.graph.node("distance", shape, [g.transpose(points)], scaled is not None)


def _scaled_data(points: Node) -> Node | None:
    """If `points` is data with each column scaled, return the same with the data centred."""
    if points.op != "pointwise" or points.static not in ("mul", "div"):
        return None
    data, scale = points.inputs
    if points.static == "mul" and data.live:
        data, scale = scale, data
    row = len(points.shape) - 2
    if scale.op != "view" or any(axis.source == row for axis in g.axes_of(scale)):
        return None
    if (values := _values(data)) is None:
        return None
    centred = points.graph.constant(values - values.mean(-2, keepdims=True))
    return g.pointwise(points.static, centred, scale)


def _values(node: Node) -> np.ndarray | None:
    """Return the values of a constant, or of a broadcast one."""
    if node.op == "view":
        source = node.inputs[0]
        fits = len(source.shape) <= len(node.shape) and all(
            n in (1, m) for n, m in zip(source.shape[::-1], node.shape[::-1], strict=False)
        )
        if fits and source.op == "constant" and g.expand(source, node.shape).token == node.token:
            return np.broadcast_to(source.value, node.shape)
    return node.value


def _is_filled(node: Node, number: float) -> bool:
    return (values := _values(node)) is not None and bool((values == number).all())


def _operands(node: Node, name: str) -> tuple[Node, ...]:
    return node.inputs if node.op == "pointwise" and node.static == name else ()


def _concatenation(matrix: Node, transposed: bool) -> Node | None:
    """Look through the batch reshaping of `torch.matmul` for three blocks side by side."""
    while matrix.op in ("view", "reshape"):
        source = matrix.inputs[0]
        if len(source.shape) < 2 or source.size != matrix.size:
            return None
        batch = matrix.shape[:-2]
        straight = batch + source.shape[-2:]
        if math.prod(straight) != matrix.size:
            return None
        flipped = g.reshape(g.transpose(source), batch + source.shape[:-3:-1])
        if transposed and flipped.token == matrix.token:
            transposed = False
        elif g.reshape(source, straight).token != matrix.token:
            return None
        matrix = source
    is_three = matrix.op == "cat" and len(matrix.inputs) == 3
    return (
        matrix if is_three and matrix.static == len(matrix.shape) - 1 and not transposed else None
    )


def _expanded_square(left: Node, right: Node) -> tuple[Node, Node] | None:
    """Match `[-2a, |a|², 1] @ [b, 1, |b|²]ᵀ`, which is |a - b|² but cancels, and return a, b."""
    rows, columns = _concatenation(left, False), _concatenation(right, True)
    if rows is None or columns is None or rows.shape[:-2] != columns.shape[:-2]:
        return None
    (doubled, a_norm, a_ones), (b, b_ones, b_norm) = rows.inputs, columns.inputs
    if not (factors := _operands(doubled, "mul")) or doubled.shape[-1] != b.shape[-1]:
        return None
    a = factors[0]
    if not (
        _is_filled(factors[1], -2)
        and _is_filled(a_ones, 1)
        and _is_filled(b_ones, 1)
        and a_ones.shape[-1] == b_ones.shape[-1] == 1
        and a_norm.token == g.total(a * a, -1, keep=True).token
        and b_norm.token == g.total(b * b, -1, keep=True).token
    ):
        return None
    # A shift common to all points changes no distance.
    if a.token == b.token and (terms := _operands(a, "sub")) and terms[1].op == "view":
        row = len(a.shape) - 2
        if all(axis.source != row for axis in g.axes_of(terms[1])):
            return terms[0], terms[0]
    return a, b


def fill_diagonal(matrix: Node, diagonal: Node) -> Node:
    """Return `matrix` `[..., n, n]` with its diagonal replaced by `diagonal` `[..., n]`."""
    source = matrix.inputs[0] if matrix.op in ("view", "reshape") else matrix
    is_distance = source.op == "distance" and g.reshape(source, matrix.shape) is matrix
    if is_distance and source.shape[-2:] == matrix.shape[-2:] and _is_filled(diagonal, 0):
        return matrix
    return g.where(on_diagonal(matrix), g.unsqueeze(diagonal, -1), matrix)


def diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    dim1, dim2 = dim1 % len(x.shape), dim2 % len(x.shape)
    starts = {dim1: max(-offset, 0), dim2: max(offset, 0)}
    kept = [d for d in range(len(x.shape)) if d not in starts]
    shape = [*(x.shape[d] for d in kept), min(x.shape[d] - start for d, start in starts.items())]
    axes = [
        Axis(len(kept), 1, starts[d]) if d in starts else Axis(kept.index(d))
        for d in range(len(x.shape))
    ]
    return g.view(x, shape, axes)
