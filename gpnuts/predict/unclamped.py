"""Normal distributions whose variances may be as small as the data's units make them.

GPyTorch rounds every variance up to 1e-6 in float32 and to 1e-10 in float64.
"""

import copy

import torch
from gpytorch import distributions
from torch import Tensor


class MultivariateNormal(distributions.MultivariateNormal):
    """GPyTorch's distribution, with variances that are only kept above 0."""

    @property
    def variance(self) -> Tensor:
        """The diagonal of the covariance."""
        diagonal = self.lazy_covariance_matrix.diagonal(dim1=-1, dim2=-2)
        variance = diagonal.expand(self._batch_shape + self._event_shape)
        return variance.clamp_min(torch.finfo(variance.dtype).tiny)


class MultitaskMultivariateNormal(distributions.MultitaskMultivariateNormal, MultivariateNormal):
    """The same for several tasks."""


_COUNTERPARTS = {cls.__bases__[0]: cls for cls in (MultivariateNormal, MultitaskMultivariateNormal)}


def unclamped(normal: distributions.MultivariateNormal) -> distributions.MultivariateNormal:
    """Return a stock distribution as its counterpart here, and any other as it is."""
    if (cls := _COUNTERPARTS.get(type(normal))) is not None:
        normal = copy.copy(normal)
        normal.__class__ = cls
    return normal
