"""The loss of one draw from a guide."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.variational.guide import Draw

BASELINE_MEMORY, EVIDENCE_MEMORY = 0.9, 0.99  # Of the running means, for each draw.


def kl_reverse(log_ratio: Tensor) -> Tensor:
    """The discrepancy whose mean is KL(guide ‖ posterior): the negative ELBO."""
    return -log_ratio


def kl_forward(log_ratio: Tensor) -> Tensor:
    """The discrepancy whose mean is KL(posterior ‖ guide), which favours a wide guide."""
    # The last two terms have mean 0, and make the gradient vanish at an exact guide.
    return log_ratio.exp() * (log_ratio - 1) + 1


class Estimator(NamedTuple):
    """A way to estimate the gradient."""

    is_reparameterised: bool


monte_carlo_approximate_reparam = Estimator(True)
"""Differentiates through the draws. A guide without `rsample` gets the score function."""

monte_carlo_approximate_sf = Estimator(False)
"""Uses the score function for all guides, with a running baseline."""


class Objective(NamedTuple):
    """What a step minimises. The fields are keywords of `VariationalInfer.infer`."""

    discrepancy_fn: Callable[[Tensor], Tensor] = kl_reverse
    mc_approx: Estimator = monte_carlo_approximate_reparam
    subsample_factor: float = 1

    def check(self) -> None:
        """Raise unless all fields are valid."""
        if not isinstance(self.mc_approx, Estimator):
            raise GPNutsError(
                "mc_approx must be monte_carlo_approximate_reparam or monte_carlo_approximate_sf."
            )
        if not 0 < self.subsample_factor <= 1:
            raise GPNutsError(
                "subsample_factor is the share of the data that is observed, so it must be above "
                f"0 and at most 1, but it is {self.subsample_factor!r}."
            )

    def log_ratio(self, draw: Draw) -> Tensor:
        """Return the draw's log ratio, with the observations standing for all the data."""
        if self.subsample_factor == 1:
            return draw.log_ratio
        extra = 1 / self.subsample_factor - 1
        return draw.log_ratio + extra * draw.world.log_prob(draw.world.observations)

    def first_running(self, draw: Draw) -> Tensor:
        """Return the running means that `loss` starts from."""
        log_ratio = self.log_ratio(draw).detach()
        loss = self.discrepancy_fn(log_ratio * (self.discrepancy_fn is kl_reverse))
        return torch.stack([loss.reshape(()), log_ratio])

    def loss(self, draw: Draw, running: Tensor) -> Tensor:
        """Return the loss, with the gradient's estimate as its gradient.

        `running` holds the loss's running mean and the log evidence's. Their next values come
        back as the gradient for them, which spares the loop a second output.
        """
        log_ratio, (baseline, evidence) = self.log_ratio(draw), running.detach()
        if self.discrepancy_fn is not kl_reverse:
            # Any constant in the model's density leaves the best guide as it is. This one keeps
            # the ratios near 1, where their exponentials neither vanish nor overflow.
            latest = log_ratio.detach() + math.log1p(-EVIDENCE_MEMORY)
            evidence = torch.logaddexp(evidence + math.log(EVIDENCE_MEMORY), latest)
            log_ratio = log_ratio - evidence
        loss = self.discrepancy_fn(log_ratio).reshape(())
        excess = loss.detach() - baseline
        if draw.score is not None:
            loss = loss + excess * (draw.score - draw.score.detach())
        following = torch.stack([baseline + (1 - BASELINE_MEMORY) * excess, evidence])
        return loss + (following * (running - running.detach())).sum()
