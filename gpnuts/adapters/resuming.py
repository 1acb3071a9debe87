"""What one fit hands on to the next."""

from typing import Any

import numpy as np
import torch

from gpnuts.adapters.coordinates import Bounds, Coordinates
from gpnuts.adapters.posterior import Posterior
from gpnuts.adapters.priors.conditionals import Site
from gpnuts.errors import GPNutsError
from gpnuts.hyperposterior import Hyperposterior

State = dict[str, np.ndarray]

_BY_COORDINATE = ("position", "visited", "travel")


def remember(whole: Posterior, parts: list[Posterior], states: list[State]) -> dict[str, Any]:
    """Return `Hyperposterior.warm`: each part's sampler state, and the coordinates it is in."""
    frames = [
        {
            name: torch.stack([site.mapping.center, site.mapping.scale]).numpy()
            for name, site in part.sites.items()
        }
        for part in parts
    ]
    bounds = [
        {name: torch.stack(site.bounds).numpy() for name, site in _limited(part).items()}
        for part in parts
    ]
    states = list(map(_without_scores, parts, states))
    return {"structure": _structure(whole), "states": states, "frames": frames, "bounds": bounds}


def difference(whole: Posterior, earlier: Hyperposterior) -> list[str]:
    """The sampled parameters that only one of the two has."""
    before = earlier.warm["structure"] if earlier.warm else []
    return sorted(set(before) ^ set(_structure(whole)))


def resume(whole: Posterior, parts: list[Posterior], earlier: Hyperposterior) -> list[State | None]:
    """Return the sampler's state for each part, and put the parts in that state's coordinates."""
    if differing := difference(whole, earlier):
        raise GPNutsError(
            "warm_start comes from a model of another structure. Only one of the two samples "
            f"{'; '.join(differing)}. Pass a fit of the same model, or leave warm_start out."
        )
    if len(earlier.warm["states"]) != len(parts):
        return [None] * len(parts)
    for part, frames in zip(parts, earlier.warm["frames"], strict=True):
        for name, site in part.sites.items():
            center, scale = torch.tensor(frames[name])
            mapping = site.mapping
            # After a change of units the new frame is better: it moves along with the posterior.
            near = ((mapping.center - center).abs() < scale) & (
                (mapping.scale / scale).log().abs() < 1
            )
            mapping.center, mapping.scale = (
                center.where(near, mapping.center),
                scale.where(near, mapping.scale),
            )
    bounds = earlier.warm.get("bounds", [{}] * len(parts))  # A saved fit may have none.
    return list(
        map(_with_scores, parts, map(_within_new_bounds, parts, earlier.warm["states"], bounds))
    )


def _without_scores(part: Posterior, state: State) -> State:
    """A latent function's scores mean nothing for other data, and their number changes."""
    return state | {key: state[key][..., : part.dim].copy() for key in _BY_COORDINATE}


def _with_scores(part: Posterior, state: State) -> State:
    """Add scores that are standard normal, as good factors leave them."""
    if not (count := part.potential.dim - part.dim):
        return state
    chains, points = state["visited"].shape[:2]
    normal = np.random.default_rng(0).standard_normal((chains, points, 1, count))
    scores = normal[:, 0, 0], normal.repeat(2, axis=2), np.full(count, 2.0)
    pairs = zip(_BY_COORDINATE, scores, strict=True)
    return state | {key: np.concatenate([state[key], new], -1) for key, new in pairs}


def _limited(part: Posterior) -> dict[str, Site]:
    """The sites whose bounds are those of a default prior, and so move with the data."""
    return {
        name: site
        for name, site in part.sites.items()
        if not site.monotones
        and not all(map(torch.equal, site.bounds, (site.parameter.lower, site.parameter.upper)))
    }


def _within_new_bounds(part: Posterior, state: State, bounds: dict[str, np.ndarray]) -> State:
    """Give the state's points the coordinates that their values have now, where they have any."""
    state = state | {key: state[key].copy() for key in ("position", "visited")}
    for name, site in _limited(part).items():
        parameter = site.parameter
        before = (
            torch.tensor(bounds[name]) if name in bounds else (parameter.lower, parameter.upper)
        )
        old, new = Coordinates(Bounds(*before)), Coordinates(Bounds(*site.bounds))
        span = part.potential.layout[part.nodes[parameter]].span
        for points in state["position"][..., span], state["visited"][..., 0, span]:
            coordinates = torch.tensor(points).view(-1, *parameter.shape)
            moved = new.inv(old(coordinates)).reshape(points.shape).numpy()
            np.copyto(points, moved, where=np.isfinite(moved))
    return state


def _structure(whole: Posterior) -> list[str]:
    return [
        f"{name} {list(site.parameter.shape)} of {type(site.parameter.owner).__name__}"
        for name, site in whole.sites.items()
    ]
