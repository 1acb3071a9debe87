"""The priors that a model has registered, each once, as functions of its loaded parameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from gpytorch.priors import LKJCovariancePrior, LKJPrior, Prior
from torch import Tensor, nn
from torch.distributions import LKJCholesky, constraints
from torch.overrides import TorchFunctionMode

from gpnuts.adapters.parameters import Hyperparameter
from gpnuts.compiler import gaussian_log_density
from gpnuts.errors import GPNutsError


class Redirect(TorchFunctionMode):
    """Gives loaded values to priors that reach a parameter other than through their module.

    A closure may have captured the user's own model, and a prior may hold a parameter.
    """

    def __init__(self, aliases: Mapping[Tensor, Hyperparameter]) -> None:
        super().__init__()
        self.aliases = aliases

    def swap(self, item: Any) -> Any:
        """Return `item` with each known parameter replaced by its raw value, and all on the CPU."""
        if type(item) in (list, tuple):
            return type(item)(map(self.swap, item))
        if isinstance(item, nn.Parameter) and item in self.aliases:
            return self.aliases[item].raw
        return item.cpu() if isinstance(item, Tensor) and not item.is_cpu else item

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = {key: self.swap(item) for key, item in kwargs.items()} if kwargs else {}
        return function(*self.swap(args), **kwargs)


class PriorTerm:
    """A density on `transform(closure(module))`."""

    def __init__(
        self, name: str, module: nn.Module, prior: Prior, closure: Callable, redirect: Redirect
    ) -> None:
        self.name, self.module, self.prior = name, module, prior
        self.closure, self.redirect = closure, redirect

    def argument(self) -> Tensor:
        """What the closure returns."""
        with self.redirect:
            result = self.closure(self.module)
            # MultitaskGaussianLikelihood's closure forgets to call its method.
            return self.redirect.swap(result() if callable(result) else result)

    def value(self) -> Tensor:
        """What follows the prior."""
        argument = self.argument()
        with self.redirect:
            return self.prior.transform(argument) if hasattr(self.prior, "_transform") else argument

    def log_prob(self, argument: Tensor | None = None) -> Tensor:
        """The log density, a scalar, at the loaded values or at another result of the closure."""
        argument = self.argument() if argument is None else argument
        with self.redirect:
            if isinstance(self.prior, LKJCovariancePrior):
                return _log_prob_of_covariance(self.prior, argument)
            if isinstance(self.prior, LKJPrior):
                return _log_prob_of_correlation(self.prior, argument)
            return self.prior.log_prob(argument).sum()

    def support(self) -> tuple[Tensor | float, Tensor | float] | None:
        """The bounds on each element of `value()`; `None` if the support is not a box."""
        try:
            support = self.prior.support
        except NotImplementedError:
            support = constraints.real
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        bounds = (
            getattr(support, "lower_bound", -math.inf),
            getattr(support, "upper_bound", math.inf),
        )
        is_box = support is constraints.real or any(
            hasattr(support, side) for side in ("lower_bound", "upper_bound")
        )
        return self.redirect.swap(bounds) if is_box and not support.is_discrete else None

    def check(self) -> None:
        """Refuse a prior that cannot be a density on what its closure returns."""
        value, prior = self.value(), self.prior
        if isinstance(prior, LKJPrior):
            lkj = getattr(prior, "correlation_prior", prior)
            shape = lkj.batch_shape + lkj.event_shape
        else:
            shape = getattr(prior, "_batch_shape", ()) + getattr(prior, "_event_shape", ())
        sizes = zip(reversed(shape), (*reversed(value.shape), *[1] * len(shape)), strict=False)
        if any(size not in (1, own) for size, own in sizes):
            raise GPNutsError(
                f"{self.name} has shape {list(shape)}, but it is a prior on a value of shape "
                f"{list(value.shape)}. Give it scalar parameters, or one for each element."
            )
        if isinstance(prior, LKJCholesky) and not isinstance(prior, LKJCovariancePrior):
            is_factor = not isinstance(prior, LKJPrior)
            diagonal = value.square().sum(-1) if is_factor else value.diagonal(0, -2, -1)
            if not torch.allclose(diagonal, value.new_ones(())):
                raise GPNutsError(
                    f"{self.name} is an {type(prior).__name__}, but its closure does not return "
                    f"{'the Cholesky factor of ' * is_factor}a correlation matrix. For a "
                    "covariance, use LKJCovariancePrior."
                )


def find_priors(model: nn.Module, redirect: Redirect) -> list[PriorTerm]:
    """One term for each (module, prior name), however many paths lead to the module."""
    return [
        PriorTerm(f"{prefix}.{name}".lstrip("."), module, prior, closure, redirect)
        for prefix, module in model.named_modules()
        for name, (prior, closure, _) in _registered(module).items()
        if prior is not None
    ]


def unregistered_priors(model: nn.Module) -> list[str]:
    """Paths of priors that were only assigned as attributes, which GPyTorch ignores."""
    in_use = {id(entry[0]) for module in model.modules() for entry in _registered(module).values()}
    return [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        if not isinstance(module, Prior)
        for name, child in module._modules.items()
        if isinstance(child, Prior)
        and _registered(module).get(name, [None])[0] is not child
        and (id(child) not in in_use or hasattr(module, name.removesuffix("prior")[:-1]))
    ]


def _registered(module: nn.Module) -> dict[str, tuple]:
    return vars(module).get("_priors", {})


def _log_prob_of_correlation(prior: LKJPrior, correlation: Tensor) -> Tensor:
    """det(R) ** (eta - 1), where `LKJPrior.log_prob` gives the density of R's Cholesky factor."""
    identity = torch.eye(prior.dim, dtype=correlation.dtype)
    at_zero = gaussian_log_density(correlation, correlation.new_zeros(correlation.shape[:-1]))
    log_determinant = -2 * at_zero - prior.dim * math.log(2 * math.pi)
    return (
        (prior.concentration - 1) * log_determinant + LKJCholesky.log_prob(prior, identity)
    ).sum()


def _log_prob_of_covariance(prior: LKJCovariancePrior, covariance: Tensor) -> Tensor:
    """Counts the correlation once, where `LKJCovariancePrior.log_prob` repeats it for each task."""
    deviation = covariance.diagonal(0, -2, -1).sqrt()
    correlation = covariance / (deviation[..., :, None] * deviation[..., None, :])
    of_deviations = prior.sd_prior.log_prob(deviation).sum()
    return _log_prob_of_correlation(prior.correlation_prior, correlation) + of_deviations
