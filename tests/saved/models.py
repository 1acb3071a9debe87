"""The models whose saved files lie beside this one.

`python -m tests.saved.models FOLDER` writes the files with whichever gpnuts it imports. Those in
`version_1` were written by commit 5d73d96, and must never be written again.
"""

import gzip
import sys
import warnings
from pathlib import Path

import gpytorch
import numpy as np
import torch
from botorch.models import ModelListGP, SingleTaskGP, fully_bayesian
from botorch.models.transforms import ChainedInputTransform, Normalize, Warp
from botorch.models.transforms.input import InputTransform
from gpytorch.likelihoods.noise_models import Noise
from linear_operator.operators import DiagLinearOperator

import gpnuts

BRIEF = {"num_samples": 8, "warmup_steps": 30, "num_members": 3, "disable_progbar": True}
X = (torch.arange(1.0, 21, dtype=torch.float64).view(10, 2) ** 2 * 0.137) % 1
TRAIN, TEST = X[:7], X[7:]
Y = torch.sin(4 * TRAIN) + TRAIN[:, :1]


class PlainGP(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(TRAIN, Y[:, 0], gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())
        self.mean_module.requires_grad_(False)
        self.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class SlopedNoise(Noise):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def forward(self, *params, shape=None, **kwargs):
        x = params[0] if torch.is_tensor(params[0]) else params[0][0]
        return DiagLinearOperator(torch.exp(self.slope * x[..., 0] - 3))


class Stretch(InputTransform):
    transform_on_train = transform_on_eval = transform_on_fantasize = True

    def __init__(self):
        super().__init__()
        self.log_power = torch.nn.Parameter(torch.zeros(2))

    def transform(self, X):
        return X ** self.log_power.tanh().exp()


def own_parts():
    likelihood = gpytorch.likelihoods._GaussianLikelihoodBase(SlopedNoise())
    return SingleTaskGP(TRAIN, Y[:, :1], likelihood=likelihood, input_transform=Stretch())


def warped():
    chain = ChainedInputTransform(warp=Warp(2, [0, 1]), scale=Normalize(2))
    return SingleTaskGP(TRAIN, Y[:, :1], input_transform=chain)


MODELS = {
    "outputs": lambda: SingleTaskGP(TRAIN, Y, torch.full_like(Y, 0.01)),
    "saas_list": lambda: ModelListGP(gpnuts.SaasGP(TRAIN, Y[:, :1]), warped()),
    "plain": PlainGP,
    "own_parts": own_parts,
    "botorch_saas": lambda: fully_bayesian.SaasFullyBayesianSingleTaskGP(TRAIN, Y[:, :1]),
}


def moments(model):
    posterior = model.posterior(TEST, observation_noise=True)
    return [posterior.mean.detach(), posterior.variance.detach()]


def write(folder):
    fit = gpnuts.fit_fully_bayesian  # Loads BoTorch's modules before they are told of JAX.
    fully_bayesian._HAS_JAX, fully_bayesian.jnp = True, np
    warnings.simplefilter("ignore")
    for name, build in MODELS.items():
        model = fit(build(), seed=0, **BRIEF)
        saved = {"moments": moments(model), "state": model.state_dict(), "model": model}
        with gzip.open(folder / f"{name}.pt.gz", "wb") as file:
            torch.save(saved, file)


if __name__ == "__main__":
    from tests.saved import models  # Pickles must name this module, and not `__main__`.

    models.write(Path(sys.argv[1]))
