"""The bridge from GPyTorch's priors to random variables."""

import copy
import math

import gpytorch
import pytest
import torch
import torch.distributions as dist
from botorch.acquisition import qLogExpectedImprovement
from gpytorch.constraints import Interval
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.priors import GammaPrior, LogNormalPrior, NormalPrior, UniformPrior
from scipy import stats

import gpnuts.ppl as bm
from gpnuts import GPNutsError
from gpnuts.ppl.gp import BoTorchGP, SimpleGP, bm_sample_from_prior, make_prior_random_variables
from tests.ppl.programs import assert_mean, infer, variable, weighted_mean

X = torch.linspace(0, 1, 11)
Y = torch.sin(2 * math.pi * X) + 0.2 * torch.cos(40 * X)
DISTANCE = (X[:, None] - X).double()


def periodic_gp():
    kernel = ScaleKernel(
        PeriodicKernel(
            period_length_prior=UniformPrior(0.7, 1.5), lengthscale_prior=UniformPrior(0.3, 1.5)
        ),
        outputscale_prior=UniformPrior(1.0, 2.0),
    )
    likelihood = GaussianLikelihood(noise_prior=UniformPrior(0.05, 0.3))
    return SimpleGP(X, Y, ConstantMean(constant_prior=UniformPrior(-1, 1)), kernel, likelihood)


def outcome(gp, name_to_rv):
    @bm.random_variable
    def y():
        sampled = bm_sample_from_prior(gp.to_pyro_random_module(), name_to_rv)
        return sampled.likelihood(sampled(X))

    return y()


def log_likelihood(mean, covariance, noise):
    covariance = covariance + noise * torch.eye(len(X))
    return dist.MultivariateNormal(mean + 0 * X, covariance).log_prob(Y.double())


def test_a_periodic_gp_with_uniform_priors_has_the_right_posterior():
    gp = periodic_gp()
    before = copy.deepcopy(gp.state_dict())
    name_to_rv = make_prior_random_variables(gp)
    samples = infer(name_to_rv.values(), {outcome(gp, name_to_rv): Y}, target_accept_prob=0.95)
    prior = {name: item.sample((50_000, 1, 1)).double() for name, _, item, *_ in gp.named_priors()}
    phase = math.pi * DISTANCE / prior["kernel.base_kernel.period_length_prior"]
    correlation = torch.exp(-2 * phase.sin() ** 2 / prior["kernel.base_kernel.lengthscale_prior"])
    log_weights = log_likelihood(
        prior["mean.mean_prior"][:, 0],
        prior["kernel.outputscale_prior"] * correlation,
        prior["likelihood.noise_covar.noise_prior"],
    )
    assert name_to_rv.keys() == prior.keys()
    assert samples[name_to_rv["kernel.base_kernel.lengthscale_prior"]].shape == (2, 1000, 1, 1)
    for name, rv in name_to_rv.items():
        assert_mean(samples[rv].reshape(2, -1), *weighted_mean(prior[name].ravel(), log_weights))
    torch.testing.assert_close(gp.state_dict(), before)
    assert gpytorch.settings.trace_mode.off()


def test_terms_of_sums_and_products_follow_their_variables_and_a_shared_one_has_one():
    shared = RBFKernel(lengthscale_prior=LogNormalPrior(-1.0, 0.5))
    kernel = shared + shared * LinearKernel()
    gp = SimpleGP(X, Y, ConstantMean(), kernel, GaussianLikelihood())
    name_to_rv = make_prior_random_variables(gp)
    (rv,) = set(name_to_rv.values())
    samples = infer(name_to_rv.values(), {outcome(gp, name_to_rv): Y})
    scales = dist.LogNormal(-1.0, 0.5).sample((50_000, 1, 1)).double()
    covariance = torch.exp(-0.5 * (DISTANCE / scales) ** 2) * (1 + math.log(2) * X[:, None] * X)
    log_weights = log_likelihood(0.0, covariance, math.log(2) + 1e-4)
    assert_mean(samples[rv], *weighted_mean(scales, log_weights))


def test_a_constraint_truncates_its_own_prior_only():
    prior = NormalPrior(1.0, 1.0)
    kernel = PeriodicKernel(
        lengthscale_prior=prior,
        lengthscale_constraint=Interval(0.5, 1.0),
        period_length_prior=prior,
    )
    name_to_rv = make_prior_random_variables(kernel)
    lengthscale, period = name_to_rv["lengthscale_prior"], name_to_rv["period_length_prior"]
    samples = infer([lengthscale, period], num_samples=2000, target_accept_prob=0.99)
    assert_mean(samples[lengthscale], stats.truncnorm(-0.5, 0, loc=1).mean())
    assert_mean(samples[period], stats.truncnorm(-1, math.inf, loc=1).mean())
    forward = torch.stack([bm.World().call(period) for _ in range(500)])
    assert_mean(forward[None], stats.truncnorm(-1, math.inf, loc=1).mean())


def test_a_latent_gpytorch_gp_takes_its_lengthscale_from_a_variable_of_ones_own():
    kernel = MaternKernel(0.5, lengthscale_prior=GammaPrior(2.0, 2.0))
    lengthscale = variable(lambda: dist.Uniform(0.5, 1.0))

    @bm.random_variable
    def f():
        sampled = bm_sample_from_prior(kernel, {"lengthscale_prior": lengthscale})
        return gpytorch.distributions.MultivariateNormal(torch.zeros(3), sampled(X[::5]))

    draws = infer([f()], num_samples=2000)[f()]
    expected = torch.exp(-0.5 / torch.linspace(0.5, 1.0, 1000)).mean()
    assert_mean(draws[..., 0] * draws[..., 1], expected)


def draws_for(gp, count):
    return {
        name: prior.sample((count, *closure(module).shape))
        for name, module, prior, closure, _ in gp.named_priors()
    }


def test_loaded_draws_predict_what_single_models_do_and_can_be_replaced():
    gp, points = periodic_gp().double().eval(), torch.rand(4, 1).double()
    for count in 5, 3:
        draws = draws_for(periodic_gp(), count)
        gp.bm_load_samples(draws)
        batch = gp.likelihood(gp(points.expand(count, 4, 1)))
        for index in range(count):
            single = periodic_gp().double().eval()
            for name, module, _, _, write in single.named_priors():
                write(module, draws[name][index].double())
            expected = single.likelihood(single(points))
            torch.testing.assert_close(batch.mean[index], expected.mean)
            torch.testing.assert_close(batch.covariance_matrix[index], expected.covariance_matrix)


@pytest.mark.parametrize(
    ("name", "draws", "message"),
    [
        ("kernel.outputscale", torch.ones(5), "no prior 'kernel.outputscale'"),
        ("kernel.outputscale_prior", torch.ones(2, 5), "get_chain"),
        ("kernel.outputscale_prior", -torch.ones(5), "cannot be loaded"),
    ],
)
def test_bad_draws_leave_the_model_as_it_was(name, draws, message):
    gp = periodic_gp()
    with pytest.raises(GPNutsError, match=message):
        gp.bm_load_samples(draws_for(gp, 5) | {name: draws})
    torch.testing.assert_close(gp.state_dict(), periodic_gp().state_dict())
    assert gp.train_targets.shape == Y.shape


def test_misuse_is_refused():
    gp = periodic_gp()
    with pytest.raises(GPNutsError, match="in a random variable"):
        bm_sample_from_prior(gp, make_prior_random_variables(gp))
    with pytest.raises(GPNutsError, match="lengthscale_prior has a transform"):
        make_prior_random_variables(
            RBFKernel(lengthscale_prior=NormalPrior(0.0, 1.0, transform=torch.log))
        )
    with pytest.raises(GPNutsError, match="outside its parameter's constraint"):
        make_prior_random_variables(RBFKernel(lengthscale_prior=UniformPrior(-2.0, -1.0)))


def test_a_botorch_gp_predicts_and_scores_candidates_for_each_draw():
    kernel = RBFKernel(lengthscale_prior=GammaPrior(2.0, 4.0))
    gp = BoTorchGP(X[:, None], Y[:, None], ConstantMean(), kernel, GaussianLikelihood()).double()
    gp.eval().bm_load_samples({"kernel.lengthscale_prior": torch.tensor([0.1, 0.3])})
    points = X[:3, None].double()
    covariance = torch.exp(-((DISTANCE / 0.3) ** 2) / 2)
    noisy = covariance + gp.likelihood.noise * torch.eye(len(X))
    expected = covariance[:3] @ torch.linalg.solve(noisy, Y.double())
    torch.testing.assert_close(gp.posterior(points).mean[1, :, 0], expected, atol=1e-6, rtol=0)
    extra = gp.posterior(points, torch.ones(1, 1).double()).variance - gp.posterior(points).variance
    torch.testing.assert_close(extra, torch.ones_like(extra))
    assert qLogExpectedImprovement(gp, best_f=0.0)(points).shape == (2,)
    with pytest.raises(GPNutsError, match="one output"):
        BoTorchGP(X, Y.expand(2, -1).T, ConstantMean(), kernel, GaussianLikelihood())


def test_a_gp_in_a_program_gives_each_row_given_the_others_and_new_data():
    gp = SimpleGP(X, Y, ConstantMean(), RBFKernel(), GaussianLikelihood(GammaPrior(2.0, 4.0)))
    (noise,) = (name_to_rv := make_prior_random_variables(gp)).values()
    draws = {noise: torch.full((1, 2000, 1), 0.5)}
    samples = bm.MonteCarloSamples(draws, observations={outcome(gp, name_to_rv): Y})
    data = samples.to_inference_data(posterior_predictive=True, seed=0)
    covariance = gp.kernel(X).to_dense().detach().double() + 0.5 * torch.eye(len(X))
    whole, rest = (stats.multivariate_normal(cov=covariance[k:, k:]).logpdf(Y[k:]) for k in (0, 1))
    assert data.log_likelihood["y()"][0, -1, 0] == pytest.approx(whole - rest, abs=1e-5)
    new = data.posterior_predictive["y()"].values
    assert_mean(new[..., :1] * new, covariance[0])
