"""Small blocks of a matrix, held in registers.

At the sizes of most GPs, LAPACK spends its time on calls and copies. The routines that use these
tiles have one inner loop, `sum_tile`, on the upper triangle of a row-major matrix. Matrices are
padded by at least one row and column up to whole tiles; no entry inside depends on the padding.
"""

from collections.abc import Callable

from gpnuts.compiler.native.llvm import Value, Variable

ROWS, COLUMNS = 4, 8


def sum_tile(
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


def column_products(
    left: Value, right: Value, pitch: Value, start: Value | int, stop: Value, **options: object
) -> list[Value]:
    """Return a tile of `leftᵀ right`, summed over the rows from `start` to `stop`."""
    return sum_tile(
        start,
        stop,
        lambda k, r: left + k * pitch + r,
        lambda k: right + k * pitch,
        **options,  # type: ignore[arg-type]
    )


def store_tile(corner: Value, pitch: Value, tile: list[Value]) -> None:
    for r, row in enumerate(tile):
        (corner + pitch * r).store(row)


def tile_start(index: Value) -> Value:
    return index & -COLUMNS
