"""A prior is the density of what its closure returns: counted once, with the right Jacobian."""

import numpy as np
import pytest
import torch
from botorch.models.map_saas import add_saas_prior
from gpytorch.constraints import GreaterThan, Interval, LessThan, Positive
from gpytorch.kernels import IndexKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.priors import (
    GammaPrior,
    HalfNormalPrior,
    LKJCovariancePrior,
    LogNormalPrior,
    MultivariateNormalPrior,
    NormalPrior,
    Prior,
    SmoothedBoxPrior,
    UniformPrior,
)
from scipy import stats

import gpnuts
from gpnuts import GPNutsError, GPNutsWarning
from gpnuts.world import FlatPotential
from tests.adapters.helpers import (
    LENGTHSCALE,
    NOISE,
    PlainGP,
    assert_log_density,
    data,
    double,
    gaussian,
    priors_of,
    random_worlds,
    rbf,
    sampled_cdf,
    values_of,
    without_data,
)

GAMMA = stats.gamma(3, scale=0.5)


def gamma(**options):
    return GammaPrior(3.0, 2.0, **options)


def kernel_with(prior, closure, **options):
    kernel = RBFKernel(**options)
    kernel.register_prior("extra_prior", prior, closure)
    return kernel


def add_scale(module, prior=None):
    module.raw_scale = torch.nn.Parameter(torch.zeros(()))
    module.register_constraint("raw_scale", Positive())
    module.register_prior("scale_prior", prior or gamma(), scale)
    return module


def scale(module):
    return module.raw_scale_constraint.transform(module.raw_scale)


def inverse_softplus(value):
    return value + np.log(-np.expm1(-value))


@pytest.mark.parametrize(
    ("prior", "closure", "cdf"),
    [
        (gamma(), "lengthscale", GAMMA.cdf),
        (gamma(), lambda m: m.lengthscale.sqrt(), lambda x: GAMMA.cdf(x**0.5)),
        (gamma(), lambda m: m.lengthscale**-2, lambda x: GAMMA.sf(x**-2)),
        (gamma(transform=torch.square), "lengthscale", lambda x: GAMMA.cdf(x**2)),
        (NormalPrior(1.0, 2.0, transform=torch.log), "lengthscale", stats.lognorm(2, 0, np.e).cdf),
        (NormalPrior(0.0, 1.0), "raw_lengthscale", lambda x: stats.norm.cdf(inverse_softplus(x))),
        (UniformPrior(2.0, 3.0), "lengthscale", stats.uniform(2, 1).cdf),
        (UniformPrior(2.0, 3.0), lambda m: 1 / m.lengthscale, lambda x: 3 - 1 / x),
        (UniformPrior(2.0, 3.0), "raw_lengthscale", lambda x: inverse_softplus(x) - 2),
        (gamma(), lambda m: m.lengthscale - 2, lambda x: GAMMA.cdf(x - 2)),
        (gamma(), lambda m: m.lengthscale.log(), lambda x: GAMMA.cdf(np.log(x))),
    ],
)
def test_without_data_the_closure_follows_the_prior_as_written(prior, closure, cdf):
    values, mass = sampled_cdf(without_data(kernel_with(prior, closure)))
    np.testing.assert_allclose(mass, cdf(values), atol=1e-4)


@pytest.mark.parametrize(
    ("constraint", "prior", "lower", "upper"),
    [
        (GreaterThan(1.0), stats.norm(), 1, np.inf),
        (GreaterThan(1.0, transform=None), stats.norm(), 1, np.inf),
        (Interval(0.5, 2.0), stats.norm(), 0.5, 2),
        (LessThan(2.0), stats.uniform(1, 3), 1, 2),
        (Interval(0.25, 8.0), stats.uniform(1, 3), 1, 4),
    ],
)
def test_bounds_truncate_without_renormalising(constraint, prior, lower, upper):
    registered = NormalPrior(0.0, 1.0) if prior.dist.name == "norm" else UniformPrior(1.0, 4.0)
    model = without_data(RBFKernel(lengthscale_prior=registered, lengthscale_constraint=constraint))
    values, mass = sampled_cdf(model)
    assert priors_of(model)[LENGTHSCALE].bounds == (lower, upper)
    np.testing.assert_allclose(mass, prior.cdf(values) - prior.cdf(lower), atol=1e-4)


@pytest.mark.parametrize(
    ("constraint", "low", "high"),
    [(Positive(), 0.5, 2.0), (Positive(), -1.0, 2.0), (Interval(1.0, 8.0), 0.5, 9.0)],
)
def test_coordinates_that_ease_soft_walls_leave_the_density_alone(constraint, low, high):
    prior = SmoothedBoxPrior(*double(low, high, 0.01))
    model = without_data(RBFKernel(lengthscale_prior=prior, lengthscale_constraint=constraint))
    values, mass = sampled_cdf(model)
    grid = np.linspace(constraint.lower_bound.item(), 10, 200_001)
    density = prior.log_prob(torch.tensor(grid)[:, None]).exp().numpy()
    np.testing.assert_allclose(
        mass, np.interp(values, grid, density.cumsum() * np.diff(grid)[0]), atol=2e-4
    )
    potential = FlatPotential(gpnuts.to_world(model))
    for position in torch.tensor([[-7.0], [0.3], [9.0]], dtype=torch.float64):
        torch.testing.assert_close(potential.flatten(potential.evaluate(position)[1]), position)


def test_each_element_may_have_its_own_kind_of_bounds():
    lower, upper = double([0.5, -np.inf, -np.inf, 1.0], [np.inf, 2.0, np.inf, 3.0])
    constraint = GreaterThan(lower, transform=None)
    constraint.upper_bound = upper
    kernel = RBFKernel(
        4, lengthscale_prior=NormalPrior(0.0, 1.0), lengthscale_constraint=constraint
    )
    potential = gpnuts.compile_potential(without_data(kernel, 4), "eager")

    def expected(u):
        share = torch.sigmoid(u[3])
        value = torch.stack([0.5 + u[0].exp(), 2 - u[1].exp(), u[2], 1 + 2 * share])
        log_prior = torch.distributions.Normal(*double(0, 1)).log_prob(value).sum()
        return -log_prior - u[0] - u[1] - (2 * share * (1 - share)).log()

    point = np.array([0.3, -0.4, 0.8, -1.1])
    gradient, value = torch.func.grad_and_value(expected)(torch.tensor(point))
    np.testing.assert_allclose(np.hstack(potential.value_and_grad(point)), [value, *gradient])


@pytest.mark.parametrize(
    "closure", ["lengthscale", lambda m: m.lengthscale.sqrt(), lambda m: m.lengthscale.sinh()]
)
def test_a_support_outside_the_bounds_is_an_error_that_names_the_parameter(closure):
    kernel = kernel_with(UniformPrior(2.0, 3.0), closure, lengthscale_constraint=Interval(0.1, 1))
    with pytest.raises(GPNutsError, match="No value of covar_module.lengthscale"):
        gpnuts.to_world(without_data(kernel))


def test_a_second_prior_is_a_factor_without_a_jacobian_whose_support_still_bounds():
    kernel = kernel_with(
        UniformPrior(1.0, 2.0), lambda m: m.lengthscale.sqrt(), lengthscale_prior=gamma()
    )
    values, mass = sampled_cdf(without_data(kernel))
    np.testing.assert_allclose(values[[0, -1]], [1, 4])
    np.testing.assert_allclose(mass, GAMMA.cdf(values) - GAMMA.cdf(1), atol=1e-4)


@pytest.mark.parametrize(
    "function", [torch.sum, torch.min, lambda x: (x - 1).square().sum(), lambda x: (x - 1).abs()]
)
def test_any_other_prior_is_a_factor_beside_the_default(function):
    model = without_data(kernel_with(gamma(), lambda m: function(m.lengthscale), ard_num_dims=3), 3)
    assert priors_of(model)[LENGTHSCALE].role == "factor"
    default = stats.lognorm(3**0.5, 0, 3**0.5 / 2)
    assert_log_density(
        model,
        lambda v: (
            default.logpdf(v[LENGTHSCALE]).sum()
            + GAMMA.logpdf(function(torch.tensor(v[LENGTHSCALE]))).sum()
        ),
    )


def test_priors_on_single_elements_claim_just_those():
    kernel = kernel_with(gamma(), lambda m: m.lengthscale[0, 2] ** 2, ard_num_dims=3)
    kernel.register_prior("first_prior", UniformPrior(2.0, 4.0), lambda m: m.lengthscale[0, 0])
    model = without_data(kernel, 3)

    def expected(values):
        _, second, third = values[LENGTHSCALE][0]
        default = stats.lognorm(3**0.5, 0, 3**0.5 / 2).logpdf(second)
        return np.log(0.5) + default + GAMMA.logpdf(third**2) + np.log(2 * third)

    assert_log_density(model, expected)
    np.testing.assert_allclose(priors_of(model)[LENGTHSCALE].lower, [[2, 0, 0]])


@pytest.mark.parametrize("d", [1, 5])
def test_map_saas_claims_the_lengthscales_given_tau(d):
    def expected(values):
        tau, lengthscale = values["covar_module.tau"], values[LENGTHSCALE]
        local = stats.halfcauchy.logpdf(tau / lengthscale**2) + np.log(2 * tau / lengthscale**3)
        return stats.halfcauchy(scale=0.1).logpdf(tau) + local.sum()

    assert_log_density(
        without_data(add_saas_prior(RBFKernel(ard_num_dims=d).double()), d), expected
    )


class ScaledPrior(Prior):
    """A log-normal whose median is a parameter of the prior itself."""

    support = torch.distributions.constraints.positive
    arg_constraints = {}

    def __init__(self):
        torch.nn.Module.__init__(self)

    def log_prob(self, value):
        return torch.distributions.LogNormal(self.log_median, 0.5).log_prob(value)


@pytest.mark.parametrize("way", ["closure", "captured model", "subclass", "cloned", "kept"])
def test_hierarchical_priors_follow_their_sampled_parent(way):
    model = without_data(RBFKernel(ard_num_dims=3), 3)
    kernel = model.covar_module
    kernel.log_median = torch.nn.Parameter(*double(0.0))
    subclass = ScaledPrior()
    subclass.log_median = kernel.log_median
    half = torch.tensor(0.5).double()
    prior, closure = {
        "closure": (LogNormalPrior(0.0, 0.5), lambda m: m.lengthscale / m.log_median.exp()),
        "captured model": (
            LogNormalPrior(0.0, 0.5),
            lambda m: m.lengthscale / kernel.log_median.exp(),
        ),
        "subclass": (subclass, "lengthscale"),
        "cloned": (
            NormalPrior(kernel.log_median, half.expand(3), transform=torch.log),
            "lengthscale",
        ),
        "kept": (LogNormalPrior(kernel.log_median, half), "lengthscale"),
    }[way]
    kernel.register_prior("lengthscale_prior", prior, closure)
    kernel.register_prior("median_prior", NormalPrior(0.0, 1.0), "log_median")

    def expected(values):
        parent = values["covar_module.log_median"]
        children = stats.lognorm(0.5, 0, np.exp(parent)).logpdf(values[LENGTHSCALE])
        return stats.norm.logpdf(parent) + children.sum()

    assert_log_density(model, expected)


def test_a_support_moves_with_its_parent():
    kernel = add_scale(kernel_with(UniformPrior(1.0, 2.0), lambda m: m.lengthscale / scale(m)))
    potential = gpnuts.compile_potential(without_data(kernel), "eager")

    def expected(u):
        # The ratio is uniform whatever the scale, so its logit is logistic.
        log_scale = torch.distributions.Gamma(*double(3, 2)).log_prob(u[1].exp()) + u[1]
        return -log_scale - (u[0].sigmoid() * (-u[0]).sigmoid()).log()

    for point in np.array([[0.3, -0.4], [-6.0, 2.0]]):
        gradient, value = torch.func.grad_and_value(expected)(torch.tensor(point))
        np.testing.assert_allclose(np.hstack(potential.value_and_grad(point)), [value, *gradient])


def test_a_sampled_edge_of_a_uniform_prior_bounds_its_child():
    kernel = RBFKernel()
    kernel.edge = torch.nn.Parameter(torch.tensor(2.0))
    prior = UniformPrior(0.0, 1.0)
    prior.high = kernel.edge
    kernel.register_prior("lengthscale_prior", prior, "lengthscale")
    kernel.register_prior("edge_prior", gamma(), "edge")
    for world in random_worlds(without_data(kernel), count=10, spread=3):
        edge, lengthscale = (
            values_of(world)[key].item() for key in ("covar_module.edge", LENGTHSCALE)
        )
        assert 0 < lengthscale < edge
        assert world.log_prob().item() == pytest.approx(GAMMA.logpdf(edge) - np.log(edge))


def test_a_prior_built_from_a_stale_function_of_a_parameter_is_refused():
    kernel = add_scale(RBFKernel())
    kernel.register_prior("lengthscale_prior", HalfNormalPrior(scale(kernel)), "lengthscale")
    with pytest.raises(GPNutsError, match="computed once from covar_module.raw_scale"):
        gpnuts.to_world(without_data(kernel))


@pytest.mark.parametrize("sharing", ["module", "prior", "parameter"])
def test_shared_objects_count_once_for_each_module_and_prior_name(sharing):
    x, y = data()
    first = RBFKernel(lengthscale_prior=gamma())
    second = RBFKernel(lengthscale_prior=first.lengthscale_prior if sharing == "prior" else None)
    if sharing == "parameter":
        second.raw_lengthscale = first.raw_lengthscale
    kernel = first + (first if sharing == "module" else second)
    model = PlainGP(x, y, kernel, GaussianLikelihood(gamma()))

    def expected(values):
        lengthscales = [value for name, value in values.items() if name.endswith("lengthscale")]
        assert len(lengthscales) == (2 if sharing == "prior" else 1)
        covariance = rbf(x, lengthscales[0]) + rbf(x, lengthscales[-1]) + values[NOISE] * np.eye(8)
        return gaussian(y, covariance) + sum(GAMMA.logpdf(v).sum() for v in values.values())

    assert_log_density(model, expected)


def test_a_tied_parameter_obeys_the_bounds_of_both_modules():
    first = RBFKernel(lengthscale_constraint=GreaterThan(0.5, transform=None))
    second = RBFKernel(lengthscale_constraint=Interval(0.25, 2.0, transform=None))
    second.raw_lengthscale = first.raw_lengthscale
    assert priors_of(without_data(first * second))["covar_module.kernels.0.lengthscale"].bounds == (
        0.5,
        2,
    )


@pytest.mark.parametrize(
    ("prior", "oracle"),
    [
        (gamma(), GAMMA),
        (GammaPrior(torch.tensor([1.0, 2, 3]), 2.0), stats.gamma([1, 2, 3], scale=0.5)),
        (
            MultivariateNormalPrior(*double([1, 2, 3], (np.eye(3) + 1).tolist())),
            stats.multivariate_normal([1, 2, 3], np.eye(3) + 1),
        ),
    ],
)
def test_ard_priors_are_scalar_or_have_one_entry_for_each_input(prior, oracle):
    model = without_data(RBFKernel(ard_num_dims=3, lengthscale_prior=prior), 3)
    assert_log_density(model, lambda values: oracle.logpdf(values[LENGTHSCALE]))


@pytest.mark.parametrize(("shape", "d"), [((2,), 3), ((3,), 1), ((3, 1), 3)])
def test_a_prior_of_another_shape_is_refused(shape, d):
    kernel = RBFKernel(ard_num_dims=d, lengthscale_prior=GammaPrior(torch.ones(shape), 2.0))
    with pytest.raises(GPNutsError, match="covar_module.lengthscale_prior has shape"):
        gpnuts.to_world(without_data(kernel, d))


def test_lkj_is_the_density_of_the_correlation_matrix_and_counts_once():
    kernel = IndexKernel(3, rank=2, prior=LKJCovariancePrior(3, 2.5, gamma()))
    differences = []
    for world in random_worlds(without_data(kernel)):
        values = values_of(world)
        factor = values["covar_module.covar_factor"].numpy()
        covariance = factor @ factor.T + np.diag(values["covar_module.var"])
        deviation = np.diag(covariance) ** 0.5
        correlation = covariance / np.outer(deviation, deviation)
        expected = 1.5 * np.linalg.slogdet(correlation)[1] + GAMMA.logpdf(deviation).sum()
        differences.append(world.log_prob(world.observations).item() - expected)
    assert np.ptp(differences) < 1e-10


def test_the_prior_is_read_where_gpytorch_reads_it():
    # Loading a parent's state changes this prior's buffers, but not the values that it uses.
    kernel = ScaleKernel(RBFKernel().requires_grad_(False), LogNormalPrior(0.0, 1.0))
    kernel.load_state_dict(ScaleKernel(RBFKernel(), LogNormalPrior(3.0, 1.0)).state_dict())
    oracle = stats.lognorm(1, 0, np.exp(kernel.outputscale_prior.loc.item()))
    assert_log_density(without_data(kernel), lambda v: oracle.logpdf(v["covar_module.outputscale"]))


@pytest.mark.parametrize("registered", [None, gamma()])
def test_a_prior_that_was_only_assigned_is_reported(registered):
    model = without_data(RBFKernel(lengthscale_prior=registered))
    model.covar_module.lengthscale_prior = gamma()
    message = f"covar_module.lengthscale_prior.*Sampled: {LENGTHSCALE}. Held: {NOISE}"
    with pytest.warns(GPNutsWarning, match=message):
        gpnuts.to_world(model)
