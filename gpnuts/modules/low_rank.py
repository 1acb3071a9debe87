"""Covariances of the form ΦΦᵀ + diagonal, as GPyTorch's operators for SGPR and RFF express them."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import operators
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import in_double, private_copy
from gpnuts.modules.dense import (
    ROOTS,
    dense,
    is_diagonal,
    keeping_structure,
    make_kernels_dense,
    terms_of,
)
from gpnuts.modules.inspection import event_rank_of, noise_inputs, train_as_in_a_fit
from gpnuts.modules.numerics import exact_numerics
from gpnuts.modules.shapes import concatenate, expand_batch
from gpnuts.runtime.randomness import OwnGenerator

FEWEST_ROWS = 128
"""With fewer, a dense covariance costs next to nothing."""

_TRIAL_ROWS = 8


class NotLowRank(GPNutsError):
    """A covariance has a term that is neither a root nor a diagonal."""


class LowRank(NamedTuple):
    """A normal distribution over n points.

    Attributes:
        mean: `[..., n]`.
        features: Φ, `[..., n, m]`.
        diagonal: `[..., n]`.
    """

    mean: Tensor
    features: Tensor
    diagonal: Tensor


def low_rank_moments(normal: MultivariateNormal) -> LowRank:
    """Take apart a distribution that a model has built inside `keeping_structure`."""
    terms = terms_of(normal.lazy_covariance_matrix)
    roots = [dense(term.root) for term in terms if type(term) in ROOTS]
    diagonals = [x.diagonal() for x in terms if is_diagonal(x)]
    if not roots or len(roots) + len(diagonals) < len(terms):
        raise NotLowRank("The kernel returns a low-rank operator for some points but not others.")
    features = reduce(lambda first, second: concatenate(first, second, -1), roots)
    diagonal = reduce(torch.add, diagonals or [features.new_zeros(features.shape[:-1])])
    return LowRank(normal.mean, features, diagonal)


def count_features(model: Any) -> int | None:
    """Return m if an exact GP's covariance is low-rank and that pays, from a trial on a few rows.

    Args:
        model: An unfitted model with data, which stays as it is.
    """
    rows = model.train_inputs[0].shape[-2]
    if rows < FEWEST_ROWS or event_rank_of(model) > 1:
        return None
    model = train_as_in_a_fit(private_copy(model, in_double))
    make_kernels_dense(model)
    chosen = torch.linspace(0, rows - 1, _TRIAL_ROWS).long()
    inputs = [x[..., chosen.to(x.device), :] for x in model.train_inputs]
    try:
        with torch.no_grad(), OwnGenerator(0), exact_numerics(on_host=False), keeping_structure():
            low_rank_moments(model.forward(*inputs))
            whole = low_rank_moments(model.train(False).forward(*inputs))
            part = low_rank_moments(model.forward(*(x[..., 2:, :] for x in inputs)))
            is_pointwise = torch.allclose(whole.features[..., 2:, :], part.features, atol=1e-6)
            count = whole.features.shape[-1]
            return count if is_pointwise and 2 * count <= rows and _has_white_noise(model) else None
    except Exception:  # The dense way meets it again, unless only the trial has caused it.
        return None


def _has_white_noise(model: Any) -> bool:
    inputs: Sequence[Tensor] = noise_inputs(model, model.train_inputs)
    ones = expand_batch(torch.ones_like(model.train_targets), inputs[0].shape[:-2], 1)
    prior = MultivariateNormal(ones, operators.DiagLinearOperator(ones))
    terms = terms_of(model.likelihood(prior, *inputs).lazy_covariance_matrix)
    return all(map(is_diagonal, terms))
