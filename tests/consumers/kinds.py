"""Ensembles and lists that hold them, each with its single-draw copies. All sizes are S."""

import functools
import math
from unittest import mock

import numpy as np
import torch
from botorch.models import ModelList, ModelListGP, SingleTaskGP, fully_bayesian
from botorch.models.deterministic import GenericDeterministicModel
from botorch.sampling.get_sampler import get_sampler
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood

import gpnuts
import gpnuts.fit  # Loads BoTorch's modules before they are told of JAX.
from tests.ensemble.zoo import D, data, fitted, rand, stock
from tests.examples import BRIEF

S = 2
BASELINE, PENDING, GRID = data()[0][:S], rand(S, D, seed=3), rand(32, D, seed=4)
WEIGHTS = torch.tensor([1.0, 0.5], dtype=torch.float64)
ORIGIN = torch.zeros(2, dtype=torch.float64)


def known(X):
    return 2 + X[..., :1] * X[..., 1:2]


@functools.cache
def botorch_saas():
    """BoTorch's own class as gpnuts fits it, and copies built from the values of its members."""
    with mock.patch.multiple(fully_bayesian, _HAS_JAX=True, jnp=np, create=True):
        model = fully_bayesian.SaasFullyBayesianSingleTaskGP(*data())
        gpnuts.fit_fully_bayesian(model, seed=0, **BRIEF | {"num_members": S})
    copies = []
    for s in range(S):
        kernel = ScaleKernel(MaternKernel(ard_num_dims=D))
        copy = SingleTaskGP(*data(), None, GaussianLikelihood(), kernel, outcome_transform=None)
        copy.likelihood.noise = model.likelihood.noise[s].detach()
        copy.mean_module.constant = model.mean_module.constant[s].detach()
        kernel.outputscale = model.covar_module.outputscale[s].detach()
        kernel.base_kernel.lengthscale = model.covar_module.base_kernel.lengthscale[s].detach()
        copies.append(copy.eval())
    return model, copies


def ordinary(factory):
    copy = fitted(factory, 1, seed=9)[1][0]
    return copy, [copy] * S


def deterministic():
    model = GenericDeterministicModel(known)
    return model, [model] * S


def listed(cls, *parts):
    models, copies = zip(*parts, strict=True)
    return cls(*models), [*map(cls, *copies)]


def first():
    return fitted("normalize", S)


ONE_OUTPUT = {
    "ensemble": first,
    "BoTorch's class": botorch_saas,
}
NORMAL_LISTS = {
    "list": lambda: listed(ModelListGP, first(), fitted("stock", S, seed=9)),
    "list with MAP": lambda: listed(ModelListGP, ordinary("stock"), first()),
    "list with BoTorch's class": lambda: listed(ModelListGP, first(), botorch_saas()),
}
OTHER_LISTS = {
    "list with Log": lambda: listed(ModelListGP, first(), fitted("log", S, seed=9)),
    "Log with MAP": lambda: listed(ModelListGP, ordinary("stock"), fitted("log", S)),
    "list with deterministic": lambda: listed(ModelList, deterministic(), first()),
}
NORMAL_OUTPUTS = {"two outputs": lambda: fitted(lambda: stock(m=2), S)} | NORMAL_LISTS
TWO_OUTPUTS = NORMAL_OUTPUTS | OTHER_LISTS
FIXED_NOISE = {"fixed noise": lambda: fitted("fixed noise", S)}
KINDS = ONE_OUTPUT | TWO_OUTPUTS | FIXED_NOISE


@functools.cache
def shared(kind):
    """Return a model and its copies, for tests that leave them as they are."""
    return KINDS[kind]()


def candidates(*shape):
    """Return `*shape x d` points that are none of the training inputs."""
    return rand(*shape, D, seed=7)


def sampler(model, count=S):
    return get_sampler(model.posterior(GRID[:1]), torch.Size([count]), seed=0)


def average(values, log=False):
    values = torch.stack(list(values))
    return values.logsumexp(0) - math.log(len(values)) if log else values.mean(0)


def moments(copies, X):
    """Return the mean and the variance of the mixture of ordinary models."""
    posteriors = [copy.posterior(X) for copy in copies]
    mean = average(p.mean for p in posteriors)
    return mean, average(p.variance + (p.mean - mean) ** 2 for p in posteriors)


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)
