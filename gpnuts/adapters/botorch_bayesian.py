"""The densities of BoTorch's `PyroModel` classes, which exist only as NumPyro code, in GPyTorch."""

import math
from typing import Any

import torch
from botorch.models.fully_bayesian import (
    LinearPyroModel,
    MaternPyroModel,
    PyroModel,
    SaasPyroModel,
)
from botorch.models.fully_bayesian_multitask import MultitaskSaasPyroModel
from botorch.models.transforms.input import Warp
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, LinearKernel, MaternKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from gpytorch.priors import GammaPrior, LogNormalPrior, NormalPrior
from torch import Tensor

from gpnuts.errors import GPNutsError, warn
from gpnuts.models import (
    SaasKernel,
    ShrunkKernel,
    add_prior,
    exact_prior,
    gamma_likelihood,
    normal_mean,
    unit_warp,
)

KNOWN = (MaternPyroModel, SaasPyroModel, LinearPyroModel, MultitaskSaasPyroModel)


class ShrunkLinearKernel(LinearKernel, ShrunkKernel):
    """A linear kernel about the centre of the unit cube, with variance sqrt(tau * local_scale)."""

    derived_quantities = ("variance",)

    def __init__(self, ard_num_dims: int) -> None:
        super().__init__(ard_num_dims=ard_num_dims)
        self._replace_by_shrinkage("raw_variance")

    @property
    def variance(self) -> Tensor:
        """`[1, d]`."""
        return self.shrunk_scale.sqrt()

    def forward(self, x1: Tensor, x2: Tensor, **params: Any) -> Any:
        return super().forward(x1 - 0.5, x2 - 0.5, **params)


class LatentTaskKernel(Kernel):
    """A Matérn-5/2 kernel between the tasks' latent features, each ~ Normal(0, 1)."""

    derived_quantities = ("task_covariance",)
    unidentified = ("latent_features",)  # reflections leave the covariance as it is

    def __init__(self, num_tasks: int, rank: int, task_feature: int) -> None:
        super().__init__(active_dims=(task_feature,))
        self.latent_features = torch.nn.Parameter(torch.eye(num_tasks, rank))
        add_prior(self, "latent_features", exact_prior(NormalPrior, 0.0, 1.0))
        self.task_kernel = MaternKernel(
            ard_num_dims=rank, lengthscale_prior=exact_prior(GammaPrior, 6.0, 3.0)
        )

    @property
    def task_covariance(self) -> Tensor:
        """`[task, task]`."""
        return self.task_kernel.forward(self.latent_features, self.latent_features)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        rows, columns = x1.long(), x2.long()
        if diag:
            return self.task_covariance[rows, columns].squeeze(-1)
        return self.task_covariance[rows, columns.mT]


class TaskMean(Mean):
    """A constant for each task, each ~ Normal(0, 1)."""

    def __init__(self, num_tasks: int, task_feature: int) -> None:
        super().__init__()
        self.task_feature = task_feature
        self.constant = torch.nn.Parameter(torch.zeros(num_tasks))
        add_prior(self, "constant", exact_prior(NormalPrior, 0.0, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.constant[x[..., self.task_feature].long()]


class EquivalentGP(ExactGP):
    """A GP of these parts, on the data of a `PyroModel`. It is sampled, and never predicts."""

    def __init__(
        self, data: PyroModel, likelihood: Likelihood, mean: Mean, kernel: Kernel, warp: Warp | None
    ) -> None:
        super().__init__(data.train_X, data.train_Y.squeeze(-1), likelihood)
        self.mean_module, self.covar_module, self.input_transform = mean, kernel, warp
        self.to(data.train_X.device)

    def forward(self, x: Tensor) -> MultivariateNormal:
        x = x if self.input_transform is None else self.input_transform(x)
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


def equivalent_model(pyro_model: Any) -> EquivalentGP:
    """Return a new, plain model with the priors and the data of a `PyroModel`.

    Its warp and its noise are those that BoTorch predicts with. The NumPyro code differs from them:
    it swaps the two concentrations, and loads the noise without the floor that it added.
    """
    if type(pyro_model) not in KNOWN:
        raise GPNutsError(
            f"{type(pyro_model).__name__} is a PyroModel whose density exists only as "
            f"NumPyro code. gpnuts knows {', '.join(known.__name__ for known in KNOWN)}. Write "
            "yours as a GPyTorch model with priors, and fit that."
        )
    covariance, mean, warp = _input_covariance(pyro_model), normal_mean(), None
    if isinstance(pyro_model, MultitaskSaasPyroModel):
        tasks, column = pyro_model.num_tasks, pyro_model.task_feature
        covariance.active_dims = torch.tensor(
            [index for index in range(pyro_model.ard_num_dims + 1) if index != column]
        )
        covariance = covariance * LatentTaskKernel(tasks, pyro_model.task_rank, column)
        mean = TaskMean(tasks, column)
        if pyro_model.use_input_warping:
            warn("SaasFullyBayesianMultiTaskGP predicts without its warp, so none is sampled.")
    elif pyro_model.use_input_warping:
        warp = unit_warp(pyro_model.ard_num_dims, pyro_model.indices)
    known = pyro_model.train_Yvar
    likelihood = gamma_likelihood() if known is None else FixedNoiseGaussianLikelihood(known[:, 0])
    return EquivalentGP(pyro_model, likelihood, mean, covariance, warp)


def _input_covariance(pyro_model: MaternPyroModel | LinearPyroModel) -> Kernel:
    num_inputs = pyro_model.ard_num_dims
    if isinstance(pyro_model, LinearPyroModel):
        return ShrunkLinearKernel(num_inputs)
    if isinstance(pyro_model, SaasPyroModel):
        kernel = SaasKernel(num_inputs)
    else:
        prior = exact_prior(LogNormalPrior, 2**0.5 + math.log(num_inputs) / 2, 3**0.5)
        kernel = MaternKernel(ard_num_dims=num_inputs, lengthscale_prior=prior)
    shape, rate = pyro_model._outputscale_prior_concentration, pyro_model._outputscale_prior_rate
    if shape is None or rate is None:
        return kernel
    return ScaleKernel(kernel, outputscale_prior=exact_prior(GammaPrior, shape, rate))
