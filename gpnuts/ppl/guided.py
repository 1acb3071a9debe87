"""A sampling problem in the coordinates of a fitted guide.

Any bijection leaves the posterior as it is, so a poor guide costs only time.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.modules.numerics import exact_numerics
from gpnuts.ppl.variational_world import VariationalWorld
from gpnuts.sampling import Problem
from gpnuts.variational.automatic import FlatGuide
from gpnuts.world import FlatPotential, without_validation

MOMENT_DRAWS = 32


def guided(problem: Problem, potential: FlatPotential, fit: VariationalWorld, seed: int) -> Problem:
    """Return `problem`, whose coordinates are those of `potential`, in the guide's."""
    for node, block in potential.layout.items():
        if node not in fit.guide.queries or fit[node].shape != block.declared:
            raise GPNutsError(
                f"The guide has no variable {node} of shape {tuple(block.declared)}. Fit it to "
                "the same model as you sample."
            )
    guide, rng = fit.guide, np.random.default_rng(seed)
    if (
        isinstance(guide, FlatGuide)
        and guide.has_layers
        and guide.potential.layout == potential.layout
    ):

        def transport(noise: Tensor) -> tuple[Tensor, Tensor]:
            with exact_numerics(), without_validation:
                return guide.transport(fit.params, noise)

        starts = rng.standard_normal(problem.starts.shape)
    else:  # Other guides are no smooth map of a vector, so their moments stand in for them.
        draws = fit.sample(MOMENT_DRAWS, seed=seed)
        with exact_numerics():
            each = ({x: draws[x][0, k] for x in potential.layout} for k in range(MOMENT_DRAWS))
            positions = np.nan_to_num(
                np.stack([potential.flatten(x) for x in each]), False, 0, 0, 0
            )
        positions, spread = (
            np.vstack([positions[: len(problem.starts)], problem.starts]),
            positions.std(0),
        )
        if problem.hierarchy:  # Its coordinates remove funnels, which no affine map does.
            return replace(problem, starts=positions)
        middle, spread = positions[0], np.where(spread > 1e-12, spread, 1.0)

        def transport(noise: Tensor) -> tuple[Tensor, Tensor]:
            return torch.tensor(middle) + torch.tensor(spread) * noise, noise.new_zeros(())

        starts = (positions - middle) / spread

    def density(noise: Tensor) -> tuple[Tensor, list[Tensor]]:
        position, log_jacobian = transport(noise)
        value, reports = problem.density(position)
        return value - log_jacobian, list(reports)

    return replace(problem, density=density, starts=starts, hierarchy=None)
