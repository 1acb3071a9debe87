"""Pathwise samples from ensembles whose parameters BoTorch's sampler cannot take in a batch."""

from collections.abc import Sequence
from typing import Any

import torch
from botorch.sampling.pathwise import SamplePath, draw_matheron_paths
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean, Mean, ZeroMean
from gpytorch.models import ExactGP
from torch import Size, Tensor
from torch.nn import ModuleList

from gpnuts.ensemble.layout import Layout
from gpnuts.ensemble.looped import has_batched_likelihood
from gpnuts.ensemble.members import member_models
from gpnuts.ensemble.model import Ensemble
from gpnuts.ensemble.stacking import layout_of
from gpnuts.models import SaasKernel

# Written for a batch of parameters, and with features that BoTorch can draw.
_BATCHED = (RBFKernel, MaternKernel, SaasKernel, ScaleKernel, ConstantMean, ZeroMean)


class MemberPaths(SamplePath):
    """Paths drawn from each member on its own, with the members just before outputs and points."""

    def __init__(self, paths: Sequence[SamplePath], layout: Layout) -> None:
        super().__init__()
        self.paths = ModuleList(paths)
        self.dim = -3 if layout.outputs_in_batch else -2
        self.ensemble_as_batch = False

    def forward(self, x: Tensor) -> Tensor:
        if self.ensemble_as_batch and x.dim() > -self.dim:
            shape = list(x.shape)
            shape[self.dim - 1] = len(self.paths)
            inputs = x.expand(shape).unbind(self.dim - 1)
        else:
            inputs = (x,) * len(self.paths)
        values = [path(x) for path, x in zip(self.paths, inputs, strict=True)]
        return torch.stack(values, dim=self.dim)

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        self.ensemble_as_batch = ensemble_as_batch


@DrawMatheronPaths.register(Ensemble)
def _draw_paths(model: Any, *, sample_shape: Size, **kwargs: Any) -> SamplePath:
    layout = layout_of(model)
    is_batched = has_batched_likelihood(model) and all(
        type(module) in _BATCHED for module in model.modules() if isinstance(module, Kernel | Mean)
    )
    is_batched = is_batched and isinstance(model, ExactGP)
    is_shared = not layout.batch and model.train_inputs[0].dim() == 2 and model._given_noise is None
    if is_batched and is_shared:
        return DrawMatheronPaths.dispatch(ExactGP)(model, sample_shape=sample_shape, **kwargs)
    paths = [draw_matheron_paths(m, sample_shape, **kwargs) for m in member_models(model)]
    return MemberPaths(paths, layout)
