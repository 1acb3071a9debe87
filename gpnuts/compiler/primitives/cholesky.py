"""The Cholesky factor with its status, and the jitter that a matrix needs to have one."""

import math

import torch
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node
from gpnuts.compiler.native.blas import fortran
from gpnuts.compiler.native.llvm import DOUBLE, Function, Value, Variable
from gpnuts.compiler.native.program import (
    Buffer,
    Element,
    Program,
    Slots,
    Step,
    if_indices,
    slot,
)
from gpnuts.compiler.primitives.steps import (
    LIBRARY,
    Primitive,
    assign,
    call_on_batch,
    division,
    product,
    scratch,
    triangle,
)
from gpnuts.compiler.structure import Operation


def cholesky(matrix: Node) -> tuple[Node, Node]:
    """Return the lower factor, which is NaN where there is none, and LAPACK's status."""
    *batch, n, _ = matrix.shape
    if n == 1:
        return g.pointwise("sqrt", matrix), g.reshape(g.where(matrix > 0, 0, 1), batch)
    # One node has one result: the status stands in the top right corner, which is otherwise 0.
    factor = matrix.graph.node("cholesky", matrix.shape, [matrix])
    corner = g.narrow(g.narrow(factor, -2, 0, 1), -1, n - 1, 1)
    return factor, g.pointwise("trunc", g.reshape(corner, batch))


def _replay_cholesky(_: None, matrix: Tensor) -> Tensor:
    factor, status = torch.linalg.cholesky_ex(matrix.tril() + matrix.tril(-1).mT)
    is_corner = torch.ones_like(factor, dtype=torch.bool).triu(matrix.shape[-1] - 1)
    status = status[..., None, None].to(factor)
    return torch.where(status == 0, factor, status.where(is_corner, math.nan))


def _lower_cholesky(
    program: Program, op: Operation, inputs: list[Element], _: list[Slots]
) -> Buffer:
    factor = program.store(triangle(inputs[0], upper=False), Buffer.row_major(op.shape))
    program.steps.append(
        call := call_on_batch(_factorise, op.shape[:-2], factor, slot(op.shape[-1]))
    )

    def backward() -> list[Step]:
        # With Φ the lower triangle with half its diagonal, S = L⁻ᵀ Φ(Lᵀ L̄) L⁻¹. Only the lower
        # triangle of the matrix was read, so its gradient is Φ(S + Sᵀ).
        work = Buffer.row_major(op.shape, zeroed=True)

        def phi(matrix: Element) -> Element:
            return triangle(lambda ix: matrix(ix) * if_indices("eq", ix[-2:], 0.5, 1), False)

        return [
            assign(factor.adjoint, triangle(factor.adjoint.__getitem__, upper=False)),
            product(work, factor, factor.adjoint, "left"),
            assign(work, phi(work.__getitem__)),
            division(factor, work, upper=False, transposed=True, left=True),
            division(factor, work, upper=False, transposed=False, left=False),
            assign(factor.adjoint, phi(lambda ix: work[ix] + work[(*ix[:-2], ix[-1], ix[-2])])),
        ]

    call.backward = backward
    return factor


def _factorise(f: Function, matrix: Value, n: Value) -> None:
    status = fortran(f, "dpotrf", "U", n, matrix, n)
    with f.when(status.differs(0)):
        with f.loop(0, n * n) as k:
            (matrix + k).store(math.nan)
        (matrix + (n - 1)).store(status.cast("sitofp", DOUBLE))


def jittered_cholesky(matrix: Tensor, jitters: list[float]) -> tuple[Tensor, Tensor]:
    """Factorise each matrix `[..., n, n]`, with the first of `jitters` on its diagonal that helps.

    A loop in Python would do the same, but a recording would freeze its number of turns.

    Returns:
        What `torch.linalg.cholesky_ex` does.
    """
    jitter = torch.ops.gpnuts.needed_jitter(matrix.detach(), matrix.new_tensor(jitters))
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.cholesky_ex(matrix + jitter[..., None, None] * identity)


def needed_jitter(matrix: Node, jitters: Node) -> Node:
    """Return the first of `jitters` that lets each matrix be factorised, or else the last."""
    return matrix.graph.node("jitter", matrix.shape[:-2], [matrix, jitters])


def _try_jitters(matrix: Tensor, jitters: Tensor) -> Tensor:
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    needed = jitters[0].expand(matrix.shape[:-2]).clone()
    for jitter in jitters[1:]:
        status = torch.linalg.cholesky_ex(matrix + needed[..., None, None] * identity).info
        if not status.any():
            break
        needed = needed.where(status == 0, jitter)
    return needed


LIBRARY.define("needed_jitter(Tensor matrix, Tensor jitters) -> Tensor")
LIBRARY.impl("needed_jitter", _try_jitters, "CompositeExplicitAutograd")
torch.library.register_vmap(
    "gpnuts::needed_jitter",
    lambda _, dims, matrix, jitters: (_try_jitters(matrix.movedim(dims[0], 0), jitters), 0),
    lib=LIBRARY,
)


def _replay_jitter(_: None, matrix: Tensor, jitters: Tensor) -> Tensor:
    return torch.ops.gpnuts.needed_jitter(matrix.detach(), jitters)


def _lower_jitter(
    program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]
) -> Buffer:
    matrix, jitters = (program.store(inputs[k], Buffer.row_major(shapes[k])) for k in range(2))
    matrix.active = False
    result, work = Buffer.row_major(op.shape), Buffer.row_major(shapes[0][-2:])
    sizes = slot(shapes[0][-1]), slot(shapes[1][0])
    program.steps.append(
        call_on_batch(
            _find_jitter, op.shape, result, matrix, scratch(work), scratch(jitters), *sizes
        )
    )
    return result


def _find_jitter(f: Function, result: Value, matrix: Value, work: Value, *others: Value) -> None:
    jitters, n, count = others
    status = Variable(f.constant(1, "i32"))
    with f.loop(0, count) as attempt, f.when(status.get().differs(0)):
        result.store(jitter := (jitters + attempt).load())
        with f.loop(0, n * n) as k:
            (work + k).store((matrix + k).load())
        with f.loop(0, n) as k:
            (work + k * (n + 1)).store((work + k * (n + 1)).load() + jitter)
        status.set(fortran(f, "dpotrf", "U", n, work, n))


PRIMITIVES = {
    "cholesky": Primitive(_replay_cholesky, _lower_cholesky),
    "jitter": Primitive(_replay_jitter, _lower_jitter),
}
