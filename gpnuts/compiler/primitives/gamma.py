"""The Gamma distribution's quantile function, which makes its draws a smooth function of noise."""

import torch
from scipy.special import gammaincinv
from torch import Tensor

from gpnuts.compiler.primitives.steps import LIBRARY

_STEP = 1e-5  # Relative. Central differences are then right to about 1e-10.
_TINY = 1e-300


def _quantile(concentration: Tensor, probability: Tensor) -> Tensor:
    return torch.as_tensor(gammaincinv(concentration.numpy(), probability.numpy()))


LIBRARY.define("gamma_quantile(Tensor concentration, Tensor probability) -> Tensor")
LIBRARY.impl("gamma_quantile", _quantile, "CPU")


def gamma_quantile(concentration: Tensor, probability: Tensor) -> Tensor:
    """Return the quantile at rate 1, with its gradient in `concentration`. Shapes are equal."""
    held = concentration.detach()
    below, at, above = (
        torch.ops.gpnuts.gamma_quantile(held * factor, probability).clamp_min(_TINY)
        for factor in (1 - _STEP, 1.0, 1 + _STEP)
    )
    # The slope between the logarithms stays moderate where a small concentration gives tiny draws.
    slope = (above / below).log() / (2 * _STEP)
    return at * (1 + slope * (concentration / held - 1))
