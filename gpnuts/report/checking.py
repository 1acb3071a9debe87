"""The groups of ArviZ data by which a GP is checked against its outcomes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gpnuts.errors import GPNutsError

if TYPE_CHECKING:
    from gpnuts.hyperposterior import Hyperposterior

OUTCOMES = "y"


def checking_groups(
    hyperposterior: Hyperposterior,
    log_likelihood: bool | None,
    posterior_predictive: bool,
    prior: bool,
    seed: int | None,
) -> tuple[dict[str, dict[str, Tensor]], dict[str, dict[str, Sequence]]]:
    """Return the `groups` and `dims` for the options of `Hyperposterior.to_inference_data`."""
    groups: dict[str, dict[str, Tensor]] = {}
    if prior:
        samples = {name: info.samples for name, info in hyperposterior.priors.items()}
        groups["prior"] = {name: x[None] for name, x in samples.items() if x is not None}
    if hyperposterior.stale or (observations := hyperposterior.observations) is None:
        if log_likelihood or posterior_predictive:
            raise GPNutsError(_why_no_data(hyperposterior))
        return groups, {}

    outcomes, generator = observations.outcomes(), torch.Generator()
    if prior or posterior_predictive:
        generator.manual_seed(int(torch.randint(2**62, ())) if seed is None else seed)

    def noise(shape: torch.Size) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(outcomes.device)

    # ArviZ would count a row that is missing altogether as one more observation.
    rows = (~outcomes.isnan()).movedim(-2, 0).flatten(1).any(1).nonzero().squeeze(1)
    chains = next(iter(hyperposterior.draws.values())).shape[:2]

    def add(group: str, values: Tensor) -> None:
        groups[group] = {OUTCOMES: values[..., rows, :].squeeze(-1)}

    add("observed_data", outcomes)
    if log_likelihood is not False or posterior_predictive:
        densities, replicates = observations.leave_one_out(noise if posterior_predictive else None)
        if log_likelihood is not False:
            add("log_likelihood", densities.unflatten(0, chains).unsqueeze(-1))
        if posterior_predictive:
            add("posterior_predictive", replicates.unflatten(0, chains))
    if prior and (simulated := observations.prior_predictive(noise)) is not None:
        add("prior_predictive", simulated[None])
    *batch, _, outputs = outcomes.shape
    dims: dict[str, Sequence] = {f"batch_{k}": range(size) for k, size in enumerate(batch)}
    return groups, {OUTCOMES: dims | {"row": rows.tolist(), "output": range(outputs)}}


def _why_no_data(hyperposterior: Hyperposterior) -> str:
    if hyperposterior.stale:
        return "The data have changed since these draws were made. Fit the model again first."
    return (
        "Rows can be left out in closed form only for an exact GP with data, and a hyperposterior "
        "that was saved without its model has none. Take model.hyperposterior, or score held-out "
        "rows with gpnuts.log_predictive_density."
    )
