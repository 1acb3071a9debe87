"""Algebra on single nodes, for the care that torch code takes over infinities and masks."""

import math

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node

_COMPARISONS = ("lt", "le", "eq", "ne")


def simplified(node: Node) -> Node:
    """Return a node with the same values, which is cheaper or equals one that is there already."""
    if node.op != "pointwise":
        return node
    first, last = node.inputs[0], node.inputs[-1]
    match node.static:
        case "ne" if _is_boolean(first) and _is(last, 0):
            return first
        case "lt" if _is(first, 0) and _is_boolean(last):
            return last
        case "mul" if _is_boolean(first) and _applies(last, "eq") and _is_twice(last):
            # A test for infinity fails for NaN anyway.
            tested = first.inputs[0]
            if (
                first.static == "eq"
                and _applies(tested, "abs")
                and tested.inputs == last.inputs[:1]
            ):
                return first
        case "sub" if _is_twice(node) and _has_no_infinity(first):
            return g.expand(node.graph.constant(0), node.shape)
        case "neg" if _applies(first, "neg"):
            return first.inputs[0]
    return node


def _applies(node: Node, name: str) -> bool:
    return node.op == "pointwise" and node.static == name


def _is_twice(node: Node) -> bool:
    return node.inputs[0].token == node.inputs[1].token


def _has_no_infinity(node: Node) -> bool:
    """Whether it is `where(abs(x) == inf, 0, x)`, as in a careful log-sum-exp."""
    if not _applies(node, "where") or not _applies(test := node.inputs[0], "eq"):
        return False
    (size, limit), (_, fill, x) = test.inputs, node.inputs
    is_of_x = _applies(size, "abs") and size.inputs[0].token == x.token
    return is_of_x and _is(limit, math.inf) and _is(fill, 0)


def _is_boolean(node: Node) -> bool:
    if _applies(node, "mul"):
        return all(map(_is_boolean, node.inputs))
    return node.op == "pointwise" and node.static in _COMPARISONS


def _is(node: Node, number: float) -> bool:
    source = node.inputs[0] if node.op == "view" else node
    return source.op == "constant" and not source.shape and source.value == number
