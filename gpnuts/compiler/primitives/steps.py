"""The forward and backward steps of the matrix primitives. Matrices are row-major."""

from gpnuts.compiler.native.program import (
    Buffer,
    Call,
    Element,
    Expr,
    Index,
    Loop,
    Program,
    Slots,
    Step,
    Store,
    if_indices,
    indices,
    integer,
    slot,
)
from gpnuts.compiler.trace.structure import Operation


def _call(routine: str, batch: Slots, *arguments: Buffer | Expr | bool) -> Call:
    """Make a call. A buffer is passed as the address of its entry in the batch, if it has one."""

    def convert(argument: Buffer | Expr | bool) -> Expr:
        if isinstance(argument, Buffer):
            return Expr.of("address", *indices(batch), data=argument)
        return argument if isinstance(argument, Expr) else integer(argument)

    return Call(batch, routine, [convert(argument) for argument in arguments])


def _shared(buffer: Buffer) -> Expr:
    """Return the address of scratch memory that serves the whole batch."""
    return Expr.of("address", data=buffer)


def _pitch(buffer: Buffer) -> Expr:
    return Expr.of("stride", data=(buffer, len(buffer.shape) - 2))


def _swap(index: Index) -> Index:
    return (*index[:-2], index[-1], index[-2])


def _product(result: Buffer, left: Buffer, right: Buffer, transposed: str = "") -> Call:
    """Add `left @ right` to `result`; `transposed` names the operands to transpose first."""
    rows, columns = map(slot, result.shape[-2:])
    inner = slot(left.shape[-2 if "left" in transposed else -1])
    flags = ("left" in transposed, "right" in transposed)
    return _call(
        "add_product", result.shape[:-2], result, left, right, rows, columns, inner, *flags
    )


def _divide(factor: Buffer, target: Buffer, upper: bool, transposed: bool, left: bool) -> Call:
    """Multiply `target` in place by the inverse of the triangular `factor`."""
    sizes = map(slot, target.shape[-2:])
    return _call("divide", target.shape[:-2], factor, target, *sizes, upper, transposed, left)


def _assign(target: Buffer, element: Element, combine: str | None = None) -> Loop:
    index = indices(target.shape)
    return Loop(target.shape, [Store(target[index], element(index), combine)])


def _triangle(matrix: Element, upper: bool) -> Element:
    return lambda ix: if_indices("le", ix[-2:] if upper else ix[:-3:-1], matrix(ix), 0)


def matmul(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    left, right = (program.store(inputs[k], Buffer.row_major(shapes[k])) for k in range(2))
    result = Buffer.row_major(op.shape, zeroed=True, active=left.active or right.active)
    program.steps.append(call := _product(result, left, right))
    call.backward = lambda: [
        *([_product(left.adjoint, result.adjoint, right, "right")] if left.active else []),
        *([_product(right.adjoint, left, result.adjoint, "left")] if right.active else []),
    ]
    return result


def cholesky(program: Program, op: Operation, inputs: list[Element], _: list[Slots]) -> Buffer:
    factor = program.store(_triangle(inputs[0], upper=False), Buffer.row_major(op.shape))
    program.steps.append(call := _call("cholesky", op.shape[:-2], factor, slot(op.shape[-1])))

    def backward() -> list[Step]:
        # With Φ the lower triangle with half its diagonal, S = L⁻ᵀ Φ(Lᵀ L̄) L⁻¹. Only the lower
        # triangle of the matrix was read, so its gradient is Φ(S + Sᵀ).
        work = Buffer.row_major(op.shape, zeroed=True)

        def phi(matrix: Element) -> Element:
            return _triangle(lambda ix: matrix(ix) * if_indices("eq", ix[-2:], 0.5, 1), False)

        return [
            _assign(factor.adjoint, _triangle(factor.adjoint.__getitem__, upper=False)),
            _product(work, factor, factor.adjoint, "left"),
            _assign(work, phi(work.__getitem__)),
            _divide(factor, work, upper=False, transposed=True, left=True),
            _divide(factor, work, upper=False, transposed=False, left=False),
            _assign(factor.adjoint, phi(lambda ix: work[ix] + work[_swap(ix)])),
        ]

    call.backward = backward
    return factor


def solve(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    upper = op.static
    factor, result = (program.store(inputs[k], Buffer.row_major(shapes[k])) for k in range(2))
    result.active |= factor.active
    program.steps.append(call := _divide(factor, result, upper, transposed=False, left=True))
    work = Buffer.row_major(factor.shape, zeroed=True)
    to_factor: list[Step] = [
        _product(work, result.adjoint, result, "right"),
        _assign(factor.adjoint, _triangle(lambda ix: work[ix] * -1, upper)),
    ]
    call.backward = lambda: [
        _divide(factor, result.adjoint, upper, transposed=True, left=True),
        *(to_factor if factor.active else []),
    ]
    return result


def lu(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    """The inverse, and in a row below it the determinant's sign and log magnitude."""
    matrix = program.store(inputs[0], Buffer.row_major(shapes[0]))
    result, n = Buffer.row_major(op.shape, zeroed=True, active=matrix.active), slot(op.shape[-1])
    pivots = _shared(Buffer.row_major(op.shape[-1:]))
    program.steps.append(call := _call("invert", op.shape[:-2], matrix, result, pivots, n))
    work = Buffer.row_major(matrix.shape)

    def diagonal(ix: Index) -> Expr:
        return if_indices("eq", ix[-2:], result.adjoint[(*ix[:-2], n, integer(1))] * -1, 0)

    # With Y the inverse and l the log magnitude, the gradient is -(Yᵀ Ȳ - l̄ I) Yᵀ.
    call.backward = lambda: [
        _assign(work, diagonal),
        _call("add_product", op.shape[:-2], work, result, result.adjoint, n, n, n, True, False),
        _assign(work, lambda ix: work[ix] * -1),
        _product(matrix.adjoint, work, result, "right"),
    ]
    return result


def distance(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    """Squared distances between columns. The scheduler clears the last argument if it can."""
    points = program.store(inputs[0], Buffer.row_major(shapes[0], padded=True))
    result = Buffer.row_major(op.shape, padded=True, active=points.active)
    batch, sizes = op.shape[:-2], (*map(slot, shapes[0][-2:]), _pitch(result))
    program.steps.append(call := _call("distance", batch, result, points, *sizes, True))
    sums = _shared(Buffer.row_major(op.shape[-1:], padded=True))
    routine = "scale_gradient" if op.static else "point_gradient"
    buffers = (result.adjoint, points, points.adjoint, sums)
    call.backward = lambda: [_call(routine, batch, *buffers, *sizes, call.arguments[-1])]
    return result


def gaussian(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    """-½ (rᵀK⁻¹r + log det K). Each of the two routines works in place."""
    batch, result = op.shape, Buffer(op.shape, zeroed=True)
    matrix, index = Buffer.row_major(shapes[0], padded=True), indices(shapes[0])
    program.loop(shapes[0], matrix[index], inputs[0](index)).triangle = len(batch), len(batch) + 1
    vector = program.store(inputs[1], Buffer.row_major(shapes[1]))
    arguments = (matrix, vector, slot(shapes[1][-1]), _pitch(matrix))
    program.steps.append(call := _call("factor", batch, *arguments))

    row = indices(shapes[1])
    term = vector[row] * vector[row] * -0.5 - Expr.of("log", matrix[(*row, row[-1])])
    program.loop(shapes[1], result[row[:-1]], term, "add").has_gradient = False

    # The backward call leaves K⁻¹ and α = K⁻¹r. An entry above the diagonal stands for two.
    scratch = _shared(Buffer.row_major(op.offsets * 2, padded=True))
    call.backward = lambda: [_call("invert_factor", batch, *arguments, scratch)]
    vector.seed = lambda ix: vector[ix] * (result.adjoint[ix[:-1]] * -1)
    matrix.seed = lambda ix: (
        (vector[ix[:-1]] * vector[(*ix[:-2], ix[-1])] - matrix[ix])
        * if_indices("eq", ix[-2:], result.adjoint[ix[:-2]] * 0.5, result.adjoint[ix[:-2]])
    )
    return result
