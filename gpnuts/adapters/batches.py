"""Splits a batch of independent GPs into one small posterior for each entry.

Shapes only suggest which tensors belong to the batch: a prior over two inputs looks like one over
two outputs. So a split counts only if its entries add up to the whole.
"""

from collections.abc import Mapping

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor, nn

from gpnuts.adapters.likelihoods.marginal import Marginal
from gpnuts.adapters.posterior import Posterior
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import host_copy


def split(whole: Posterior, model: ExactGP, aliases: Mapping[Tensor, str]) -> list[Posterior]:
    """Return a posterior for each batch entry, or just `whole` if the entries are coupled.

    Args:
        whole: The posterior of all entries together.
        model: A copy of the same model from before `whole` took it over, which is left as it is.
        aliases: As for `Posterior`.
    """
    (marginal,) = whole.terms
    assert isinstance(marginal, Marginal)
    batch_shape = marginal.batch_shape
    rank = len(batch_shape)
    declared = [getattr(p.owner, "batch_shape", p.shape) for p in whole.nodes]
    if any(shape[:rank] != batch_shape for shape in [*declared, *(p.shape for p in whole.nodes)]):
        return [whole]
    entries = [tuple(slice(i, i + 1) for i in index) for index in np.ndindex(batch_shape)]
    for least_rank in (rank, rank + 1):
        copies = (_narrowed(model, marginal, entry, least_rank) for entry in entries)
        try:
            parts = [Posterior(copy.model, [copy], aliases) for copy in copies]
        except GPNutsError:  # The whole model runs, so this guess at its batch was wrong.
            continue
        if _add_up(whole, parts, entries):
            return parts
    return [whole]


def join(parts: list[np.ndarray], batch_shape: torch.Size) -> np.ndarray:
    """Put the entries' values, each `[chain, draw, 1, ..., 1, *rest]`, back into one batch."""
    if len(parts) == 1:
        return parts[0]
    chains, draws, *shape = parts[0].shape
    return np.stack(parts, 2).reshape(chains, draws, *batch_shape, *shape[len(batch_shape) :])


def _narrowed(
    model: ExactGP, whole: Marginal, entry: tuple[slice, ...], least_rank: int
) -> Marginal:
    """Copy one entry of what looks batched: parameters, and other tensors from `least_rank` up."""
    (part, pieces), batch_shape = host_copy(model), whole.batch_shape
    rank, unbatched = len(batch_shape), {x for x in part.train_inputs if x.ndim == 2}
    for tensor in filter(torch.is_tensor, pieces):
        is_data = (
            tensor.ndim >= least_rank and tensor.is_floating_point() and tensor not in unbatched
        )
        if tensor.shape[:rank] == batch_shape and (is_data or isinstance(tensor, nn.Parameter)):
            tensor.data = tensor.data[entry]
    for piece in pieces:
        for name, size in vars(piece).items():
            if isinstance(size, torch.Size) and size[:rank] == batch_shape:
                vars(piece)[name] = torch.Size([1] * rank) + size[rank:]
    given = whole.given_noise
    return Marginal(part, given if given is None else given.expand(*batch_shape, -1)[entry])


@torch.no_grad()
def _add_up(whole: Posterior, parts: list[Posterior], entries: list[tuple[slice, ...]]) -> bool:
    """Whether the parts give the whole's density and reports at a point with no symmetry."""
    guess = whole.starts()[0]
    position = guess + np.random.default_rng(0).uniform(-0.5, 0.5, guess.shape)
    expected, reports = whole.density(torch.from_numpy(position))
    values = {name: site.parameter.natural for name, site in whole.sites.items()}
    total = torch.zeros_like(expected)
    for part, entry in zip(parts, entries, strict=True):
        if part.quantities.keys != whole.quantities.keys:
            return False
        own = {site.parameter: values[name][entry] for name, site in part.sites.items()}
        value, own_reports = part.density(part.position(own))
        total += value
        for mine, theirs in zip(own_reports, reports, strict=True):
            if theirs.ndim < len(entry) or mine.shape != theirs[entry].shape:
                return False
    return bool(torch.isclose(total, expected, rtol=1e-7, atol=1e-7) and total.isfinite())
