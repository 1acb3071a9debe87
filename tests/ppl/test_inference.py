"""Programs as Bean Machine's users write them."""

import arviz
import numpy as np
import pytest
import torch
import torch.distributions as dist
from torch import tensor

import gpnuts.ppl as bm
from gpnuts import GPNutsWarning
from tests.ppl.programs import assert_mean, infer, variable, weighted_mean

# Runs of a few draws, made for their shapes or their bits, have not converged.
short_run = pytest.mark.filterwarnings("ignore::gpnuts.GPNutsWarning")

X = tensor([[1.0, -1.0], [1.0, 0.0], [1.0, 0.5], [1.0, 2.0]])
Y = tensor([-0.5, 0.8, 1.1, 3.0])
COVARIANCE = torch.linalg.inv(torch.eye(2) / 4 + X.T @ X / 0.25)
MEAN = COVARIANCE @ X.T @ Y / 0.25


@bm.random_variable
def beta():
    return dist.Normal(torch.zeros(2), 2.0)


@bm.functional
def fitted():
    return X @ beta()


@bm.random_variable
def y():
    return dist.Normal(fitted(), 0.5)


@bm.functional
def is_rising():
    return beta()[1] > 1


@pytest.fixture(scope="module")
def samples():
    queries = [beta(), fitted(), is_rising(), y(), beta()]
    torch.manual_seed(0)
    return bm.GlobalNoUTurnSampler().infer(queries, {y(): Y}, 1000, 3, 300, False)


def test_a_float32_regression_has_its_closed_form_posterior(samples):
    assert samples.diagnostics.backend == "native"
    assert samples.diagnostics.min_ess > 500
    assert samples.diagnostics.max_rhat < 1.02
    assert samples[beta()].shape == (3, 1000, 2)
    assert_mean(samples[beta()], MEAN)
    assert_mean((samples[beta()] - MEAN) ** 2, COVARIANCE.diag())


def test_queries_follow_the_draws_in_the_programs_own_dtypes(samples):
    assert list(samples) == [beta(), fitted(), is_rising(), y()]
    torch.testing.assert_close(samples[fitted()], samples[beta()] @ X.T)
    torch.testing.assert_close(samples[is_rising()], samples[beta()][..., 1] > 1)
    torch.testing.assert_close(samples[y()], Y.expand(3, 1000, 4))
    expected = dist.Normal(samples[fitted()], 0.5).log_prob(Y).sum(-1)
    torch.testing.assert_close(samples.get_log_likelihoods(y()).float(), expected)


def test_chains_and_thinning_are_views_of_the_draws(samples):
    chain = samples.get_chain(2)
    assert (samples.num_chains, chain.num_chains, chain.get_num_samples()) == (3, 1, 1000)
    assert torch.equal(chain[beta()], samples[beta()][2])
    assert torch.equal(chain.get_variable(beta(), thinning=10), samples[beta()][2, ::10])
    assert torch.equal(chain.get_log_likelihoods(y()), samples.log_likelihoods[y()][2])
    assert variable(lambda: None) not in samples
    with pytest.raises(IndexError, match="0 to 2"):
        samples.get_chain(3)
    with pytest.raises(KeyError, match="Add it to the queries"):
        samples[beta]


def test_arviz_reads_the_draws(samples):
    data = samples.to_inference_data()
    np.testing.assert_array_equal(data.posterior["beta()"], samples[beta()])
    assert data.sample_stats["diverging"].shape == (3, 1000)
    assert len(arviz.summary(data, var_names=["beta()"])) == 2
    assert samples.get_chain(1).to_xarray()["beta()"].shape == (1, 1000, 2)


def test_variables_of_one_name_stay_apart():
    nodes = [variable(lambda loc=loc: dist.Normal(loc, 1.0)) for loc in (-5.0, 5.0)]
    posterior = infer(nodes).to_xarray()
    assert_mean(posterior["<lambda>()"], -5.0)
    assert_mean(posterior["<lambda>()#2"], 5.0)


@short_run
def test_precision_and_container_of_the_data_do_not_change_the_draws():
    single, double, array = (
        infer([beta()], {y(): data}, 20)[beta()] for data in (Y, Y.double(), Y.numpy())
    )
    assert (single.dtype, double.dtype) == (torch.float32, torch.float64)
    assert torch.equal(single, double.float())
    assert torch.equal(single, array)
    assert X.dtype == torch.get_default_dtype() == torch.float32


@short_run
def test_a_seed_repeats_the_draws():
    def run(global_seed, **options):
        bm.seed(global_seed)
        sampler = bm.GlobalNoUTurnSampler()
        return sampler.infer([beta()], {y(): Y}, 10, verbose=bm.VerboseLevel.OFF, **options)[beta()]

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))
    assert torch.equal(run(1, seed=7), run(2, seed=7))


@pytest.mark.parametrize(
    "settings",
    [
        {"full_mass_matrix": True},
        {"adapt_mass_matrix": False},
        {"adapt_step_size": False, "adapt_mass_matrix": False, "initial_step_size": 0.1},
    ],
    ids=str,
)
def test_tuning_options_keep_the_posterior(settings):
    samples = infer([beta()], {y(): Y}, **settings)
    assert_mean(samples[beta()], MEAN)
    if "initial_step_size" in settings:
        assert np.median(samples.sample_stats["step_size"]) == pytest.approx(0.1, rel=0.02)


def test_without_compilation_the_posterior_is_the_same():
    sampler = bm.GlobalNoUTurnSampler(nnc_compile=False)
    samples = sampler.infer([beta()], {y(): Y}, 300, 1, 100, show_progress_bar=False)
    assert samples.diagnostics.backend == "eager"
    assert_mean(samples[beta()], MEAN)


def test_options_without_an_effect_say_so():
    with pytest.warns(GPNutsWarning, match="no effect"):
        bm.GlobalNoUTurnSampler(multinomial_sampling=False)


def test_a_tensor_built_from_a_list_of_values_stays_compiled():
    diagonal = bm.functional(lambda: tensor([[beta()[0], 0], [0, beta()[1:]]]))
    outcome = variable(lambda: dist.Normal(X @ diagonal().sum(0), 0.5))
    assert_mean(infer([beta()], {outcome: Y})[beta()], MEAN)


def test_a_random_query_is_drawn_anew_for_each_draw():
    spread = bm.random_variable(lambda: dist.Uniform(1.0, 2.0))
    prediction = bm.functional(lambda: dist.Normal(beta()[0], spread()).sample())
    draws = infer([prediction()], {y(): Y}, 500)[prediction()]
    assert_mean(draws, MEAN[0])
    assert_mean((draws - MEAN[0]) ** 2, COVARIANCE[0, 0] + 7 / 3)


def test_plates_and_indexed_methods_give_the_eight_schools_posterior():
    effects = tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = tensor([15.0, 10, 16, 11, 9, 11, 10, 18])

    class Schools:
        @bm.random_variable
        def mu(self):
            return dist.Normal(0.0, 5.0)

        @bm.random_variable
        def tau(self):
            return dist.HalfNormal(5.0)

        @bm.random_variable
        def offsets(self):
            with bm.plate("schools", 8):
                return dist.Normal(0.0, 1.0)

        @bm.random_variable
        def effect(self, school):
            return dist.Normal(self.mu() + self.tau() * self.offsets()[school], errors[school])

    model = Schools()
    observations = {model.effect(school): effects[school] for school in bm.plate("schools", 8)}
    samples = infer([model.mu(), model.tau()], observations, target_accept_prob=0.95)
    mu, tau = 5 * torch.randn(2, 100_000, 1)
    log_weights = dist.Normal(mu, torch.hypot(tau, errors)).log_prob(effects).sum(-1)
    assert_mean(samples[model.mu()], *weighted_mean(mu[:, 0], log_weights))
    assert_mean(samples[model.tau()], *weighted_mean(tau[:, 0].abs(), log_weights))


@pytest.mark.parametrize("seed", range(8))
def test_every_divergence_is_reported_in_the_programs_own_terms(seed, recwarn):
    effects = tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
    mu = bm.random_variable(lambda: dist.Normal(0.0, 5.0))
    tau = bm.random_variable(lambda: dist.HalfCauchy(5.0))
    centred = bm.random_variable(lambda: dist.Normal(mu().expand(8), tau()))
    observed = variable(lambda: dist.Normal(centred(), errors))
    samples = bm.GlobalNoUTurnSampler().infer(
        [tau()], {observed: effects}, 500, 2, 500, False, seed=seed
    )
    count, text = samples.diagnostics.num_divergences, " ".join(str(w.message) for w in recwarn)
    assert (f"{count} of 1000 transitions diverged" in text) == (count > 0)
    assert "warmup_steps" not in text


@short_run
@pytest.mark.parametrize("nnc_compile", [True, False])
def test_a_failed_factorisation_is_a_divergence(nnc_compile):
    correlation = bm.random_variable(lambda: dist.Normal(0.0, 1.0))

    @bm.random_variable
    def pair():
        covariance = torch.eye(2) + correlation() * (1 - torch.eye(2))
        return dist.MultivariateNormal(torch.zeros(2), covariance)

    sampler = bm.GlobalNoUTurnSampler(max_tree_depth=3, nnc_compile=nnc_compile)
    samples = sampler.infer([correlation()], {pair(): tensor([0.1, 0.1])}, 100, 1, 20, False)
    assert samples.diagnostics.num_divergences > 0
    assert samples[correlation()].abs().max() < 1


@pytest.mark.slow
def test_python_that_branches_on_a_value_falls_back_and_stays_right():
    x = bm.random_variable(lambda: dist.Normal(0.0, 1.0))
    folded = variable(lambda: dist.Normal(x() if x() > 0 else 0 * x(), 1.0))
    with pytest.warns(GPNutsWarning, match="test_inference.py"):
        samples = bm.GlobalNoUTurnSampler().infer([x()], {folded: tensor(2.0)}, 600, 1, 100, False)
    grid = torch.linspace(-6, 6, 2001)
    assert_mean(samples[x()], (-(grid**2 + (2 - grid.relu()) ** 2) / 2).softmax(0) @ grid)


@pytest.mark.cuda
def test_a_program_on_a_gpu_gets_its_draws_there():
    inputs = X.cuda()
    weights = bm.random_variable(lambda: dist.Normal(torch.zeros(2, device="cuda"), 2.0))
    outcome = variable(lambda: dist.Normal(inputs @ weights(), 0.5))
    draws = infer([weights()], {outcome: Y.cuda()})[weights()]
    assert (draws.device, draws.dtype) == (inputs.device, torch.float32)
    assert_mean(draws.cpu(), MEAN)
