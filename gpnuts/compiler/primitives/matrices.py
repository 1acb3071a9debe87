"""Products, triangular solves, and the inverse with its determinant."""

import math

import torch
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node
from gpnuts.compiler.native import blas, vector_math
from gpnuts.compiler.native.blas import fortran
from gpnuts.compiler.native.llvm import INTEGER, Function, Value, call_shared
from gpnuts.compiler.native.program import (
    Buffer,
    Element,
    Expr,
    Index,
    Program,
    Slots,
    Step,
    if_indices,
    integer,
    slot,
)
from gpnuts.compiler.primitives.steps import (
    Primitive,
    assign,
    call_on_batch,
    division,
    product,
    scratch,
    triangle,
)
from gpnuts.compiler.structure import Operation


def matmul(left: Node, right: Node) -> Node:
    """Multiply `[..., n, k]` by `[..., k, m]`."""
    left, right = g.same_batch(left, right)
    shape = left.shape[:-1] + right.shape[-1:]
    if 1 in (*shape[-2:], left.shape[-1]):
        return g.total(g.unsqueeze(left, -1) * g.unsqueeze(right, -3), -2)
    return left.graph.node("matmul", shape, [left, right])


def _replay_matmul(_: None, left: Tensor, right: Tensor) -> Tensor:
    # Unlike `@`, this makes no copy of an operand that the batch shares.
    return torch.einsum("...ik,...kj->...ij", left, right)


def _lower_matmul(
    program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]
) -> Buffer:
    left, right = map(program.operand, inputs, shapes)
    result = Buffer.row_major(op.shape, zeroed=True, active=left.active or right.active)
    program.steps.append(call := product(result, left, right))
    call.backward = lambda: [
        *([product(left.adjoint, result.adjoint, right, "right")] if left.active else []),
        *([product(right.adjoint, left, result.adjoint, "left")] if right.active else []),
    ]
    return result


def solve_triangular(matrix: Node, right: Node, upper: bool, unit: bool = False) -> Node:
    """Return `matrix⁻¹ right`, reading one triangle of `matrix`."""
    matrix, right = g.same_batch(
        g.where(g.on_diagonal(matrix), 1, matrix) if unit else matrix, right
    )
    if matrix.shape[-1] == 1:
        return right / matrix
    return matrix.graph.node("solve", right.shape, [matrix, right], upper)


def _replay_solve(upper: bool, matrix: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(matrix, right, upper=upper)


def _lower_solve(
    program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]
) -> Buffer:
    upper = op.static
    factor = program.operand(inputs[0], shapes[0])
    result = program.store(inputs[1], Buffer.row_major(shapes[1]))
    result.active |= factor.active
    program.steps.append(call := division(factor, result, upper, transposed=False, left=True))
    work = Buffer.row_major(factor.shape, zeroed=True)
    to_factor: list[Step] = [
        product(work, result.adjoint, result, "right"),
        assign(factor.adjoint, triangle(lambda ix: work[ix] * -1, upper)),
    ]
    call.backward = lambda: [
        division(factor, result.adjoint, upper, transposed=True, left=True),
        *(to_factor if factor.active else []),
    ]
    return result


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


def _replay_lu(_: None, matrix: Tensor) -> Tensor:
    last = torch.stack(torch.linalg.slogdet(matrix), -1).unsqueeze(-2)
    padded = torch.nn.functional.pad(last, (0, matrix.shape[-1] - 2))
    return torch.cat([torch.linalg.inv_ex(matrix).inverse, padded], -2)


def _lower_lu(
    program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]
) -> Buffer:
    """The inverse, and in a row below it the determinant's sign and log magnitude."""
    matrix = program.store(inputs[0], Buffer.row_major(shapes[0]))
    result, n = Buffer.row_major(op.shape, zeroed=True, active=matrix.active), slot(op.shape[-1])
    pivots = scratch(Buffer.row_major(op.shape[-1:]))
    program.steps.append(call := call_on_batch(_invert, op.shape[:-2], matrix, result, pivots, n))
    work = Buffer.row_major(matrix.shape)

    def diagonal(ix: Index) -> Expr:
        return if_indices("eq", ix[-2:], result.adjoint[(*ix[:-2], n, integer(1))] * -1, 0)

    # With Y the inverse and l the log magnitude, the gradient is -(Yᵀ Ȳ - l̄ I) Yᵀ.
    call.backward = lambda: [
        assign(work, diagonal),
        call_on_batch(
            blas.add_product, op.shape[:-2], work, result, result.adjoint, n, n, n, True, False
        ),
        assign(work, lambda ix: work[ix] * -1),
        product(matrix.adjoint, work, result, "right"),
    ]
    return result


def _invert(f: Function, matrix: Value, result: Value, pivots: Value, n: Value) -> None:
    """Write the inverse, then the determinant's sign and log magnitude, into zeroed `result`."""
    with f.loop(0, n) as k:
        (result + k * (n + 1)).store(1.0)
    is_singular = fortran(f, "dgesv", n, n, matrix, n, pivots, result, n).differs(0)
    sign, magnitude = result + n * n, result + n * n + 1
    sign.store(1.0)
    with f.loop(0, n) as k:
        pivot = (matrix + k * (n + 1)).load()
        row = pivots.element(k, "i32").load(kind="i32").cast("sext", INTEGER)
        flips = row.differs(k + 1).select(-pivot, pivot) < 0.0
        sign.store(flips.select(-sign.load(), sign.load()))
        log = call_shared(vector_math.log, f.intrinsic("fabs", pivot), returns=True)
        magnitude.store(magnitude.load() + log)
    with f.when(is_singular):
        sign.store(0.0)
        with f.loop(0, n * n) as k:
            (result + k).store(math.nan)


PRIMITIVES = {
    "matmul": Primitive(_replay_matmul, _lower_matmul),
    "solve": Primitive(_replay_solve, _lower_solve),
    "lu": Primitive(_replay_lu, _lower_lu),
}
