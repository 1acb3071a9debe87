"""Keeps the grid of a SKI kernel where the fit had it.

Without `grid_bounds`, `GridInterpolationKernel` spreads its grid over whatever points it is given.
One far test point would then coarsen the kernel for all the others, and for the training rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import GridInterpolationKernel
from gpytorch.utils.grid import create_grid
from torch import Tensor, nn

from gpnuts.errors import GPNutsError


def freeze_grids(model: nn.Module) -> None:
    """Fix each moving grid of a private model, which has just been evaluated on its data."""
    for kernel in model.modules():
        if isinstance(kernel, GridInterpolationKernel) and kernel.grid_is_dynamic:
            like = kernel.grid[0]
            kernel.grid_is_dynamic = False
            kernel.update_grid(
                create_grid(kernel.grid_sizes, kernel.grid_bounds, True, like.device, like.dtype)
            )
            kernel.forward = partial(_on_endless_grid, kernel, kernel.forward)


def _on_endless_grid(
    kernel: Any,
    forward: Callable,
    x1: Tensor,
    x2: Tensor,
    diag: bool = False,
    last_dim_is_batch: bool = False,
    **params: Any,
) -> Any:
    """Interpolate as the kernel does, on its grid continued with the same spacing."""
    first, second, last = (torch.stack([axis[k] for axis in kernel.grid]) for k in (0, 1, -2))
    if all(((second <= x) & (x < last)).all() for x in (x1, x2)):
        return forward(x1, x2, diag=diag, last_dim_is_batch=last_dim_is_batch, **params)
    if len(set(kernel.grid_sizes)) > 1:
        raise GPNutsError(
            "A point lies outside the grid of a GridInterpolationKernel with unequal grid sizes. "
            "Give the kernel grid_bounds that cover all the points that you predict at."
        )
    flips = not last_dim_is_batch
    left, right = (_neighbours(x, first, second - first, flips) for x in (x1, x2))
    by_dimension: Any = sum(
        kernel.base_kernel(a, b, last_dim_is_batch=True, **params).to_dense()
        * (a_weights.mT.unsqueeze(-1) * b_weights.mT.unsqueeze(-2))
        for a, a_weights in left
        for b, b_weights in right
    )
    covariance = by_dimension if last_dim_is_batch else by_dimension.prod(-3)
    return covariance.diagonal(dim1=-2, dim2=-1) if diag else covariance


def _neighbours(
    x: Tensor, origin: Tensor, spacing: Tensor, flips: bool
) -> list[tuple[Tensor, Tensor]]:
    """Return the four nearest knots of each coordinate, and their weights (Keys, 1981)."""
    position, neighbours = (x - origin) / spacing, []
    if flips:  # GPyTorch pairs the first coordinate's knots with the last one's covariances.
        position = position.flip(-1)
    for offset in range(-1, 3):
        knot = position.detach().floor() + offset
        u = (position - knot).abs()
        near, far = (1.5 * u - 2.5) * u * u + 1, ((2.5 - 0.5 * u) * u - 4) * u + 2
        neighbours.append((origin + knot * spacing, near if offset in (0, 1) else far))
    return neighbours
