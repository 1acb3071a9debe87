"""The normal distribution of a GP's noisy targets: draws from it, and each row given the others.

With precision P and residuals r, row i given the others has precision Pᵢᵢ and lies Pᵢᵢ⁻¹(Pr)ᵢ
below its target (Rasmussen and Williams, Gaussian Processes for Machine Learning, section 5.4.2).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

Noise = Callable[[torch.Size], Tensor]
"""Draws standard normal values of a shape."""

_ROUNDING = 1e-13


class Conditionals(NamedTuple):
    """Each row's distribution given all others. A missing target is independent of the rest.

    Attributes:
        precision: `... x n x tasks x tasks`.
        pull: The precision times the target's distance from the mean, `... x n x tasks`.
    """

    precision: Tensor
    pull: Tensor

    def log_densities(self) -> Tensor:
        """Return terms `... x n x tasks` that add up to the log density of each row."""
        root, scores = self._whitened()
        terms = root.diagonal(dim1=-2, dim2=-1).log() - scores.squeeze(-1).square() / 2
        return terms - math.log(2 * math.pi) / 2

    def deviations(self, noise: Noise) -> Tensor:
        """Return a draw of each row, less its targets."""
        root, scores = self._whitened()
        drawn = torch.linalg.solve_triangular(root.mT, noise(scores.shape) - scores, upper=True)
        return drawn.squeeze(-1)

    def _whitened(self) -> tuple[Tensor, Tensor]:
        root = torch.linalg.cholesky(self.precision)
        return root, torch.linalg.solve_triangular(root, self.pull.unsqueeze(-1), upper=False)


class DenseTargets(NamedTuple):
    """A mean `... x N` and a covariance `... x N x N`, in which a row's tasks are adjacent."""

    mean: Tensor
    covariance: Tensor

    def sample(self, noise: Noise) -> Tensor:
        """Return one draw, `... x N`. A prior may give a covariance that is all but singular."""
        diagonal = self.covariance.diagonal(dim1=-2, dim2=-1)
        slack = (_ROUNDING * diagonal.sum(-1, keepdim=True)).expand_as(diagonal)
        root = psd_safe_cholesky(self.covariance + slack.diag_embed())
        return self.mean + (root * noise(diagonal.shape).unsqueeze(-2)).sum(-1)

    def given_others(self, targets: Tensor) -> Conditionals:
        """Condition on `... x n x tasks` targets, of which NaN marks a missing one."""
        shape, flat = targets.shape[-2:], targets.flatten(-2)
        seen = ~flat.isnan().unsqueeze(-2)
        identity = torch.eye(flat.shape[-1], dtype=flat.dtype, device=flat.device)
        root = psd_safe_cholesky(self.covariance.where(seen & seen.mT, identity))
        pull = torch.cholesky_solve((flat - self.mean).nan_to_num(0.0).unsqueeze(-1), root)
        blocks = torch.cholesky_inverse(root).unflatten(-1, shape).unflatten(-3, shape)
        precision = blocks.diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
        return Conditionals(precision, pull.squeeze(-1).unflatten(-1, shape))


class LowRankTargets(NamedTuple):
    """A mean `... x n`, and the covariance ΦΦᵀ + diagonal with Φ `... x n x m`."""

    mean: Tensor
    features: Tensor
    diagonal: Tensor

    def sample(self, noise: Noise) -> Tensor:
        """Return one draw, `... x n`."""
        shared = (self.features * noise(self.features[..., :1, :].shape)).sum(-1)
        return self.mean + shared + self.diagonal.sqrt() * noise(shared.shape)

    def given_others(self, targets: Tensor) -> Conditionals:
        """As for `DenseTargets`, by Woodbury's identity."""
        seen = ~targets.squeeze(-1).isnan()
        weights, residuals = seen / self.diagonal, (targets.squeeze(-1) - self.mean).nan_to_num(0.0)
        weighted = self.features.mT * weights.unsqueeze(-2)
        identity = torch.eye(weighted.shape[-2], dtype=weights.dtype, device=weights.device)
        root = psd_safe_cholesky(identity + weighted @ self.features)
        whitened = torch.linalg.solve_triangular(root, weighted, upper=False)
        precision = (weights - whitened.square().sum(-2)).where(seen, 1.0)
        explained = whitened.mT @ (whitened @ residuals.unsqueeze(-1))
        return Conditionals(
            precision[..., None, None], (weights * residuals).unsqueeze(-1) - explained
        )
