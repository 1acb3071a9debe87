"""The ATen operations that the compiler knows. To add one, add a line here.

A rule takes the operation's arguments, with nodes for tensors, and returns its result as a node.
`None` stands for a result that only autograd reads. An operation that has no rule is decomposed by
torch if it can be. No rule gives a gradient.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node, Operand, pointwise, total, where
from gpnuts.compiler.primitives import matrices, sequences
from gpnuts.compiler.primitives.cholesky import cholesky, needed_jitter
from gpnuts.compiler.primitives.distance import expanded_square, squared_distance
from gpnuts.compiler.primitives.gaussian import gaussian
from gpnuts.compiler.primitives.gram import gram
from gpnuts.compiler.scalars import SCALAR_FUNCTIONS, SOFTPLUS

SHAPE_ONLY = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_empty_strided"),
    *("new_zeros", "new_ones", "new_full", "is_same_size"),
}
"""Operations that do not read the values of their arguments."""

RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}

MOVES = {
    **dict.fromkeys(("index", "_unsafe_index", "index_select", "gather", "take"), (0,)),
    **dict.fromkeys(("repeat", "roll", "flip", "masked_select", "embedding"), (0,)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("index_put", "_index_put_impl", "masked_scatter", "constant_pad_nd"), (0, 2)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
}
"""Operations that only move elements, with the places of the arguments that they move."""

LOOKUPS = {"index", "_unsafe_index", "index_select", "gather", "take", "embedding"}
"""The moves whose indices may change from call to call."""

exp, log, log1p, sqrt, absolute, floor, equal, unequal = (
    partial(pointwise, name) for name in ("exp", "log", "log1p", "sqrt", "abs", "floor", "eq", "ne")
)


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _divide(x: Node, y: Operand, rounding_mode: str | None = None) -> Node:
    quotient = pointwise("div", x, y)
    return pointwise(rounding_mode, quotient) if rounding_mode else quotient


def _power(x: Any, exponent: Operand) -> Node:
    if isinstance(exponent, Node) or not (abs(exponent) == 0.5 or exponent in range(-4, 9)):
        return pointwise("pow", x, exponent)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent <= 1:
        return {0: _fill(x, 1), 0.5: sqrt(x), 1: x}[exponent]
    half = _power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _fill(x: Node, value: Operand, *_: Any) -> Node:
    return g.expand(value if isinstance(value, Node) else x.graph.constant(value), x.shape)


def _clamp(x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = _scaled(x, beta)
    return where(scaled > threshold, x, _scaled(pointwise(SOFTPLUS, scaled), 1 / beta))


def _log_sigmoid(x: Node) -> Node:
    return -pointwise(SOFTPLUS, -x)


def _times_log(logarithm: Callable[[Any], Node], x: Operand, y: Operand) -> Node:
    if not isinstance(y, Node):
        assert isinstance(x, Node)
        y = x.graph.constant(y)
    # Only 0 · log 0 is replaced, so that the gradient in x stays right at x = 0.
    is_zero = equal(x, y.graph.constant(0))
    return x * logarithm(where(is_zero * equal(absolute(logarithm(y)), math.inf), 1, y))


def _except_at_zero(function: Callable[[Node], Node], value: float, x: Node) -> Node:
    """Return `function(x)`, but `value` with gradient 0 at 0, as on a kernel's diagonal."""
    return where(equal(x, 0), value, function(where(equal(x, 0), 1, x)))


def _root(x: Node, order: float = 2) -> Node:
    return _except_at_zero(lambda x: _power(x, 1 / order), 0, x)


def _norm(x: Node, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Node:
    if order == 2:
        return _root(total(x * x, dim, keepdim))
    if math.isinf(order):
        return _extreme(math.copysign(1, order), absolute(x), dim, keepdim)
    if order == 0:
        return total(unequal(x, 0), dim, keepdim)
    return _root(total(_power(absolute(x), order), dim, keepdim), order)


def _distance(left: Node, right: Node, order: float = 2, *_: Any) -> Node:
    if order == 2:
        return _root(squared_distance(left, right))
    return _norm(g.unsqueeze(left, -2) - g.unsqueeze(right, -3), order, -1)


def _mean(x: Node, dim: Any = None, keepdim: bool = False, **_: Any) -> Node:
    summed = total(x, dim, keepdim)
    return summed if summed.size == x.size else summed * (summed.size / x.size)


def _variance(x: Node, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Node:
    deviation = x - _mean(x, dim, True)
    squares = total(deviation * deviation, dim, keepdim)
    return squares / (x.size / squares.size - (1 if correction is None else correction))


def _nonzero(x: Node) -> Node:
    # The gradient of a product divides it by each factor, so no factor may be exactly zero.
    return x + equal(x, 0) * 1e-150


def _extreme(sign: float, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    return _scaled(g.reduce("amax", _scaled(x, sign), dim, keepdim), sign)


def _extreme_with_index(sign: float, x: Node, dim: int | None = None, keep: bool = False) -> Any:
    if dim is None:
        return _extreme(sign, x)
    reaches = equal(x, _extreme(sign, x, dim, True))
    index = -g.reduce("maximum", where(reaches, -g.iota(x, dim), -math.inf), dim, keep)
    return _extreme(sign, x, dim, keep), index


def _index_of_extreme(sign: float, x: Node, dim: int | None = None, keep: bool = False) -> Node:
    return _extreme_with_index(sign, g.flatten(x) if dim is None else x, dim or 0, keep)[1]


def _log_sum_exp(x: Node, dim: Any, keepdim: bool = False) -> Node:
    top = g.reduce("maximum", x, dim, True)
    top = where(equal(absolute(top), math.inf), 0, top)
    summed = total(exp(x - top), dim, keepdim)
    return log(summed) + g.reshape(top, summed.shape)


def _cumulative_sum(x: Node, dim: int, **_: Any) -> Node:
    return g.transpose(sequences.running_sum(g.transpose(x, dim, -1)), dim, -1)


def _cumulative_product(x: Node, dim: int, **_: Any) -> Node:
    logarithm = _cumulative_sum(log(absolute(_nonzero(x))), dim)
    halved = _cumulative_sum(x < 0, dim) / 2
    return where(equal(floor(halved), halved), 1, -1) * exp(logarithm)


def _sort(x: Node, dim: int = -1, descending: bool = False, **_: Any) -> tuple[Node, Node]:
    last = g.transpose(x, dim, -1)
    order = sequences.sorting_order(-last if descending else last)
    return g.transpose(g.take_along(last, -1, order), dim, -1), g.transpose(order, dim, -1)


def _slice(x: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Node:
    chosen = range(x.shape[dim])[start:end:step]
    return g.narrow(x, dim, chosen.start, len(chosen), step)


def _select(x: Node, dim: int, index: int) -> Node:
    shape = list(x.shape)
    return g.reshape(g.narrow(x, dim, index % shape.pop(dim), 1), shape)


def _split(x: Node, sizes: int | Sequence[int], dim: int = 0) -> list[Node]:
    if isinstance(sizes, int):
        return [_slice(x, dim, start, start + sizes) for start in range(0, x.shape[dim], sizes)]
    return [g.narrow(x, dim, sum(sizes[:k]), size) for k, size in enumerate(sizes)]


def _diagonal_matrix(x: Node, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Node:
    rank = len(x.shape) + 1
    if offset or {dim1 % rank, dim2 % rank} != {rank - 2, rank - 1}:
        return NotImplemented
    rows = g.expand(g.unsqueeze(x, -1), (*x.shape, x.shape[-1]))
    return where(g.on_diagonal(rows), rows, 0)


def _add_product(bias: Node, left: Node, right: Node, beta: float = 1, alpha: float = 1) -> Node:
    product = _scaled(_product_of(left, right), alpha)
    return product + _scaled(bias, beta) if beta else product


def _product_of(left: Node, right: Node) -> Node:
    if len(right.shape) == 1:
        return total(left * right, -1)
    return expanded_square(*g.same_batch(left, right)) or matrices.matmul(left, right)


def _cholesky(matrix: Node, upper: bool = False, **_: Any) -> tuple[Node, Node]:
    factor, status = cholesky(g.transpose(matrix) if upper else matrix)
    return g.transpose(factor) if upper else factor, status


def _inverse(matrix: Node, **_: Any) -> tuple[Node, Node]:
    inverse, sign, _log_magnitude = matrices.inverse_and_determinant(matrix)
    return inverse, equal(sign, 0)


def _solve_triangular(
    matrix: Node, right: Node, upper: bool, left: bool = True, unitriangular: bool = False
) -> Node:
    if left:
        return matrices.solve_triangular(matrix, right, upper, unitriangular)
    flipped = matrices.solve_triangular(
        g.transpose(matrix), g.transpose(right), not upper, unitriangular
    )
    return g.transpose(flipped)


def _cholesky_solve(right: Node, factor: Node, upper: bool = False) -> Node:
    lower = g.transpose(factor) if upper else factor
    return matrices.solve_triangular(
        g.transpose(lower), matrices.solve_triangular(lower, right, False), True
    )


def _solve(matrix: Node, right: Node, left: bool = True, **_: Any) -> tuple[Node | None, ...]:
    inverse, status = _inverse(matrix)
    if right.shape == matrix.shape[:-1] or len(right.shape) == 1:
        return total(inverse * g.unsqueeze(right, -2), -1), None, None, status
    return matrices.matmul(*((inverse, right) if left else (right, inverse))), None, None, status


def _determinant(matrix: Node) -> tuple[Node, None, None]:
    _, sign, log_magnitude = matrices.inverse_and_determinant(matrix)
    return sign * exp(log_magnitude), None, None


def _same(x: Node, *_: Any, **__: Any) -> Node:
    return x


RULES: dict[str, Callable[..., Any]] = {
    # Elementwise
    **{name: partial(pointwise, name) for name in SCALAR_FUNCTIONS},
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh", "_to_copy"), _same),
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "div": _divide,
    "pow": _power,
    "round": lambda x, decimals=0: NotImplemented if decimals else pointwise("round", x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "remainder": lambda x, y: x - y * floor(x / y),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "sinc": lambda x: _except_at_zero(lambda y: pointwise("sin", y) / y, 1, math.pi * x),
    "hypot": lambda x, y: _root(x * x + y * y),
    "sgn": partial(pointwise, "sign"),
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "isnan": lambda x: unequal(x, x),
    "isinf": lambda x: equal(absolute(x), math.inf),
    "logical_not": lambda x: equal(x, 0),
    "logical_and": lambda x, y: unequal(x, 0) * unequal(y, 0),
    "logical_or": lambda x, y: unequal(x, 0) + unequal(y, 0),
    "logical_xor": lambda x, y: unequal(unequal(x, 0), unequal(y, 0)),
    "minimum": lambda x, y: -pointwise("maximum", -x, -y),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: where(x <= 0, 0, x),
    "softplus": _softplus,
    "log_sigmoid": _log_sigmoid,
    "log_sigmoid_forward": lambda x: (_log_sigmoid(x), None),
    "logaddexp": lambda x, y: (
        pointwise("maximum", x, y)
        + where(equal(x, y), math.log(2), log1p(exp(-absolute(where(equal(x, y), 0, x - y)))))
    ),
    "xlogy": partial(_times_log, log),
    "special_xlog1py": partial(_times_log, log1p),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "fill": _fill,
    "copy": _fill,
    "zero": lambda x: _fill(x, 0),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "softplus_backward": lambda grad, x, beta, threshold: where(
        x * beta > threshold, grad, grad * pointwise("sigmoid", x * beta)
    ),
    # Reductions
    "sum": lambda x, dim=None, keepdim=False, dtype=None: total(x, dim, keepdim),
    "mean": _mean,
    "var": _variance,
    "std": lambda *args, **options: _root(_variance(*args, **options)),
    "prod": lambda x, dim=None, keepdim=False, **_: g.reduce("mul", _nonzero(x), dim, keepdim),
    "amax": partial(_extreme, 1),
    "amin": partial(_extreme, -1),
    "max": partial(_extreme_with_index, 1),
    "min": partial(_extreme_with_index, -1),
    "argmax": partial(_index_of_extreme, 1),
    "argmin": partial(_index_of_extreme, -1),
    "any": lambda x, dim=None, keepdim=False: total(unequal(x, 0), dim, keepdim) > 0,
    "all": lambda x, dim=None, keepdim=False: equal(total(equal(x, 0), dim, keepdim), 0),
    "logsumexp": _log_sum_exp,
    "_log_softmax": lambda x, dim, _: x - _log_sum_exp(x, dim, True),
    "_softmax": lambda x, dim, _: exp(x - _log_sum_exp(x, dim, True)),
    "linalg_vector_norm": _norm,
    "cumsum": _cumulative_sum,
    "cumprod": _cumulative_product,
    "sort": _sort,
    "topk": lambda x, k, dim=-1, largest=True, *_: [
        g.narrow(part, dim, 0, k) for part in _sort(x, dim, largest)
    ],
    # Layout
    "permute": g.permute,
    "transpose": g.transpose,
    "t": lambda x: g.transpose(x, 0, -1),
    "slice": _slice,
    "select": _select,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda x, dim=0: [_select(x, dim, k) for k in range(x.shape[dim])],
    "cat": g.cat,
    "stack": lambda parts, dim=0: g.cat([g.unsqueeze(part, dim) for part in parts], dim),
    "diagonal": g.diagonal,
    "diag_embed": _diagonal_matrix,
    "tril": lambda x, k=0: where(g.iota(x, -1) <= g.iota(x, -2) + k, x, 0),
    "triu": lambda x, k=0: where(g.iota(x, -1) >= g.iota(x, -2) + k, x, 0),
    # Linear algebra
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product_of),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    **dict.fromkeys(("_cdist_forward", "_euclidean_dist"), _distance),
    "trace": lambda x: total(g.diagonal(x)),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda x, upper=False: _cholesky_solve(g.on_diagonal(x), x, upper),
    "linalg_inv_ex": _inverse,
    "_linalg_solve_ex": _solve,
    "_linalg_slogdet": lambda x: (*matrices.inverse_and_determinant(x)[1:], None, None),
    "_linalg_det": _determinant,
    "gaussian": lambda covariance, residual: (gaussian(covariance, residual), None),
    "gram": gram,
    "needed_jitter": needed_jitter,
    "squared_distance": squared_distance,
}

BOOLEAN_RULES = {
    f"bitwise_{name}": RULES[f"logical_{name}"] for name in ("not", "and", "or", "xor")
}
"""Rules that hold only where the result is boolean."""
