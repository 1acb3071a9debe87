"""Squared distances between points, and the rewrite that finds them in a matrix product.

GPyTorch computes |a|² + |b|² - 2a·b, which cancels where points are close or far from the origin.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node
from gpnuts.compiler.native.llvm import Function, Value, Variable
from gpnuts.compiler.native.program import (
    Buffer,
    Element,
    Program,
    Slots,
    indices,
    slot,
)
from gpnuts.compiler.primitives.steps import (
    LIBRARY,
    Primitive,
    call_on_batch,
    pitch_of,
    scratch,
)
from gpnuts.compiler.primitives.tiles import (
    COLUMNS,
    ROWS,
    column_products,
    store_tile,
    sum_tile,
    tile_start,
)
from gpnuts.compiler.structure import Operation

_CANCELLED = 1e-4  # Where the expansion is below this share of |a|², four digits are lost.
_FEW_COLUMNS = 2  # Up to here, differences cost no more than a matrix product.


def squared_distance(left: Node, right: Node) -> Node:
    """Return |a - b|² for the rows a of `left` `[..., n, k]` and b of `right` `[..., m, k]`."""
    if left.token != right.token:
        return cross_distance(*g.same_batch(left, right))
    points, is_scaled_data = _centred(left)
    if 1 in points.shape[-2:]:
        return cross_distance(points, points)
    shape = left.shape[:-1] + left.shape[-2:-1]
    return left.graph.node("distance", shape, [g.transpose(points)], is_scaled_data)


def cross_distance(left: Node, right: Node) -> Node:
    """As `squared_distance`, for two sets of points with the same batch shape."""
    if left.shape[-1] == 1:
        difference = left - g.transpose(right)
        return difference * difference
    return left.graph.node("cross_distance", left.shape[:-1] + right.shape[-2:-1], [left, right])


def _centred(points: Node) -> tuple[Node, bool]:
    """Move points near the origin before they are scaled, which rounds away their differences.

    Returns:
        The points, and whether they are data with each column scaled.
    """
    if (values := g.known_values(points)) is not None:
        return points.graph.constant(values - values.mean(-2, keepdims=True)), True
    if points.op == "pointwise" and points.static in ("add", "sub", "mul", "div"):
        moving, common = points.inputs
        if points.static in ("add", "mul") and _is_common_to_rows(moving):
            moving, common = common, moving
        if _is_common_to_rows(common):
            centred, is_scaled_data = _centred(moving)
            if points.static in ("mul", "div"):
                centred = g.pointwise(points.static, centred, common)
            return centred, is_scaled_data
    # Unlike their mean, the first point does not depend on which points come after it.
    return points - g.narrow(points, -2, 0, 1), False


def _is_common_to_rows(node: Node) -> bool:
    row = len(node.shape) - 2
    return node.op == "view" and all(axis.source != row for axis in g.axes_of(node))


def _is_filled(node: Node, number: float) -> bool:
    return (values := g.known_values(node)) is not None and bool((values == number).all())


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


def expanded_square(left: Node, right: Node) -> Node | None:
    """Return |a - b|² if `left @ right` is `[-2a, |a|², 1] @ [b, 1, |b|²]ᵀ`."""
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
    return g.reshape(squared_distance(a, b), left.shape[:-1] + right.shape[-1:])


def fill_diagonal(matrix: Node, diagonal: Node) -> Node:
    """Return `matrix` `[..., n, n]` with its diagonal replaced by `diagonal` `[..., n]`."""
    source = matrix.inputs[0] if matrix.op in ("view", "reshape") else matrix
    is_distance = source.op == "distance" and g.reshape(source, matrix.shape) is matrix
    if is_distance and source.shape[-2:] == matrix.shape[-2:] and _is_filled(diagonal, 0):
        return matrix
    return g.where(g.on_diagonal(matrix), g.unsqueeze(diagonal, -1), matrix)


def by_differences(left: Tensor, right: Tensor) -> Tensor:
    """Return the squared distances the plain way, which holds all `[..., n, m, k]` differences."""
    return (left.unsqueeze(-2) - right.unsqueeze(-3)).square().sum(-1)


def _by_expansion(left: Tensor, right: Tensor) -> Tensor:
    """Take one matrix product, and then the differences of just those pairs where it cancels."""
    norms = left.square().sum(-1, keepdim=True)
    result = torch.einsum("...ik,...jk->...ij", -2 * left, right)
    result = result.add_(norms).add_(right.square().sum(-1).unsqueeze(-2)).contiguous()
    *batch, rows, columns = places = (result <= _CANCELLED * norms).nonzero(as_tuple=True)
    if len(rows) * left.shape[-1] > result.numel():
        return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist").square_()
    if len(rows):
        left, right = (x.expand(*result.shape[:-2], -1, -1) for x in (left, right))
        result[places] = (left[(*batch, rows)] - right[(*batch, columns)]).square().sum(-1)
    return result


LIBRARY.define("squared_distance(Tensor left, Tensor right) -> Tensor")
LIBRARY.impl("squared_distance", _by_expansion, "CompositeExplicitAutograd")


class _SquaredDistance(torch.autograd.Function):
    @staticmethod
    def forward(left: Tensor, right: Tensor) -> Tensor:
        return torch.ops.gpnuts.squared_distance(left, right)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def pull(weights: Tensor, own: Tensor, others: Tensor) -> Tensor:
            towards = torch.einsum("...ij,...jk->...ik", weights, others)
            return 2 * (own * weights.sum(-1, keepdim=True) - towards).sum_to_size(own.shape)

        left, right = ctx.saved_tensors
        return (
            pull(grad, left, right) if ctx.needs_input_grad[0] else None,
            pull(grad.mT, right, left) if ctx.needs_input_grad[1] else None,
        )


def _replay_cross(_: Any, left: Tensor, right: Tensor) -> Tensor:
    if left.shape[-1] <= _FEW_COLUMNS:
        return by_differences(left, right)
    return _SquaredDistance.apply(left, right)


def _lower_cross(
    program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]
) -> Buffer:
    left = program.loaded(inputs[0], shapes[0])
    if shapes[0][-2] in program.large:  # Vectors then run along the points, not a few columns.
        *leading, points, columns = range(len(shapes[1]))
        right = program.store(inputs[1], Buffer(shapes[1], [*leading, columns, points])).__getitem__
    else:
        right = program.loaded(inputs[1], shapes[1])
    result, shape = Buffer(op.shape, zeroed=True), op.shape + shapes[0][-1:]
    *batch, i, j, k = indices(shape)
    difference = left((*batch, i, k)) - right((*batch, j, k))
    program.loop(shape, result[(*batch, i, j)], difference * difference, "add")
    return result


def _lower(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    """Squared distances between the columns of one matrix."""
    points = program.store(inputs[0], Buffer.row_major(shapes[0], padded=True))
    result = Buffer.row_major(op.shape, padded=True, active=points.active)
    batch, sizes = op.shape[:-2], (*map(slot, shapes[0][-2:]), pitch_of(result))
    program.steps.append(call := call_on_batch(_distances, batch, result, points, *sizes, True))
    call.may_skip_lower_triangle = True
    sums = scratch(Buffer.row_major(op.shape[-1:], padded=True))
    routine = _scale_gradient if op.static else _point_gradient
    buffers = (result.adjoint, points, points.adjoint, sums)
    call.backward = lambda: [call_on_batch(routine, batch, *buffers, *sizes, call.arguments[-1])]
    return result


def _distances(f: Function, result: Value, points: Value, *sizes: Value) -> None:
    """Write the squared distances between the n columns of `points`, or their upper triangle."""
    dim, n, pitch, is_whole = sizes

    def add_square(total: Value, x: Value, y: Value) -> Value:
        difference = y - x
        return total + difference * difference

    with f.loop(0, n, ROWS) as i:
        first = is_whole.differs(0).select(0, tile_start(i))
        with f.loop(first, n, COLUMNS) as j:
            tile = column_products(points + i, points + j, pitch, 0, dim, update=add_square)
            store_tile(result + i * pitch + j, pitch, tile)


def _scale_gradient(f: Function, *arguments: Value) -> None:
    """As `_point_gradient` in half the work, but right only after a sum against each row.

    That sum is all that reaches the parameters when each row is data times a scale.
    """
    _distance_gradient(f, *arguments, is_symmetrised=False)


def _point_gradient(f: Function, *arguments: Value) -> None:
    """Carry the gradient of `_distances` to its points."""
    _distance_gradient(f, *arguments, is_symmetrised=True)


def _distance_gradient(f: Function, *arguments: Value, is_symmetrised: bool) -> None:
    """With G the gradient of the distances, column j gets 2 Σᵢ (Gᵢⱼ + Gⱼᵢ)(xⱼ - xᵢ)."""
    weights, points, gradient, sums, dim, n, pitch, is_whole = arguments
    with f.loop(0, n, COLUMNS) as j:
        (sums + j).store(f.constant(0).spread(COLUMNS))
    with f.loop(0, n) as i:
        row, column = weights + i * pitch, weights + i
        (row + i).store(0.0)
        with f.when(is_whole.differs(0)), f.loop(i + 1, n) as j:
            (row + j).store((row + j).load() + (column + j * pitch).load())
            (column + j * pitch).store(0.0)
        across = Variable(f.constant(0).spread(COLUMNS))
        with f.loop(tile_start(i), n, COLUMNS) as j:
            entries = (row + j).load(COLUMNS)
            across.set(across.get() + entries)
            (sums + j).store((sums + j).load(COLUMNS) + entries)
        (gradient + i).store(across.get().fold(Value.__add__))  # Parked until the sums are done.
    with f.loop(0, n) as i:
        (sums + i).store((sums + i).load() + (gradient + i).load())
        if is_symmetrised:
            with f.loop(0, i) as j:
                (weights + i * pitch + j).store((weights + j * pitch + i).load())
    with f.loop(0, n, COLUMNS) as j, f.loop(0, dim, ROWS) as k:
        corner = points + k * pitch
        stop = n if is_symmetrised else (j + COLUMNS < n).select(j + COLUMNS, n)
        pulls = sum_tile(
            0, stop, lambda i, r: corner + pitch * r + i, lambda i: weights + i * pitch + j
        )
        own, factor = (sums + j).load(COLUMNS) * 2.0, 2.0 if is_symmetrised else 4.0
        tile = [
            (corner + pitch * r + j).load(COLUMNS) * own - x * factor for r, x in enumerate(pulls)
        ]
        store_tile(gradient + k * pitch + j, pitch, tile)


PRIMITIVES = {
    "distance": Primitive(lambda _, points: _replay_cross(_, points.mT, points.mT), _lower),
    "cross_distance": Primitive(_replay_cross, _lower_cross),
}
