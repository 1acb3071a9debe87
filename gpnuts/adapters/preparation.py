"""A short climb before sampling, which places inducing points and finds a latent GP's factors."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpnuts.adapters.coordinates import Bounds, Coordinates
from gpnuts.adapters.likelihoods.joint import Joint
from gpnuts.adapters.parameters import Hyperparameter, load
from gpnuts.adapters.posterior import Posterior
from gpnuts.modules.latent.propagation import Factors
from gpnuts.runtime.threads import blas_threads
from gpnuts.sampling.modes.climbing import climb

_TRIAL_STEPS = 6
_PLACING_ROUNDS, _PLACING_STEPS, _PLACED = 5, 40, 1e-3  # They end once each row gains no more.
_ROUNDS, _STEPS_IN_ROUND, _SETTLED = 6, 6, 0.25  # Rounds end once no coordinate moves further.
_MOST_SHARPENERS, _NUDGE = 4, 0.5


def prepare(posterior: Posterior, earlier: np.ndarray | None) -> dict[str, Tensor]:
    """Climb the variational bound, if there is a need, and leave the result as a start.

    Args:
        posterior: Its inducing points and its factors change.
        earlier: The hyperparameters' coordinates at the end of an earlier fit.

    Returns:
        The inducing points that were placed, by path.
    """
    joints = [term for term in posterior.terms if isinstance(term, Joint)]
    if not (joints or posterior.movable):
        return {}
    bound = _Bound(posterior, joints)
    starts = posterior.guesses() if earlier is None else earlier[None]
    with blas_threads.limit(1):
        point = bound.best_of(starts[:, : posterior.dim])
        for _ in range(_ROUNDS if joints else 0):
            bound.renew_factors(point)
            point, before = bound.climb(point, _STEPS_IN_ROUND)[1], point
            if abs(point - before)[: posterior.dim].max() < _SETTLED:
                break
        value, rows = math.inf, sum(term.observations.numel() for term in posterior.terms)
        for _ in range(_PLACING_ROUNDS if posterior.movable else 0):
            bound.renew_factors(point)
            last, (value, point) = value, bound.climb(point, _PLACING_STEPS)
            if not last - value > _PLACED * rows:
                break
        bound.renew_factors(point)
    for joint in joints:
        joint.gives_bound = False
    for parameter in posterior.movable:
        parameter.parameter.data = parameter.natural.detach()
        parameter.initial = parameter.parameter
        parameter.reset()
    posterior.found = bound.position(torch.tensor(point)).numpy()
    return {parameter.path: parameter.initial.detach() for parameter in posterior.movable}


class _Bound:
    """The potential of the hyperparameters alone, and of moves of the inducing points."""

    def __init__(self, posterior: Posterior, joints: list[Joint]) -> None:
        self._posterior, self._joints = posterior, joints
        self._sizes = [posterior.dim, *(p.shape.numel() for p in posterior.movable)]
        self._units = {p: _spread(p.initial) for p in posterior.movable}
        for joint in joints:
            joint.gives_bound = True

    def best_of(self, starts: np.ndarray) -> np.ndarray:
        """Return the best point after a few steps from each of the hyperparameters' `starts`."""
        points, found = np.pad(starts, [(0, 0), (0, sum(self._sizes[1:]))]), []
        for point in points if len(points) > 1 else ():
            self.renew_factors(point, afresh=True)
            found.append(self.climb(point, 0 if self._joints else _TRIAL_STEPS))
        best = min(found, key=lambda pair: pair[0])[1] if found else points[0]
        self._forget()
        return best

    def climb(self, point: np.ndarray, steps: int) -> tuple[float, np.ndarray]:
        """Return the value and the point after that many steps."""
        values, points = climb(self._evaluate, point[None], steps)
        return values[0], points[0]

    def position(self, point: Tensor) -> Tensor:
        """Put a point's inducing points into the model, and return its position."""
        coordinates, *moves = point.split(self._sizes)
        for (parameter, unit), move in zip(self._units.items(), moves, strict=True):
            parameter.load(parameter.initial + unit * move.view(parameter.shape))
        return self._posterior.with_scores(coordinates)

    @torch.no_grad()
    def renew_factors(self, point: np.ndarray, afresh: bool = False) -> None:
        """Fit the factors to a point, and learn how the likelihood's parameters sharpen them."""
        load(self._posterior.values_at(self.position(torch.tensor(point))))
        if afresh:
            self._forget()
        for joint in self._joints:
            factors, variances = joint.best_factors()
            if not all(x.isfinite().all() for x in factors):
                continue
            joint.factors, joint.sharpness = factors, None
            own = set(joint.model.likelihood.modules())
            sites = [x for x in self._posterior.sites.values() if x.parameter.owner in own]
            slopes = [
                _slope(joint, x.parameter, Coordinates(Bounds(*x.bounds)), variances)
                for x in sites[:_MOST_SHARPENERS]
            ]
            joint.sharpness = partial(_sharpness, slopes) if slopes else None

    def _forget(self) -> None:
        for joint in self._joints:
            joint.factors = Factors(*map(torch.zeros_like, joint.factors))

    def _evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with torch.enable_grad():
            leaf = torch.tensor(points[0], requires_grad=True)
            value = self._posterior.density(self.position(leaf))[0]
            is_finite = math.isfinite(value.item())
            gradient = torch.autograd.grad(value, leaf)[0] if is_finite else leaf * math.nan
        if not gradient.isfinite().all():
            return np.array([math.inf]), np.zeros_like(points)
        return np.array([value.item()]), gradient.numpy()[None]


Slope = tuple[Hyperparameter, Coordinates, Tensor, Tensor]
"""A parameter, its coordinates, their present values, and the log sharpness for a unit of each."""


def _slope(
    joint: Joint, parameter: Hyperparameter, coordinates: Coordinates, variances: Tensor
) -> Slope:
    value = parameter.natural
    parameter.load(coordinates((origin := coordinates.inv(value)) + _NUDGE))
    ratio = (joint.best_factors()[0].precisions @ variances) / (
        joint.factors.precisions @ variances
    )
    parameter.load(value)
    slope = (ratio.log().nan_to_num(0, 0, 0) / _NUDGE).clamp(-2, 2)
    return parameter, coordinates, origin, slope / value.numel()


def _sharpness(slopes: list[Slope]) -> Tensor:
    terms = [
        (slope * (coordinates.inv(parameter.natural) - origin)).sum()
        for parameter, coordinates, origin, slope in slopes
    ]
    return sum(terms[1:], terms[0]).exp()


def _spread(points: Tensor) -> Tensor:
    """Return the deviation of each column, by which a move is the same in any units."""
    deviation = points.std(-2, correction=0, keepdim=True)
    return deviation.where(deviation > 0, 1.0)
