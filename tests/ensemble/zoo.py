"""Models of every supported kind, made-up draws for them, and the single-draw oracle."""

import warnings

import gpytorch
import torch
from botorch.models import (
    KroneckerMultiTaskGP,
    MixedSingleTaskGP,
    MultiTaskGP,
    SingleTaskGP,
    SingleTaskMultiFidelityGP,
)
from botorch.models.additive_gp import OrthogonalAdditiveGP
from botorch.models.map_saas import AdditiveMapSaasSingleTaskGP
from botorch.models.robust_relevance_pursuit_model import RobustRelevancePursuitSingleTaskGP
from botorch.models.transforms import (
    ChainedInputTransform,
    ChainedOutcomeTransform,
    Log,
    Normalize,
    Standardize,
    Warp,
)
from botorch.models.transforms.input import InputPerturbation, InputTransform
from botorch.posteriors import GPyTorchPosterior
from gpytorch import kernels, likelihoods, means
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.likelihoods.noise_models import Noise
from linear_operator.operators import DiagLinearOperator
from torch.nn import Parameter

from gpnuts import SaasGP
from gpnuts.ensemble import convert
from gpnuts.hyperposterior import Diagnostics, Hyperposterior

D = 3
UNIT_CUBE = torch.tensor([[0.0] * D, [1.0] * D], dtype=torch.float64)


def rand(*shape, seed=0):
    return torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def data(n=9, m=1, batch=(), seed=0):
    X = rand(*batch, n, D, seed=seed)
    Y = torch.stack([torch.sin((3 + i) * X.sum(-1)) + 2 + i for i in range(m)], dim=-1)
    return X, Y


def labelled(X, values=(0, 1)):
    """Replace the last column by task or category labels."""
    labels = torch.tensor(values).to(X)[torch.arange(X.shape[-2]) % len(values)]
    return torch.cat([X[..., :-1], labels.expand(X.shape[:-1]).unsqueeze(-1)], dim=-1)


class PlainGP(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel=None, mean=None, likelihood=None):
        super().__init__(x, y, likelihood or likelihoods.GaussianLikelihood())
        self.mean_module = mean or means.ConstantMean()
        self.covar_module = kernel or kernels.ScaleKernel(kernels.RBFKernel())

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class PlainMultitaskGP(PlainGP):
    def forward(self, x):
        return MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


class ParameterInForwardGP(PlainGP):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.scale = Parameter(torch.ones(D))

    def forward(self, x):
        return super().forward(x * self.scale)


class DeepKernelGP(PlainGP):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.features = torch.nn.Sequential(torch.nn.Linear(D, 2), torch.nn.Tanh())

    def forward(self, x):
        return super().forward(self.features(x))


class IndexingKernel(kernels.Kernel):
    """Batching its parameter raises nothing and gives wrong numbers."""

    def __init__(self):
        super().__init__()
        self.a = Parameter(torch.ones(1))

    def forward(self, x1, x2, diag=False, **params):
        return torch.exp(-self.a[0].abs() * self.covar_dist(x1, x2, diag=diag, square_dist=True))


class CachingKernel(kernels.RBFKernel):
    """Predicts with a value that it keeps when it is put in eval mode."""

    def train(self, mode=True):
        self.register_buffer("scale", None if mode else self.lengthscale.detach().view(()), False)
        return super().train(mode)

    def forward(self, x1, x2, **params):
        scale = self.lengthscale if self.training else self.scale
        return torch.exp(-self.covar_dist(x1, x2, **params) / scale)


class VectorMean(means.Mean):
    def __init__(self):
        super().__init__()
        self.weights = Parameter(torch.zeros(D))

    def forward(self, x):
        return x @ self.weights


class LogLinearNoise(Noise):
    def __init__(self):
        super().__init__()
        self.slope = Parameter(torch.zeros(()))

    def forward(self, *params, shape=None, **kwargs):
        x = params[0] if torch.is_tensor(params[0]) else params[0][0]
        return DiagLinearOperator(torch.exp(self.slope * x[..., 0] - 3))


class Stretch(InputTransform):
    transform_on_train = transform_on_eval = transform_on_fantasize = True

    def __init__(self):
        super().__init__()
        self.power = Parameter(torch.ones(D))

    def transform(self, X):
        return X ** self.power.abs()


def warp(**kwargs):
    return Warp(D, [0, 2], bounds=UNIT_CUBE, **kwargs)


def stock(n=9, m=1, batch=(), fixed=False, **kwargs):
    X, Y = data(n, m, batch)
    return SingleTaskGP(X, Y, 0.01 + 0.02 * rand(*Y.shape) if fixed else None, **kwargs)


def multitask(fixed=False, **kwargs):
    X, Y = data()
    return MultiTaskGP(labelled(X), Y, -1, 0.01 + 0.02 * rand(9, 1) if fixed else None, **kwargs)


def plain(cls=PlainGP, **kwargs):
    X, Y = data()
    return cls(X, Y.squeeze(-1), **kwargs).double()


def tied():
    first, second = kernels.RBFKernel(), kernels.MaternKernel()
    second.raw_lengthscale = first.raw_lengthscale
    return stock(covar_module=first + second)


def shared_kernel():
    kernel = kernels.RBFKernel()
    return stock(covar_module=kernels.ScaleKernel(kernel) + kernel * kernels.LinearKernel())


def sparse():
    likelihood = likelihoods.GaussianLikelihood()
    base = kernels.ScaleKernel(kernels.RBFKernel())
    kernel = kernels.InducingPointKernel(base, rand(4, D, seed=5), likelihood)
    return plain(kernel=kernel, likelihood=likelihood)


def plain_multitask(rank=0):
    return PlainMultitaskGP(
        *data(m=2),
        kernels.MultitaskKernel(kernels.RBFKernel(), num_tasks=2),
        means.MultitaskMean(means.ConstantMean(), num_tasks=2),
        likelihoods.MultitaskGaussianLikelihood(num_tasks=2, rank=rank),
    ).double()


def plain_batch():
    X, Y = data(batch=(4,))
    batch = {"batch_shape": torch.Size([4])}
    modules = kernels.RBFKernel(**batch), means.ConstantMean(**batch)
    return PlainGP(X, Y.squeeze(-1), *modules, likelihoods.GaussianLikelihood(**batch)).double()


def orthogonal_additive():
    model = OrthogonalAdditiveGP(*data())
    model(*model.train_inputs).covariance_matrix  # noqa: B018
    return model


def outliers():
    model = RobustRelevancePursuitSingleTaskGP(*data())
    model.likelihood.noise_covar.expand_support([0, 1])
    return model


def extra_noise():
    noise = torch.full((9,), 0.02)
    return stock(likelihood=likelihoods.FixedNoiseGaussianLikelihood(noise, True))


MODELS = {
    "stock": stock,
    "fixed noise": lambda: stock(fixed=True),
    "extra noise": extra_noise,
    "normalize": lambda: stock(input_transform=Normalize(D)),
    "saas": lambda: SaasGP(*data()),
    "warped saas": lambda: SaasGP(*data(), use_input_warping=True),
    "outputs": lambda: stock(m=4),
    "outputs, fixed noise": lambda: stock(m=2, fixed=True),
    "outputs, one kernel": lambda: stock(m=4, covar_module=kernels.MaternKernel()),
    "batch": lambda: stock(batch=(4,)),
    "batch of outputs": lambda: stock(m=2, batch=(4,), fixed=True),
    "batch, warp": lambda: stock(batch=(4,), input_transform=warp(batch_shape=torch.Size([4]))),
    "batch, log": lambda: stock(batch=(4,), outcome_transform=Log()),
    "warp": lambda: stock(input_transform=warp()),
    "warp, outputs": lambda: stock(m=4, input_transform=warp()),
    "normalize, warp": lambda: stock(
        input_transform=ChainedInputTransform(a=Normalize(D), b=warp())
    ),
    "warp, normalize": lambda: stock(
        input_transform=ChainedInputTransform(a=warp(), b=Normalize(D))
    ),
    "own transform": lambda: stock(input_transform=Stretch()),
    "perturbation": lambda: stock(input_transform=InputPerturbation(0.1 * rand(2, D))),
    "log": lambda: stock(outcome_transform=ChainedOutcomeTransform(a=Log(), b=Standardize(1))),
    "mixed": lambda: MixedSingleTaskGP(labelled(data()[0]), data()[1], cat_dims=[2]),
    "multitask": multitask,
    "multitask, fixed noise": lambda: multitask(fixed=True),
    "multitask, warp": lambda: multitask(fixed=True, input_transform=Warp(D, [0, 1])),
    "unobserved task": lambda: multitask(all_tasks=[0, 1, 2]),
    "multi-fidelity": lambda: SingleTaskMultiFidelityGP(*data(), data_fidelities=[2]),
    "kronecker": lambda: KroneckerMultiTaskGP(*data(m=2), outcome_transform=Standardize(2)),
    "additive saas": lambda: AdditiveMapSaasSingleTaskGP(*data(), num_taus=2),
    "tied": tied,
    "shared kernel": shared_kernel,
    "own kernel": lambda: stock(covar_module=IndexingKernel()),
    "own kernel, outputs": lambda: stock(m=2, covar_module=IndexingKernel()),
    "own mean": lambda: stock(mean_module=VectorMean()),
    "own noise": lambda: stock(likelihood=likelihoods._GaussianLikelihoodBase(LogLinearNoise())),
    "plain": plain,
    "plain batch": plain_batch,
    "plain multitask": plain_multitask,
    "correlated noise": lambda: plain_multitask(rank=1),
    "parameter in forward": lambda: plain(ParameterInForwardGP),
    "deep kernel": lambda: plain(DeepKernelGP),
    "sparse": sparse,
    "caching kernel": lambda: stock(covar_module=CachingKernel()),
    "cache of an earlier fit": orthogonal_additive,
    "outliers": outliers,
    "task labels": lambda: MultiTaskGP(labelled(data()[0], (0, 1, 5)), data()[1], -1),
}
HELD = ("features.", "inducing_points")


def build(factory):
    """Build a model from its name or factory, with the same starting values every time."""
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        return MODELS.get(factory, factory)()


def made_up_draws(model, size, seed=0):
    return {
        path: parameter.detach().double() + 0.05 + 0.5 * rand(size, *parameter.shape, seed=seed + i)
        for i, (path, parameter) in enumerate(model.named_parameters())
        if parameter.requires_grad and not any(word in path for word in HELD)
    }


def hyperposterior_of(model, raw):
    natural = {}
    for path, value in raw.items():
        constraint = model.constraint_for_parameter_name(path)
        natural[path.replace("raw_", "")] = constraint.transform(value) if constraint else value
    draws = {name: value.unsqueeze(0) for name, value in natural.items()}
    raw_draws = {path: value.unsqueeze(0) for path, value in raw.items()}
    return Hyperposterior(
        draws, natural, {}, Diagnostics("eager", 0, 0, 0, 1.0, 1.0), raw_draws=raw_draws
    )


def single_draw(factory, raw, member):
    """Build the model anew and load one draw, using nothing of gpnuts."""
    model = build(factory)
    for path, parameter in model.named_parameters():
        if path in raw:
            parameter.data.copy_(raw[path][member])
    if model.train_inputs is not None and model.train_targets.numel():
        # As a fit does, let Normalize learn its bounds and kernels fill their caches.
        model.train().forward(*model.train_inputs).lazy_covariance_matrix.to_dense()
    return model.eval()


def with_noise_as_data(copy):
    """Turn a single-draw model's inferred noise into fixed noise, which conditions rightly."""
    noise = copy.train().likelihood.noise.detach()
    copy.likelihood = FixedNoiseGaussianLikelihood(noise.expand_as(copy.train_targets).clone())

    class SameNoiseAtTestPoints(type(copy)):
        def posterior(self, X, observation_noise=False, **kwargs):
            if observation_noise is True:
                observation_noise = noise.expand(*X.shape[:-1], 1)
            return super().posterior(X, observation_noise=observation_noise, **kwargs)

    copy.__class__ = SameNoiseAtTestPoints
    return copy.eval()


def fitted(factory, size=4, seed=0):
    """Return an ensemble of made-up draws, and its single-draw copies."""
    model = build(factory)
    raw = made_up_draws(model, size, seed)
    convert(model, raw, hyperposterior_of(model, raw))
    return model, [single_draw(factory, raw, member) for member in range(size)]


def points(model, *shape, seed=7):
    """Return test points `*shape x d`, with valid labels and room for the model's batch."""
    X = rand(*shape, D, seed=seed)
    return labelled(X) if isinstance(model, MultiTaskGP | MixedSingleTaskGP) else X


def exact_posterior(model, X, **kwargs):
    """Return GPyTorch's posterior for a single-draw model, BoTorch's or plain."""
    if hasattr(model, "posterior") and not isinstance(model, KroneckerMultiTaskGP):
        return model.posterior(X, **kwargs)
    distribution = model(getattr(model, "transform_inputs", lambda X: X)(X))
    if kwargs.get("observation_noise"):
        distribution = model.likelihood(distribution, X)
    posterior = GPyTorchPosterior(distribution)
    transform = getattr(model, "outcome_transform", None)
    return transform.untransform_posterior(posterior) if transform else posterior


def assert_members_match(posterior, references, tolerance=1e-8):
    def close(actual, expected):
        torch.testing.assert_close(
            actual, torch.stack(expected, -3), atol=tolerance, rtol=tolerance
        )

    close(posterior.mean, [p.mean for p in references])
    close(posterior.variance, [p.variance for p in references])
    if hasattr(references[0], "distribution"):
        covariance = posterior.distribution.covariance_matrix
        close(covariance, [p.distribution.covariance_matrix for p in references])


def assert_predicts_like(model, copies, X, tolerance=1e-8, **kwargs):
    references = [exact_posterior(copy, X, **kwargs) for copy in copies]
    assert_members_match(model.posterior(X, **kwargs), references, tolerance)
