"""Priors in words, for summaries and errors."""

import torch
from gpytorch.priors import LKJCovariancePrior
from torch import Tensor
from torch.distributions import Distribution


def describe(prior: Distribution) -> str:
    """A prior in a few words, such as `Gamma(2, 0.15)`."""
    if isinstance(prior, LKJCovariancePrior):
        return f"{describe(prior.correlation_prior)} with deviations {describe(prior.sd_prior)}"
    try:
        names = [name for name in _argument_names(prior) if hasattr(prior, name)]
    except NotImplementedError:
        names = []
    values = {name: torch.as_tensor(getattr(prior, name)).detach() for name in names}
    if values.keys() == {"loc", "scale"}:  # The mean of standardised targets is rounding error.
        values["loc"] = values["loc"].where(values["loc"].abs() > 1e-6 * values["scale"], 0)
    arguments = ", ".join(map(_describe_numbers, values.values()))
    return f"{type(prior).__name__.removesuffix('Prior')}({arguments})"


def _argument_names(prior: Distribution) -> list[str]:
    names = list(prior.arg_constraints)
    if "covariance_matrix" in names:
        return names[:2]
    return sorted(names) if "sigma" in names else names


def _describe_numbers(values: Tensor) -> str:
    smallest, largest = f"{values.min():.3g}", f"{values.max():.3g}"
    return smallest if smallest == largest else f"{smallest} to {largest}"
