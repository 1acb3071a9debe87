"""Runs a recording in torch again: folded, free of writes and of Python, and on any device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpnuts.compiler.primitives.gaussian import gaussian_log_density
from gpnuts.compiler.trace.structure import Recording


def replayer(recording: Recording, device: torch.device) -> Callable[[Tensor], list[Tensor]]:
    """Return a function from the position to the value, the status and each report."""
    constants = {k: torch.tensor(x, device=device) for k, x in recording.constants.items()}

    def replay(position: Tensor) -> list[Tensor]:
        values = [position]
        for place, operation in enumerate(recording.structure.operations[1:], 1):
            shape = [recording.slots[size] for size in operation.shape]
            inputs = [values[source] for source in operation.inputs]
            if operation.op == "constant":
                values.append(constants[place])
            elif operation.op == "view":
                starts = [recording.slots[start] for start in operation.offsets]
                values.append(_view(inputs[0], shape, operation.static, starts))
            else:
                values.append(_RUN[operation.op](shape, operation.static, *inputs or [position]))
        return [values[place] for place in recording.structure.outputs]

    return replay


def _view(x: Tensor, shape: list[int], axes: Any, starts: list[int]) -> Tensor:
    index = tuple(
        start if source is None else slice(start, start + step * shape[source], step)
        for (source, step, _), start in zip(axes, starts, strict=True)
    )
    sources = [source for source, _, _ in axes if source is not None]
    ordered = torch.einsum(x[index], sources, sorted(set(sources))) if sources else x[index]
    return ordered.reshape([n if d in sources else 1 for d, n in enumerate(shape)]).expand(shape)


def _pointwise(_: list[int], name: str, first: Tensor, *others: Tensor) -> Tensor:
    return getattr(torch.ops.aten, name)(first != 0 if name == "where" else first, *others).double()


def _iota(shape: list[int], dim: int, like: Tensor) -> Tensor:
    numbers = torch.arange(shape[dim], dtype=like.dtype, device=like.device)
    return numbers.reshape(-1, *[1] * (len(shape) - dim - 1)).expand(shape)


def _reduce(_: list[int], static: tuple[str, tuple[int, ...]], x: Tensor) -> Tensor:
    combine, dims = static
    if combine == "mul":
        sign = 1 - 2 * ((x < 0).sum(dims, keepdim=True) % 2)
        return sign * x.abs().log().sum(dims, keepdim=True).exp()
    return x.sum(dims, keepdim=True) if combine == "add" else x.detach().amax(dims, keepdim=True)


def _cholesky(_: list[int], __: None, matrix: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrix.tril() + matrix.tril(-1).mT)
    return factor.masked_fill((failed != 0)[..., None, None], math.nan)


def _lu(shape: list[int], _: None, matrix: Tensor) -> Tensor:
    last = torch.stack(torch.linalg.slogdet(matrix), -1).unsqueeze(-2)
    padded = torch.nn.functional.pad(last, (0, shape[-1] - 2))
    return torch.cat([torch.linalg.inv_ex(matrix).inverse, padded], -2)


def _gaussian(_: list[int], __: None, covariance: Tensor, residual: Tensor) -> Tensor:
    normaliser = 0.5 * residual.shape[-1] * math.log(2 * math.pi)
    return gaussian_log_density(covariance, residual) + normaliser


_RUN: dict[str, Callable[..., Tensor]] = {
    "pointwise": _pointwise,
    "iota": _iota,
    "reduce": _reduce,
    "cholesky": _cholesky,
    "lu": _lu,
    "gaussian": _gaussian,
    "reshape": lambda shape, _, x: x.reshape(shape),
    "cat": lambda _, dim, *parts: torch.cat(parts, dim),
    "take": lambda _, __, x, index: x[index.long()],
    "scatter": lambda shape, _, x, index: x.new_zeros(shape).index_put((index.long(),), x, True),
    "matmul": lambda _, __, left, right: left @ right,
    "solve": lambda _, upper, matrix, x: torch.linalg.solve_triangular(matrix, x, upper=upper),
    "distance": lambda _, __, x: (x.unsqueeze(-1) - x.unsqueeze(-2)).square().sum(-3),
}
