"""Pairwise distances and the Gaussian density's factorisation, on tiles held in registers.

At the sizes of most GPs, LAPACK spends its time on calls and copies. Here every routine is one
inner loop, `_tile`, on the upper triangle of a row-major matrix. Matrices are padded by at least
one row and column up to whole tiles; no entry inside depends on what the padding holds.
"""

import math
from collections.abc import Callable

from gpnuts.compiler.native.blas import fortran
from gpnuts.compiler.native.llvm import DOUBLE, Function, Value, Variable
from gpnuts.compiler.primitives.matrices import LAPACK_ABOVE

ROWS, COLUMNS = 4, 8


def _tile(
    start: Value | int,
    stop: Value,
    scalar: Callable[[Value, int], Value],
    vector: Callable[[Value], Value],
    initial: list[Value] | None = None,
    update: Callable[[Value, Value, Value], Value] = lambda total, x, y: total + x * y,
) -> list[Value]:
    """Return, for each row r, the sum over k of the double at `scalar(k, r)` by `vector(k)`."""
    f = stop.function
    totals = [Variable(x) for x in initial or [f.constant(0).spread(COLUMNS)] * ROWS]
    with f.loop(start, stop) as k:
        row = vector(k).load(COLUMNS)
        for r, total in enumerate(totals):
            total.set(update(total.get(), scalar(k, r).load(), row))
    return [total.get() for total in totals]


def _column_products(
    left: Value, right: Value, pitch: Value, start: Value | int, stop: Value, **options: object
) -> list[Value]:
    """Return a tile of `leftᵀ right`, summed over the rows from `start` to `stop`."""
    return _tile(
        start,
        stop,
        lambda k, r: left + k * pitch + r,
        lambda k: right + k * pitch,
        **options,  # type: ignore[arg-type]
    )


def _subtract_product(total: Value, x: Value, y: Value) -> Value:
    return total - x * y


def _store(corner: Value, pitch: Value, tile: list[Value]) -> None:
    for r, row in enumerate(tile):
        (corner + pitch * r).store(row)


def _tile_start(index: Value) -> Value:
    return index & -COLUMNS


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


def factor(f: Function, matrix: Value, vector: Value, n: Value, pitch: Value) -> None:
    """Replace K by U, where K = UᵀU, and r by U⁻ᵀr. A failure leaves NaN."""
    with f.when(n > LAPACK_ABOVE):
        has_failed = fortran(f, "dpotrf", "L", n, matrix, pitch)
        fortran(f, "dtrsv", "L", "N", "N", n, matrix, pitch, vector, 1)
        vector.store(has_failed.select(math.nan, vector.load()))
    with f.when(n <= LAPACK_ABOVE):
        # As column n of the matrix, r is solved for along the way.
        with f.loop(0, n) as i:
            (matrix + i * pitch + n).store((vector + i).load())
        with f.loop(0, n, ROWS) as i:
            _factor_rows(f, matrix, i, n, pitch)
        with f.loop(0, n) as i:
            (vector + i).store((matrix + i * pitch + n).load())


def _factor_rows(f: Function, matrix: Value, i: Value, n: Value, pitch: Value) -> None:
    rows, first = matrix + i * pitch, _tile_start(i)

    def remainder(j: Value) -> list[Value]:
        initial = [(rows + pitch * r + j).load(COLUMNS) for r in range(ROWS)]
        return _column_products(
            matrix + i, matrix + j, pitch, 0, i, initial=initial, update=_subtract_product
        )

    _store(rows + first, pitch, leading := remainder(first))
    block, scales = _diagonal_block(rows + i, pitch), []
    for q in range(ROWS):
        # The next pivot needs only the reciprocal, so the slow square root is off its path.
        reciprocal = 1.0 / block[q][q]
        scales.append(f.intrinsic("sqrt", reciprocal))
        for r in range(q + 1, ROWS):
            for c in range(r, ROWS):
                block[r][c] = block[r][c] - block[q][r] * block[q][c] * reciprocal
        block[q] = [entry * scales[q] for entry in block[q]]
    _store(rows + first, pitch, _substitute(leading, block, scales))
    with f.loop(first + COLUMNS, n + 1, COLUMNS) as j:
        _store(rows + j, pitch, _substitute(remainder(j), block, scales))


def invert_factor(
    f: Function, matrix: Value, vector: Value, n: Value, pitch: Value, root: Value
) -> None:
    """After `factor`, leave K⁻¹ in the matrix and K⁻¹r in the vector. `root` is scratch."""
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
                tile = _column_products(
                    matrix + i, root + j, pitch, j, i, initial=identity, update=_subtract_product
                )
                _store(root + i * pitch + j, pitch, _substitute(tile, block, scales))
        with f.loop(0, n) as i:
            (vector + i).store(-(root + n * pitch + i).load())
        with f.loop(0, n, COLUMNS) as j, f.loop(0, j + COLUMNS, ROWS) as i:
            _store(matrix + i * pitch + j, pitch, _column_products(root + i, root + j, pitch, j, n))


def distance(f: Function, result: Value, points: Value, *sizes: Value) -> None:
    """Write the squared distances between the n columns of `points`, or their upper triangle."""
    dim, n, pitch, is_whole = sizes

    def add_square(total: Value, x: Value, y: Value) -> Value:
        difference = y - x
        return total + difference * difference

    with f.loop(0, n, ROWS) as i:
        first = is_whole.differs(0).select(0, _tile_start(i))
        with f.loop(first, n, COLUMNS) as j:
            tile = _column_products(points + i, points + j, pitch, 0, dim, update=add_square)
            _store(result + i * pitch + j, pitch, tile)


def scale_gradient(f: Function, *arguments: Value) -> None:
    """As `point_gradient` in half the work, but right only after a sum against each row of points.

    That sum is all that reaches the parameters when each row is data times a scale.
    """
    _distance_gradient(f, *arguments, is_symmetrised=False)


def point_gradient(f: Function, *arguments: Value) -> None:
    """Carry the gradient of `distance` to its points."""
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
        with f.loop(_tile_start(i), n, COLUMNS) as j:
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
        pulls = _tile(
            0, stop, lambda i, r: corner + pitch * r + i, lambda i: weights + i * pitch + j
        )
        own, factor = (sums + j).load(COLUMNS) * 2.0, 2.0 if is_symmetrised else 4.0
        tile = [
            (corner + pitch * r + j).load(COLUMNS) * own - x * factor for r, x in enumerate(pulls)
        ]
        _store(gradient + k * pitch + j, pitch, tile)
