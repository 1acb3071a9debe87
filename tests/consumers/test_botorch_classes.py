"""Each of BoTorch's classes equals a loop over the members, or names what to use in its place.

The t-batch, q, the outputs and all sample sizes are as many as the members, so that a mix-up of
two dimensions raises nothing.
"""

import functools
import importlib
import inspect
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import botorch
import pytest
import torch
from botorch.models.cost import AffineFidelityCostModel
from botorch.models.deterministic import (
    FixedSingleSampleModel,
    GenericDeterministicModel,
    PosteriorMeanModel,
)
from botorch.models.transforms.input import InputPerturbation
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from torch.testing import assert_close

from gpnuts import GPNutsError, acquisition
from tests.consumers.kinds import (
    BASELINE,
    FIXED_NOISE,
    GRID,
    NORMAL_OUTPUTS,
    ONE_OUTPUT,
    ORIGIN,
    OTHER_LISTS,
    PENDING,
    TWO_OUTPUTS,
    WEIGHTS,
    S,
    average,
    candidates,
    moments,
    sampler,
    seeded,
    shared,
)
from tests.ensemble.zoo import D, fitted, rand, stock
from tests.examples import ignore_mixing

pytestmark = [ignore_mixing, pytest.mark.filterwarnings("ignore::UserWarning")]

CLASSES = {
    cls
    for package in (botorch.acquisition, botorch.generation, botorch.sampling)
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    for name, cls in inspect.getmembers(importlib.import_module(found.name), inspect.isclass)
    if cls.__module__ == found.name and not name.startswith("_")
}
bo = SimpleNamespace(**{cls.__name__: cls for cls in CLASSES})

ANY = ONE_OUTPUT | TWO_OUTPUTS
NORMAL = ONE_OUTPUT | NORMAL_OUTPUTS
# BoTorch's own fully Bayesian classes have no fantasies, nor have deterministic models.
FANTASIES = ("ensemble", "two outputs", "list", "list with MAP")
LIST_FANTASIES = ("list", "list with MAP", "list with Log", "Log with MAP")
FANTASIZING = (FANTASIES, LIST_FANTASIES)
FRONT = torch.tensor([[2.0, 1.0], [1.0, 2.0]], dtype=torch.float64)
SIZE = torch.Size([S])


@dataclass
class Case:
    """How to build a class, from the class and a model, and what replaces it if it refuses."""

    build: Any
    kinds: Any
    q: int = S
    use: str | None = None
    d: int = D


def scalar(model):
    transform = bo.ScalarizedPosteriorTransform(WEIGHTS) if model.num_outputs > 1 else None
    return {"posterior_transform": transform}


def with_candidates(samples, X=None):
    return samples.sum(-1) - (0 if X is None else 2 * X[..., 2])


def both_with_candidates(samples, X=None):
    return samples - (0 if X is None else X[..., :2])


def sampled(model):
    return {"sampler": sampler(model), "objective": bo.GenericMCObjective(with_candidates)}


def pareto(model):
    objective = bo.GenericMCMultiOutputObjective(both_with_candidates)
    return {"sampler": sampler(model), "objective": objective}


def analytic(*args, q=1, use=None):
    return Case(lambda cls, m: cls(m, *args, **scalar(m)), NORMAL, q, use)


def monte_carlo(*args, **kwargs):
    return Case(lambda cls, m: cls(m, *args, X_pending=PENDING, **sampled(m), **kwargs), ANY)


def constrained(*args):
    return Case(lambda cls, m: cls(m, *args, {1: (2.5, None)}), TWO_OUTPUTS, 1)


def cells():
    return FastNondominatedPartitioning(ORIGIN, FRONT)


def boxes():
    return botorch.acquisition.multi_objective.utils.compute_sample_box_decomposition(fronts())


def fronts():
    return 3 + rand(S, S, 2)


def hypervolume(**kwargs):
    return Case(lambda cls, m: cls(m, ORIGIN, cells(), **pareto(m)), TWO_OUTPUTS, **kwargs)


def noisy_hypervolume(cls, model):
    return cls(model, ORIGIN, BASELINE, X_pending=PENDING, **pareto(model))


def cost():
    utility = bo.InverseCostWeightedUtility(AffineFidelityCostModel({2: 1.0}))
    return {"cost_aware_utility": utility, "current_value": torch.tensor(-5.0)}


def at_full_fidelity(X):
    return torch.cat([X[..., :2], torch.ones_like(X[..., 2:])], dim=-1)


def hypervolume_gradient(*args, **kwargs):
    def build(cls, model):
        sizes = {"num_fantasies": S, "num_pareto": S, "objective": pareto(model)["objective"]}
        return cls(model, ORIGIN, *args, **sizes, **cost(), **kwargs)

    return Case(build, LIST_FANTASIES, q=S + S * S)


def max_value(**kwargs):
    return Case(lambda cls, m: cls(m, GRID, num_mv_samples=S, **kwargs), ONE_OUTPUT, 1, EACH)


def improvement(model):
    return bo.qLogExpectedImprovement(model, 2.5, **sampled(model))


def pareto_entropy(cls, model):
    return cls(model, candidates(S, S), fronts(), boxes(), num_samples=S)


def parego(cls, model):
    """Its scale comes from all members, so the copies are given the ensemble's objective."""
    if botorch.utils.transforms.is_ensemble(model):
        parego.function = cls(model, BASELINE, WEIGHTS, **pareto(model))
        return parego.function
    scale = parego.function.chebyshev_scalarization
    objective = bo.GenericMCObjective(lambda Y, X: scale(both_with_candidates(Y, X)))
    arguments = {"prune_baseline": False, "objective": objective}
    return bo.qLogNoisyExpectedImprovement(model, BASELINE, sampler(model), **arguments)


EACH, OURS = "MemberAverage", "gpnuts.acquisition"
NO_PRUNING = {"prune_baseline": False}  # it keeps points that are best on average
FEASIBLE = [lambda Y: Y[..., -1] - 3]
FUNCTIONS = {
    "ExpectedImprovement": analytic(2.5),
    "LogExpectedImprovement": analytic(2.5),
    "ProbabilityOfImprovement": analytic(2.5),
    "LogProbabilityOfImprovement": analytic(2.5),
    "UpperConfidenceBound": Case(lambda cls, m: cls(m, 2.0, **scalar(m)), ANY, 1),
    "PosteriorMean": analytic(),
    "ScalarizedPosteriorMean": analytic(WEIGHTS, q=S),
    "PosteriorStandardDeviation": analytic(use=EACH),
    "qAnalyticProbabilityOfImprovement": analytic(2.5, q=S, use=EACH),
    "ConstrainedExpectedImprovement": constrained(2.5, 0),
    "LogConstrainedExpectedImprovement": constrained(2.5, 0),
    "LogProbabilityOfFeasibility": constrained(),
    "NoisyExpectedImprovement": Case(lambda cls, m: cls(m, BASELINE, S), FIXED_NOISE, 1, EACH),
    "LogNoisyExpectedImprovement": Case(lambda cls, m: cls(m, BASELINE, S), FIXED_NOISE, 1, EACH),
    "qExpectedImprovement": monte_carlo(1.0),
    "qLogExpectedImprovement": monte_carlo(2.5, constraints=FEASIBLE),
    "qProbabilityOfImprovement": monte_carlo(2.5, tau=1.0),
    "qNoisyExpectedImprovement": monte_carlo(BASELINE, cache_root=False, **NO_PRUNING),
    "qLogNoisyExpectedImprovement": monte_carlo(BASELINE, **NO_PRUNING),
    "qLogProbabilityOfFeasibility": monte_carlo(FEASIBLE),
    "qSimpleRegret": monte_carlo(),
    "qUpperConfidenceBound": monte_carlo(2.0),
    "qLowerConfidenceBound": monte_carlo(2.0),
    "qPosteriorStandardDeviation": monte_carlo(),
    "PairwiseMCPosteriorVariance": Case(lambda cls, m: cls(m, **sampled(m)), ANY),
    "qExpectedUtilityOfBestOption": Case(lambda cls, m: cls(m, **sampled(m)), ANY),
    "qNegIntegratedPosteriorVariance": Case(
        lambda cls, m: cls(m, GRID[:S], **scalar(m)), FANTASIES
    ),
    "qKnowledgeGradient": Case(lambda cls, m: cls(m, S, **scalar(m)), FANTASIES, 2 * S, OURS),
    "qMultiFidelityKnowledgeGradient": Case(
        lambda cls, m: cls(
            m, S, objective=sampled(m)["objective"], project=at_full_fidelity, **cost()
        ),
        FANTASIES,
        2 * S,
        OURS,
    ),
    "qMultiStepLookahead": Case(
        lambda cls, m: cls(m, [1, 1], [S, S], **scalar(m)), FANTASIES, 2 * S + S * S, OURS
    ),
    "qMaxValueEntropy": max_value(num_y_samples=S, num_fantasies=S),
    "qLowerBoundMaxValueEntropy": max_value(),
    "qMultiFidelityMaxValueEntropy": max_value(num_y_samples=S, num_fantasies=S),
    "qMultiFidelityLowerBoundMaxValueEntropy": max_value(),
    "qPredictiveEntropySearch": Case(
        lambda cls, m: cls(m, PENDING, max_ep_iterations=S), ONE_OUTPUT, use=EACH
    ),
    "qMultiObjectivePredictiveEntropySearch": Case(
        lambda cls, m: cls(m, candidates(S, S), max_ep_iterations=S), ["two outputs"], use=EACH
    ),
    "qLowerBoundMultiObjectiveJointEntropySearch": Case(pareto_entropy, ["two outputs"], use=EACH),
    "qLowerBoundMultiObjectiveMaxValueEntropySearch": Case(
        lambda cls, m: cls(m, boxes(), num_samples=S), NORMAL_OUTPUTS, use=EACH
    ),
    "ExpectedHypervolumeImprovement": Case(lambda cls, m: cls(m, [0, 0], cells()), TWO_OUTPUTS, 1),
    "qExpectedHypervolumeImprovement": hypervolume(),
    "qLogExpectedHypervolumeImprovement": hypervolume(),
    "MOMF": hypervolume(use=EACH),
    "qNoisyExpectedHypervolumeImprovement": Case(noisy_hypervolume, TWO_OUTPUTS),
    "qLogNoisyExpectedHypervolumeImprovement": Case(noisy_hypervolume, TWO_OUTPUTS),
    "qLogNParEGO": Case(parego, TWO_OUTPUTS),
    "qHypervolumeKnowledgeGradient": hypervolume_gradient(),
    "qMultiFidelityHypervolumeKnowledgeGradient": hypervolume_gradient(
        {2: 1.0}, project=at_full_fidelity
    ),
    "MultiOutputPosteriorMean": Case(lambda cls, m: cls(m, WEIGHTS), TWO_OUTPUTS, 1),
    "MultiOutputAcquisitionFunctionWrapper": Case(
        lambda cls, m: cls([bo.qSimpleRegret(m, **sampled(m)) for _ in range(S)]), ANY
    ),
    "FixedFeatureAcquisitionFunction": Case(
        lambda cls, m: cls(bo.qSimpleRegret(m, **sampled(m)), D, [2], [0.5]), ANY, d=D - 1
    ),
    "ProjectedAcquisitionFunction": Case(
        lambda cls, m: cls(bo.qSimpleRegret(m, **sampled(m)), at_full_fidelity), ANY
    ),
    "PenalizedAcquisitionFunction": Case(
        lambda cls, m: cls(bo.qSimpleRegret(m, **sampled(m)), bo.L2Penalty(GRID[0]), 0.5), ANY
    ),
    "PriorGuidedAcquisitionFunction": Case(
        lambda cls, m: cls(improvement(m), lambda X: -X[..., 0], log=True), ANY, use=EACH
    ),
    "ProximalAcquisitionFunction": Case(
        lambda cls, m: cls(bo.ExpectedImprovement(m, 2.5), 1 + GRID[0]), ONE_OUTPUT, 1, EACH
    ),
}


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name, case in FUNCTIONS.items() for kind in case.kinds]
)
def test_acquisition_function(name, kind):
    case, cls = FUNCTIONS[name], getattr(bo, name)
    model, copies = shared(kind)
    X = rand(S, case.q, case.d, seed=7)

    def build(model, cls=cls):
        return seeded(case.build, cls, model)

    if case.use is None:
        function = build(model)
    else:
        replacement = f"gpnuts.acquisition.{EACH if case.use == EACH else name}"
        with pytest.raises(GPNutsError, match=f"{name} .* {replacement}"):
            build(model)
        ours = getattr(acquisition, replacement.rpartition(".")[2])
        function = ours(model, build) if case.use == EACH else build(model, ours)
    with torch.no_grad():
        expected = average((build(copy)(X) for copy in copies), function._log)
        assert expected.isfinite().all() and not torch.equal(*expected)
        assert_close(function(X), expected, atol=1e-8, rtol=1e-7)


@pytest.mark.parametrize("kind", ["ensemble", "fixed noise"])
def test_joint_entropy_search(kind):
    model, copies = shared(kind)
    inputs, outputs, X = rand(S, S, D, seed=1), 3 + rand(S, S, 1), candidates(S, S)
    noiseless = kind == "fixed noise"

    def single(s, copy):
        # BoTorch transforms the optima once too often, which this undoes.
        optima = inputs[:, s] if noiseless else copy.input_transform.untransform(inputs[:, s])
        return bo.qJointEntropySearch(copy, optima, outputs[:, s], noiseless)(X)

    expected = average(single(s, copy) for s, copy in enumerate(copies))
    for cls in (bo.qJointEntropySearch, acquisition.qJointEntropySearch):
        assert_close(cls(model, inputs, outputs, noiseless)(X), expected)
        with pytest.raises(GPNutsError, match="get_optimal_samples"):
            cls(model, inputs[:, 0], outputs[:, 0])


def test_joint_entropy_search_on_a_list():
    model, copies = shared("list")
    inputs, outputs, X = rand(S, S, D, seed=1), 3 + rand(S, S, 2), candidates(S, S)
    options = {"condition_noiseless": False, **scalar(model)}
    expected = average(
        bo.qJointEntropySearch(copy, inputs[:, s], outputs[:, s], **options)(X)
        for s, copy in enumerate(copies)
    )
    for cls in (bo.qJointEntropySearch, acquisition.qJointEntropySearch):
        assert_close(cls(model, inputs, outputs, **options)(X), expected)
        with pytest.raises(GPNutsError, match=EACH):
            cls(shared("list with MAP")[0], inputs, outputs, **options)


def test_joint_entropy_search_on_botorchs_class():
    model, copies = shared("BoTorch's class")
    inputs, outputs, X = rand(S, S, D, seed=1), 3 + rand(S, S, 1), candidates(S, S)
    with pytest.raises(GPNutsError, match="gpnuts.acquisition.qJointEntropySearch"):
        bo.qJointEntropySearch(model, inputs, outputs)
    expected = average(
        bo.qJointEntropySearch(copy, inputs[:, s], outputs[:, s], False)(X)
        for s, copy in enumerate(copies)
    )
    assert_close(acquisition.qJointEntropySearch(model, inputs, outputs, False)(X), expected)


@pytest.mark.parametrize("kind", NORMAL)
def test_bald(kind):
    model, copies = shared(kind)
    X, count = candidates(S, S), 2**14
    posteriors = [copy.posterior(X, observation_noise=True) for copy in copies]
    information = []
    for posterior in posteriors:
        Y = sampler(copies[0], count)(posterior).squeeze(-1)
        mixture = average((each.distribution.log_prob(Y) for each in posteriors), log=True)
        information.append((posterior.distribution.log_prob(Y) - mixture).mean(0))
    function = bo.qBayesianActiveLearningByDisagreement(model, sampler(model, count))
    assert_close(function(X), average(information), atol=0, rtol=0.02)


@pytest.mark.parametrize("kind", OTHER_LISTS)
def test_bald_needs_normal_predictions(kind):
    with pytest.raises(GPNutsError, match="to the outcomes yourself"):
        bo.qBayesianActiveLearningByDisagreement(shared(kind)[0])


@pytest.mark.parametrize("name", [n for n, case in FUNCTIONS.items() if case.kinds in FANTASIZING])
def test_botorchs_class_has_no_fantasies(name):
    with pytest.raises(GPNutsError, match=f"{name} .* Use gpnuts.SaasGP"):
        FUNCTIONS[name].build(getattr(bo, name), shared("list with BoTorch's class")[0])


@pytest.mark.parametrize("kind", ONE_OUTPUT)
def test_pairwise_bald(kind):
    model, copies = shared(kind)

    def value(model):
        function = bo.PairwiseBayesianActiveLearningByDisagreement(model, num_samples=2**16)
        return function(candidates(S, S))

    assert_close(value(model), average(map(value, copies)), atol=0.002, rtol=0)


def test_preference_functions():
    model, utility = shared("ensemble")[0], fitted("stock", 1)[1][0]
    with pytest.raises(GPNutsError, match="Use qExpectedUtilityOfBestOption"):
        bo.AnalyticExpectedUtilityOfBestOption(model)
    (model, copies), X = fitted(lambda: stock(m=D), S), candidates(S, S)
    with pytest.raises(GPNutsError, match="FixedSingleSampleModel"):
        bo.qExpectedUtilityOfBestOption(utility, PosteriorMeanModel(model))
    mean, variance = moments(copies, X)
    outcomes = FixedSingleSampleModel(model, w=torch.ones(D), jitter=0)
    actual = bo.qExpectedUtilityOfBestOption(utility, outcomes, sampler(utility))(X)
    expected = bo.qExpectedUtilityOfBestOption(utility, None, sampler(utility))
    assert_close(actual, expected(mean + variance.sqrt()))


@pytest.mark.parametrize("kind", NORMAL)
def test_pathwise_thompson_sampling(kind):
    """Each of q paths has the mixture's moments, so their sum at one point has q times those."""
    model, copies = shared(kind)
    X, objective = candidates(S, 1), bo.GenericMCObjective(lambda Y, X: Y.sum(-1))
    mean, variance = (moment.sum((-1, -2)) for moment in moments(copies, X))
    small = bo.PathwiseThompsonSampling(model, objective)
    assert small(X.expand(S, S, D)).shape == (S,)
    count = 256
    values = bo.PathwiseThompsonSampling(model, objective)(X.expand(S, count, D)) / count
    assert ((values - mean).abs() < 4 * (variance / count).sqrt()).all()


@pytest.mark.parametrize("kind", ANY)
@pytest.mark.parametrize("cls", [bo.MaxPosteriorSampling, acquisition.MaxPosteriorSampling])
def test_max_posterior_sampling(cls, kind):
    objective = bo.GenericMCObjective(lambda Y, X: Y.sum(-1) - 0.5 * X[..., 2])
    assert_picks_as_often(lambda cls, model: cls(model, objective), cls, *shared(kind))


@pytest.mark.parametrize("kind", ["ensemble", "list with MAP", "list with deterministic"])
@pytest.mark.parametrize("module", [bo, acquisition])
def test_constrained_max_posterior_sampling(module, kind):
    model, copies = shared(kind)
    objective = fitted("stock", 1)[1][0]

    def build(cls, model):
        return cls(objective, model)

    assert_picks_as_often(build, module.ConstrainedMaxPosteriorSampling, model, copies)


def assert_picks_as_often(build, cls, model, copies):
    X, count = candidates(S, S), 2**13

    def share_of_first(cls, model):
        return (build(cls, model)(X, count) == X[:, :1]).all(-1).double().mean(-1)

    assert build(cls, model)(X, S).shape == (S, S, D)
    expected = average(share_of_first(getattr(bo, cls.__name__), copy) for copy in copies)
    assert_close(share_of_first(cls, model), expected, atol=0.025, rtol=0)


@pytest.mark.parametrize("kind", ANY)
def test_boltzmann_sampling(kind):
    model, copies = shared(kind)
    X, singles = candidates(S, 8), [bo.qSimpleRegret(copy, **sampled(copy)) for copy in copies]
    picks = []
    for function in (
        bo.qSimpleRegret(model, **sampled(model)),
        lambda X: average(f(X) for f in singles),
    ):
        torch.manual_seed(1)
        picks.append(bo.BoltzmannSampling(function)(X, 32))
    assert_close(*picks)


def risk(*args, **kwargs):
    return lambda cls: cls(*args, n_w=S, **kwargs)


def penalized(penalty):
    return lambda cls: bo.PenalizedMCObjective(with_candidates, penalty(GRID[0]), 0.5)


def learned(cls):
    return cls(GenericDeterministicModel(lambda Y: Y.prod(-1, keepdim=True)))


SUM = {"preprocessing_function": bo.LinearMCObjective(WEIGHTS)}
OBJECTIVES = {
    "IdentityMCObjective": None,  # the default, which all functions of one output use
    "LinearMCObjective": lambda cls: cls(WEIGHTS),
    "GenericMCObjective": lambda cls: cls(with_candidates),
    "ConstrainedMCObjective": lambda cls: cls(with_candidates, FEASIBLE, eta=1.0),
    "LearnedObjective": learned,
    "PenalizedMCObjective": penalized(bo.L1PenaltyObjective),
    "L1PenaltyObjective": penalized(bo.L1PenaltyObjective),
    "L0PenaltyApproxObjective": penalized(bo.L0PenaltyApproxObjective),
    "IdentityMCMultiOutputObjective": lambda cls: cls(),
    "WeightedMCMultiOutputObjective": lambda cls: cls(WEIGHTS),
    "GenericMCMultiOutputObjective": lambda cls: cls(both_with_candidates),
    "FeasibilityWeightedMCMultiOutputObjective": lambda cls: cls(
        shared("two outputs")[0],
        BASELINE,
        [1],
        bo.GenericMCMultiOutputObjective(lambda Y, X: Y + X[..., :2]),
    ),
}
RISK_MEASURES = {
    "Expectation": risk(**SUM),
    "WorstCase": risk(**SUM),
    "VaR": risk(0.5, **SUM),
    "CVaR": risk(0.5, **SUM),
    "MARS": risk(0.5, chebyshev_weights=WEIGHTS, baseline_Y=FRONT),
    "MultiOutputExpectation": risk(),
    "MultiOutputWorstCase": risk(),
    "IndependentVaR": risk(0.5),
    "IndependentCVaR": risk(0.5),
    "MVaR": risk(alpha=0.5, pad_to_n_w=True),
}


@functools.cache
def perturbed():
    return fitted(lambda: stock(m=2, input_transform=InputPerturbation(0.1 * candidates(S))), S)


@pytest.mark.parametrize("name", [*OBJECTIVES, *RISK_MEASURES])
def test_objective(name):
    kind = "ensemble" if name == "IdentityMCObjective" else "two outputs"
    model, copies = perturbed() if name in RISK_MEASURES else shared(kind)
    objective = ((OBJECTIVES | RISK_MEASURES)[name] or (lambda cls: cls()))(getattr(bo, name))

    def value(model):
        if objective._is_mo:
            function = bo.qLogExpectedHypervolumeImprovement
            return function(model, ORIGIN, cells(), sampler(model), objective)(
                candidates(S, S)
            ).exp()
        return bo.qSimpleRegret(model, sampler(model), objective)(candidates(S, S))

    assert_close(value(model), average(map(value, copies)))


def test_expectation_posterior_transform():
    model, copies = fitted("perturbation", S)

    def value(model):
        transform = bo.ExpectationPosteriorTransform(S)
        return bo.qSimpleRegret(model, sampler(model), posterior_transform=transform)(
            candidates(S, S)
        )

    assert_close(value(model), average(map(value, copies)))


def test_generic_cost_aware_utility():
    name = "qMultiFidelityKnowledgeGradient"
    model, copies = shared("list")
    utility = bo.GenericCostAwareUtility(lambda X, deltas: deltas / (1 + X.sum((-1, -2))))
    function = seeded(FUNCTIONS[name].build, getattr(acquisition, name), model)
    singles = [seeded(FUNCTIONS[name].build, getattr(bo, name), copy) for copy in copies]
    for each in (function, *singles):
        each.cost_aware_utility = utility
    X = candidates(S, FUNCTIONS[name].q)
    assert_close(function(X), average(single(X) for single in singles))


SEEDED_SAMPLERS = {
    "IIDNormalSampler": NORMAL,
    "SobolQMCNormalSampler": NORMAL,
    "PairwiseIIDNormalSampler": ONE_OUTPUT,
    "PairwiseSobolQMCNormalSampler": ONE_OUTPUT,
    "ListSampler": OTHER_LISTS,
    "IndexSampler": ["list with deterministic"],
}
UNSEEDED_SAMPLERS = ["ForkedRNGSampler", "StochasticSampler"]


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name, kinds in SEEDED_SAMPLERS.items() for kind in kinds]
)
def test_sampler_with_base_samples(name, kind):
    model, copies = shared(kind)

    def samples(model):
        own = getattr(bo, name)(SIZE, seed=0) if kind in NORMAL else sampler(model)
        assert getattr(bo, name) in map(type, own.modules())
        return own(model.posterior(candidates(S, S))).detach()

    assert_close(samples(model), torch.stack([*map(samples, copies)], dim=-3))


@pytest.mark.parametrize("kind", ANY)
@pytest.mark.parametrize("name", UNSEEDED_SAMPLERS)
def test_sampler_without_base_samples(name, kind):
    model, copies = shared(kind)
    X, count = candidates(S, S), 2**12
    samples = getattr(bo, name)(torch.Size([count]))(model.posterior(X))
    for s, copy in enumerate(copies):
        mean, variance = moments([copy], X)
        assert (
            (samples[:, :, s].mean(0) - mean).abs() <= 5 * (variance / count).sqrt() + 1e-9
        ).all()
        assert_close(samples[:, :, s].var(0), variance, rtol=0.2, atol=1e-12)


TESTED_ALONE = {
    "qJointEntropySearch",
    "qBayesianActiveLearningByDisagreement",
    "PairwiseBayesianActiveLearningByDisagreement",
    "AnalyticExpectedUtilityOfBestOption",
    "PathwiseThompsonSampling",
    "MaxPosteriorSampling",
    "ConstrainedMaxPosteriorSampling",
    "BoltzmannSampling",
    "ScalarizedPosteriorTransform",
    "ExpectationPosteriorTransform",
    "InverseCostWeightedUtility",
    "GenericCostAwareUtility",
}
# What `draw_matheron_paths` builds a path from. Pathwise Thompson sampling runs them.
PATH_PARTS = {
    *("FeatureMap", "KernelEvaluationMap", "KernelFeatureMap", "GeneralizedLinearPath"),
    *("PathDict", "PathList", "MatheronPath", "ChainedTransform", "FeatureSelector"),
    *("InverseLengthscaleTransform", "OutcomeUntransformer", "OutputscaleTransform"),
    "SineCosineTransform",
}
SEE_NO_MODEL = {
    *("GaussianPenalty", "GroupLassoPenalty", "L0Approximation", "L0PenaltyApprox"),
    *("L1Penalty", "L2Penalty", "MultivariateNormalQMCEngine", "NormalQMCEngine"),
}
BASES = {
    *("MCSamplerMixin", "CachedCholeskyMCSamplerMixin", "TransformedModuleMixin"),
    *("PairwiseMCSampler", "SampleReductionProtocol"),
}


def test_every_class_has_a_case():
    cases = [*FUNCTIONS, *OBJECTIVES, *RISK_MEASURES, *SEEDED_SAMPLERS, *UNSEEDED_SAMPLERS]
    others = [*TESTED_ALONE, *PATH_PARTS, *SEE_NO_MODEL, *BASES]
    concrete = [cls.__name__ for cls in CLASSES if not inspect.isabstract(cls)]
    assert sorted(cases + others) == sorted(concrete)


def test_every_refusal_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "acquisition.md").read_text()
    assert [name for name, case in FUNCTIONS.items() if case.use and f"`{name}`" not in page] == []
