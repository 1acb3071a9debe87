"""Monte Carlo objectives that use the candidates, on samples that have a member dimension.

BoTorch hands an objective `samples x b x member x q x m` outcomes, and `b x q x d` candidates. In
`samples[..., 0] - X[..., 2]` the candidates' t-batch then lines up with the members.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from botorch.acquisition.multi_objective.objective import (
    IdentityMCMultiOutputObjective,
    WeightedMCMultiOutputObjective,
)
from botorch.acquisition.objective import IdentityMCObjective, LinearMCObjective
from botorch.posteriors.fully_bayesian import MCMC_DIM
from torch import Tensor

from gpnuts.ensemble.stacking import mix_in

IGNORE_CANDIDATES = (
    IdentityMCObjective,
    LinearMCObjective,
    IdentityMCMultiOutputObjective,
    WeightedMCMultiOutputObjective,
)

# Not an attribute, because the attributes are shared with the user's own objective.
_NEEDS_MEMBERS: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


class AlignedObjective:
    """Comes before an objective's own class, and repeats the candidates for each member.

    An objective that makes room for the members itself gets the candidates as they are.
    """

    def __call__(self, samples: Tensor, X: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        def call(samples: Tensor, X: Tensor | None) -> Tensor:
            return own.__call__(samples, X, *args, **kwargs)

        own: Any = super()
        # Candidates with no t-batch broadcast as they are. Samples have one dimension more than
        # their candidates for the draws, and another for the members.
        if X is None or X.dim() < 3 or samples.dim() < X.dim() + 2:
            return call(samples, X)
        if self not in _NEEDS_MEMBERS:
            _NEEDS_MEMBERS[self] = _confuses_t_batch_and_members(call, samples, X)
        if _NEEDS_MEMBERS[self]:
            X = X.unsqueeze(MCMC_DIM).repeat_interleave(samples.shape[MCMC_DIM], dim=MCMC_DIM)
        return call(samples, X)


def aligned(objective: Any) -> Any:
    """Return an `AlignedObjective` that shares all its state with an objective, which is kept."""
    if type(objective) in IGNORE_CANDIDATES or isinstance(objective, AlignedObjective):
        return objective
    twin = object.__new__(type(objective))
    twin.__dict__ = vars(objective)
    mix_in(twin, AlignedObjective)
    return twin


def _confuses_t_batch_and_members(call: Callable[..., Tensor], samples: Tensor, X: Tensor) -> bool:
    """Try an objective on a t-batch of another size than the ensemble, where a mix-up shows."""
    size = samples.shape[MCMC_DIM] + 1
    samples = samples.detach()[..., :1, :, :, :].repeat_interleave(size, dim=MCMC_DIM - 1)
    X = X.detach()[..., :1, :, :].repeat_interleave(size, dim=MCMC_DIM)
    try:
        values = call(samples, X)
    except Exception:  # a fault of another kind comes up again in the real call
        return True
    # A single member broadcasts against the t-batch, and raises nothing.
    return values.shape[samples.dim() - 4 :][:2] == (size, size)
