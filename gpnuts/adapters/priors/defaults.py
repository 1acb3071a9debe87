"""Proper, weakly informative priors for parameters that have none. docs/priors.md lists them."""

import math
from functools import partial
from typing import Any

import torch
from botorch.models.kernels.categorical import CategoricalKernel
from gpytorch import kernels
from gpytorch.means import Mean
from torch import Tensor, nn
from torch.distributions import Distribution, LogNormal, Normal, TransformedDistribution, Uniform

from gpnuts.adapters.coordinates import Bounds, Coordinates
from gpnuts.adapters.likelihoods.term import DataTerm
from gpnuts.adapters.parameters import NOISES, STOCK_FLOOR, Hyperparameter
from gpnuts.modules.inspection import event_rank_of

# Parameters that set the variance of their kernel.
_AMPLITUDES = {"outputscale", "variance", "constant", "mixture_weights", "covar_factor"}
# Kernels whose lengthscale divides a number that has no units.
_UNITLESS = (kernels.PeriodicKernel, CategoricalKernel)
_WIDE = 2.0


class Defaults:
    """The default priors of one model. Each output or batch entry is scaled to its own data.

    Args:
        term: The density of its data.
        parameters: Those that are sampled.
    """

    def __init__(self, term: DataTerm, parameters: list[Hyperparameter]) -> None:
        model, self._seen = term.model, term.inputs
        self.batch_shape = batch_shape = term.batch_shape
        event = term.function_values.shape[-event_rank_of(model) :]
        targets = term.function_values.double().expand(*batch_shape, *event)
        by_task = targets if len(event) == 2 else targets[..., None]
        pooled = by_task.flatten(-2)[..., None]
        means = [
            x for name, x in model.named_modules() if isinstance(x, Mean) or name == "mean_module"
        ]
        self._in_means = {module for mean in means for module in mean.modules()}
        # Without a mean to learn, the kernel has to explain the targets' level too.
        has_mean = any(parameter.owner in self._in_means for parameter in parameters)
        least = term.least_deviation
        self.level, self.deviation = _mean(pooled), _deviation(pooled).clamp(min=least)
        self.variance = _deviation(by_task).clamp(min=least) ** 2
        self._noise_floor = partial(_noise_floor, model.train_inputs[0], by_task)
        self.power = self.variance if has_mean else _mean_square(by_task).clamp(min=least**2)
        amplified = {p.owner for p in parameters if p.attribute in _AMPLITUDES}
        self.in_units = _in_units(model, amplified)

    def __call__(self, parameter: Hyperparameter) -> Distribution:
        """The default prior, with the parameter's shape. Its bounds truncate it."""
        if (parameter.lower >= 0).all() and (known := self._positive(parameter)):
            median, spread = known
            return LogNormal(self._arrange(median.log(), parameter), spread, validate_args=False)
        if known_real := self._real(parameter):
            loc, scale = (self._arrange(item, parameter) for item in known_real)
            return Normal(loc, scale, validate_args=False)
        return self._unknown(parameter)

    def limits(self, parameter: Hyperparameter, needs_floor: bool) -> tuple[Tensor, Tensor]:
        """Bounds that belong to the default prior, which narrow the parameter's own.

        Args:
            parameter: One without a prior.
            needs_floor: Whether it is a noise variance whose stock floor was dropped.
        """
        lower, upper = parameter.lower, parameter.upper
        if needs_floor:
            return self._arrange(self._noise_floor(), parameter), upper
        if not is_cyclic(parameter) or (inputs := self._inputs(parameter.owner)) is None:
            return lower, upper
        # Beyond the Nyquist frequency, every wave has aliases that fit the data as well.
        spacing = _spacing(inputs)
        if parameter.shape[-1:] != spacing.shape[-1:]:  # One period serves all columns.
            spacing = (
                spacing.where(spacing > 0, math.inf).amin(-1, keepdim=True).nan_to_num(posinf=0)
            )
        shortest = self._arrange(2 * spacing, parameter)
        if parameter.attribute == "mixture_means":
            narrowed = lower, upper.minimum(1 / shortest)
        else:
            # That kernel is cos(π r / period_length).
            is_halved = isinstance(parameter.owner, kernels.CosineKernel)
            narrowed = lower.maximum(shortest / (1 + is_halved)), upper
        return narrowed if (narrowed[0] < narrowed[1]).all() else (lower, upper)

    def _positive(self, parameter: Hyperparameter) -> tuple[Tensor, float] | None:
        """The median, `[*batch, 1 or k]`, and the spread of the logarithm."""
        owner, name = parameter.owner, parameter.attribute
        one = torch.ones_like(self.level)
        if name in NOISES:
            return self.variance / 50, 2.5
        if name in ("concentration0", "concentration1"):
            return one, math.sqrt(0.75)
        if not isinstance(owner, kernels.Kernel):
            return None
        power = self.power if owner in self.in_units else one
        if isinstance(owner, kernels.IndexKernel):
            power = one if getattr(owner, "unit_scale_for_target", False) else power
            if name == "covar_factor":
                return (power / owner.covar_factor.shape[-1]).sqrt()[..., None], 1.0
            return power / 4, 1.5
        if (inputs := self._inputs(owner)) is None:
            return None
        span = _span(inputs)
        size = _mean_square(inputs).sum(-1, keepdim=True)
        is_ard = parameter.shape[-1:] == span.shape[-1:]
        diameter = span * math.sqrt(span.shape[-1]) if is_ard else span.norm(dim=-1, keepdim=True)
        match name:
            case "lengthscale":
                return (one if isinstance(owner, _UNITLESS) else diameter / 2), math.sqrt(3)
            case "period_length":
                return span / 5, 1.5
            case "mixture_means":
                return 5 / span, _WIDE
            case "mixture_scales":
                return 1 / span, _WIDE
            case "mixture_weights":
                return power ** (1 / span.shape[-1]) / parameter.shape[-1], _WIDE
            case "variance" if isinstance(owner, kernels.LinearKernel):
                ard_size = _mean_square(inputs) * span.shape[-1]
                return power / (ard_size if is_ard else size), _WIDE
            case "offset" if isinstance(owner, kernels.PolynomialKernel):
                return size, _WIDE
            case "outputscale" | "variance" | "constant":
                base = getattr(owner, "base_kernel", None)
                if base is not None and isinstance(base, kernels.PolynomialKernel):
                    power = power / (2 * size) ** base.power
                return power, _WIDE
        return None

    def _real(self, parameter: Hyperparameter) -> tuple[Tensor, Tensor] | None:
        """The mean and the standard deviation, each `[*batch, 1 or k]` or `[*batch, k, 1]`."""
        owner, name = parameter.owner, parameter.attribute
        zero = torch.zeros_like(self.level)
        if name == "task_noise_covar_factor":
            return zero, (self.variance / 10).sqrt()[..., None]
        if isinstance(owner, kernels.IndexKernel) and name == "covar_factor":
            power = self.power if owner in self.in_units else zero + 1
            return zero, (power / parameter.shape[-1]).sqrt()[..., None]
        if not isinstance(owner, Mean) or (inputs := self._inputs(owner)) is None:
            return None
        match name:
            case "constant":
                return self.level, _WIDE * self.deviation
            case "weights":
                return zero, (_WIDE * self.deviation / _deviation(inputs))[..., None]
            case "bias":
                # The slopes' uncertainty, carried from the inputs' center to their origin.
                reach = 1 + (_mean(inputs) / _deviation(inputs)).square().sum(-1, keepdim=True)
                return self.level, _WIDE * self.deviation * reach.sqrt()
        return None

    def _unknown(self, parameter: Hyperparameter) -> Distribution:
        """All that tells the units of any other parameter is the value that it was given."""
        lower, upper, initial = parameter.lower, parameter.upper, parameter.initial
        if (upper - lower).isfinite().all():
            return Uniform(lower, upper, validate_args=False)
        coordinates = Coordinates(Bounds(lower, upper))
        center = coordinates.inv(initial).nan_to_num(0, 0, 0)
        unit = torch.ones_like(center)
        if parameter.owner in self._in_means:
            unit = unit.maximum(self._arrange(self.level.abs() + self.deviation, parameter))
        unbounded = lower.isinf() & upper.isinf()
        spread = _WIDE * center.abs().maximum(unit).where(unbounded, 1.0)
        normal = Normal(center, spread, validate_args=False)
        if unbounded.all():
            return normal
        if (lower == 0).all() and upper.isinf().all():
            return LogNormal(center, spread, validate_args=False)
        return ShiftedLogNormal(normal, coordinates, validate_args=False)

    def _inputs(self, module: Any) -> Tensor | None:
        """What a kernel or mean was called on, `[*batch, n, d]`."""
        inputs = self._seen.get(module)
        if inputs is None or inputs.ndim < 2:
            return None
        if inputs.shape[:-2] != self.batch_shape:
            inputs = inputs.flatten(0, -2)
        return inputs.double().expand(*self.batch_shape, *inputs.shape[-2:])

    def _arrange(self, statistic: Tensor, parameter: Hyperparameter) -> Tensor:
        """Broadcast `[*batch, ...]` to the parameter, averaging along dimensions that it lacks."""
        rank = len(self.batch_shape)
        if parameter.shape[:rank] != self.batch_shape:
            statistic, rank = statistic.flatten(0, rank - 1).mean(0), 0
        while statistic.ndim > len(parameter.shape):
            statistic = statistic.mean(rank)
        while statistic.ndim < len(parameter.shape):
            statistic = statistic.unsqueeze(rank)
        for dim, size in enumerate(parameter.shape):
            if statistic.shape[dim] != size:
                statistic = statistic.mean(dim, keepdim=True)
        return statistic.expand(parameter.shape)


class ShiftedLogNormal(TransformedDistribution):
    """A normal distribution in the sampler's coordinates: log-normal in the distance to a bound."""

    arg_constraints = Normal.arg_constraints
    base_dist: Normal

    @property
    def loc(self) -> Tensor:
        """The mean of the coordinate."""
        return self.base_dist.loc

    @property
    def scale(self) -> Tensor:
        """Its standard deviation."""
        return self.base_dist.scale


def is_cyclic(parameter: Hyperparameter) -> bool:
    """Whether it is a period or a frequency, in which the posterior has many narrow modes."""
    return parameter.attribute in ("period_length", "mixture_means")


def median(default: Distribution) -> Tensor:
    """The median of a default prior before truncation."""
    if isinstance(default, TransformedDistribution):
        return default.transforms[0](default.base_dist.mean)
    return default.mean


def _in_units(module: nn.Module, amplified: set[nn.Module]) -> set[nn.Module]:
    """The kernels with the targets' units: the outermost amplitude of each term of the sum."""
    if isinstance(module, kernels.Kernel) and module in amplified:
        return {module}
    children = module.kernels if isinstance(module, kernels.ProductKernel) else module.children()
    groups = [group for child in children if (group := _in_units(child, amplified))]
    if isinstance(module, kernels.ProductKernel | kernels.MultitaskKernel):
        groups = groups[:1]
    return set().union(*groups)


def _noise_floor(inputs: Tensor, targets: Tensor) -> Tensor:
    """GPyTorch's floor for standardised targets, or less if a trend is most of their variance."""
    rows, inputs = targets.shape[-2], inputs.double()
    variance = _deviation(targets) ** 2 * (1 + 1 / max(rows - 1, 1))
    if inputs.shape[-2] != rows or rows <= 2 * inputs.shape[-1] + 2:
        return STOCK_FLOOR * variance
    columns = (inputs - _mean(inputs).unsqueeze(-2)) / _deviation(inputs).unsqueeze(-2)
    centred = (targets - _mean(targets).unsqueeze(-2)).nan_to_num(0.0)
    residual = _mean((centred - columns @ (columns.pinverse(1e-10) @ centred)).square())
    # Much less would leave the covariance singular in float64.
    return STOCK_FLOOR * (10 * residual).clamp(1e-4 * variance, variance)


def _mean(rows: Tensor) -> Tensor:
    return rows.nansum(-2) / (~rows.isnan()).sum(-2).clamp(min=1)


def _mean_square(rows: Tensor) -> Tensor:
    mean_square = _mean(rows.square())
    return mean_square.where(mean_square > 0, 1.0)


def _deviation(rows: Tensor) -> Tensor:
    return _or_one(_mean((rows - _mean(rows).unsqueeze(-2)).square()).sqrt(), rows)


def _span(rows: Tensor) -> Tensor:
    return _or_one(rows.amax(-2) - rows.amin(-2) if rows.shape[-2] else _mean(rows), rows)


def _spacing(rows: Tensor) -> Tensor:
    """The lower quartile of the gaps in each column: the step of a grid, even one with holes."""
    if rows.shape[-2] < 3:
        return torch.zeros_like(_mean(rows))
    gaps = rows.sort(-2).values.diff(dim=-2)
    distinct = gaps.where(gaps > 1e-9 * _span(rows).unsqueeze(-2), math.nan)
    return distinct.nanquantile(0.25, -2, interpolation="lower").nan_to_num(0.0)


def _or_one(spread: Tensor, rows: Tensor) -> Tensor:
    """A column that is constant, up to rounding, says nothing about units."""
    return spread.where(spread > 1e-13 * _mean(rows).abs(), 1.0)
