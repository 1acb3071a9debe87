"""From the sampler's results to a hyperposterior, and to the raw values of the members."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gpnuts.adapters import batches
from gpnuts.adapters.posterior import Posterior
from gpnuts.adapters.priors.conditionals import Site
from gpnuts.adapters.priors.descriptions import describe
from gpnuts.adapters.priors.monotone import MonotonePrior
from gpnuts.adapters.priors.simulation import prior_samples
from gpnuts.adapters.quantities import BUFFER, DERIVED, NATURAL, SHOWN, Key
from gpnuts.hyperposterior import PriorInfo, Role
from gpnuts.sampling import Result

Item = TypeVar("Item")


def gather(whole: Posterior, results: list[Result], batch_shape: torch.Size) -> dict[Key, Tensor]:
    """Each quantity's draws for the whole batch, `[chain, draw, *shape]`."""
    columns = zip(*(result.reports for result in results), strict=True)
    return {
        key: torch.from_numpy(np.ascontiguousarray(batches.join(list(column), batch_shape)))
        for key, column in zip(whole.quantities.keys, columns, strict=True)
    }


def shown(quantities: dict[Key, Tensor]) -> dict[str, Tensor]:
    """The quantities that the user sees, by name."""
    kinds = (NATURAL, SHOWN, DERIVED)
    return {name: value for (kind, name), value in quantities.items() if kind in kinds}


def renamed(table: dict[str, Item], whole: Posterior, gp: nn.Module) -> dict[str, Item]:
    """The entries that belong to one of the GPs of `whole`, under that model's own paths."""
    if gp is whole.model:
        return table
    names: dict[str, str] = {}
    parameters = {slot: p for p in (*whole.nodes, *whole.held) for slot in p.slots}
    paths = {module: path for path, module in whole.model.named_modules()}
    for path, module in gp.named_modules():
        prefix = f"{path}.".lstrip(".")
        for name in (*getattr(module, "derived_quantities", ()), *module._buffers):
            names[f"{paths[module]}.{name}"] = prefix + name
        for (owner, key), parameter in parameters.items():
            if owner is module:
                names.setdefault(parameter.path, prefix + key)
                names.setdefault(parameter.name, prefix + key.removeprefix("raw_"))
    return {names[name]: item for name, item in table.items() if name in names}


def raw_draws(whole: Posterior, quantities: dict[Key, Tensor]) -> dict[str, Tensor]:
    """The parameters and buffers that the modules hold, by path, each `[chain, draw, *shape]`."""
    raw = {path: value for (kind, path), value in quantities.items() if kind == BUFFER}
    for name, site in whole.sites.items():
        lower, upper = site.parameter.lower, site.parameter.upper
        # A draw that was rounded onto a bound would have an infinite raw value.
        inside = quantities[NATURAL, name].clamp(lower.nextafter(upper), upper.nextafter(lower))
        raw[site.parameter.path] = site.parameter.to_raw(inside)
    return raw


def sample_stats(results: list[Result]) -> dict[str, Tensor]:
    """`[chain, draw]`, with a last dimension for the problems if there are several."""
    return {
        name: torch.from_numpy(np.stack([result.stats[name] for result in results], -1)).squeeze(-1)
        for name in results[0].stats
    }


def priors(whole: Posterior) -> dict[str, PriorInfo]:
    """What the fit assumed about each parameter."""
    sampled = {name: _sampled(whole, site) for name, site in whole.sites.items()}
    held = {p.name: PriorInfo("held", "", _bound(p.lower), _bound(p.upper)) for p in whole.held}
    derived = {
        name: PriorInfo("derived") for kind, name in whole.quantities.keys if kind == DERIVED
    }
    samples = prior_samples(whole.model, whole.sites.values(), set().union(*whole.factors.values()))
    infos = sampled | derived | held
    return {name: replace(info, samples=samples.get(name)) for name, info in infos.items()}


def _sampled(whole: Posterior, site: Site) -> PriorInfo:
    factors = [term for term, used in whole.factors.items() if site.parameter in used]
    words = list(map(_describe_monotone, site.monotones))
    if site.uses_default:
        words.insert(0, describe(site.default))
    words += [f"{describe(term.prior)} as a factor" for term in factors]
    role: Role = "default"
    if any(monotone.is_density for monotone in site.monotones):
        role = "user"
    elif factors:
        role = "factor"
    return PriorInfo(role, ", times ".join(words), _bound(site.bounds[0]), _bound(site.bounds[1]))


def _describe_monotone(monotone: MonotonePrior) -> str:
    function = "" if monotone.source is None else " on a function of it"
    given = ", ".join(parent.attribute for parent in monotone.parents)
    return describe(monotone.term.prior) + function + (f" given {given}" if given else "")


def _bound(bound: Tensor) -> float | Tensor:
    values = bound.unique()
    return values.item() if len(values) == 1 else bound.clone()
