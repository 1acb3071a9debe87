"""Matrix routines that call SciPy's BLAS and LAPACK.

Our matrices are row-major, so Fortran sees each one transposed. Flags are integers, 0 or 1.
"""

import math

from gpnuts.compiler.native import vector_math
from gpnuts.compiler.native.llvm import (
    DOUBLE,
    INTEGER,
    POINTER,
    Function,
    Value,
    Variable,
    call_shared,
)

_BLAS = ("dgemm", "dtrsm", "dtrsv")


def fortran(f: Function, name: str, *arguments: Value | str | float) -> Value:
    """Call by reference, and return whether LAPACK's trailing status tells of a failure."""

    def reference(argument: Value | str | float) -> Value:
        if not isinstance(argument, Value):
            number = ord(argument) if isinstance(argument, str) else argument
            argument = f.constant(number, DOUBLE if isinstance(number, float) else INTEGER)
        if argument.kind == POINTER:
            return argument
        return Variable(
            argument.cast("trunc", "i32") if argument.kind == INTEGER else argument
        ).address

    status = Variable(f.constant(0, "i32"))
    references = [reference(argument) for argument in arguments]
    if name in _BLAS:
        f.call(f"linalg.cython_blas.{name}", references)
    else:
        f.call(f"linalg.cython_lapack.{name}", [*references, status.address])
    return status.get().differs(0)


def _letter(flag: Value, when_set: str, otherwise: str) -> Value:
    return flag.differs(0).select(flag.function.constant(ord(when_set), INTEGER), ord(otherwise))


def add_product(f: Function, result: Value, left: Value, right: Value, *sizes: Value) -> None:
    """Add `left @ right` to `result`; `sizes` ends with whether to transpose each operand."""
    rows, columns, inner, flip_left, flip_right = sizes
    fortran(
        *(f, "dgemm", _letter(flip_right, "T", "N"), _letter(flip_left, "T", "N")),
        *(columns, rows, inner, 1.0),
        *(right, flip_right.differs(0).select(inner, columns)),
        *(left, flip_left.differs(0).select(rows, inner)),
        *(1.0, result, columns),
    )


def divide(f: Function, factor: Value, target: Value, *sizes: Value) -> None:
    """Multiply `target` in place by the inverse of a triangular matrix."""
    rows, columns, upper, transposed, on_left = sizes
    fortran(
        *(f, "dtrsm", _letter(on_left, "R", "L"), _letter(upper, "L", "U")),
        *(_letter(transposed, "T", "N"), "N", columns, rows, 1.0),
        *(factor, on_left.differs(0).select(rows, columns), target, columns),
    )


def cholesky(f: Function, matrix: Value, n: Value) -> None:
    """Replace the lower triangle by its factor, or the whole by NaN."""
    with f.when(fortran(f, "dpotrf", "U", n, matrix, n)), f.loop(0, n * n) as k:
        (matrix + k).store(math.nan)


def invert(f: Function, matrix: Value, result: Value, pivots: Value, n: Value) -> None:
    """Write the inverse, then the determinant's sign and log magnitude, into zeroed `result`."""
    with f.loop(0, n) as k:
        (result + k * (n + 1)).store(1.0)
    is_singular = fortran(f, "dgesv", n, n, matrix, n, pivots, result, n)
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
