"""The Gaussian log density, with its gradient in closed form."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node
from gpnuts.compiler.native.blas import fortran
from gpnuts.compiler.native.llvm import BOOLEAN, DOUBLE, INTEGER, Function, Value, Variable
from gpnuts.compiler.native.program import (
    Buffer,
    Element,
    Expr,
    Program,
    Slots,
    if_indices,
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
    tile_start,
)
from gpnuts.compiler.structure import Operation

LAPACK_ABOVE = 512
"""Larger covariance matrices go to LAPACK; smaller ones to routines that use no BLAS threads."""


def log_density_and_factor(covariance: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log density `[...]` and the lower Cholesky factor `[..., n, n]`."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    whitened = torch.linalg.solve_triangular(factor, residual.unsqueeze(-1), upper=False)
    log_density = (
        -0.5 * whitened.square().sum((-2, -1))
        - factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        - 0.5 * residual.shape[-1] * math.log(2 * math.pi)
    )
    return log_density.masked_fill(failed != 0, -math.inf), factor


LIBRARY.define("gaussian(Tensor covariance, Tensor residual) -> (Tensor, Tensor)")
LIBRARY.impl("gaussian", log_density_and_factor, "CompositeExplicitAutograd")


class _GaussianLogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, covariance: Tensor, residual: Tensor) -> Tensor:
        log_density, factor = torch.ops.gpnuts.gaussian(covariance, residual)
        ctx.save_for_backward(factor, residual)
        return log_density

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        factor, residual = ctx.saved_tensors
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        # Unlike `cholesky_inverse`, this neither raises on a failed factor nor waits for a GPU.
        root = torch.linalg.solve_triangular(factor, identity, upper=False)
        alpha = root.mT @ (root @ residual.unsqueeze(-1))
        by_covariance = 0.5 * (alpha * alpha.mT - root.mT @ root)
        return grad[..., None, None] * by_covariance, -grad[..., None] * alpha.squeeze(-1)


def gaussian_log_density(covariance: Tensor, residual: Tensor) -> Tensor:
    """Return log N(residual | 0, covariance), or -inf where the factorisation fails.

    No jitter is added: it would make the density discontinuous.

    Args:
        covariance: Symmetric, `[..., n, n]`.
        residual: `[..., n]`. Batch dimensions broadcast.

    Returns:
        The log density, `[...]`.
    """
    n = residual.shape[-1]
    if covariance.shape[:-2] != residual.shape[:-1]:
        batch = np.broadcast_shapes(covariance.shape[:-2], residual.shape[:-1])
        covariance, residual = covariance.expand(*batch, n, n), residual.expand(*batch, n)
    dtype = torch.promote_types(covariance.dtype, residual.dtype)
    return _GaussianLogDensity.apply(covariance.to(dtype), residual.to(dtype))


def gaussian(covariance: Node, residual: Node) -> Node:
    """Return the Gaussian log density `[...]` of `residual` `[..., n]`."""
    *batch, n = residual.shape
    if n == 1:
        variance, residual = g.reshape(covariance, batch), g.reshape(residual, batch)
        core = -0.5 * (residual * residual / variance + g.pointwise("log", variance))
    elif (known := g.known_values(covariance)) is not None:
        factor, failed = torch.linalg.cholesky_ex(torch.tensor(known))
        factor[failed != 0] = math.nan
        root = torch.linalg.solve_triangular(factor, torch.eye(n, dtype=factor.dtype), upper=False)
        whitened = g.total(residual.graph.constant(root.numpy()) * g.unsqueeze(residual, -2), -1)
        log_determinant = residual.graph.constant(factor.diagonal(0, -2, -1).log().sum(-1).numpy())
        core = -0.5 * g.total(whitened * whitened, -1) - log_determinant
    else:
        tiled = n if n <= LAPACK_ABOVE else 0
        core = residual.graph.node("gaussian", batch, [covariance, residual], offsets=(tiled,))
        residual.graph.gaussians.append(core)
    return core - 0.5 * n * math.log(2 * math.pi)


def _replay(_: None, covariance: Tensor, residual: Tensor) -> Tensor:
    normaliser = 0.5 * residual.shape[-1] * math.log(2 * math.pi)
    return gaussian_log_density(covariance, residual) + normaliser


def _lower(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    """-½ (rᵀK⁻¹r + log det K). Each of the two routines works in place."""
    batch, result = op.shape, Buffer(op.shape, zeroed=True)
    matrix, index = Buffer.row_major(shapes[0], padded=True), indices(shapes[0])
    program.loop(shapes[0], matrix[index], inputs[0](index)).triangle = len(batch), len(batch) + 1
    vector = program.store(inputs[1], Buffer.row_major(shapes[1]))
    arguments = (matrix, vector, slot(shapes[1][-1]), pitch_of(matrix))
    program.steps.append(call := call_on_batch(_factor, batch, *arguments))

    row = indices(shapes[1])
    term = vector[row] * vector[row] * -0.5 - Expr.of("log", matrix[(*row, row[-1])])
    program.loop(shapes[1], result[row[:-1]], term, "add").has_gradient = False

    # The backward call leaves K⁻¹ and α = K⁻¹r. An entry above the diagonal stands for two.
    root = scratch(Buffer.row_major(op.offsets * 2, padded=True))
    call.backward = lambda: [call_on_batch(_invert_factor, batch, *arguments, root)]
    vector.seed = lambda ix: vector[ix] * (result.adjoint[ix[:-1]] * -1)
    matrix.seed = lambda ix: (
        (vector[ix[:-1]] * vector[(*ix[:-2], ix[-1])] - matrix[ix])
        * if_indices("eq", ix[-2:], result.adjoint[ix[:-2]] * 0.5, result.adjoint[ix[:-2]])
    )
    return result


def _subtract_product(total: Value, x: Value, y: Value) -> Value:
    return total - x * y


def _substitute(tile: list[Value], block: list[list[Value]], scales: list[Value]) -> list[Value]:
    """Solve `blockᵀ x = tile` for an upper triangular block with diagonal `1 / scales`."""
    solved: list[Value] = []
    for r, row in enumerate(tile):
        for q, earlier in enumerate(solved):
            row = row - block[q][r] * earlier
        solved.append(row * scales[r])
    return solved


def _diagonal_block(corner: Value, pitch: Value) -> list[list[Value]]:
    return [[(corner + pitch * q + r).load() for r in range(ROWS)] for q in range(ROWS)]


def _factor(f: Function, matrix: Value, vector: Value, n: Value, pitch: Value) -> None:
    """Replace K by U, where K = UᵀU, and r by U⁻ᵀr.

    A pivot of at most 0 makes the density 0. An entry that is NaN makes it NaN.
    """
    is_singular = Variable(f.constant(0, BOOLEAN))
    with f.when(n > LAPACK_ABOVE):
        failed_row = fortran(f, "dpotrf", "L", n, matrix, pitch)
        fortran(f, "dtrsv", "L", "N", "N", n, matrix, pitch, vector, 1)
        with f.when(failed_row.differs(0)):
            vector.store(math.nan)
            place = failed_row.cast("sext", INTEGER) - 1
            is_singular.set(_is_not_positive((matrix + place * (pitch + 1)).load()))
    with f.when(n <= LAPACK_ABOVE):
        # As column n of the matrix, r is solved for along the way.
        with f.loop(0, n) as i:
            (matrix + i * pitch + n).store((vector + i).load())
        with f.loop(0, n, ROWS) as i:
            _factor_rows(f, matrix, i, n, pitch, is_singular)
        with f.loop(0, n) as i:
            (vector + i).store((matrix + i * pitch + n).load())
    with f.when(is_singular.get()), f.loop(0, n) as i:
        (vector + i).store(math.inf)
        (matrix + i * pitch + i).store(1.0)


def _is_not_positive(pivot: Value) -> Value:
    return (pivot <= 0.0) & (pivot > -math.inf)


def _factor_rows(
    f: Function, matrix: Value, i: Value, n: Value, pitch: Value, is_singular: Variable
) -> None:
    rows, first = matrix + i * pitch, tile_start(i)

    def remainder(j: Value) -> list[Value]:
        initial = [(rows + pitch * r + j).load(COLUMNS) for r in range(ROWS)]
        return column_products(
            matrix + i, matrix + j, pitch, 0, i, initial=initial, update=_subtract_product
        )

    store_tile(rows + first, pitch, leading := remainder(first))
    block, scales = _diagonal_block(rows + i, pitch), []
    for q in range(ROWS):
        is_singular.set(is_singular.get() | (_is_not_positive(block[q][q]) & (i + q < n)))
        # The next pivot needs only the reciprocal, so the slow square root is off its path.
        reciprocal = 1.0 / block[q][q]
        scales.append(f.intrinsic("sqrt", reciprocal))
        for r in range(q + 1, ROWS):
            for c in range(r, ROWS):
                block[r][c] = block[r][c] - block[q][r] * block[q][c] * reciprocal
        block[q] = [entry * scales[q] for entry in block[q]]
    store_tile(rows + first, pitch, _substitute(leading, block, scales))
    with f.loop(first + COLUMNS, n + 1, COLUMNS) as j:
        store_tile(rows + j, pitch, _substitute(remainder(j), block, scales))


def _invert_factor(
    f: Function, matrix: Value, vector: Value, n: Value, pitch: Value, root: Value
) -> None:
    """After `_factor`, leave K⁻¹ in the matrix and K⁻¹r in the vector. `root` is scratch."""
    with f.when(n > LAPACK_ABOVE):
        fortran(f, "dtrsv", "L", "T", "N", n, matrix, pitch, vector, 1)
        fortran(f, "dpotri", "L", n, matrix, pitch)
    with f.when(n <= LAPACK_ABOVE):
        # root = U⁻ᵀ. With 1 in the corner below U⁻ᵀr, its row n is -K⁻¹r.
        (matrix + n * pitch + n).store(1.0)
        with f.loop(0, n + 1, ROWS) as i:
            block = _diagonal_block(matrix + i * pitch + i, pitch)
            scales = [1.0 / block[q][q] for q in range(ROWS)]
            with f.loop(0, i + 1, COLUMNS) as j:
                offsets = (j - i).cast("sitofp", DOUBLE) + f.lanes(COLUMNS, DOUBLE)
                identity = [offsets.equals(r).select(1.0, 0.0) for r in range(ROWS)]
                tile = column_products(
                    matrix + i, root + j, pitch, j, i, initial=identity, update=_subtract_product
                )
                store_tile(root + i * pitch + j, pitch, _substitute(tile, block, scales))
        with f.loop(0, n) as i:
            (vector + i).store(-(root + n * pitch + i).load())
        with f.loop(0, n, COLUMNS) as j, f.loop(0, j + COLUMNS, ROWS) as i:
            store_tile(
                matrix + i * pitch + j, pitch, column_products(root + i, root + j, pitch, j, n)
            )


PRIMITIVES = {"gaussian": Primitive(_replay, _lower)}
