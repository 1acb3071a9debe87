"""Linear operators as plain matrices, by the few operations that their structure needs.

`LinearOperator.to_dense` multiplies most structured operators by an identity, through sparse or
FFT operations. Operators without a rule here still go that way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce, singledispatch
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator import operators
from torch import Tensor, nn

from gpnuts.runtime.gpytorch_internals import is_interleaved

ROOTS = (operators.RootLinearOperator, operators.LowRankRootLinearOperator)
"""Not their subclasses: a Cholesky factor is a root too, but no function of each point alone."""

_KEEPS_STRUCTURE = ContextVar("keeps structure", default=False)


def make_kernels_dense(model: nn.Module) -> None:
    """Densify kernel by kernel: sums and products of lazy results take root decompositions."""
    for module in model.modules():
        if isinstance(module, Kernel):
            module.forward = partial(_dense_forward, module.forward)


def _dense_forward(forward: Callable, *inputs: Any, **options: Any) -> Any:
    result = forward(*inputs, **options)
    if not isinstance(result, operators.LinearOperator):
        return result
    if _KEEPS_STRUCTURE.get() and all(type(x) in ROOTS or is_diagonal(x) for x in terms_of(result)):
        return operators.SumLinearOperator(result)  # Adding to a sum decomposes nothing.
    return operators.DenseLinearOperator(dense(result))


@contextmanager
def keeping_structure(is_wanted: bool = True) -> Iterator[None]:
    """Let the kernels of `make_kernels_dense` keep roots and diagonals, on this thread."""
    token = _KEEPS_STRUCTURE.set(is_wanted)
    try:
        yield
    finally:
        _KEEPS_STRUCTURE.reset(token)


def terms_of(operator: operators.LinearOperator) -> list[Any]:
    """Return the operators that one is the sum of."""
    if isinstance(operator, operators.SumLinearOperator):
        return [term for part in operator.linear_ops for term in terms_of(part)]
    return [operator]


def is_diagonal(operator: operators.LinearOperator) -> bool:
    """Return whether an operator is diagonal by its class."""
    return isinstance(operator, operators.DiagLinearOperator)


def dense_moments(normal: MultivariateNormal) -> list[Tensor]:
    """Return the mean as a vector and the covariance as a matrix, with a point's tasks adjacent."""
    covariance = dense(normal.lazy_covariance_matrix)
    if not is_interleaved(normal):
        n, tasks = normal.event_shape
        by_task = covariance.unflatten(-1, (tasks, n)).mT.flatten(-2)
        covariance = by_task.unflatten(-2, (tasks, n)).transpose(-3, -2).flatten(-3, -2)
    return [normal.mean.flatten(-len(normal.event_shape)), covariance]


def with_given_noise(latent: Tensor, noisy: Tensor, given: Tensor) -> Tensor:
    """Return a noisy covariance with the `given` variances `[..., n]` where they are not NaN."""
    return (latent + given.nan_to_num().diag_embed()).where((~given.isnan()).diag_embed(), noisy)


@singledispatch
def dense(operator: operators.LinearOperator) -> Tensor:
    """Return the matrix `[..., n, m]` that an operator stands for."""
    return operator.to_dense()


@dense.register
def _(operator: operators.SumLinearOperator) -> Tensor:
    return reduce(torch.add, map(dense, operator.linear_ops))


@dense.register
def _(operator: operators.ConstantMulLinearOperator) -> Tensor:
    return dense(operator.base_linear_op) * operator.expanded_constant


@dense.register(operators.KroneckerProductLinearOperator)
@dense.register(operators.KroneckerProductDiagLinearOperator)
def _(operator: operators.KroneckerProductLinearOperator) -> Tensor:
    return reduce(_kronecker, map(dense, operator.linear_ops))


@dense.register
def _(operator: operators.InterpolatedLinearOperator) -> Tensor:
    base = dense(operator.base_linear_op)
    left = _weights(operator.left_interp_indices, operator.left_interp_values, base.shape[-2])
    right = _weights(operator.right_interp_indices, operator.right_interp_values, base.shape[-1])
    return left @ base @ right.mT


@dense.register
def _(operator: operators.ToeplitzLinearOperator) -> Tensor:
    index = torch.arange(operator.shape[-1], device=operator.device)
    return operator.column[..., (index[:, None] - index).abs()]


@dense.register
def _(operator: operators.BatchRepeatLinearOperator) -> Tensor:
    return dense(operator.base_linear_op).repeat(*operator.batch_repeat, 1, 1)


@dense.register
def _(operator: operators.MaskedLinearOperator) -> Tensor:
    rows, columns = operator.row_mask.nonzero()[:, 0], operator.col_mask.nonzero()[:, 0]
    return dense(operator.base).index_select(-2, rows).index_select(-1, columns)


@dense.register
def _(operator: operators.BlockDiagLinearOperator) -> Tensor:
    return _blocks(operator).flatten(-2).flatten(-3, -2)


@dense.register
def _(operator: operators.BlockInterleavedLinearOperator) -> Tensor:
    return _blocks(operator).mT.transpose(-4, -3).flatten(-2).flatten(-3, -2)


def _kronecker(left: Tensor, right: Tensor) -> Tensor:
    product = left[..., :, None, :, None] * right[..., None, :, None, :]
    return product.flatten(-2).flatten(-3, -2)


def _weights(indices: Tensor, values: Tensor, size: int) -> Tensor:
    """The matrix `[..., n, size]` with `values` `[..., n, k]` in the columns `indices`."""
    columns = torch.arange(size, device=indices.device)
    pairs = zip(indices.split(1, -1), values.split(1, -1), strict=True)
    return reduce(torch.add, ((index == columns) * value for index, value in pairs))


def _blocks(operator: operators.BlockLinearOperator) -> Tensor:
    """Entry `[..., block, row, other block, column]` is zero unless the blocks are the same."""
    blocks = dense(operator.base_linear_op)
    same = torch.eye(blocks.shape[-3], dtype=blocks.dtype, device=blocks.device)
    return blocks[..., :, :, None, :] * same[:, None, :, None]
