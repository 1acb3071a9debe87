"""Linear operators as plain matrices, by the few operations that their structure needs.

`LinearOperator.to_dense` multiplies most structured operators by an identity, through sparse or
FFT operations. Operators without a rule here still go that way.
"""

from functools import reduce, singledispatch

import torch
from linear_operator import operators
from torch import Tensor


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
    index = torch.arange(operator.shape[-1])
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
    columns = torch.arange(size)
    pairs = zip(indices.split(1, -1), values.split(1, -1), strict=True)
    return reduce(torch.add, ((index == columns) * value for index, value in pairs))


def _blocks(operator: operators.BlockLinearOperator) -> Tensor:
    """Entry `[..., block, row, other block, column]` is zero unless the blocks are the same."""
    blocks = dense(operator.base_linear_op)
    same = torch.eye(blocks.shape[-3], dtype=blocks.dtype)
    return blocks[..., :, :, None, :] * same[:, None, :, None]
