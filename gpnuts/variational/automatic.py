"""Guides over a model's flat, unconstrained coordinates: a Gaussian, a flow, or a point."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal, Transform, TransformedDistribution

from gpnuts.errors import GPNutsError, import_extra
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.variational.guide import Delta, Draw, Params
from gpnuts.world import FlatPotential, RVIdentifier, World, param
from gpnuts.world.densities import keeping_validation
from gpnuts.world.supports import bijection
from gpnuts.world.world import Values

Flow = nn.Module | Callable[[int], nn.Module]

MIN_HIDDEN, MAX_HIDDEN = 16, 256


@param
def automatic(name: str) -> Tensor:
    """The params of an automatic guide, which gives them their first values."""
    raise GPNutsError(f"This world's guide has no param {name!r}.")


class _Layers(nn.Module):
    """A flow as a module whose one call does all the work, so that its weights can be replaced."""

    def __init__(self, flow: nn.Module) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, x: Tensor, inverts: bool) -> tuple[Tensor, Tensor]:
        made = self.flow()
        transform: Any = getattr(made, "transform", made)
        if not isinstance(transform, Transform):
            raise GPNutsError(
                f"Calling the flow returned a {type(made).__name__}. Pass one of zuko's flows, or "
                "a module that returns a torch.distributions.Transform when it is called."
            )
        transform = transform.inv if inverts else transform
        if hasattr(transform, "call_and_ladj"):  # zuko's way to get both in one pass
            y, log_jacobian = transform.call_and_ladj(x)
        else:
            log_jacobian = transform.log_abs_det_jacobian(x, y := transform(x))
        return y, log_jacobian.sum()


def import_zuko() -> Any:
    """Importing it turns off the argument checks of all distributions, which this undoes."""
    with keeping_validation():
        return import_extra("zuko", "vi")


def default_flow(dim: int) -> nn.Module:
    """Return three masked autoregressive layers, which start as the identity."""
    zuko = import_zuko()
    width = min(max(2 * dim, MIN_HIDDEN), MAX_HIDDEN)
    # A smooth activation keeps the gradient continuous, for NUTS in the flow's coordinates.
    flow = zuko.flows.MAF(dim, transforms=3, hidden_features=(width, width), activation=nn.SiLU)
    for layer in flow.transform.transforms:
        for weights in (layer.hyper[-1] if dim > 1 else layer).parameters():
            nn.init.zeros_(weights)
    return flow


class FlatGuide:
    """A `Guide` that sends standard normal noise through any layers, then shifts and scales it.

    Args:
        potential: The model.
        queries: What samples hold.
        frame: The first means and deviations, which are also the params' units.
        flow: The layers, or a function that makes them for a number of coordinates.
        is_point: Whether there is no noise, so that the fit finds the posterior's mode.
    """

    def __init__(
        self,
        potential: FlatPotential,
        queries: list[RVIdentifier],
        frame: tuple[np.ndarray, np.ndarray],
        flow: Flow | None = None,
        is_point: bool = False,
    ) -> None:
        self.potential, self.queries, self.is_point = potential, queries, is_point
        self.roots = [*queries, *potential.layout]
        self._origin, self._unit = map(torch.tensor, frame)
        self._layers = None if flow is None else _layers_of(flow, potential.dim)
        names = ["loc"] if is_point else ["loc", "log_scale"]
        own = {name: torch.zeros_like(self._origin) for name in names}
        if self._layers:
            own |= {name: x for name, x in self._layers.named_parameters() if x.requires_grad}
        self._nodes = {name: RVIdentifier(automatic, (name,)) for name in own}
        self.params = potential.params | {self._nodes[name]: x for name, x in own.items()}

    @property
    def has_layers(self) -> bool:
        """Whether it is more than an affine map."""
        return self._layers is not None

    def given(self, observations: Values) -> "FlatGuide":
        other = copy.copy(self)
        other.potential = copy.copy(self.potential)
        other.potential.observations = dict(observations)
        return other

    def transport(self, params: Params, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the position that `noise`, `[dim]`, goes to, and the log Jacobian there."""
        (loc, log_scale), (moved, log_jacobian) = self._affine(params), self._flow(params, noise)
        return loc + log_scale.exp() * moved, log_jacobian + log_scale.sum()

    def draw(self, params: Params, is_reparameterised: bool) -> Draw:
        if self.is_point:  # A mode is that of the density on the variables' own scale.
            world = self.potential.evaluate(self._affine(params)[0], params=params)[1]
            return Draw(world, world.log_prob(), None)
        noise = torch.randn(self.potential.dim)
        position, log_jacobian = self.transport(params, noise)
        if not is_reparameterised:
            position, (loc, log_scale) = position.detach(), self._affine(params)
            noise, back = self._flow(params, (position - loc) / log_scale.exp(), inverts=True)
            log_jacobian = log_scale.sum() - back
        log_q = -(noise.square().sum() + len(noise) * math.log(math.tau)) / 2 - log_jacobian
        value, world = self.potential.evaluate(position, params=params)
        return Draw(world, -value - log_q, None if is_reparameterised else log_q)

    def distribution(self, node: RVIdentifier, world: World) -> Distribution | None:
        if self._layers:
            return None
        value, block = world.call(node), self.potential.layout[node]
        prior = world.get_variable(node).distribution
        if self.is_point:
            return Delta(value, len(prior.event_shape))
        moments = self._affine(world.params)
        loc, log_scale = (x[block.span].view(block.shape).to(value) for x in moments)
        normal, transform = Normal(loc, log_scale.exp()), bijection(prior)
        return normal if transform(loc) is loc else TransformedDistribution(normal, transform)

    def _affine(self, params: Params) -> tuple[Tensor, Tensor]:
        log_scale = 0 if self.is_point else params[self._nodes["log_scale"]]
        return self._origin + self._unit * params[self._nodes["loc"]], self._unit.log() + log_scale

    def _flow(self, params: Params, x: Tensor, inverts: bool = False) -> tuple[Tensor, Any]:
        if self._layers is None:
            return x, 0
        weights = {name: params[node] for name, node in self._nodes.items() if "." in name}
        return torch.func.functional_call(self._layers, weights, (x, inverts))


def _layers_of(flow: Flow, dim: int) -> _Layers:
    with OwnGenerator(0):
        module = copy.deepcopy(flow) if isinstance(flow, nn.Module) else flow(dim)
    layers = _Layers(module).to("cpu", torch.float64).eval()
    try:
        is_fit = layers(torch.zeros(dim, dtype=torch.float64), False)[0].shape == (dim,)
    except RuntimeError:
        is_fit = False
    if not is_fit:
        raise GPNutsError(
            f"The flow does not map {dim} numbers to {dim}, which is how many unconstrained "
            f"coordinates the latent variables have. Make it with features={dim}, or pass a "
            "function that makes it for any number."
        )
    return layers
