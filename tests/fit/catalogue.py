"""One model for each exported class. A builder gives the same model after the same seed."""

import gpytorch.kernels as gk
import gpytorch.likelihoods as gl
import gpytorch.means as gm
import torch
from botorch import models as bm
from botorch.models import additive_gp, contextual, contextual_multioutput, map_saas
from botorch.models.heterogeneous_mtgp import HeterogeneousMTGP
from botorch.models.hierarchical import conditional_kernel_gp as conditional
from botorch.models.kernels import (
    categorical,
    contextual_lcea,
    contextual_sac,
    downsampling,
    exponential_decay,
    heterogeneous_multitask,
    infinite_width_bnn,
    linear_truncated_fidelity,
    orthogonal_additive_kernel,
    positive_index,
)
from botorch.models.latent_kronecker_gp import LatentKroneckerGP
from botorch.models.likelihoods.sparse_outlier_noise import SparseOutlierGaussianLikelihood
from botorch.models.robust_relevance_pursuit_model import RobustRelevancePursuitSingleTaskGP
from botorch.models.transforms import input as inputs
from botorch.models.transforms import outcome as outcomes
from gpytorch.constraints import Positive
from gpytorch.likelihoods.noise_models import HeteroskedasticNoise, HomoskedasticNoise
from gpytorch.priors import GammaPrior, HalfCauchyPrior, LogNormalPrior

import gpnuts
from tests.fit import parts
from tests.fit.parts import GP, data, with_labels

CONTEXTS = {"a": [0, 1], "b": [2, 3]}
FEATURES = [[0, 1], [0]]
HIERARCHY = {2: {0: [0], 1: [1]}}


def on(kernel, d=2):
    return GP(*data(d=d), kernel)


def on_labels(kernel):
    return GP(*with_labels(), kernel)


def with_derivatives(kernel, mean, outputs):
    return GP(*data(5, 2, outputs), kernel, mean)


def two_tasks(kernel):
    return GP(*data(m=2), kernel, gm.MultitaskMean(gm.ConstantMean(), 2))


def one_hot():
    x, y = data(d=3)
    codes = torch.nn.functional.one_hot((3 * x).long(), 3).flatten(-2).double()
    return GP(codes, y, gk.HammingIMQKernel(vocab_size=3))


def in_unit_ball():
    x, y = data()
    return GP(x / 2, y, gk.CylindricalKernel(3, gk.MaternKernel()))


def on_grid():
    grid = [torch.linspace(0, 1, 3, dtype=torch.float64)] * 2
    return GP(torch.cartesian_prod(*grid).flip(-1), data()[1], gk.GridKernel(gk.RBFKernel(), grid))


def sgpr():
    x, y = data()
    likelihood = gl.GaussianLikelihood()
    kernel = gk.InducingPointKernel(gk.ScaleKernel(gk.MaternKernel()), x[:4].clone(), likelihood)
    kernel.inducing_points.requires_grad_(False)
    return GP(x, y, kernel, likelihood=likelihood)


def held_embeddings(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.requires_grad_(False)
    return model


KERNELS = {
    gk.AdditiveKernel: lambda: on(gk.RBFKernel(active_dims=[0]) + gk.LinearKernel(active_dims=[1])),
    gk.AdditiveStructureKernel: lambda: on(gk.AdditiveStructureKernel(gk.RBFKernel(), 2)),
    gk.ArcKernel: lambda: on(gk.ArcKernel(gk.MaternKernel(), ard_num_dims=2)),
    gk.ConstantKernel: lambda: on(gk.ConstantKernel()),
    gk.CosineKernel: lambda: on(gk.CosineKernel(), d=1),
    gk.CylindricalKernel: in_unit_ball,
    gk.DistributionalInputKernel: lambda: on(gk.DistributionalInputKernel(torch.cdist)),
    gk.GaussianSymmetrizedKLKernel: lambda: on(gk.GaussianSymmetrizedKLKernel()),
    gk.GridInterpolationKernel: lambda: on(
        gk.ScaleKernel(gk.GridInterpolationKernel(gk.RBFKernel(), 8, grid_bounds=[(0, 1)] * 2))
    ),
    gk.GridKernel: on_grid,
    gk.HammingIMQKernel: one_hot,
    gk.IndexKernel: lambda: on_labels(gk.IndexKernel(2, active_dims=[2])),
    gk.InducingPointKernel: sgpr,
    gk.LCMKernel: lambda: two_tasks(gk.LCMKernel([gk.RBFKernel(), gk.MaternKernel()], 2)),
    gk.LinearKernel: lambda: on(gk.LinearKernel(ard_num_dims=2)),
    gk.Matern52KernelGrad: lambda: with_derivatives(
        gk.Matern52KernelGrad(), gm.LinearMeanGrad(2), 3
    ),
    gk.MaternKernel: lambda: on(gk.MaternKernel(1.5, ard_num_dims=2)),
    gk.MultitaskKernel: lambda: two_tasks(gk.MultitaskKernel(gk.RBFKernel(), 2)),
    gk.NewtonGirardAdditiveKernel: lambda: on(
        gk.NewtonGirardAdditiveKernel(gk.RBFKernel(ard_num_dims=3), 3), d=3
    ),
    gk.PeriodicKernel: lambda: on(gk.PeriodicKernel(ard_num_dims=2)),
    gk.PiecewisePolynomialKernel: lambda: on(gk.PiecewisePolynomialKernel()),
    gk.PolynomialKernel: lambda: on(gk.PolynomialKernel(3)),
    gk.PolynomialKernelGrad: lambda: with_derivatives(
        gk.PolynomialKernelGrad(2), gm.ConstantMeanGrad(), 3
    ),
    gk.ProductKernel: lambda: on(gk.RBFKernel() * gk.LinearKernel()),
    gk.ProductStructureKernel: lambda: on(gk.ProductStructureKernel(gk.MaternKernel(), 2)),
    gk.RBFKernel: lambda: on(gk.RBFKernel()),
    gk.RBFKernelGrad: lambda: with_derivatives(
        gk.ScaleKernel(gk.RBFKernelGrad(ard_num_dims=2)), gm.ConstantMeanGrad(), 3
    ),
    gk.RBFKernelGradGrad: lambda: with_derivatives(
        gk.RBFKernelGradGrad(), gm.ConstantMeanGradGrad(), 5
    ),
    gk.RFFKernel: lambda: on(gk.RFFKernel(4, num_dims=2)),
    gk.RQKernel: lambda: on(gk.RQKernel()),
    gk.ScaleKernel: lambda: on(gk.ScaleKernel(gk.RBFKernel())),
    gk.SpectralDeltaKernel: lambda: on(gk.SpectralDeltaKernel(2, num_deltas=3)),
    gk.SpectralMixtureKernel: lambda: on(gk.SpectralMixtureKernel(2, ard_num_dims=2)),
    categorical.CategoricalKernel: lambda: on_labels(
        categorical.CategoricalKernel(active_dims=[2])
    ),
    conditional.HierarchicalConditionalKernel: lambda: on_labels(
        conditional.HierarchicalConditionalKernel(3, HIERARCHY)
    ),
    contextual_lcea.LCEAKernel: lambda: held_embeddings(
        on(contextual_lcea.LCEAKernel(CONTEXTS, torch.Size()), d=4)
    ),
    contextual_sac.SACKernel: lambda: on(contextual_sac.SACKernel(CONTEXTS, torch.Size()), d=4),
    downsampling.DownsamplingKernel: lambda: on(downsampling.DownsamplingKernel(), d=1),
    exponential_decay.ExponentialDecayKernel: lambda: on(
        exponential_decay.ExponentialDecayKernel(), d=1
    ),
    heterogeneous_multitask.CombinatorialCovarModule: lambda: on_labels(
        heterogeneous_multitask.CombinatorialCovarModule(3)
    ),
    heterogeneous_multitask.DeltaKernel: lambda: on_labels(
        heterogeneous_multitask.DeltaKernel(active_dims=[2])
    ),
    heterogeneous_multitask.MultiTaskConditionalKernel: lambda: on_labels(
        heterogeneous_multitask.MultiTaskConditionalKernel(FEATURES)
    ),
    infinite_width_bnn.InfiniteWidthBNNKernel: lambda: on(
        infinite_width_bnn.InfiniteWidthBNNKernel(2)
    ),
    linear_truncated_fidelity.LinearTruncatedFidelityKernel: lambda: on(
        linear_truncated_fidelity.LinearTruncatedFidelityKernel([1, 2], dimension=3), d=3
    ),
    orthogonal_additive_kernel.OrthogonalAdditiveKernel: lambda: on(
        orthogonal_additive_kernel.OrthogonalAdditiveKernel(
            3, quad_deg=8, second_order=True, dtype=torch.float64
        ),
        d=3,
    ),
    positive_index.PositiveIndexKernel: lambda: on_labels(
        positive_index.PositiveIndexKernel(2, active_dims=[2])
    ),
}

SINCE_GPYTORCH_1_16 = {
    "GibbsKernel": lambda: on(gk.GibbsKernel(parts.Widening())),
    "SphericalLinearKernel": lambda: on(
        gk.SphericalLinearKernel(torch.tensor([[0.0, 0.0], [1.0, 1.0]]), ard_num_dims=2)
    ),
}
KERNELS |= {getattr(gk, name): x for name, x in SINCE_GPYTORCH_1_16.items() if hasattr(gk, name)}

MEANS = {
    gm.ConstantMean: KERNELS[gk.ScaleKernel],
    gm.ConstantMeanGrad: KERNELS[gk.RBFKernelGrad],
    gm.ConstantMeanGradGrad: KERNELS[gk.RBFKernelGradGrad],
    gm.LinearMean: lambda: GP(*data(), mean=gm.LinearMean(2)),
    gm.LinearMeanGrad: KERNELS[gk.Matern52KernelGrad],
    gm.LinearMeanGradGrad: lambda: with_derivatives(
        gk.RBFKernelGradGrad(), gm.LinearMeanGradGrad(2), 5
    ),
    gm.MultitaskMean: KERNELS[gk.MultitaskKernel],
    gm.ZeroMean: lambda: GP(*data(), mean=gm.ZeroMean()),
}


def fixed_noise(x, y):
    return x, y, 0.01 + 0.02 * x[..., :1].expand_as(y)


def batch_of_data_sets():
    x, y = data(m=2)
    return bm.SingleTaskGP(torch.stack([x, x**2, 1 - x]), torch.stack([y, -y, y**2]))


def chained_warp():
    x, y = data()
    chain = inputs.ChainedInputTransform(scale=inputs.Normalize(2), warp=inputs.Warp(2, [0, 1]))
    return bm.SingleTaskGP(100 + 100 * x, 50 * y + 7, input_transform=chain)


def normalised_after_warp():
    chain = inputs.ChainedInputTransform(warp=inputs.Warp(2, [0, 1]), scale=inputs.Normalize(2))
    return bm.SingleTaskGP(*data(), input_transform=chain)


def log_outcomes():
    x, y = data()
    chain = outcomes.ChainedOutcomeTransform(log=outcomes.Log(), scale=outcomes.Standardize(1))
    return bm.SingleTaskGP(x, y.exp(), outcome_transform=chain)


def saas_prior():
    kernel = map_saas.add_saas_prior(gk.MaternKernel(ard_num_dims=3))
    return bm.SingleTaskGP(*data(d=3), covar_module=gk.ScaleKernel(kernel))


def heterogeneous():
    x, y = with_labels()
    first, second = x[:, 2] == 0, x[:, 2] == 1
    rows = [x[first, :2], x[second, :1]]
    return HeterogeneousMTGP(rows, [y[first], y[second]], None, FEATURES, 2)


def higher_order():
    x, y = data(5, m=6)
    return bm.HigherOrderGP(x, y.reshape(5, 2, 3))


def latent_kronecker():
    x, y = data(5, m=3)
    return LatentKroneckerGP(x, torch.linspace(0, 1, 3, dtype=torch.float64)[:, None], y)


BOTORCH_MODELS = {
    "stock": lambda: bm.SingleTaskGP(*data()),
    "fixed noise, Normalize": lambda: bm.SingleTaskGP(
        *fixed_noise(*data()), input_transform=inputs.Normalize(2)
    ),
    "several outputs": lambda: bm.SingleTaskGP(*data(m=3)),
    "several outputs, one kernel": lambda: bm.SingleTaskGP(*data(m=2), covar_module=gk.RQKernel()),
    "batch of data sets": batch_of_data_sets,
    "Warp": lambda: bm.SingleTaskGP(*data(), input_transform=inputs.Warp(2, [1])),
    "Warp, chained": chained_warp,
    "Warp, then Normalize": normalised_after_warp,
    "Warp, two outputs": lambda: bm.SingleTaskGP(
        *data(m=2), input_transform=inputs.Warp(2, [0, 1])
    ),
    "Log outcomes": log_outcomes,
    "SaasGP": lambda: gpnuts.SaasGP(*data(d=3)),
    "SaasGP, warped": lambda: gpnuts.SaasGP(*fixed_noise(*data(d=3)), use_input_warping=True),
    "mixed": lambda: bm.MixedSingleTaskGP(*with_labels(), cat_dims=[2]),
    "multitask": lambda: bm.MultiTaskGP(*with_labels(), task_feature=-1),
    "multitask, unobserved task": lambda: bm.MultiTaskGP(*with_labels(), -1, all_tasks=[0, 1, 2]),
    "multitask, fixed noise": lambda: bm.MultiTaskGP(
        *with_labels(), -1, fixed_noise(*with_labels())[2], rank=1
    ),
    "multi-fidelity": lambda: bm.SingleTaskMultiFidelityGP(*data(d=3), data_fidelities=[2]),
    "multi-fidelity, decay": lambda: bm.SingleTaskMultiFidelityGP(
        *data(d=3), iteration_fidelity=1, data_fidelities=[2], linear_truncated=False
    ),
    "Kronecker": lambda: bm.KroneckerMultiTaskGP(*data(m=2)),
    "Kronecker, correlated noise": lambda: bm.KroneckerMultiTaskGP(*data(m=3), likelihood_rank=1),
    "add_saas_prior": saas_prior,
    "additive SAAS": lambda: map_saas.AdditiveMapSaasSingleTaskGP(*data(d=3), num_taus=2),
    "orthogonal additive": lambda: additive_gp.OrthogonalAdditiveGP(*data()),
    "SAC": lambda: contextual.SACGP(*fixed_noise(*data(d=4)), CONTEXTS),
    "LCE-A": lambda: held_embeddings(contextual.LCEAGP(*fixed_noise(*data(d=4)), CONTEXTS)),
    "LCE-M": lambda: held_embeddings(contextual_multioutput.LCEMGP(*with_labels(), -1)),
    "heterogeneous": heterogeneous,
    "hierarchical": lambda: conditional.HierarchicalConditionalKernelGP(*with_labels(), HIERARCHY),
    "hierarchical multitask": lambda: conditional.HierarchicalConditionalKernelMultiTaskGP(
        torch.cat([with_labels()[0], (torch.arange(9) // 5)[:, None]], -1), data()[1], -1, HIERARCHY
    ),
    "relevance pursuit": lambda: RobustRelevancePursuitSingleTaskGP(*data()),
}


REFUSED = {
    gk.keops.MaternKernel: lambda: on(gk.keops.MaternKernel()),
    gk.keops.PeriodicKernel: lambda: on(gk.keops.PeriodicKernel()),
    gk.keops.RBFKernel: lambda: on(gk.ScaleKernel(gk.keops.RBFKernel())),
    gk.MultiDeviceKernel: lambda: on(
        gk.MultiDeviceKernel(gk.RBFKernel(), [torch.device("cpu")], create_cuda_context=False)
    ),
    bm.HigherOrderGP: higher_order,
    LatentKroneckerGP: latent_kronecker,
    map_saas.EnsembleMapSaasSingleTaskGP: lambda: map_saas.EnsembleMapSaasSingleTaskGP(*data()),
}


def shared_scale():
    kernel = gk.RBFKernel(ard_num_dims=2)
    parts.add_parameter(kernel, "raw_scale", 0.0, HalfCauchyPrior(1.0), Positive())
    kernel.register_prior(
        "relative_prior",
        LogNormalPrior(0.0, 0.5),
        lambda owner: owner.lengthscale / parts.value_of(owner, "raw_scale"),
    )
    return on(kernel)


def shared_kernel():
    shared = gk.RBFKernel(lengthscale_prior=GammaPrior(3.0, 6.0))
    return on(gk.ScaleKernel(shared) + shared * gk.LinearKernel())


def tied_lengthscale():
    first, second = gk.RBFKernel(active_dims=[0]), gk.MaternKernel(active_dims=[1])
    second.raw_lengthscale = first.raw_lengthscale
    return on(first + second)


def own_noise():
    return GP(*data(), likelihood=gl._GaussianLikelihoodBase(parts.LogLinearNoise()))


def noise_from_a_gp():
    x, y = data()
    noise_gp = GP(x, (0.01 + 0.05 * x[:, :1]).log()).requires_grad_(False)
    return GP(x, y, likelihood=gl._GaussianLikelihoodBase(HeteroskedasticNoise(noise_gp)))


def used_before():
    model = on(parts.Caching())
    model.eval()(data()[0] / 2)
    return model.train()


def extra_noise():
    x, y, noise = fixed_noise(*data())
    return GP(x, y, likelihood=gl.FixedNoiseGaussianLikelihood(noise[:, 0], True))


def outliers():
    likelihood = SparseOutlierGaussianLikelihood(
        HomoskedasticNoise(), 9, outlier_indices=list(range(9)), convex_parameterization=False
    )
    return bm.SingleTaskGP(*data(), likelihood=likelihood.double())


def dirichlet():
    x, y = data()
    likelihood = gl.DirichletClassificationLikelihood(
        (y[:, 0] > 0.5).long(), learn_additional_noise=True, dtype=torch.float64
    )
    batch = torch.Size([2])
    kernel = gk.ScaleKernel(gk.RBFKernel(batch_shape=batch), batch_shape=batch)
    targets = likelihood.transformed_targets[..., None]
    return GP(x, targets, kernel, gm.ConstantMean(batch_shape=batch), likelihood)


USERS_MODELS = {
    "scalar parameter": lambda: on(parts.DampedSinc(ard_num_dims=2)),
    "indexed parameter": lambda: bm.SingleTaskGP(*data(), covar_module=parts.Gibbs()),
    "change point": lambda: on(parts.ChangePoint()),
    "cdist": lambda: on(parts.Mahalanobis(2)),
    "einsum": lambda: on(parts.ArcSine(2)),
    "own mean": lambda: GP(*data(), mean=parts.Saturation()),
    "own noise": own_noise,
    "fixed and learned noise": extra_noise,
    "outlier noise": outliers,
    "Dirichlet classification": dirichlet,
    "parameters in forward": lambda: parts.ParametersInForward(*data()),
    "deep kernel": lambda: parts.DeepKernel(*data(d=3)),
    "Hadamard": lambda: parts.Hadamard(*with_labels()),
    "independent outputs": lambda: parts.IndependentOutputs(*data(m=2)),
    "hierarchical prior": shared_scale,
    "shared kernel": shared_kernel,
    "tied parameter": tied_lengthscale,
    "NumPy on the data, autograd.Function": lambda: on(parts.Laplace(ard_num_dims=2)),
    "cache from an earlier use": used_before,
    "operators in forward": lambda: parts.OperatorsInForward(*data()),
    "noise from another GP": noise_from_a_gp,
}
