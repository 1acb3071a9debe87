"""Acquisition values equal a loop over single-draw models. Sizes collide on purpose: all are 2."""

import math

import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition import joint_entropy_search
from botorch.acquisition.bayesian_active_learning import qBayesianActiveLearningByDisagreement
from botorch.acquisition.multi_objective import logei, parego
from botorch.acquisition.multi_objective.hypervolume_knowledge_gradient import (
    qHypervolumeKnowledgeGradient,
)
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import (
    get_optimal_samples,
    project_to_target_fidelity,
    prune_inferior_points,
)
from botorch.cross_validation import loo_cv
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.cost import AffineFidelityCostModel
from botorch.optim import optimize_acqf, optimize_acqf_mixed
from botorch.sampling import ListSampler, SobolQMCNormalSampler
from botorch.sampling.pathwise import get_matheron_path_model
from botorch.utils.evaluation import compute_in_sample_model_fit_metric
from torch.testing import assert_close

from gpnuts import GPNutsError, acquisition
from gpnuts.ensemble import convert
from tests.ensemble.zoo import (
    UNIT_CUBE,
    D,
    VectorMean,
    build,
    data,
    fitted,
    hyperposterior_of,
    points,
    rand,
    stock,
    with_noise_as_data,
)

S = 2
BASELINE, PENDING, GRID = data()[0][:2], rand(2, D, seed=3), rand(32, D, seed=4)
WEIGHTS = torch.tensor([1.0, 0.5], dtype=torch.float64)
ORIGIN = torch.zeros(2, dtype=torch.float64)


def sampler(count=2, seed=0):
    return SobolQMCNormalSampler(torch.Size([count]), seed=seed)


def average(values, log):
    values = torch.stack(values)
    return values.logsumexp(0) - math.log(len(values)) if log else values.mean(0)


def assert_equals_loop(make, model, copies, q, make_single=None):
    """Compare values with the loop and a slope with finite differences; return the function."""

    def evaluate(make, model, X):
        torch.manual_seed(1)
        function = make(model)
        return function, function(X)

    X, step = points(model, S, q).requires_grad_(), 1e-6 * (rand(S, q, D, seed=2) - 0.5)
    function, actual = evaluate(make, model, X)
    with torch.no_grad():
        singles = [evaluate(make_single or make, copy, X)[1] for copy in copies]
        expected = average(singles, getattr(function, "_log", False))
        assert_close(actual, expected, atol=1e-8, rtol=1e-7)
        if not isinstance(function, qHypervolumeKnowledgeGradient):  # its layout depends on b
            assert_close(function(X[:1]), expected[:1], atol=1e-8, rtol=1e-7)
        difference = (function(X + step) - function(X - step)) / 2
    (gradient,) = torch.autograd.grad(actual.sum(), X)
    assert_close((gradient * step).sum(), difference.sum(), atol=1e-12, rtol=1e-4)
    return function


def assert_optimises(function, q):
    options = {"maxiter": 3, "num_inner_restarts": 2, "raw_inner_samples": 8}
    if not isinstance(function, acq.qKnowledgeGradient):
        options = {"maxiter": 3}
    best, value = optimize_acqf(
        function, UNIT_CUBE, q, 2, 8, options=options, retry_on_optimization_warning=False
    )
    assert best.shape == (q, D) and ((best >= 0) & (best <= 1)).all() and value.isfinite()


def noisy_ei(model, **kwargs):
    kwargs = {"sampler": sampler(), "X_pending": PENDING, "prune_baseline": False} | kwargs
    return acq.qLogNoisyExpectedImprovement(model, BASELINE, **kwargs)


def constrained_ei(model):
    objective = LinearMCObjective(WEIGHTS)
    return noisy_ei(model, objective=objective, constraints=[lambda Y: Y[..., 1] - 5.0])


ONE_OUTPUT = {
    "LogEI": (1, lambda m: acq.LogExpectedImprovement(m, 2.5)),
    "UCB": (1, lambda m: acq.UpperConfidenceBound(m, 2.0)),
    "PosteriorMean": (1, acq.PosteriorMean),
    "qLogEI": (2, lambda m: acq.qLogExpectedImprovement(m, 2.5, sampler(), X_pending=PENDING)),
    "qUCB": (2, lambda m: acq.qUpperConfidenceBound(m, 2.0, sampler())),
    "qLogNEI": (2, noisy_ei),
    "qLogNEI, no cached root": (2, lambda m: noisy_ei(m, cache_root=False)),
    "NIPV": (2, lambda m: acq.qNegIntegratedPosteriorVariance(m, GRID[:2])),
}
TWO_OUTPUTS = {
    "scalarised LogEI": (
        1,
        lambda m: acq.LogExpectedImprovement(m, 4.0, ScalarizedPosteriorTransform(WEIGHTS)),
    ),
    "constrained qLogNEI": (2, constrained_ei),
    "qLogNEHVI": (
        2,
        lambda m: logei.qLogNoisyExpectedHypervolumeImprovement(m, ORIGIN, BASELINE, sampler()),
    ),
}


def two_outputs(kind):
    if kind not in ("list", "list with a MAP model"):
        return fitted(lambda: stock(m=2, fixed=kind == "fixed noise"), S)
    first, firsts = fitted("normalize", S)
    second, seconds = fitted("fixed noise", S, seed=9)
    if kind != "list":
        second, seconds = seconds[0], seconds[:1] * S
    return ModelListGP(first, second), [*map(ModelListGP, firsts, seconds)]


@pytest.mark.parametrize("kind", ["saas", "fixed noise", "normalize, warp", "own kernel"])
@pytest.mark.parametrize("name", ONE_OUTPUT)
def test_one_output(name, kind):
    q, make = ONE_OUTPUT[name]
    function = assert_equals_loop(make, *fitted(kind, S), q)
    if kind == "saas":
        assert_optimises(function, q)


@pytest.mark.parametrize("kind", ["one model", "fixed noise", "list", "list with a MAP model"])
@pytest.mark.parametrize("name", TWO_OUTPUTS)
def test_two_outputs(name, kind):
    q, make = TWO_OUTPUTS[name]
    assert_optimises(assert_equals_loop(make, *two_outputs(kind), q), q)


@pytest.mark.parametrize("kind", ["list", "list with a MAP model"])
def test_parego_scales_by_the_mixture_and_averages_over_members(kind):
    model, copies = two_outputs(kind)

    def make(model):
        return parego.qLogNParEGO(model, BASELINE, WEIGHTS, sampler(), prune_baseline=False)

    def make_single(copy):
        return noisy_ei(copy, objective=make(model).objective, X_pending=None)

    assert_optimises(assert_equals_loop(make, model, copies, 2, make_single), 2)


@pytest.mark.parametrize("other", ["ensemble", "MAP"])
def test_a_list_with_a_nonlinear_outcome_transform(other):
    (first, firsts), (second, seconds) = fitted("log", S), fitted("stock", S, seed=9)
    if other == "MAP":
        second, seconds = seconds[0], seconds[:1] * S

    model, copies = ModelListGP(first, second), [*map(ModelListGP, firsts, seconds)]
    assert_equals_loop(noisy_ei, first, firsts, 2)

    def make(model):
        return acq.qLogExpectedImprovement(model, 4.0, objective=LinearMCObjective(WEIGHTS))

    assert_optimises(assert_equals_loop(make, model, copies, 2), 2)
    averaged = acquisition.MemberAverage(model, make)
    for member, copy in zip(averaged.members, copies, strict=True):
        assert_close(member.model.posterior(GRID).mean, copy.posterior(GRID).mean)
    assert_optimises(averaged, 2)


@pytest.mark.parametrize("kind", ["plain multitask", "kronecker"])
def test_noisy_improvement_of_correlated_tasks(kind):
    assert_optimises(constrained_ei(fitted(kind, S)[0]), 2)


def test_pruning_keeps_the_best_point():
    model, _ = fitted("fixed noise", S)
    X, Y = data()
    kept = prune_inferior_points(model, X, max_frac=0.2)
    assert len(kept) == 2 and (kept == X[Y.argmax()]).all(-1).any()
    assert_optimises(acq.qLogNoisyExpectedImprovement(model, X, sampler()), 2)


def test_mixed_optimisation():
    model, copies = fitted("mixed", S)
    choices = [{2: 0.0}, {2: 1.0}]
    function = acq.LogExpectedImprovement(model, 2.5)
    best, value = optimize_acqf_mixed(function, UNIT_CUBE, 1, 2, choices, 8, {"maxiter": 5})
    expected = average([acq.LogExpectedImprovement(copy, 2.5)(best) for copy in copies], log=True)
    assert best[0, 2] in (0, 1)
    assert_close(value, expected.squeeze())


def test_bald_is_the_information_about_the_member():
    model, copies = fitted("stock", S)
    X = points(model, S, 1)
    function = qBayesianActiveLearningByDisagreement(model, sampler(4096))
    y = torch.linspace(-5, 10, 20001, dtype=torch.float64)
    posteriors = [copy.posterior(X, observation_noise=True) for copy in copies]
    normals = [
        torch.distributions.Normal(p.mean[:, 0], p.variance[:, 0].sqrt()) for p in posteriors
    ]
    densities = torch.stack([normal.log_prob(y).exp() for normal in normals])
    entropy = torch.special.entr
    expected = torch.trapezoid(entropy(densities.mean(0)) - entropy(densities).mean(0), y)
    assert_close(function(X), expected, atol=1e-3, rtol=0.02)
    assert_optimises(function, 2)


@pytest.mark.parametrize("kind", ["stock", "fixed noise", "normalize, warp", "own kernel"])
def test_knowledge_gradient(kind):
    model, copies = fitted(kind, S)
    arguments = {"num_fantasies": 2, "X_pending": PENDING[:1]}
    function = assert_equals_loop(
        lambda m: acquisition.qKnowledgeGradient(m, **arguments),
        model,
        copies,
        q=4,
        make_single=lambda m: acq.qKnowledgeGradient(m, **arguments),
    )
    assert_optimises(function, 2)


def test_knowledge_gradient_with_an_objective_and_on_an_ordinary_model():
    model, copies = two_outputs("one model")

    def make(cls):
        objective = LinearMCObjective(WEIGHTS)
        return lambda m: cls(m, 2, objective=objective, inner_sampler=sampler(4))

    ours, theirs = make(acquisition.qKnowledgeGradient), make(acq.qKnowledgeGradient)
    assert_equals_loop(ours, model, copies, 4, theirs)
    values = []
    for function in (ours, theirs):
        torch.manual_seed(1)
        values.append(function(copies[0])(points(model, S, 4)))
    assert_close(*values)


def test_knowledge_gradient_evaluates_candidates_at_their_best_fantasy_points():
    model, (copy,) = fitted("stock", 1)
    X, budget = points(model, 2, 1), {"num_restarts": 4, "raw_samples": 64}
    budget["options"] = {"num_inner_restarts": 4, "raw_inner_samples": 64}
    actual = acquisition.qKnowledgeGradient(model, 2, sampler()).evaluate(X, UNIT_CUBE, **budget)
    expected = acquisition.qKnowledgeGradient(copy, 2, sampler()).evaluate(X, UNIT_CUBE, **budget)
    assert_close(actual, expected, atol=1e-3, rtol=0)


def test_multi_fidelity_knowledge_gradient():
    def make(cls):
        cost = acq.InverseCostWeightedUtility(AffineFidelityCostModel({2: 1.0}))
        return lambda m: cls(
            m,
            2,
            current_value=torch.tensor(-5.0),
            cost_aware_utility=cost,
            project=lambda X: project_to_target_fidelity(X, d=D, target_fidelities={2: 1.0}),
        )

    ours = make(acquisition.qMultiFidelityKnowledgeGradient)
    theirs = make(acq.qMultiFidelityKnowledgeGradient)
    assert_optimises(assert_equals_loop(ours, *fitted("multi-fidelity", S), 4, theirs), 2)


def test_hypervolume_knowledge_gradient():
    def make(model):
        fantasies = ListSampler(sampler(), sampler(seed=1))
        return qHypervolumeKnowledgeGradient(model, ORIGIN, 2, num_pareto=2, sampler=fantasies)

    assert_equals_loop(make, *two_outputs("list"), q=6)


@pytest.mark.parametrize("kind", ["stock", "fixed noise", "normalize, warp"])
@pytest.mark.parametrize("noiseless", [True, False])
def test_joint_entropy_search(kind, noiseless):
    if kind == "fixed noise" and not noiseless:
        pytest.skip("BoTorch conditions without the noise that such a model needs")
    model, copies = fitted(kind, S)
    if noiseless and kind != "fixed noise":  # GPyTorch leaves given noise out of the mean
        copies = [*map(with_noise_as_data, copies)]
    inputs, outputs = rand(2, S, D, seed=1), 3 + rand(2, S, 1)
    X, ours = points(model, S, 1), acquisition.qJointEntropySearch
    single = ours if kind == "normalize, warp" else joint_entropy_search.qJointEntropySearch
    values = [single(c, inputs[:, s], outputs[:, s], noiseless)(X) for s, c in enumerate(copies)]
    for cls in {ours, single}:
        assert_close(cls(model, inputs, outputs, noiseless)(X), average(values, log=False))


def test_joint_entropy_search_transforms_its_optima_once():
    model, _ = fitted("normalize, warp", S)
    inputs, outputs = get_optimal_samples(model, UNIT_CUBE, 2, raw_samples=16, num_restarts=1)
    function = acquisition.qJointEntropySearch(model, inputs, outputs)
    rows = function.conditional_model.train().train_inputs[0]
    assert_close(rows[..., -1, :], inputs)
    assert_optimises(function, 1)


@pytest.mark.parametrize("cls", [acq.qMaxValueEntropy, acq.qLowerBoundMaxValueEntropy])
def test_member_average_gives_max_value_entropy(cls):
    model, copies = fitted("normalize", S)
    X = points(model, S, 1)
    torch.manual_seed(1)
    function = acquisition.MemberAverage(model, lambda member: cls(member, GRID))
    torch.manual_seed(1)
    singles = [cls(copy, GRID) for copy in copies]
    assert_close(function(X), average([single(X) for single in singles], log=False))
    assert_optimises(function, 1)


def test_member_average_takes_the_log_of_the_mean_and_pending_points():
    model, _ = two_outputs("list with a MAP model")
    function, X = acquisition.MemberAverage(model, constrained_ei), points(model, S, 2)
    native = constrained_ei(model)
    for each in (function, native):
        each.set_X_pending(GRID[:1])
    assert_close(function(X), native(X))
    with pytest.raises(GPNutsError, match="one-shot"):
        acquisition.MemberAverage(model.models[0], acq.qKnowledgeGradient)


@pytest.mark.parametrize("kind", ["saas", "warp", "outputs", "own mean"])
def test_sample_paths_have_each_members_moments(kind):
    model, _ = fitted(kind, S)
    X = points(model, S)
    samples = get_matheron_path_model(model, torch.Size([512]))(X)
    posterior = model.posterior(X)
    assert samples.shape[1:] == posterior.mean.shape
    assert ((samples.mean(0) - posterior.mean).abs() < 0.25 * posterior.variance.sqrt()).all()
    assert_close(samples.var(0), posterior.variance, rtol=0.35, atol=0.01)
    objective = LinearMCObjective(torch.ones(model.num_outputs, dtype=torch.float64))
    assert_optimises(PathwiseThompsonSampling(model, objective), 2)


def disagreeing_members():
    """Two members: far from the data, one favours the first candidate and one the second."""
    model = build(lambda: SingleTaskGP(*data(), mean_module=VectorMean()))
    raw = {"mean_module.weights": torch.tensor([[1.0, 0, 0], [-1.0, 0, 0]], dtype=torch.float64)}
    candidates = torch.tensor([[99.0, 0, 0], [-99.0, 0, 0], [0, 99.0, 0]], dtype=torch.float64)
    return convert(model, raw, hyperposterior_of(model, raw)), candidates


def test_thompson_sampling_draws_a_member_for_each_sample():
    model, X = disagreeing_members()
    chosen = acquisition.MaxPosteriorSampling(model)(X.expand(S, -1, -1), num_samples=400)
    assert chosen.shape == (S, 400, D)
    assert (chosen[..., 0].abs() == 99).all()
    assert ((chosen[..., 0] > 0).double().mean(-1) - 0.5).abs().max() < 0.1


def test_constrained_thompson_sampling():
    model, X = disagreeing_members()
    corners = SingleTaskGP(
        X, torch.tensor([[9.0], [-9.0], [9.0]]).double(), torch.full((3, 1), 1e-2).double()
    )
    chosen = acquisition.ConstrainedMaxPosteriorSampling(model, ModelListGP(corners))(X, 20)
    assert_close(chosen, X[1].expand(20, -1))


@pytest.mark.parametrize(
    "kind", ["stock", "fixed noise", "warp", "outputs, fixed noise", "own kernel"]
)
@pytest.mark.parametrize("noise", [True, False])
def test_leave_one_out_and_fit_metrics(kind, noise):
    model, copies = fitted(kind, S)
    result, singles = loo_cv(model, noise), [loo_cv(copy, noise) for copy in copies]
    for read in (
        lambda r: r.posterior.mean,
        lambda r: r.posterior.variance,
        lambda r: r.observed_Y,
    ):
        assert_close(read(result), torch.stack([read(single) for single in singles], dim=-3))
    metrics = [compute_in_sample_model_fit_metric(m, "BIC") for m in (model, *copies)]
    assert metrics[0] == pytest.approx(sum(metrics[1:]) / S)
