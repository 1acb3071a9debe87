"""Elementary functions on whole vectors, to a few ulp; LLVM would call libm lane by lane."""

import math
from collections.abc import Callable, Sequence

from gpnuts.compiler.native.llvm import BOOLEAN, DOUBLE, INTEGER, Function, Value, Variable

_ROUNDER = 1.5 * 2.0**52  # Adding it rounds to an integer, which is left in the low bits.
_LOG_2 = (math.log(2), 2.3190468138462996e-17)  # Two doubles whose sum has twice the precision.
_PI = (math.pi, 1.2246467991473532e-16)
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD


def _polynomial(x: Value, coefficients: Sequence[float | Value]) -> Value:
    """Sum the powers in pairs (Estrin's scheme), for a short chain of dependent steps."""
    terms = x.function.align(x, *coefficients)[1:]
    while len(terms) > 1:
        pairs = [terms[k : k + 2] for k in range(0, len(terms), 2)]
        terms = [pair[0] + pair[1] * x if len(pair) == 2 else pair[0] for pair in pairs]
        x = x * x
    return terms[0]


def _minus_multiple(f: Function, x: Value, count: Value, unit: tuple[float, float]) -> Value:
    return f.intrinsic("fma", count, -unit[1], f.intrinsic("fma", count, -unit[0], x))


def exp(f: Function, x: Value) -> Value:
    shifted = x * (1 / _LOG_2[0]) + _ROUNDER
    rest = _minus_multiple(f, x, shifted - _ROUNDER, _LOG_2)
    # Twice the series, by half the power of two, so that the largest results do not overflow.
    series = 2.0 + rest * _polynomial(rest, [2 / math.factorial(k) for k in range(1, 13)])
    power = ((shifted.cast("bitcast", INTEGER) + 1022) << 52).cast("bitcast", DOUBLE)
    return (x < -708.0).select(0.0, (x > 709.782712893384).select(math.inf, series * power))


def log(f: Function, x: Value) -> Value:
    bits = x.cast("bitcast", INTEGER)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = (bits - (exponent << 52)).cast("bitcast", DOUBLE)  # In [√½, √2).
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = 2.0 * ratio + ratio * square * _polynomial(square, [2 / k for k in range(3, 23, 2)])
    regular = exponent.cast("trunc", "i32").cast("sitofp", DOUBLE) * _LOG_2[0] + series
    positive = (x < math.inf).select(regular, x)
    return (x > 0.0).select(positive, x.equals(0.0).select(-math.inf, math.nan))


def log1p(f: Function, x: Value) -> Value:
    # The second term puts back what rounding 1 + x has lost.
    rounded = x + 1.0
    is_regular = (rounded > 0.0) & (rounded < math.inf)
    return log(f, rounded) + is_regular.select((x - (rounded - 1.0)) / rounded, 0.0)


def _wave(f: Function, x: Value, phase: float) -> Value:
    """Return sin(x + phase·π)."""
    shifted = (x * (1 / math.pi) + phase) + _ROUNDER
    rest = _minus_multiple(f, x, shifted - _ROUNDER - phase, _PI)
    coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11)]
    square = rest * rest
    sine = rest + rest * square * _polynomial(square, coefficients)
    return (shifted.cast("bitcast", INTEGER) & 1).equals(0).select(sine, -sine)


def sin(f: Function, x: Value) -> Value:
    return _wave(f, x, 0.0)


def cos(f: Function, x: Value) -> Value:
    return _wave(f, x, 0.5)


def sigmoid(f: Function, x: Value) -> Value:
    return _unless_saturated(f, x, (x > 0.0).select(1.0, 0.0), lambda: 1.0 / (exp(f, -x) + 1.0))


def log1pexp(f: Function, x: Value) -> Value:
    ramp = (x < 0.0).select(0.0, x)
    return _unless_saturated(f, x, ramp, lambda: ramp + log1p(f, exp(f, -f.intrinsic("fabs", x))))


def _unless_saturated(f: Function, x: Value, limit: Value, exact: Callable[[], Value]) -> Value:
    """A smoothed step with a small temperature is at its limit for whole vectors of samples."""
    result, is_far = Variable(limit), f.intrinsic("fabs", x) > 708.0
    lanes = is_far.select(f.constant(0, BOOLEAN), 1)
    with f.when(f.emit(f"bitcast {lanes} to i{x.width}", f"i{x.width}").differs(0)):
        result.set(exact())
    return result.get()


def pow(f: Function, base: Value, exponent: Value) -> Value:
    magnitude = exp(f, exponent * log(f, f.intrinsic("fabs", base)))
    is_whole = f.intrinsic("floor", exponent).equals(exponent)
    is_even = f.intrinsic("floor", exponent * 0.5).equals(exponent * 0.5)
    fractional = base.equals(-math.inf).select(magnitude, math.nan)
    negative = is_even.select(magnitude, is_whole.select(-magnitude, fractional))
    is_one = exponent.equals(0.0) | base.equals(1.0)
    return is_one.select(1.0, (base < 0.0).select(negative, magnitude))
