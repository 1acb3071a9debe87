"""Matrix routines that call SciPy's BLAS and LAPACK.

Our matrices are row-major, so Fortran sees each one transposed. Flags are integers, 0 or 1.
"""

from gpnuts.compiler.native.llvm import (
    BOOLEAN,
    DOUBLE,
    INTEGER,
    POINTER,
    Function,
    Value,
    Variable,
)

_BLAS = ("dgemm", "dtrsm", "dtrsv")
_FEW_COLUMNS = 8


def fortran(f: Function, name: str, *arguments: Value | str | float) -> Value:
    """Call by reference, and return LAPACK's trailing status, which is 0 after a success."""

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
    return status.get()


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
    is_narrow = (columns <= _FEW_COLUMNS) & on_left.differs(0)
    with f.when(is_narrow), f.loop(0, columns) as k:  # dtrsm would first copy the whole factor.
        letters = _letter(upper, "L", "U"), _letter(transposed, "N", "T"), "N"
        fortran(f, "dtrsv", *letters, rows, factor, rows, target + k, columns)
    with f.when(is_narrow.select(f.constant(0, BOOLEAN), 1)):
        fortran(
            *(f, "dtrsm", _letter(on_left, "R", "L"), _letter(upper, "L", "U")),
            *(_letter(transposed, "T", "N"), "N", columns, rows, 1.0),
            *(factor, on_left.differs(0).select(rows, columns), target, columns),
        )
