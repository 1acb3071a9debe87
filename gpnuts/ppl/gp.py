"""GPyTorch's priors as random variables, so that a GP can be one part of a larger model."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gpytorch
import torch
from botorch.models.gpytorch import GPyTorchModel
from gpytorch.module import RandomModuleMixin
from torch import Tensor, nn
from torch.distributions import Distribution

from gpnuts.adapters.coordinates import Bounds
from gpnuts.adapters.parameters import find_parameters
from gpnuts.adapters.priors.assignment import assign_priors
from gpnuts.adapters.priors.monotone import MonotonePrior
from gpnuts.adapters.priors.terms import PriorTerm
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import host_copy
from gpnuts.world import RVIdentifier, random_variable, without_validation

MAX_REDRAWS = 1000


class _Site(NamedTuple):
    """A prior, as one module has registered it."""

    name: str
    module: Any
    prior: Any
    read: Callable
    write: Callable


def make_prior_random_variables(module: gpytorch.Module) -> dict[str, RVIdentifier]:
    """Make a random variable for each prior of a module and of its children.

    Returns:
        The variables by their priors' paths, such as `"kernel.lengthscale_prior"`. Each has the
        shape of its hyperparameter. Paths to one shared module give one variable.
    """
    variables: dict[tuple[nn.Module, str], RVIdentifier] = {}
    name_to_rv, (analysed, _) = {}, host_copy(module)
    with torch.enable_grad(), without_validation:
        assignment, _ = assign_priors(analysed, find_parameters(analysed.requires_grad_()), {})
    monotones = {monotone.term.name: monotone for monotone in assignment.monotones}
    terms = {
        term.name: term for term in (*assignment.factors, *(x.term for x in monotones.values()))
    }
    for site in _sites(module):
        key = site.module, site.name.rpartition(".")[2]
        if key not in variables:
            variables[key] = _declare(
                site.name, _TruncatedPrior(site, terms[site.name], monotones.get(site.name))
            )
        name_to_rv[site.name] = variables[key]
    return name_to_rv


def bm_sample_from_prior(
    model: gpytorch.Module, name_to_rv: Mapping[str, RVIdentifier]
) -> gpytorch.Module:
    """Give a model the values that its hyperparameters have in the current world.

    Args:
        model: From `to_pyro_random_module()`, and then changed in place. Any other is copied.
        name_to_rv: From `make_prior_random_variables`. You may replace a variable with a random
            variable or functional of your own, or leave it out to hold the hyperparameter.
    """
    if not isinstance(model, RandomModuleMixin):
        model = model.to_random_module()
    for site in _sites_named(model, name_to_rv):
        node = name_to_rv[site.name]
        value = node.wrapper(*node.arguments)
        if not isinstance(value, Tensor):
            raise GPNutsError("Call bm_sample_from_prior in a random variable or a functional.")
        if not isinstance(site.module, RandomModuleMixin):
            # GPyTorch's conversion misses the terms of a sum or product of kernels, whose setters
            # would then cut the gradient.
            kind = type(site.module)
            site.module.__class__ = type(kind.__name__, (RandomModuleMixin, kind), {})
        site.write(site.module, value)
    return model


class SimpleGP(gpytorch.models.ExactGP, GPyTorchModel):
    """An exact GP that can take a batch of draws of its hyperparameters.

    Args:
        x_train: `[n, d]` or `[n]`.
        y_train: `[n]`.
        mean: The mean module.
        kernel: The covariance module.
        likelihood: A Gaussian likelihood.
    """

    _num_outputs = 1
    train_inputs: Sequence[Tensor]
    train_targets: Tensor

    def __init__(
        self,
        x_train: Tensor,
        y_train: Tensor,
        mean: gpytorch.means.Mean,
        kernel: gpytorch.kernels.Kernel,
        likelihood: gpytorch.likelihoods.Likelihood,
    ) -> None:
        super().__init__(x_train, y_train, likelihood)
        self.mean = mean
        self.kernel = kernel
        self._unbatched: tuple[dict[str, torch.Size], int] | None = None

    def forward(self, data: Tensor) -> gpytorch.distributions.MultivariateNormal:
        """The prior at `data`, `[..., n, d]`."""
        return gpytorch.distributions.MultivariateNormal(self.mean(data), self.kernel(data))

    def bm_load_samples(self, rv_dict: Mapping[str, Tensor]) -> None:
        """Become a batch of GPs, one for each draw. Loading again replaces the draws.

        Args:
            rv_dict: `{prior's path: [draw, *shape]}`, from one chain or from pooled chains.
        """
        copy.deepcopy(self)._load(rv_dict)  # so that bad draws leave this model as it was
        self._load(rv_dict)

    def _load(self, rv_dict: Mapping[str, Tensor]) -> None:
        if not rv_dict:
            raise GPNutsError("bm_load_samples got no draws. Pass {prior's path: draws}.")
        inputs, targets = self.train_inputs, self.train_targets
        if self._unbatched is None:
            shapes = {site.name: site.read(site.module).shape for site in _sites(self)}
            self._unbatched = shapes, targets.dim()
        shapes, target_dims = self._unbatched
        if targets.dim() > target_dims:
            inputs, targets = [x[0] for x in inputs], targets[0]
        count = len(torch.atleast_1d(next(iter(rv_dict.values()))))
        for site in _sites_named(self, rv_dict):
            _load_draws(site, rv_dict[site.name].to(targets), (count, *shapes[site.name]))
        batched = tuple(x.expand(count, *x.shape) for x in inputs)
        super().set_train_data(batched, targets.expand(count, *targets.shape), strict=False)


class BoTorchGP(SimpleGP):
    """A `SimpleGP` that takes its outcomes as BoTorch's models do, `[n, 1]`, or as `[n]`."""

    def __init__(self, x_train: Tensor, y_train: Tensor, *args: Any, **kwargs: Any) -> None:
        if y_train.shape not in ((len(x_train),), (len(x_train), 1)):
            raise GPNutsError(
                f"y_train has shape {list(y_train.shape)}, not [{len(x_train)}, 1]. A BoTorchGP "
                "has one output, so make one for each."
            )
        super().__init__(x_train, y_train.flatten(), *args, **kwargs)


class _TruncatedPrior(Distribution):
    """A prior on a whole hyperparameter, cut to the bounds of its constraint."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self, site: _Site, term: PriorTerm, monotone: MonotonePrior | None) -> None:
        if site.write is None or getattr(site.prior, "_transform", None) is not None:
            raise GPNutsError(
                f"{site.name} has a transform or no setting closure, so a draw from it does not "
                "fix its parameter. Register it with a closure and a setting closure and no "
                "transform, or use gpnuts.fit_fully_bayesian, which needs neither."
            )
        value = site.read(site.module).detach()
        lower, upper = torch.full_like(value, -math.inf), torch.full_like(value, math.inf)
        for limits in (
            term.support(),
            monotone.reach() if monotone and not monotone.parents else None,
        ):
            if limits is not None:
                low, high = (torch.as_tensor(limit).detach().to(value) for limit in limits)
                lower, upper = lower.fmax(low), upper.fmin(high)
        if not (lower < upper).all():
            raise GPNutsError(
                f"The support of {site.name} lies outside its parameter's constraint. Widen the "
                "constraint or change the prior."
            )
        self.like, self.prior, self.bounds = value, site.prior, Bounds(lower, upper)
        super().__init__(event_shape=value.shape, validate_args=False)

    @property
    def support(self) -> Bounds:
        return self.bounds

    def log_prob(self, value: Tensor) -> Tensor:
        return self.prior.log_prob(value).sum()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        count = shape.numel() // (self.prior.batch_shape + self.prior.event_shape).numel()
        value = self.like.new_full(shape, math.nan)
        for _ in range(MAX_REDRAWS):
            if (inside := self.bounds.check(value)).all():
                return value
            value = value.where(inside, self.prior.sample((count,)).reshape(shape).to(value))
        raise GPNutsError("A prior has almost no mass within its constraint. Change one of them.")


def _declare(name: str, distribution: Distribution) -> RVIdentifier:
    def prior() -> Distribution:
        return distribution

    prior.__name__ = prior.__qualname__ = name
    return RVIdentifier(random_variable(prior))


def _sites(model: nn.Module) -> Iterator[_Site]:
    """Every path to a prior. `named_priors` skips a child that its parent holds twice."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, gpytorch.Module):
            for name, owner, *entry in module.named_priors():
                if owner is module:
                    yield _Site(f"{prefix}.{name}".lstrip("."), module, *entry)


def _sites_named(model: nn.Module, names: Mapping[str, Any]) -> list[_Site]:
    sites = {site.name: site for site in _sites(model)}
    if unknown := [name for name in names if name not in sites]:
        raise GPNutsError(f"The model has no prior {unknown[0]!r}. Its priors are {list(sites)}.")
    return [site for name, site in sites.items() if name in names]


def _load_draws(site: _Site, draws: Tensor, shape: tuple[int, ...]) -> None:
    if draws.numel() != math.prod(shape):
        raise GPNutsError(
            f"The draws of {site.name} have shape {list(draws.shape)}, not {list(shape)}. Take one "
            "chain with get_chain, or pool the chains with flatten(0, 1)."
        )
    site.module._strict(False)  # lets the parameter change its shape
    try:
        site.write(site.module, draws.reshape(shape))
    except RuntimeError as error:
        raise GPNutsError(f"The draws of {site.name} cannot be loaded: {error}") from error
    finally:
        site.module._strict(True)
