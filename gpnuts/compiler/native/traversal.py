"""Chooses which loops visit one triangle, their innermost dimensions, and the buffers' layouts."""

from collections import defaultdict

from gpnuts.compiler.native.program import Buffer, Call, Expr, Loop, Program, integer
from gpnuts.compiler.structure import ONE


def plan_traversal(program: Program) -> None:
    """Complete the loops and buffers of a forward pass."""
    _spread_triangles(program)
    loops = [step for step in reversed(program.steps) if isinstance(step, Loop)]
    for loop in loops:
        loop.large = tuple(dim for dim, size in enumerate(loop.shape) if size in program.large)
        long = [dim for dim, size in enumerate(loop.shape) if size in program.long]
        if long and not loop.triangle:
            loop.inner, loop.is_long = long[0], True
    # Long loops and those over pairs of points do most of the work, so they choose first.
    for loop in sorted(loops, key=lambda loop: not (loop.triangle or loop.is_long)):
        loop.inner = loop.inner if loop.is_long else innermost(loop)
        # Of two reads of one buffer, as x[i] - x[j] has, the one that moves decides.
        for access in sorted(loop.accesses(), key=lambda x: loop.inner not in x.variables):
            if not (buffer := access.data).order:
                is_fast = [loop.inner in index.variables for index in access.args]
                buffer.order += sorted(range(len(buffer.shape)), key=is_fast.__getitem__)


def innermost(loop: Loop) -> int | None:
    """Return the dimension with the fewest strided accesses: a large one, or else the last."""
    if loop.triangle:
        return loop.triangle[1]
    laid_out = [access for access in loop.accesses() if access.data.order]
    dims = [dim for dim, size in enumerate(loop.shape) if size != ONE]

    def cost(dim: int) -> tuple[int, bool]:
        return sum(is_strided(x, dim) for x in laid_out), dim not in loop.large

    return min(reversed(dims), key=cost, default=None)


def is_strided(access: Expr, dim: int) -> bool:
    """Return whether the address of a load moves, but not by one element, as `dim` advances."""
    return any(
        dim in index.variables and not (own == access.data.fastest and _advances_by_one(index))
        for own, index in enumerate(access.args)
    )


def _advances_by_one(index: Expr) -> bool:
    if index.op == "iadd":
        return not index.args[1].variables and _advances_by_one(index.args[0])
    return index.op == "var"


def _spread_triangles(program: Program) -> None:
    """Compute only the upper triangle of each matrix whose readers read no more."""
    needed: defaultdict[Buffer, set[tuple[int, int] | None]] = defaultdict(set)
    for output in program.outputs:
        needed[output].add(None)
    for step in reversed(program.steps):
        if isinstance(step, Call):
            if step.may_skip_lower_triangle:
                result = step.arguments[0].data
                if needed[result] == {(len(result.shape) - 2, len(result.shape) - 1)}:
                    step.arguments[-1] = integer(False)
            for argument in step.arguments:
                if argument.op == "address":
                    needed[argument.data].add(None)
            continue
        target = step.stores[0].target
        if len(needed[target.data]) == 1 and (dims := next(iter(needed[target.data]))):
            row, column = (target.args[dim] for dim in dims)
            if row.op == column.op == "var":
                step.triangle = row.data, column.data
        for access in step.accesses():
            if access is not target:
                is_alias = access.data.base is not None
                needed[access.data.base or access.data].add(
                    None if is_alias else _read(step, access)
                )


def _read(loop: Loop, access: Expr) -> tuple[int, int] | None:
    """Return the dimensions of a buffer on whose upper triangle a load stays, if any."""
    own = {index.data: dim for dim, index in enumerate(access.args) if index.op == "var"}
    if loop.triangle and all(dim in own for dim in loop.triangle):
        return own[loop.triangle[0]], own[loop.triangle[1]]
    return None
