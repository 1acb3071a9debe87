"""A model's parameters on the natural scale, and the way to put values into its modules."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gpytorch
import torch
from botorch.models.transforms.input import InputTransform
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.utils.transforms import TRANSFORM_REGISTRY
from torch import Tensor, nn

from gpnuts.errors import GPNutsError

NOISES = ("noise", "task_noises")
STOCK_FLOOR = 1e-4  # GPyTorch's lower bound on a noise variance, in whatever units.
_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NETWORK_SIZE = 1000  # A plain module with more numbers is a network, and no physical law.


class Hyperparameter:
    """One parameter of a private copy, wherever the model refers to it.

    Attributes:
        path: Its name in `named_parameters()`.
        name: The path without `raw_`.
        attribute: The last part of the name.
        owner: The module that `path` leads to.
        lower: The bound of its constraints for each element; -inf where there is none.
        upper: Likewise.
        initial: The value that the model had, on the natural scale.
        raw: What the modules hold now.
        natural: That value on the natural scale.
    """

    def __init__(self, path: str, slots: list[tuple[nn.Module, str]]) -> None:
        self.path, self.slots = path, slots
        self.owner: Any = slots[0][0]
        key = slots[0][1]
        self.parameter: Tensor = getattr(self.owner, key)
        self.shape, self.is_trainable = self.parameter.shape, self.parameter.requires_grad
        self.attribute = key.removeprefix("raw_")
        if self.attribute in self.owner._parameters:
            self.attribute = key
        self.name = path.removesuffix(key) + self.attribute

        found = (getattr(module, f"{key}_constraint", None) for module, key in slots)
        constraints = [constraint for constraint in found if isinstance(constraint, Interval)]
        self.constraint = constraints[0] if constraints else None
        self.raw = self.parameter.requires_grad_(False)
        self.initial = self.natural = self.raw.detach()
        self.lower = torch.full_like(self.initial, -math.inf)
        self.upper = -self.lower
        if self.constraint is not None:
            self._adopt(self.constraint, constraints[1:])

    def load(self, natural: Tensor) -> None:
        """Make the modules hold `natural`, which their constraint then returns as it is."""
        if natural is not self.natural:
            self._hold(self.to_raw(natural), natural)

    def reset(self) -> None:
        """Make the modules hold the model's own value again."""
        self._hold(self.parameter, self.initial)

    def to_raw(self, natural: Tensor) -> Tensor:
        """The raw value, `[..., *shape]`, that the constraint maps to `natural`."""
        return natural if self.constraint is None else self.constraint.inverse_transform(natural)

    def reported(self) -> Tensor:
        """The value as the user reads it: the owner's attribute, where it has one."""
        value = getattr(self.owner, self.attribute, None)
        return value if isinstance(value, Tensor) and value is not self.raw else self.natural

    def check_inverse(self, natural: Tensor) -> None:
        """Make sure that `to_raw` is right at `natural`, a value inside the bounds."""
        if self.constraint is None:
            return
        if not torch.allclose(self.constraint.transform(self.to_raw(natural).clone()), natural):
            raise GPNutsError(
                f"The inverse transform of the constraint on {self.name} does not undo its "
                "transform. Pass the constraint a matching inv_transform."
            )

    @property
    def has_stock_floor(self) -> bool:
        """Whether it is a noise variance with the bound that GPyTorch gives one by default."""
        constraint: Any = self.constraint
        if self.attribute not in NOISES or type(constraint) is not GreaterThan:
            return False
        is_stock = (constraint.lower_bound / STOCK_FLOOR - 1).abs() < 1e-7
        return type(constraint._transform) is nn.Softplus and bool(is_stock.all())

    def drop_floor(self) -> None:
        """Let it be any positive number."""
        assert self.constraint is not None
        self.constraint.lower_bound = torch.zeros_like(self.constraint.lower_bound)
        self.lower = torch.zeros_like(self.lower)

    def _hold(self, raw: Tensor, natural: Tensor) -> None:
        self.raw, self.natural = raw, natural
        for module, key in self.slots:
            module._parameters[key] = raw  # type: ignore[assignment]

    def _adopt(self, constraint: Interval, others: list[Interval]) -> None:
        # `Positive(transform=torch.exp)` keeps the inverse of softplus.
        constraint._inv_transform = TRANSFORM_REGISTRY.get(
            constraint._transform, constraint._inv_transform
        )
        self.initial = self.natural = constraint.transform(self.initial)
        # A tied parameter obeys the constraint of each of its modules.
        tied = [
            [constraint.transform(other.inverse_transform(b)) for b in other] for other in others
        ]
        for lower, upper in [tuple(constraint), *tied]:
            self.lower, self.upper = self.lower.fmax(lower), self.upper.fmin(upper)
        if self.lower.shape != self.shape or self.upper.shape != self.shape:
            raise GPNutsError(
                f"{self.name} has shape {list(self.shape)}, but its bounds have shape "
                f"{list(self.lower.shape)}. Give one bound, or one for each element."
            )
        constraint.transform = partial(self._transform, constraint.transform)

    def _transform(self, transform: Callable[[Tensor], Tensor], raw: Tensor) -> Tensor:
        return self.natural if raw is self.raw else transform(raw)


def find_parameters(model: nn.Module) -> list[Hyperparameter]:
    """Take over the parameters of a private copy, each once, in the model's order."""
    places: dict[Tensor, tuple[str, list[tuple[nn.Module, str]]]] = {}
    for prefix, module in model.named_modules():
        for key, parameter in module._parameters.items():
            if parameter is not None:
                path = f"{prefix}.{key}".lstrip(".")
                places.setdefault(parameter, (path, []))[1].append((module, key))
    return [Hyperparameter(path, slots) for path, slots in places.values()]


def load(values: Mapping[Hyperparameter, Tensor]) -> None:
    """Put natural values into the modules."""
    for parameter, value in values.items():
        parameter.load(value)


def layer_of(parameter: Hyperparameter, model: nn.Module) -> nn.Module:
    """The module that a parameter belongs to, looking through a list or dict of parameters."""
    if isinstance(parameter.owner, nn.ParameterList | nn.ParameterDict):
        return model.get_submodule(".".join(parameter.path.split(".")[:-2]))
    return parameter.owner


def is_of_gp(layer: nn.Module) -> bool:
    """Whether it is a kernel, a mean, a likelihood, a warp or the model itself."""
    return isinstance(layer, gpytorch.Module | InputTransform)


def is_inducing(parameter: Hyperparameter, model: nn.Module) -> bool:
    """Whether it is the inducing points of a kernel or of a variational strategy."""
    return parameter.attribute == "inducing_points" and is_of_gp(layer_of(parameter, model))


def is_weight(parameter: Hyperparameter, model: nn.Module) -> bool:
    """Whether it is a weight of one of torch's layers or of a network, or the inducing points."""
    if is_of_gp(layer := layer_of(parameter, model)):
        return is_inducing(parameter, model)
    bases = (base for base in type(layer).__mro__ if base not in _CONTAINERS)
    size = sum(x.numel() for x in layer.parameters(recurse=False))
    return any(base.__module__.startswith("torch.") for base in bases) or size > _NETWORK_SIZE
