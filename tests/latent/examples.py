"""Small latent GPs, and their posteriors by importance sampling in plain torch."""

import math

import gpytorch
import torch
import torch.distributions as dist
from botorch.models import PairwiseGP, SingleTaskVariationalGP
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood, _OneDimensionalLikelihood
from gpytorch.means import ZeroMean
from gpytorch.priors import LogNormalPrior
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy

IGNORE_BOTORCH = "ignore::botorch.exceptions.BotorchWarning", "ignore:Using an (input|outcome)"


def column(*values):
    return torch.tensor(values, dtype=torch.float64).unsqueeze(-1)


def kernel():
    inner = RBFKernel(lengthscale_prior=LogNormalPrior(-1.0, 0.5))
    return ScaleKernel(inner, outputscale_prior=LogNormalPrior(0.5, 0.7))


class Counts(_OneDimensionalLikelihood):
    def forward(self, values):
        return dist.Poisson(values.exp())


class Overdispersed(_OneDimensionalLikelihood):
    """Written for one scalar parameter, with no thought of a batch."""

    def __init__(self):
        super().__init__()
        self.log_shape = torch.nn.Parameter(torch.tensor([1.0, 0.0]))

    def forward(self, values):
        return dist.NegativeBinomial(self.log_shape[0].exp(), logits=values - self.log_shape[1])


class Variational(gpytorch.models.ApproximateGP):
    """As in GPyTorch's tutorials."""

    def __init__(self, points, likelihood=None, covariance=None, learned=True):
        distribution = CholeskyVariationalDistribution(len(points))
        super().__init__(VariationalStrategy(self, points, distribution, learned))
        self.mean, self.kernel = ZeroMean(), covariance or kernel()
        if likelihood is not None:
            self.likelihood = likelihood
        self.to(points.dtype)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def labelled(n=16, d=2):
    generator = torch.Generator().manual_seed(1)
    X = torch.rand(n, d, generator=generator, dtype=torch.float64)
    noise = torch.randn(n, 1, generator=generator, dtype=torch.float64)
    return X, (3 * torch.sin(6 * X[:, :1]) + noise > 0).double()


def classifier(X, Y, **options):
    return SingleTaskVariationalGP(X, Y, likelihood=BernoulliLikelihood(), **options)


def preferences(n=10, count=14):
    X = labelled(n)[0]
    pairs = torch.combinations(torch.arange(n))[::3][:count]
    return X, pairs.where(X[pairs[:, 0], :1] > X[pairs[:, 1], :1], pairs.flip(-1))


def preference_model(**options):
    return PairwiseGP(*preferences(), **options)


def prior_draws(X, count=300_000):
    """Lengthscales, outputscales and functions at `X` `[n, 1]`, under the priors of `kernel`."""
    lengthscale, outputscale = (
        (loc + scale * torch.randn(count, dtype=torch.float64)).exp()
        for loc, scale in ((-1.0, 0.5), (0.5, 0.7))
    )
    correlation = torch.exp(-0.5 * ((X - X.T) / lengthscale[:, None, None]) ** 2)
    factor = torch.linalg.cholesky(correlation + 1e-9 * torch.eye(len(X)))
    values = (factor @ torch.randn(count, len(X), 1, dtype=torch.float64)).squeeze(-1)
    return lengthscale, outputscale, outputscale.sqrt()[:, None] * values


def probit(values):
    return 0.5 * torch.erfc(-values / math.sqrt(2))
