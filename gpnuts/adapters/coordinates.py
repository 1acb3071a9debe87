"""The sampler's coordinates: log beside one bound, logit between two, rescaled without any."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints


class _Unbounded:
    @staticmethod
    def value(coordinate: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        return center + scale * coordinate

    @staticmethod
    def coordinate(value: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        return (value - center) / scale

    @staticmethod
    def log_slope(coordinate: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        return scale.log().expand(coordinate.shape)


class _Above:
    @staticmethod
    def value(coordinate: Tensor, lower: Tensor) -> Tensor:
        return lower + coordinate.exp()

    @staticmethod
    def coordinate(value: Tensor, lower: Tensor) -> Tensor:
        return (value - lower).log()

    @staticmethod
    def log_slope(coordinate: Tensor, lower: Tensor) -> Tensor:
        return coordinate


class _Below(_Above):
    @staticmethod
    def value(coordinate: Tensor, upper: Tensor) -> Tensor:
        return upper - coordinate.exp()

    @staticmethod
    def coordinate(value: Tensor, upper: Tensor) -> Tensor:
        return (upper - value).log()


class _Between:
    @staticmethod
    def value(coordinate: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        return lower + (upper - lower) * coordinate.sigmoid()

    @staticmethod
    def coordinate(value: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        return (value - lower).log() - (upper - value).log()

    @staticmethod
    def log_slope(coordinate: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        size = -coordinate.abs()
        return (upper - lower).log() + size - 2 * size.exp().log1p()


@dataclass
class Walls:
    """Stretches a coordinate beyond two soft walls, whose steepness would make NUTS diverge.

    The map is a logistic curve from `low` to `high` that goes on with the given slopes. It is a
    bijection of the real line whatever these are, so they affect only the sampler's speed.
    """

    low: Tensor
    high: Tensor
    low_slope: Tensor
    high_slope: Tensor

    @classmethod
    def at(cls, bounds: "Bounds", low: Tensor, high: Tensor, width: Tensor) -> "Walls":
        """Walls at the natural values `low` and `high`, each about `width` thick."""
        coordinates = Coordinates(bounds)
        # A wall at or beyond a bound does nothing, and neither will a slope of 1.
        ends = torch.stack([coordinates.inv(low), coordinates.inv(high)])
        slopes = width * (-coordinates.log_abs_det_jacobian(ends, ends)).exp()
        slopes = slopes.nan_to_num(1.0).clamp(1e-12, 1.0).where(ends.isfinite(), 1.0)
        ends = ends.nan_to_num(math.nan, math.nan, math.nan)
        ends = ends.where(~ends.isnan(), ends.flip(0)).nan_to_num(0.0)
        ends, order = ends.sort(dim=0, stable=True)
        return cls(*ends, *slopes.gather(0, order))

    def value(self, coordinate: Tensor) -> Tensor:
        """The stretched coordinate's counterpart without walls."""
        above = torch.nn.functional.softplus(coordinate, threshold=40)
        tails = self.low_slope * (coordinate - above) + self.high_slope * above
        return self.low + (self.high - self.low) * coordinate.sigmoid() + tails

    def log_slope(self, coordinate: Tensor) -> Tensor:
        """The log derivative of `value`."""
        share = coordinate.sigmoid()
        below = (1 - share) * (self.low_slope + (self.high - self.low) * share)
        return (below + self.high_slope * share).log()

    def coordinate(self, value: Tensor) -> Tensor:
        """The inverse of `value`, by bisection."""
        middle = torch.zeros_like(value)
        for step in range(56):
            middle = middle + (value - self.value(middle.sinh())).sign() * 2.0 ** (4 - step)
        return middle.sinh().where(value.isfinite(), value)


@dataclass
class CoordinateMap:
    """Which map each element of a parameter uses. The bounds may move, but not come and go.

    Attributes:
        kinds: Each map in use, with the mask of its elements.
        center: The value of an unbounded element at coordinate 0.
        scale: Its change for each unit of the coordinate.
        walls: A further change of coordinates, for a prior with soft walls.
    """

    kinds: dict[Any, Tensor] = field(repr=False)
    center: Tensor
    scale: Tensor
    walls: Walls | None = None

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor) -> "CoordinateMap":
        """The map for bounds like these, each with the parameter's shape."""
        pattern = lower.isfinite() + 2 * upper.isfinite()
        maps = (_Unbounded, _Above, _Below, _Between)
        kinds = {maps[index]: pattern == index for index in pattern.unique().tolist()}
        return cls(kinds, torch.zeros_like(lower), torch.ones_like(lower))


class Bounds(constraints.Constraint):
    """An elementwise interval, for which `biject_to` gives the sampler's coordinates."""

    def __init__(self, lower: Tensor, upper: Tensor, mapping: CoordinateMap | None = None) -> None:
        self.lower_bound, self.upper_bound = lower, upper
        self.mapping = mapping or CoordinateMap.between(lower, upper)

    def check(self, value: Tensor) -> Tensor:
        """Whether each element lies within the bounds."""
        return (self.lower_bound <= value) & (value <= self.upper_bound)


@biject_to.register(Bounds)
class Coordinates(Transform):
    """The bijection from unconstrained coordinates onto `Bounds`."""

    domain = constraints.real
    codomain: Bounds
    bijective = True

    def __init__(self, bounds: Bounds) -> None:
        super().__init__()
        self.codomain = bounds

    def log_abs_det_jacobian(self, coordinate: Tensor, value: Tensor) -> Tensor:
        """The log slope of each element."""
        if (walls := self.codomain.mapping.walls) is None:
            return self._apply("log_slope", coordinate)
        return self._apply("log_slope", walls.value(coordinate)) + walls.log_slope(coordinate)

    def _call(self, coordinate: Tensor) -> Tensor:
        walls = self.codomain.mapping.walls
        return self._apply("value", walls.value(coordinate) if walls else coordinate)

    def _inverse(self, value: Tensor) -> Tensor:
        coordinate, walls = self._apply("coordinate", value), self.codomain.mapping.walls
        return walls.coordinate(coordinate) if walls else coordinate

    def _apply(self, function: str, argument: Tensor) -> Tensor:
        lower, upper = self.codomain.lower_bound, self.codomain.upper_bound
        mapping = self.codomain.mapping
        if len(mapping.kinds) > 1:
            # Each map then runs on all elements, and infinities would spoil its gradient.
            lower, upper = lower.clamp(min=-1e300), upper.clamp(max=1e300)
        extras = {
            _Unbounded: (mapping.center, mapping.scale),
            _Above: (lower,),
            _Below: (upper,),
            _Between: (lower, upper),
        }
        result = argument
        for index, (kind, mask) in enumerate(mapping.kinds.items()):
            part = getattr(kind, function)(argument, *extras[kind])
            result = torch.where(mask, part, result) if index else part
        return result
