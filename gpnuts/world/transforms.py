"""Bijections for the supports that `torch.distributions.biject_to` lacks or gets wrong."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Transform, constraints


class PositiveDefinite(Transform):
    """`[..., n (n + 1) / 2]` to `L Lᵀ`: first the logs of L's diagonal, then its lower rows."""

    domain = constraints.real_vector
    codomain = constraints.positive_definite
    bijective = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def _call(self, x: Tensor) -> Tensor:
        row = torch.arange(self.size, device=x.device)[:, None]
        below = row > row.T
        index = (self.size + row * (row - 1) // 2 + row.T) * below
        factor = x[..., index] * below + torch.diag_embed(x[..., : self.size].exp())
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(y)
        rows, columns = torch.tril_indices(self.size, self.size, offset=-1)
        return torch.cat([factor.diagonal(dim1=-2, dim2=-1).log(), factor[..., rows, columns]], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        powers = torch.arange(self.size + 1, 1, -1, dtype=x.dtype, device=x.device)
        return (powers * x[..., : self.size]).sum(-1) + self.size * math.log(2)

    def inverse_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-2], self.size * (self.size + 1) // 2)


class PositiveBelow(Transform):
    """The real line onto `(0, 1 / inverse_limit)`, smoothly as `inverse_limit` goes to zero."""

    domain = constraints.real
    codomain = constraints.positive
    bijective = True

    def __init__(self, inverse_limit: Tensor) -> None:
        super().__init__()
        self.inverse_limit = inverse_limit

    def _call(self, x: Tensor) -> Tensor:
        return 1 / (torch.exp(-x) + self.inverse_limit)

    def _inverse(self, y: Tensor) -> Tensor:
        return -torch.log(1 / y - self.inverse_limit)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * y.log() - x


class Increasing(Transform):
    """Onto increasing vectors: the first element, then the logarithms of the gaps."""

    domain = codomain = constraints.real_vector
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., :1], x[..., 1:].exp()], -1).cumsum(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.cat([y[..., :1], y.diff().log()], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x[..., 1:].sum(-1)


class Rotation(Transform):
    """Turns angles in `[-pi, pi)` by `angle`."""

    domain = codomain = constraints.half_open_interval(-math.pi, math.pi)
    bijective = True

    def __init__(self, angle: Tensor) -> None:
        super().__init__()
        self.angle = angle

    def _call(self, x: Tensor) -> Tensor:
        return _wrap(x + self.angle)

    def _inverse(self, y: Tensor) -> Tensor:
        return _wrap(y - self.angle)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.zeros_like(x)


def _wrap(angle: Tensor) -> Tensor:
    return angle - math.tau * torch.floor(angle / math.tau + 0.5)
