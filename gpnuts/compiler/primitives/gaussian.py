"""The Gaussian log density as one torch operation with a closed-form gradient."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor


def log_density_and_factor(covariance: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log density `[...]` and the lower Cholesky factor `[..., n, n]`."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    whitened = torch.linalg.solve_triangular(factor, residual.unsqueeze(-1), upper=False)
    log_density = (
        -0.5 * whitened.square().sum((-2, -1))
        - factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        - 0.5 * residual.shape[-1] * math.log(2 * math.pi)
    )
    return log_density.masked_fill(failed != 0, -math.inf), factor


# An operation of its own, so that a recording sees one node and not the factorisation inside.
_LIBRARY = torch.library.Library("gpnuts", "DEF")
_LIBRARY.define("gaussian(Tensor covariance, Tensor residual) -> (Tensor, Tensor)")
_LIBRARY.impl("gaussian", log_density_and_factor, "CompositeExplicitAutograd")


class _GaussianLogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, covariance: Tensor, residual: Tensor) -> Tensor:
        log_density, factor = torch.ops.gpnuts.gaussian(covariance, residual)
        ctx.save_for_backward(factor, residual)
        return log_density

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        factor, residual = ctx.saved_tensors
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        # Unlike `cholesky_inverse`, this neither raises on a failed factor nor waits for a GPU.
        root = torch.linalg.solve_triangular(factor, identity, upper=False)
        alpha = root.mT @ (root @ residual.unsqueeze(-1))
        by_covariance = 0.5 * (alpha * alpha.mT - root.mT @ root)
        return grad[..., None, None] * by_covariance, -grad[..., None] * alpha.squeeze(-1)


def gaussian_log_density(covariance: Tensor, residual: Tensor) -> Tensor:
    """Return log N(residual | 0, covariance), or -inf where the factorisation fails.

    No jitter is added: it would make the density discontinuous.

    Args:
        covariance: Symmetric, `[..., n, n]`.
        residual: `[..., n]`. Batch dimensions broadcast.

    Returns:
        The log density, `[...]`.
    """
    n = residual.shape[-1]
    if covariance.shape[:-2] != residual.shape[:-1]:
        batch = np.broadcast_shapes(covariance.shape[:-2], residual.shape[:-1])
        covariance, residual = covariance.expand(*batch, n, n), residual.expand(*batch, n)
    dtype = torch.promote_types(covariance.dtype, residual.dtype)
    return _GaussianLogDensity.apply(covariance.to(dtype), residual.to(dtype))
