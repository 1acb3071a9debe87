"""What the rest of variational inference asks of a guide."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpnuts.errors import GPNutsError
from gpnuts.world import RVIdentifier, World
from gpnuts.world.world import Values

Params = dict[RVIdentifier, Tensor]

MAX_FAILURES = 100  # Draws in a row without a finite loss.


class Draw(NamedTuple):
    """One draw from a guide.

    Attributes:
        world: The model at the drawn values.
        log_ratio: The log of the model's joint density over the guide's.
        score: The log density of the draws that no gradient flows through, if there are any.
    """

    world: World
    log_ratio: Tensor
    score: Tensor | None


class Guide(Protocol):
    """An approximate posterior.

    Attributes:
        params: The first value of each, in float64.
        queries: What its samples hold.
        roots: The variables and functionals from which all of its code is reached.
        is_point: Whether some variable's guide is a single value, with no density.
    """

    params: Params
    queries: list[RVIdentifier]
    roots: list[RVIdentifier]
    is_point: bool

    def draw(self, params: Params, is_reparameterised: bool) -> Draw:
        """Draw once, by torch's random functions."""

    def given(self, observations: Values) -> "Guide":
        """Return the same guide for other observations."""

    def distribution(self, node: RVIdentifier, world: World) -> Distribution | None:
        """Return a variable's guide given the others in `world`, if that has a closed form."""


def sound_draw(guide: Guide, params: Params) -> Draw:
    """Return a draw with a finite log ratio, or raise an error that says why there is none."""
    for _ in range(MAX_FAILURES):
        try:
            draw = guide.draw(params, False)
            if (flaw := draw.world.flaw()) is None and draw.log_ratio.isfinite():
                return draw
        except torch.linalg.LinAlgError as error:
            flaw = f"a matrix cannot be factorised ({error}). Add jitter to its diagonal"
    raise GPNutsError(
        f"The loss is not finite at any of {MAX_FAILURES} draws from the guide: "
        f"{flaw or 'the guide overflows'}. If this came during a fit, lower the learning rate."
    )


class Delta(Distribution):
    """All mass at `v`: the guide of a point estimate."""

    support, has_rsample = constraints.real, True

    def __init__(self, v: Tensor, event_dim: int = 0) -> None:
        self.v, rank = v, v.dim() - event_dim
        super().__init__(v.shape[:rank], v.shape[rank:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.v

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.v.expand((*sample_shape, *self.v.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.zeros(value.shape[: value.dim() - len(self.event_shape)], dtype=self.v.dtype)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "Delta":
        return Delta(self.v.expand((*batch_shape, *self.event_shape)), len(self.event_shape))


class Marginal(Distribution):
    """One variable's share of a joint guide, which can be sampled but has no density."""

    def __init__(self, draw: Callable[[int], Tensor], shape: torch.Size) -> None:
        self._draw = draw
        super().__init__(event_shape=shape, validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        count = torch.Size(sample_shape).numel()
        return self._draw(count).reshape((*sample_shape, *self.event_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        raise GPNutsError("A flow gives no density for a single variable. Use its samples.")
