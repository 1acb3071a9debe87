"""The scalar functions that a graph's pointwise nodes apply, by where their code comes from."""

from typing import Any

INSTRUCTIONS = (
    *("add", "sub", "mul", "div", "neg", "abs", "sqrt", "floor", "ceil", "trunc", "round"),
    *("lt", "le", "eq", "ne", "where", "maximum", "sign"),
)
"""Scalar functions that the processor has, by their names in torch."""

VECTORISED = ("exp", "log", "log1p", "sin", "cos", "pow", "sigmoid")
"""Scalar functions that `vector_math` has."""

C_MATH = (
    *("expm1", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "erf", "erfc", "lgamma", "fmod"),
)
"""Scalar functions with the same name in torch and in C's math library."""

SPECIAL = {
    "digamma": "__pyx_fuse_1psi",
    "erfinv": "__pyx_fuse_0erfinv",
    "i0": "i0",
    "special_i0e": "i0e",
    "special_i1": "i1",
    "special_i1e": "i1e",
    "special_erfcx": "__pyx_fuse_1erfcx",
    "special_log_ndtr": "__pyx_fuse_1log_ndtr",
    "special_ndtri": "ndtri",
    "gamma_quantile": "gammaincinv",  # Our own operation, without a gradient.
}
"""Scalar functions by their names in ATen and in `scipy.special.cython_special`."""

SCALAR_FUNCTIONS = (*INSTRUCTIONS, *VECTORISED, *C_MATH, *SPECIAL)

STOP_GRADIENT = "stop_gradient"
"""One more: the identity, with gradient 0."""

SOFTPLUS = "log1pexp"
"""And another, which `vector_math` has: log(1 + exp(x))."""

Formula = Any
"""A number; `("argument", k)`, where 0 is the result's gradient; or `(function, *formulas)`."""

Gradients = dict[str, list[Formula | None]]
"""For each scalar function, the gradient of each argument; `None` where the compiler lacks it."""
