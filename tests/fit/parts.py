"""Data, and kernels, means, noise models and GPs as users write them."""

import math

import gpytorch
import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.means import ConstantMean, Mean
from gpytorch.priors import GammaPrior, LogNormalPrior, NormalPrior
from linear_operator.operators import DiagLinearOperator
from torch import nn


def data(n=9, d=2, m=1):
    """Inputs `[n, d]` in the unit cube and targets `[n, m]`."""
    generator = torch.Generator().manual_seed(n)
    x = torch.rand(n, d, generator=generator, dtype=torch.float64)
    noise = torch.randn(n, m, generator=generator, dtype=torch.float64)
    return x, torch.sin((4 + torch.arange(m)) * x[:, :1]) + x[:, -1:] + 0.1 * noise


def with_labels(n=9, d=2, m=1, labels=2):
    """The same, with one more column that counts through `labels` tasks or categories."""
    x, y = data(n, d, m)
    column = (torch.arange(n) % labels)[:, None]
    return torch.cat([x, column], -1), y + 0.3 * column


class GP(gpytorch.models.ExactGP):
    """The model of GPyTorch's tutorials; several columns of `y` make it a multitask one."""

    def __init__(self, x, y, kernel=None, mean=None, likelihood=None):
        tasks = y.shape[-1]
        default = GaussianLikelihood() if tasks == 1 else MultitaskGaussianLikelihood(tasks)
        super().__init__(x, y.squeeze(-1), likelihood or default)
        self.mean_module = mean or ConstantMean()
        self.covar_module = kernel or ScaleKernel(RBFKernel())
        self.distribution = MultivariateNormal if tasks == 1 else MultitaskMultivariateNormal
        self.double()

    def forward(self, x):
        return self.distribution(self.mean_module(x), self.covar_module(x))


def add_parameter(module, name, value, prior=None, constraint=None):
    module.register_parameter(name, nn.Parameter(torch.as_tensor(value, dtype=torch.float64)))
    if constraint is not None:
        module.register_constraint(name, constraint)
    if prior is not None:
        module.register_prior(f"{name}_prior", prior, lambda owner: value_of(owner, name))


def value_of(module, name):
    raw, constraint = getattr(module, name), getattr(module, f"{name}_constraint", None)
    return raw if constraint is None else constraint.transform(raw)


class DampedSinc(Kernel):
    """A kernel that no library has, with a parameter that has no batch dimensions."""

    has_lengthscale = True

    def __init__(self, **options):
        super().__init__(**options)
        add_parameter(self, "raw_band", 0.5, GammaPrior(3.0, 3.0), Positive())

    def forward(self, x1, x2, **_):
        gap = (x1 / self.lengthscale).unsqueeze(-2) - (x2 / self.lengthscale).unsqueeze(-3)
        return torch.sinc(value_of(self, "raw_band") * gap).prod(-1) / (1 + gap.square().sum(-1))


class Gibbs(Kernel):
    """A lengthscale that changes along the first input. It indexes its parameter."""

    def __init__(self):
        super().__init__()
        add_parameter(self, "line", [-1.0, 0.2], NormalPrior(0.0, 1.0))

    def forward(self, x1, x2, **_):
        first, second = (torch.exp(self.line[0] + self.line[1] * x[..., :1]) for x in (x1, x2))
        squares = first**2 + second.mT**2
        decay = torch.exp(-((x1[..., :1] - x2[..., :1].mT) ** 2) / squares)
        return (2 * first * second.mT / squares).sqrt() * decay


class Widening(nn.Module):
    """The same lengthscale as a plain module."""

    def __init__(self):
        super().__init__()
        self.line = nn.Parameter(torch.tensor([-1.0, 0.2]))

    def forward(self, x):
        return torch.exp(self.line[0] + self.line[1] * x[..., :1])


class ChangePoint(Kernel):
    """Blends two kernels at a sampled place."""

    def __init__(self):
        super().__init__()
        self.before, self.after = ScaleKernel(RBFKernel()), ScaleKernel(MaternKernel(1.5))
        add_parameter(self, "raw_place", 0.0, constraint=Interval(0.0, 1.0))

    def forward(self, x1, x2, **_):
        place = value_of(self, "raw_place")
        left, right = (torch.sigmoid(10 * (x[..., :1] - place)) for x in (x1, x2))
        before, after = self.before(x1, x2).to_dense(), self.after(x1, x2).to_dense()
        return (1 - left) * before * (1 - right.mT) + left * after * right.mT


class Mahalanobis(Kernel):
    """A full metric, through `torch.cdist`."""

    def __init__(self, d):
        super().__init__()
        add_parameter(self, "factor", torch.eye(d), NormalPrior(0.0, 2.0))

    def forward(self, x1, x2, **_):
        factor = self.factor.tril()
        return torch.exp(-torch.cdist(x1 @ factor, x2 @ factor))


class ArcSine(Kernel):
    """The kernel of an infinitely wide layer of error functions."""

    def __init__(self, d):
        super().__init__()
        add_parameter(self, "raw_weights", torch.zeros(d), LogNormalPrior(0.0, 1.0), Positive())

    def forward(self, x1, x2, **_):
        weights = torch.diag(value_of(self, "raw_weights"))
        inner = torch.einsum("...ni,ij,...mj->...nm", x1, weights, x2)
        left, right = (1 + ((x @ weights) * x).sum(-1, keepdim=True) for x in (x1, x2))
        return 2 / math.pi * torch.asin(inner / torch.sqrt(left * right.mT))


class Decay(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(result := torch.exp(-x))
        return result

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0]


class Laplace(Kernel):
    """Takes its gaps from NumPy, adds them up in place, and brings its own derivative."""

    has_lengthscale = True

    def forward(self, x1, x2, **_):
        gaps = torch.from_numpy(abs(x1.numpy()[..., :, None, :] - x2.numpy()[..., None, :, :]))
        distance = torch.zeros_like(gaps[..., 0])
        for column in range(gaps.shape[-1]):
            distance += gaps[..., column] / self.lengthscale[0, column]
        return Decay.apply(distance)


class Caching(Kernel):
    """Keeps a function of its parameter between predictions."""

    has_lengthscale = True
    square = None

    def forward(self, x1, x2, **_):
        if self.training or self.square is None:
            self.square = self.lengthscale.square()
        return torch.exp(-self.covar_dist(x1, x2, square_dist=True) / self.square)


class Saturation(Mean):
    """A parametric curve, with a vector that it unpacks."""

    def __init__(self):
        super().__init__()
        add_parameter(self, "curve", [0.0, 1.0, 0.5])

    def forward(self, x):
        floor, height, rate = self.curve
        return floor + height * torch.tanh(rate * x[..., 0])


class LogLinearNoise(gpytorch.Module):
    """A noise variance that is log-linear in the first input."""

    def __init__(self):
        super().__init__()
        add_parameter(self, "level", [-3.0], NormalPrior(-3.0, 2.0))
        add_parameter(self, "slope", [0.0], NormalPrior(0.0, 3.0))

    def forward(self, x, **_):
        x = x[0] if isinstance(x, list | tuple) else x
        return DiagLinearOperator(torch.exp(self.level + self.slope * x[..., 0]))


class ParametersInForward(GP):
    def __init__(self, x, y):
        super().__init__(x, y)
        add_parameter(self, "trend", torch.zeros(x.shape[-1]), NormalPrior(0.0, 1.0))
        add_parameter(self, "raw_power", 0.5, GammaPrior(8.0, 8.0), Positive())

    def forward(self, x):
        warped = x ** value_of(self, "raw_power")
        return MultivariateNormal(self.mean_module(x) + x @ self.trend, self.covar_module(warped))


class OperatorsInForward(GP):
    """Sums over a batch of kernels, scales the rows, and adds two distributions."""

    def __init__(self, x, y):
        super().__init__(x, y)
        add_parameter(self, "growth", 0.1, NormalPrior(0.0, 1.0))

    def forward(self, x):
        additive = self.covar_module(x.mT.unsqueeze(-1)).sum(-3)
        scale = DiagLinearOperator(torch.exp(self.growth * x[..., 0]))
        first = MultivariateNormal(self.mean_module(x), scale @ additive @ scale)
        return first + MultivariateNormal(x[..., 1], self.covar_module(x).add_jitter(1e-3))


class DeepKernel(GP):
    """The model of GPyTorch's deep kernel tutorial, with the network's weights held."""

    def __init__(self, x, y):
        super().__init__(x, y, ScaleKernel(RBFKernel(ard_num_dims=2)))
        layers = nn.Linear(x.shape[-1], 5), nn.ReLU(), nn.Dropout(0.5), nn.Linear(5, 2)
        self.network = nn.Sequential(*layers).double().requires_grad_(False)
        self.scale_to_bounds = gpytorch.utils.grid.ScaleToBounds(-1.0, 1.0).double()
        self.scale_to_bounds(self.network.eval()(x))  # It learns its range, as in pre-training.

    def forward(self, x):
        return super().forward(self.scale_to_bounds(self.network(x)))


class Hadamard(GP):
    """The model of GPyTorch's Hadamard tutorial, which takes the tasks as a second input."""

    def __init__(self, x, y):
        super().__init__((x[:, :-1], x[:, -1:].long()), y, RBFKernel())
        self.task_covar_module = gpytorch.kernels.IndexKernel(2).double()

    def forward(self, x, tasks):
        covariance = self.covar_module(x).mul(self.task_covar_module(tasks))
        return MultivariateNormal(self.mean_module(x), covariance)


class IndependentOutputs(GP):
    """The model of GPyTorch's tutorial on a batch of independent outputs."""

    def __init__(self, x, y):
        batch = y.shape[-1:]
        kernel = ScaleKernel(RBFKernel(batch_shape=batch), batch_shape=batch)
        super().__init__(x, y, kernel, ConstantMean(batch_shape=batch))

    def forward(self, x):
        outputs = MultivariateNormal(self.mean_module(x), self.covar_module(x))
        return MultitaskMultivariateNormal.from_batch_mvn(outputs)
