"""Each sampled parameter's distribution, given the parameters that its prior depends on."""

from collections.abc import Callable
from functools import partial

from gpytorch.priors import SmoothedBoxPrior
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints

from gpnuts.adapters.coordinates import Bounds, CoordinateMap, Walls
from gpnuts.adapters.parameters import Hyperparameter, load
from gpnuts.adapters.priors.descriptions import describe
from gpnuts.adapters.priors.hierarchies import find_bell
from gpnuts.adapters.priors.monotone import MonotonePrior, Values, intersect
from gpnuts.errors import GPNutsError
from gpnuts.world.centring import Spread


class UnnormalisedDensity(Distribution):
    """A log density over a whole tensor, known up to the constant that truncation changes."""

    arg_constraints: dict[str, constraints.Constraint] = {}

    def __init__(
        self,
        like: Tensor,
        support: constraints.Constraint,
        log_prob: Callable[[Tensor], Tensor],
        spread: Callable[[], Spread | None] = lambda: None,
    ) -> None:
        self.unconstrained_spread = spread
        self.like, self._support, self._log_prob = like, support, log_prob
        super().__init__(event_shape=like.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        """Where the density is positive."""
        return self._support

    def log_prob(self, value: Tensor) -> Tensor:
        """The log density, a scalar."""
        return self._log_prob(value)


class Site:
    """A sampled parameter with its priors.

    Args:
        parameter: The parameter.
        monotones: The priors that are elementwise monotone in it.
        default: The prior for the elements in `without_density`, and the parameter's typical size.
        without_density: The mask of the elements whose density is none of those priors.
        probes: A valid value for each trainable parameter.
        limits: The bounds of its constraint, or narrower ones.

    Attributes:
        parents: The parameters that its priors depend on.
        bounds: `limits`, intersected with the supports that no parent moves.
    """

    def __init__(
        self,
        parameter: Hyperparameter,
        monotones: list[MonotonePrior],
        default: Distribution,
        without_density: Tensor,
        probes: Values,
        limits: tuple[Tensor, Tensor],
    ) -> None:
        self.parameter, self.monotones, self.default = parameter, monotones, default
        self.without_density = without_density
        self.uses_default = bool(without_density.any())
        self.parents = list(
            dict.fromkeys(parent for monotone in monotones for parent in monotone.parents)
        )
        self._moving = [
            monotone for monotone in monotones if monotone.parents and monotone.is_restrictive
        ]
        load(probes)
        self.bounds = self._fixed_bounds(
            limits, [monotone for monotone in monotones if not monotone.parents]
        )
        self.mapping = CoordinateMap.between(*intersect(self.bounds, self._moving))
        boxes = [
            monotone for monotone in monotones if isinstance(monotone.term.prior, SmoothedBoxPrior)
        ]
        if boxes and boxes[0].source is None:
            box = boxes[0].term.prior
            walls = (side.expand_as(without_density[None])[0] for side in (box.a, box.b, box.sigma))
            self.mapping.walls = Walls.at(Bounds(*self.bounds), *walls)
        elif isinstance(default, Normal):
            self.mapping.center, self.mapping.scale = default.loc, default.scale
        bells = (find_bell(monotone, probes) for monotone in monotones if not boxes)
        self._bell = next(filter(None, bells), None)

    def distribution(self, parents: Values) -> UnnormalisedDensity:
        """The parameter's distribution, given its parents' values."""
        load(parents)
        support = Bounds(*intersect(self.bounds, self._moving), self.mapping)
        log_prob, spread = partial(self._log_prob, parents), partial(self._spread, parents, support)
        return UnnormalisedDensity(self.parameter.lower, support, log_prob, spread)

    def _spread(self, parents: Values, support: Bounds) -> Spread | None:
        return self._bell.spread(parents, support) if self._bell else None

    def _log_prob(self, parents: Values, value: Tensor) -> Tensor:
        load(parents)
        terms = [monotone.log_prob(value) for monotone in self.monotones]
        if self.uses_default:
            by_element = self.default.log_prob(value)
            terms.append(
                (by_element.where(self.without_density, 0.0) if terms else by_element).sum()
            )
        return sum(terms[1:], terms[0])

    def _fixed_bounds(
        self, own: tuple[Tensor, Tensor], monotones: list[MonotonePrior]
    ) -> tuple[Tensor, Tensor]:
        lower, upper = intersect(own, monotones)
        if not (lower < upper).all():
            priors = " and ".join(describe(monotone.term.prior) for monotone in monotones)
            raise GPNutsError(
                f"No value of {self.parameter.name} lies both within its bounds, "
                f"[{own[0].max():.3g}, {own[1].min():.3g}], and in the support of its prior, "
                f"{priors}. Widen the constraint or change the prior."
            )
        return lower, upper
