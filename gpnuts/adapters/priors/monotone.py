"""Priors on an elementwise monotone function of a parameter: its Jacobian, and their support."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import Tensor

from gpnuts.adapters.coordinates import Bounds, Coordinates
from gpnuts.adapters.parameters import Hyperparameter, load
from gpnuts.adapters.priors.terms import PriorTerm

Values = Mapping[Hyperparameter, Tensor]
Scale = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]
Line = tuple[Scale, Scale, Tensor, list[bool]]
"""Scales on which a function is straight, two points on it, and which of its edges are finite."""

# Steps in the sampler's coordinates, at which a function is examined.
_SWEEP = (-30.0, -10.0, -3.0, -1.0, 0.0, 1.0, 3.0, 10.0, 30.0)
_LINEAR: Scale = (torch.positive, torch.positive)
_LOGARITHMIC: Scale = (torch.log, torch.exp)


def probe(parameter: Hyperparameter, roll: int = 0, bounds: Bounds | None = None) -> Tensor:
    """A value inside its bounds, or other ones, near the model's own, with distinct elements."""
    coordinates = Coordinates(bounds or Bounds(parameter.lower, parameter.upper))
    center = coordinates.inv(parameter.initial).nan_to_num(0, 0, 0).mean()
    ramp = torch.linspace(0.1, 0.9, parameter.shape.numel(), dtype=torch.float64).roll(roll)
    return coordinates(center + ramp.view(parameter.shape))


@dataclass(eq=False)
class MonotonePrior:
    """A prior whose value is, element by element, a monotone function of one parameter.

    All methods expect `parents` to be loaded, and leave another value of the parameter loaded.

    Attributes:
        parents: The other parameters that the function or the prior depends on.
        mask: The parameter's elements that the prior is on.
        source: For each of them, its place in the flattened value; `None` for the identity.
        is_density: Whether the prior is those elements' density, and not an extra factor.
        is_restrictive: Whether the support cuts off values that the constraint allows.
        line: What inverts the function in closed form, if anything does.
    """

    term: PriorTerm
    parameter: Hyperparameter
    parents: list[Hyperparameter]
    mask: Tensor
    source: Tensor | None = None
    is_density: bool = True
    is_restrictive: bool = True
    line: Line | None = field(default=None, repr=False)

    def log_prob(self, value: Tensor) -> Tensor:
        """The prior's log density, a scalar. If `is_density`, it has the function's Jacobian."""
        log_slope = None
        if self.is_density and self.source is not None:
            with torch.enable_grad():
                nudge = torch.zeros(value.shape, dtype=value.dtype)
                self.parameter.load(value + nudge.requires_grad_())
                (slope,) = torch.autograd.grad(self.term.value().sum(), nudge, create_graph=True)
            log_slope = torch.where(self.mask, slope, 1.0).abs().log().sum()
        self.parameter.load(value)
        return self.term.log_prob() if log_slope is None else self.term.log_prob() + log_slope

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The prior's support, pulled back to the parameter."""
        if self.source is None:
            lower, upper = self._edges(self.parameter.lower)
            return lower, upper
        if self.line is not None:
            lower, upper = self._bounds_by_line()
        elif self.is_restrictive and not self.parents:
            lower, upper = self._bounds_by_bisection()
        else:
            lower, upper = self.parameter.lower, self.parameter.upper
        return lower.where(self.mask, -math.inf), upper.where(self.mask, math.inf)

    def reach(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest value of the function within the parameter's bounds."""
        ends = []
        for end in self.parameter.lower, self.parameter.upper:
            self.parameter.load(end)
            ends.append(self.term.value())
        return torch.minimum(*ends), torch.maximum(*ends)

    def examined(self) -> "MonotonePrior | None":
        """Return a copy with a way to pull the support back, or `None` if it is not monotone."""
        points = self._away(torch.tensor(_SWEEP).view(-1, *[1] * self.mask.ndim))
        images = torch.stack([self._at(point)[0] for point in points])
        steps, rounding = images.diff(dim=0), 1e-12 * images[1:].abs()
        turns = (steps > rounding).any(0) & (steps < -rounding).any(0)
        if turns[self.mask].any():
            return None
        _, lower, upper = self._at(points[0])
        edges = torch.stack([lower, upper])[:, self.mask]
        outside = ~((lower <= images) & (images <= upper))[:, self.mask]
        # Where a parent may carry the value across an edge, the sweep proves nothing.
        movable = bool(self.parents) and bool((edges.isfinite() & (edges != 0)).any())
        if not movable and not outside.any():
            return replace(self, is_restrictive=False)
        return replace(self, line=self._find_line(points[1:-1], images[1:-1], edges))

    def _edges(self, like: Tensor) -> list[Tensor]:
        support = self.term.support()
        assert support is not None
        edges = (torch.as_tensor(edge, dtype=like.dtype) for edge in support)
        return [torch.broadcast_tensors(edge, like)[0].reshape(like.shape) for edge in edges]

    def _at(self, point: Tensor) -> list[Tensor]:
        """The function and the support's two edges, arranged like the parameter."""
        self.parameter.load(point)
        image = self.term.value()
        return [item.flatten()[self.source] for item in (image, *self._edges(image))]

    def _away(self, step: Tensor | float) -> Tensor:
        """The value `step` away from the probe; steps grow exponentially where it is unbounded."""
        lower, upper = self.parameter.lower, self.parameter.upper
        coordinates, step = Coordinates(Bounds(lower, upper)), torch.as_tensor(step).double()
        step = torch.where(lower.isinf(), torch.where(upper.isinf(), step.sinh(), -step), step)
        return coordinates(coordinates.inv(probe(self.parameter)) + step)

    def _find_line(self, points: Tensor, images: Tensor, edges: Tensor) -> Line | None:
        for inner, outer in product((_LOGARITHMIC, _LINEAR), repeat=2):
            slopes = (outer[0](images).diff(dim=0) / inner[0](points).diff(dim=0))[:, self.mask]
            finite = outer[0](edges).isfinite()
            if torch.allclose(slopes, slopes[3], 1e-6, 0) and (finite == finite[:, :1]).all():
                return inner, outer, points[3:5], finite[:, 0].tolist()
        return None

    def _bounds_by_line(self) -> tuple[Tensor, Tensor]:
        """Invert in closed form, so that the bounds follow the parents with their gradient."""
        assert self.line is not None
        (inward, outward), (straighten, _), points, finite = self.line
        image, *edges = self._at(points[0])
        first, second = straighten(image), straighten(self._at(points[1])[0])
        slope = (second - first) / (inward(points[1]) - inward(points[0]))
        beyond = torch.where(slope > 0, math.inf, -math.inf)
        low, high = (
            outward(inward(points[0]) + (straighten(edge) - first) / slope) if used else otherwise
            for edge, used, otherwise in zip(edges, finite, (-beyond, beyond), strict=True)
        )
        return torch.minimum(low, high), torch.maximum(low, high)

    def _bounds_by_bisection(self) -> tuple[Tensor, Tensor]:
        rising = self._at(self._away(1e-3))[0] > self._at(self._away(0.0))[0]
        bounds = []
        for outward, own in ((-1, self.parameter.lower), (1, self.parameter.upper)):
            outer = torch.full_like(own, outward * 300.0)
            inner = -outer
            for _ in range(64):
                middle = (inner + outer) / 2
                image, lower, upper = self._at(self._away(middle))
                beyond = torch.where(rising == (outward > 0), image > upper, image < lower)
                beyond |= image.isnan() & (outward * middle > 0)
                inner, outer = inner.where(beyond, middle), middle.where(beyond, outer)
            bounds.append(self._away(inner).where(outer != outward * 300.0, own))
        return bounds[0], bounds[1]


def intersect(
    bounds: tuple[Tensor, Tensor], monotones: list[MonotonePrior]
) -> tuple[Tensor, Tensor]:
    """Narrow a parameter's bounds to the supports of these priors on it."""
    for monotone in monotones:
        lower, upper = monotone.bounds()
        bounds = torch.maximum(bounds[0], lower), torch.minimum(bounds[1], upper)
    return bounds


def find_monotone(
    term: PriorTerm, parameter: Hyperparameter, parents: list[Hyperparameter], probes: Values
) -> MonotonePrior | None:
    """Return `None` unless `term` is elementwise monotone in `parameter`, given the others."""
    load(probes)
    if term.support() is None:
        return None
    if term.value() is probes[parameter]:
        return MonotonePrior(
            term, parameter, parents, torch.ones_like(parameter.lower, dtype=torch.bool)
        )
    # At a single point, `min` and `sort` look elementwise too.
    source, other = (_sources(term, parameter, probe(parameter, roll)) for roll in (0, 1))
    if source is None or other is None or not torch.equal(source, other):
        return None
    monotone = MonotonePrior(term, parameter, parents, source >= 0, source.clamp(min=0))
    with torch.no_grad():
        return monotone.examined()


def _sources(term: PriorTerm, parameter: Hyperparameter, point: Tensor) -> Tensor | None:
    """Match the parameter's elements one to one with the value's; -1 for those left over.

    Weighting the value's elements multiplies each partial derivative by the weight of its match.
    """
    parameter.load(point.requires_grad_())
    value = term.value().flatten()
    if not value.requires_grad or not len(value):
        return None
    weights = torch.arange(2, len(value) + 2).to(value).sqrt()
    plain, weighted = (
        torch.autograd.grad(value, point, weight, retain_graph=True, materialize_grads=True)[0]
        for weight in (torch.ones_like(weights), weights)
    )
    used = plain != 0
    ratios, order = (weighted / plain)[used].sort()
    if len(ratios) != len(weights) or not torch.allclose(ratios, weights, rtol=1e-9, atol=0):
        return None
    return torch.full_like(used, -1, dtype=torch.long).masked_scatter(used, order.argsort())
