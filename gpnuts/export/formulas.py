"""Scalar functions that ONNX lacks, or ONNX Runtime in float64, written with those that it has."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from gpnuts.compiler.graph import Node, Operand, pointwise, where
from gpnuts.compiler.scalars import SOFTPLUS, STOP_GRADIENT

exp, log, sqrt, sin, floor, sign, absolute, equal = (
    partial(pointwise, name) for name in ("exp", "log", "sqrt", "sin", "floor", "sign", "abs", "eq")
)

_HUGE = 1e100  # Its square is finite, and 1 is lost beside it.


def in_basic_functions(node: Node) -> Node:
    """Return a node as its formula, if it has one here."""
    if node.op == "pointwise" and node.static in _FORMULAS:
        return _FORMULAS[node.static](*node.inputs)
    return node


def _at_most(x: Node, high: float) -> Node:
    return where(x > high, high, x)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


def _log1p(x: Node) -> Node:
    # The quotient makes up for the rounding of 1 + x.
    rounded = 1 + x
    correction = where(x > 1, 1, x / (rounded - 1))
    return where(equal(rounded, 1), x, log(rounded) * correction)


def _expm1(x: Node) -> Node:
    rounded = exp(x)
    correction = where(absolute(x) > 1, 1, x / log(rounded))
    return where(equal(rounded, 1), x, (rounded - 1) * correction)


def _cos(x: Node) -> Node:
    half = sin(x / 2)
    return 1 - 2 * half * half


def _atan(x: Node) -> Node:
    tangent = _at_most(absolute(x), _HUGE)
    for _ in range(4):  # Halve the angle until the series is short.
        tangent = tangent / (1 + sqrt(1 + tangent * tangent))
    series = _polynomial(tangent * tangent, [(-1) ** k / (2 * k + 1) for k in range(8)])
    return sign(x) * 16 * tangent * series


def _atan2(y: Node, x: Node) -> Node:
    angle = _atan(where(equal(y, 0), 0, y / absolute(x)))
    # The reciprocal shows the sign of a zero.
    return where(x + 1 / x < 0, where(y + 1 / y < 0, -math.pi, math.pi) - angle, angle)


def _asinh(x: Node) -> Node:
    size = absolute(x)
    return sign(x) * _log1p(size + size / (1 / size + sqrt(1 + 1 / (size * size))))


def _erf_near_zero(x: Node) -> Node:
    terms = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13)]
    return 2 / math.sqrt(math.pi) * x * _polynomial(x * x, terms)


def _erfc_above_half(x: Node) -> Node:
    """The trapezoid rule for erfc's integral over the real line, and the residue of its pole."""
    step, square = 0.5, x * x
    nodes = [(k * step) ** 2 for k in range(1, 14)]
    total: Operand = sum((math.exp(-t) / (square + t) for t in nodes), 0.5 / square)
    pole = where(x < math.pi / step, 2 / (exp(2 * math.pi / step * x) - 1), 0)
    return 2 * step / math.pi * x * exp(-square) * total - pole


def _erf(x: Node) -> Node:
    tail = _erfc_above_half(_at_most(absolute(x), _HUGE))
    return where(absolute(x) < 0.5, _erf_near_zero(x), sign(x) * (1 - tail))


def _erfc(x: Node) -> Node:
    tail = _erfc_above_half(_at_most(absolute(x), _HUGE))
    return where(absolute(x) < 0.5, 1 - _erf_near_zero(x), where(x < 0, 2 - tail, tail))


def _trunc(x: Node) -> Node:
    return sign(x) * floor(absolute(x))


_FORMULAS: dict[str, Callable[..., Node]] = {
    STOP_GRADIENT: lambda x: x,
    SOFTPLUS: lambda x: where(x < 0, 0, x) + _log1p(exp(-absolute(x))),
    "ne": lambda x, y: equal(equal(x, y), 0),
    "trunc": _trunc,
    "ceil": lambda x: -floor(-x),
    "fmod": lambda x, y: x - y * _trunc(x / y),
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "log1p": _log1p,
    "expm1": _expm1,
    "cos": _cos,
    "tan": lambda x: sin(x) / _cos(x),
    "atan": _atan,
    "atan2": _atan2,
    "asin": lambda x: _atan(x / sqrt((1 - x) * (1 + x))),
    "acos": lambda x: 2 * _atan(sqrt((1 - x) / (1 + x))),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "asinh": _asinh,
    "acosh": lambda x: _log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)),
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "erf": _erf,
    "erfc": _erfc,
}
