"""Which guards of a recording depend on the input, and which only check that it is valid.

A file cannot raise an error, so it gives NaN where such a check fails. Any other guard is a branch
of which the recording holds one side.
"""

import ast
import linecache
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node, Operand
from gpnuts.export.folding import evaluate

_MOVES = ("view", "reshape", "cat")
_INDEXED = ("take", "gather", "scatter")


class Guard(NamedTuple):
    """A scalar that is not 0 where the Python at `line` would read another value."""

    failures: Node
    line: str


def guards_on_the_input(status: Node, lines: Sequence[str], point: Tensor) -> list[Guard]:
    """Take a recording's status apart, and drop the guards that read no element of the input."""
    guards = []
    for line in lines:
        failures, _, status = status.inputs
        guards.append(Guard(failures, line))
    marks: dict[Node, Node] = {}
    for node in g.in_order([guard.failures for guard in guards]):
        marks[node] = _marked(node, [marks[source] for source in node.inputs])
        if node.live and node.static == "eq":
            marks[node] *= _is_open(node, marks)
    reached = evaluate([marks[guard.failures] for guard in guards], point)
    return [guard for guard, mark in zip(guards, reached, strict=True) if mark]


def is_check(guard: Guard) -> bool:
    """Return whether the model raises an error where the guard fails."""
    read = _unmoved(_summed(guard.failures).inputs[0])
    if read.static == "mul":  # The recorder's `(0 <= index) * (index < size)` for a lookup.
        return [factor.static for factor in read.inputs] == ["le", "lt"]
    return read.static in ("lt", "le", "eq", "ne") and _leads_to_raise(guard.line)


def _marked(node: Node, marks: list[Node]) -> Node:
    """Return a node that is not 0 at the elements which depend on the input."""
    if node.op == "input" or not node.live:
        return g.expand(node.graph.constant(node.live), node.shape)
    if node.op in _MOVES:
        return g.with_inputs(node, marks)
    if node.op in _INDEXED:
        moved = g.with_inputs(node, [marks[0], node.inputs[1]])
        return moved + marks[1] if node.op == "take" else moved
    if node.op == "reduce":
        return g.total(marks[0], node.static[1], keep=True)
    if node.op == "pointwise" and node.static == "where":
        return marks[0] + g.where(node.inputs[0], *marks[1:])
    first, *others = marks if node.op == "pointwise" else map(g.total, marks)
    return g.expand(sum(others, first) > 0, node.shape)


def _is_open(equality: Node, marks: dict[Node, Node]) -> Operand:
    """Return 0 for the tests by which kernels ask whether their two arguments are the same.

    A tensor equals itself, and two that differ in the training rows differ for any test point.
    """
    left, right = equality.inputs
    if left is right:
        return 0
    is_zero = (values := g.known_values(right)) is not None and not values.any()
    if left.size == 1 and is_zero and (differs := _summed(left)).static in ("eq", "ne"):
        return g.pointwise("eq", g.total(g.where(marks[differs], 0, differs)), 0)
    return 1


def _summed(scalar: Node) -> Node:
    """Return the tensor of which a scalar is the sum."""
    scalar = _unmoved(scalar)
    return scalar.inputs[0] if scalar.op == "reduce" and scalar.static[0] == "add" else scalar


def _unmoved(node: Node) -> Node:
    while node.op in ("view", "reshape") and node.inputs[0].size == node.size:
        node = node.inputs[0]
    return node


def _leads_to_raise(line: str) -> bool:
    """Return whether a line is the condition of an `assert`, or of an `if` that raises."""
    path, _, number = line.rpartition(", line ")
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # The file has changed since it was imported.
        return False
    for statement in ast.walk(tree):
        if isinstance(statement, ast.If | ast.Assert):
            test = statement.test
            if statement.lineno <= int(number) <= (test.end_lineno or 0):
                if isinstance(statement, ast.Assert):
                    return _follows_each_part(test, towards=False)
                return isinstance(statement.body[0], ast.Raise) and _follows_each_part(test, True)
    return False


def _follows_each_part(test: ast.expr, towards: bool) -> bool:
    """Return whether any one part of a condition is enough to give it the value `towards`."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _follows_each_part(test.operand, not towards)
    if isinstance(test, ast.BoolOp):
        is_enough = isinstance(test.op, ast.Or) == towards
        return is_enough and all(_follows_each_part(part, towards) for part in test.values)
    return True
