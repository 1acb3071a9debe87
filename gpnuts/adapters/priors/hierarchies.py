"""Finds the middle and the width of a prior whose width is itself sampled, however it is written.

Such a prior makes a funnel, which the sampler avoids once it knows the two.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpnuts.adapters.coordinates import Bounds, Coordinates
from gpnuts.adapters.parameters import load
from gpnuts.adapters.priors.monotone import MonotonePrior, Values
from gpnuts.world.centring import Spread, spread_of
from gpnuts.world.supports import bijection


@dataclass
class Bell:
    """A prior that is a bell curve in its parameter, or in that parameter's logarithm.

    Attributes:
        anchor: A point on that scale, around which the curve is measured.
    """

    prior: MonotonePrior
    is_logarithmic: bool
    anchor: Tensor

    def spread(self, parents: Values, support: Bounds) -> Spread:
        """Return where the prior lies on the sampler's coordinates, given its parents."""
        load(parents)
        middle, width = self.measure()
        low, high = support.lower_bound.clamp(min=-1e300), support.upper_bound.clamp(max=1e300)
        if self.is_logarithmic:
            low, high = low.clamp(min=1e-300).log(), high.log()
        # The coordinates have no place for what lies beyond a bound.
        width = width.minimum((high - low) / 4)
        middle = middle.maximum(low + width).minimum(high - width)
        if self.is_logarithmic:
            middle = middle.exp()
            width = width * middle
        coordinates = Coordinates(support)
        loc = coordinates.inv(middle)
        return Spread(loc, width * (-coordinates.log_abs_det_jacobian(loc, middle)).exp())

    def measure(self, step: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the middle and the width, from a parabola through three log densities."""
        left, centre, right = (self._log_density(self.anchor + k * step) for k in (-1, 0, 1))
        variance = step**2 / (2 * centre - left - right)
        return self.anchor + variance * (right - left) / (2 * step), variance.sqrt()

    def _log_density(self, point: Tensor) -> Tensor:
        """For each element, up to a constant. A known family counts as a Gaussian like it."""
        term, source = self.prior.term, self.prior.source
        self.prior.parameter.load(point.exp() if self.is_logarithmic else point)
        argument, value = term.argument(), term.value()
        with term.redirect:
            transform = bijection(term.prior)
            free = transform.inv(value)
            if (spread := spread_of(term.prior)) is not None and spread.coupling is None:
                terms = -((free - spread.loc) / spread.scale).square() / 2
            else:
                terms = term.prior.log_prob(argument) + transform.log_abs_det_jacobian(free, value)
        return terms.reshape(point.shape) if source is None else terms.flatten()[source]


def find_bell(prior: MonotonePrior, probes: Values) -> Bell | None:
    """Return `None` unless the prior is a bell curve whose width depends on its parents."""
    if not (prior.parents and prior.is_density and prior.mask.all()):
        return None
    leaves = {parent: probes[parent].clone().requires_grad_() for parent in prior.parents}
    value = probes[prior.parameter]
    for bell in Bell(prior, True, value.log()), Bell(prior, False, value + 1):
        try:
            with torch.enable_grad():
                load(leaves)
                (middle, width), (_, again) = bell.measure(), bell.measure(0.5)
                slopes = torch.autograd.grad(
                    width.log().sum(), [*leaves.values()], materialize_grads=True
                )
        except (NotImplementedError, RuntimeError, IndexError):  # It is not elementwise.
            break
        finally:
            load(probes)
        if torch.allclose(width, again, rtol=1e-6, atol=0) and width.isfinite().all():
            bell.anchor = middle.detach()
            return bell if any(slope.abs().max() > 1e-6 for slope in slopes) else None
    return None
