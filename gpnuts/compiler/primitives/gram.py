"""The weighted Gram matrix of a tall matrix, and the low-rank Gaussian density built on it."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node
from gpnuts.compiler.native.blas import fortran
from gpnuts.compiler.native.llvm import Function, Value, Variable
from gpnuts.compiler.native.program import Buffer, Element, Program, Slots, slot
from gpnuts.compiler.primitives.steps import (
    LIBRARY,
    Primitive,
    assign,
    call_on_batch,
    pitch_of,
    scratch,
)
from gpnuts.compiler.primitives.tiles import COLUMNS, ROWS, store_tile, sum_tile, tile_start
from gpnuts.compiler.structure import Operation

_BLOCK = 64  # Rows that are taken at a time, so that they stay in the cache.


def _replay(_: None, features: Tensor, weights: Tensor) -> Tensor:
    return features.mT @ (features * weights.unsqueeze(-1))


LIBRARY.define("gram(Tensor features, Tensor weights) -> Tensor")
LIBRARY.impl("gram", lambda *operands: _replay(None, *operands), "CompositeExplicitAutograd")


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(features, weights)
        return torch.ops.gpnuts.gram(features, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        features, weights = ctx.saved_tensors
        pulls = features @ (grad + grad.mT)
        return pulls * weights.unsqueeze(-1), 0.5 * torch.linalg.vecdot(pulls, features)


def weighted_gram(features: Tensor, weights: Tensor) -> Tensor:
    """Return Φᵀ diag(w) Φ, `[..., m, m]`, for Φ `[..., n, m]` and w `[..., n]`."""
    shape = torch.broadcast_shapes(features.shape[:-1], weights.shape)
    return _Gram.apply(features.expand(*shape, -1), weights.expand(shape))


def coefficient_posterior(
    features: Tensor, precisions: Tensor, pulls: Tensor
) -> tuple[Tensor, Tensor]:
    """Condition v ~ N(0, I) on the factor exp(pullsᵀ Φv - ½ (Φv)ᵀ diag(precisions) Φv).

    Args:
        features: Φ, `[..., n, m]`.
        precisions: `[..., n]`.
        pulls: `[..., n]`.

    Returns:
        The lower Cholesky factor C of v's precision, and Cᵀ times its mean, `[..., m, 1]`.
    """
    identity = torch.eye(features.shape[-1], dtype=features.dtype, device=features.device)
    factor, _ = torch.linalg.cholesky_ex(weighted_gram(features, precisions) + identity)
    projected = (pulls.unsqueeze(-2) @ features).mT
    return factor, torch.linalg.solve_triangular(factor, projected, upper=False)


def low_rank_log_density(features: Tensor, diagonal: Tensor, residual: Tensor) -> Tensor:
    """Return log N(residual | 0, ΦΦᵀ + diag(diagonal)), `[...]`, in O(nm²) time.

    Args:
        features: Φ, `[..., n, m]`.
        diagonal: Positive, `[..., n]`.
        residual: `[..., n]`.
    """
    pulls = residual / diagonal
    factor, scores = coefficient_posterior(features, 1 / diagonal, pulls)
    alone = (residual * pulls + (math.tau * diagonal).log()).sum(-1)
    log_determinant = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return 0.5 * (scores.square().sum((-2, -1)) - alone) - log_determinant


def gram(features: Node, weights: Node) -> Node:
    """As `weighted_gram`, for operands with the same batch shape."""
    *batch, n, m = features.shape
    if 1 in (n, m):
        weighted = features * g.unsqueeze(weights, -1)
        return g.total(g.unsqueeze(features, -1) * g.unsqueeze(weighted, -2), -3)
    return features.graph.node("gram", (*batch, m, m), [features, weights], offsets=(_BLOCK,))


def _lower(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    features, weights = map(partial(_operand, program), inputs, shapes)
    is_active = features.active or weights.active
    result = Buffer.row_major(op.shape, padded=True, zeroed=True, active=is_active)
    block = scratch(Buffer.row_major((*op.offsets, op.shape[-1]), padded=True))
    batch, (n, m) = op.shape[:-2], map(slot, shapes[0][-2:])
    shared = features, weights, block, n, m
    program.steps.append(call := call_on_batch(_gram, batch, result, pitch_of(result), *shared))
    both = Buffer.row_major(op.shape)
    call.backward = lambda: [
        assign(both, lambda ix: result.adjoint[ix] + result.adjoint[(*ix[:-2], ix[-1], ix[-2])]),
        call_on_batch(_gram_gradient, batch, both, features.adjoint, weights.adjoint, *shared),
    ]
    return result


def _operand(program: Program, element: Element, shape: Slots) -> Buffer:
    """The routines only add to an adjoint, so they can read an earlier result without a copy."""
    stored = getattr(element, "__self__", None)
    if isinstance(stored, Buffer) and stored.order == [*range(len(shape))] and not stored.padded:
        return stored
    return program.operand(element, shape)


def _rows_from(first: Value, n: Value) -> Value:
    return (first + _BLOCK < n).select(_BLOCK, n - first)


def _gram(f: Function, result: Value, pitch: Value, *operands: Value) -> None:
    features, weights, block, n, m = operands
    with f.loop(0, n, _BLOCK) as first:
        rows, count = features + first * m, _rows_from(first, n)
        with f.loop(0, count) as k, f.loop(0, m, COLUMNS) as j:
            weighted = (rows + k * m + j).load(COLUMNS) * (weights + first + k).load()
            (block + k * pitch + j).store(weighted)
        with f.loop(0, m, ROWS) as i, f.loop(tile_start(i), m, COLUMNS) as j:
            corner = result + i * pitch + j
            sums = [(corner + pitch * r).load(COLUMNS) for r in range(ROWS)]
            tile = sum_tile(
                0, count, lambda k, r: rows + k * m + i + r, lambda k: block + k * pitch + j, sums
            )
            store_tile(corner, pitch, tile)
    with f.loop(0, m) as i, f.loop(0, i) as j:
        (result + i * pitch + j).store((result + j * pitch + i).load())


def _gram_gradient(f: Function, both: Value, *operands: Value) -> None:
    """With S the result's gradient plus its transpose, Φ gets diag(w) ΦS and w gets ½ diag ΦSΦᵀ."""
    by_features, by_weights, features, weights, block, n, m = operands
    with f.loop(0, n, _BLOCK) as first:
        rows, count = features + first * m, _rows_from(first, n)
        fortran(f, "dgemm", "N", "N", m, count, m, 1.0, both, m, rows, m, 0.0, block, m)
        with f.loop(0, count) as k:
            row, total = first + k, Variable(f.constant(0).spread(COLUMNS))
            with f.loop(0, m, COLUMNS) as j:
                is_inside, target = j + f.lanes(COLUMNS) < m, by_features + row * m + j
                pulls, old = (block + k * m + j).load(COLUMNS), target.load(COLUMNS)
                target.store(is_inside.select(old + pulls * (weights + row).load(), old))
                terms = pulls * (rows + k * m + j).load(COLUMNS)
                total.set(total.get() + is_inside.select(terms, 0.0))
            slope = total.get().fold(Value.__add__) * 0.5
            (by_weights + row).store((by_weights + row).load() + slope)


PRIMITIVES = {"gram": Primitive(_replay, _lower)}
