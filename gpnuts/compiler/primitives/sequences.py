"""Running sums and sorting, along the last dimension."""

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node
from gpnuts.compiler.native.llvm import INTEGER, Function, Value, Variable
from gpnuts.compiler.native.program import Buffer, Element, Expr, Program, Slots, slot
from gpnuts.compiler.primitives.steps import Primitive, call_on_batch, scratch
from gpnuts.compiler.structure import Operation

_MAX_MERGES = 32  # Enough for any length that an index can have.


def running_sum(x: Node) -> Node:
    """Return the cumulative sum."""
    return x if x.shape[-1:] in ((), (1,)) else x.graph.node("running_sum", x.shape, [x])


def _lower_running_sum(
    program: Program, op: Operation, inputs: list[Element], _: list[Slots]
) -> Buffer:
    result = program.store(inputs[0], Buffer.row_major(op.shape))
    batch, n = op.shape[:-1], slot(op.shape[-1])
    program.steps.append(call := call_on_batch(_accumulate, batch, result, n, False))
    call.backward = lambda: [call_on_batch(_accumulate, batch, result.adjoint, n, True)]
    return result


def _accumulate(f: Function, row: Value, n: Value, from_the_end: Value) -> None:
    total = Variable(f.constant(0))
    with f.loop(0, n) as k:
        entry = row + from_the_end.differs(0).select(n - 1 - k, k)
        total.set(total.get() + entry.load())
        entry.store(total.get())


def sorting_order(x: Node) -> Node:
    """Return the indices of a stable, ascending sort."""
    if x.shape[-1:] in ((), (1,)):
        return g.expand(x.graph.constant(0), x.shape)
    return x.graph.node("order", x.shape, [x])


def _lower_order(program: Program, op: Operation, inputs: list[Element], _: list[Slots]) -> Buffer:
    keys = program.store(inputs[0], Buffer.row_major(op.shape))
    keys.active = False
    order = program.store(lambda index: Expr.of("to_float", index[-1]), Buffer.row_major(op.shape))
    spare = [scratch(Buffer.row_major(op.shape[-1:])) for _ in range(2)]
    program.steps.append(
        call_on_batch(_merge_sort, op.shape[:-1], keys, order, *spare, slot(op.shape[-1]))
    )
    return order


def _merge_sort(f: Function, keys: Value, order: Value, *others: Value) -> None:
    """Sort `keys` in place, and move the entries of `order` along with them."""
    merged_keys, merged_order, n = others

    def at_most_n(index: Value) -> Value:
        return (index < n).select(index, n)

    one = f.constant(1, INTEGER)
    with f.loop(0, one * _MAX_MERGES) as level, f.when((length := one << level) < n):
        with f.loop(0, n, length * 2) as start:
            middle, stop = at_most_n(start + length), at_most_n(start + length * 2)
            left, right = Variable(start), Variable(middle)
            with f.loop(start, stop) as k:
                i, j = left.get(), right.get()
                is_right = i.equals(middle) | ((j < stop) & ((keys + j).load() < (keys + i).load()))
                source = is_right.select(j, i)
                (merged_keys + k).store((keys + source).load())
                (merged_order + k).store((order + source).load())
                left.set(is_right.select(i, i + 1))
                right.set(is_right.select(j + 1, j))
        with f.loop(0, n) as k:
            (keys + k).store((merged_keys + k).load())
            (order + k).store((merged_order + k).load())


PRIMITIVES = {
    "running_sum": Primitive(lambda _, x: x.cumsum(-1), _lower_running_sum),
    "order": Primitive(lambda _, x: x.argsort(dim=-1, stable=True).double(), _lower_order),
}
