"""What passes between a user's model and the adapters, on the way into a fit and out of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpnuts.modules.inspection import owner_of

Adjustments = Mapping[str, Any]
"""New values for attributes by path, which a model needs for its draws to mean what they did."""


@dataclass
class Source:
    """One GP, as a fit sees it.

    Attributes:
        model: A private, unfitted copy in float64 on the CPU. Copies share what the GPs share.
        aliases: The path of each of the user's parameters, which a closure may have captured.
        dtype: That of the user's model.
        device: Likewise.
        given_noise: The noise that conditioning has given to each row; NaN for the other rows.
        earlier: The model's hyperposterior, if it has one.
    """

    model: Any
    aliases: dict[Tensor, str]
    dtype: torch.dtype
    device: torch.device
    given_noise: Tensor | None
    earlier: Any


def adjust(model: nn.Module, adjustments: Adjustments) -> dict[str, Any]:
    """Make the adjustments, and return the values that they replace. Tensors keep their kind."""
    replaced = {}
    for path, value in adjustments.items():
        owner, name = owner_of(model, path)
        if isinstance(old := getattr(owner, name), Tensor):
            value = value.detach().to(old, copy=True)
            value = (
                nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
            )
        setattr(owner, name, value)
        replaced[path] = old
    return replaced
