"""Objectives, cost models and BoTorch's helpers on an ensemble, and what is left alone."""

import copy
import pickle

import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition import input_constructors
from botorch.acquisition.factory import get_acquisition_function
from botorch.acquisition.multi_objective import hypervolume_knowledge_gradient, logei, utils
from botorch.acquisition.multi_objective.objective import GenericMCMultiOutputObjective
from botorch.acquisition.objective import GenericMCObjective, LearnedObjective
from botorch.acquisition.penalized import L1PenaltyObjective, PenalizedMCObjective
from botorch.acquisition.utils import get_optimal_samples
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.deterministic import GenericDeterministicModel, PosteriorMeanModel
from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
from botorch.models.transforms import Log
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from botorch.sampling.pathwise import get_matheron_path_model
from botorch.utils.datasets import SupervisedDataset
from torch.testing import assert_close

import gpnuts
from gpnuts import GPNutsError, acquisition
from gpnuts.ensemble import convert
from tests.consumers.kinds import (
    GRID,
    ORIGIN,
    S,
    average,
    candidates,
    moments,
    sampler,
    seeded,
    shared,
)
from tests.ensemble.zoo import (
    UNIT_CUBE,
    D,
    VectorMean,
    build,
    data,
    fitted,
    hyperposterior_of,
    rand,
    stock,
)
from tests.examples import BRIEF, ignore_mixing

pytestmark = [ignore_mixing, pytest.mark.filterwarnings("ignore::UserWarning")]


def net(samples, X):
    return samples[..., 0] - 2 * X[..., 2]


def net_by_hand(samples, X):
    return samples[..., 0] - 2 * X[..., 2].unsqueeze(-2)


def net_by_rank(samples, X):
    return net(samples, X.unsqueeze(-3) if samples.dim() > X.dim() + 1 else X)


def net_by_columns(samples, X):
    both = torch.cat([samples, X.expand(*samples.shape[:-1], -1)], dim=-1)
    return both[..., 0] - 2 * both[..., 3]


def outcome(samples, X):
    return samples[..., 0]


def penalized(**kwargs):
    return PenalizedMCObjective(outcome, L1PenaltyObjective(GRID[0]), 2.0, **kwargs)


# An objective for the ensemble, and one of the same meaning for an ordinary model.
OBJECTIVES = {
    "plain": (lambda: GenericMCObjective(net),) * 2,
    "joins columns": (lambda: GenericMCObjective(net_by_columns),) * 2,
    "makes room": (lambda: GenericMCObjective(net_by_hand), lambda: GenericMCObjective(net)),
    "counts dimensions": (lambda: GenericMCObjective(net_by_rank),) * 2,
    "penalized": (penalized,) * 2,
    "penalized, makes room": (lambda: penalized(expand_dim=-2), penalized),
}


def noisy_improvement(model, objective, baseline=GRID[:3], prune=False):
    draw = sampler(model)
    return acq.qLogNoisyExpectedImprovement(model, baseline, draw, objective, prune_baseline=prune)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_that_uses_the_candidates(name, size):
    (ours, theirs), (model, copies) = OBJECTIVES[name], fitted("normalize", size)
    function = noisy_improvement(model, ours())
    for batch in [(size,), (), (1,), (5,), (size, size)]:
        X = rand(*batch, size, D, seed=1).requires_grad_()
        expected = average((noisy_improvement(c, theirs())(X) for c in copies), log=True)
        assert_close(actual := function(X), expected)
        assert_close(*(torch.autograd.grad(value.sum(), X) for value in (actual, expected)))


def test_the_best_of_as_many_candidates_as_members():
    model, copies = fitted("normalize", 4)

    def function(model):
        return acq.qSimpleRegret(model, sampler(model, 16), GenericMCObjective(net))

    for seed in range(20):
        choices = rand(4, D, seed=seed)
        best = average(function(each)(choices[:, None]) for each in copies).argmax()
        assert_close(optimize_acqf_discrete(function(model), 1, choices)[0][0], choices[best])


def test_pruning_with_an_objective_that_uses_the_candidates():
    model, copies = shared("fixed noise")
    X, steep = data()[0], GenericMCObjective(lambda Y, X: Y[..., 0] - 1000 * X[..., 2])
    function = noisy_improvement(model, steep, X, prune=True)
    assert_close(function.X_baseline, X[X[:, 2].argmin()][None])
    singles = [noisy_improvement(each, steep, function.X_baseline) for each in copies]
    assert_close(
        function(candidates(S, S)), average((f(candidates(S, S)) for f in singles), log=True)
    )


def test_the_users_objective_is_unchanged_and_still_in_charge():
    (model, copies), objective, X = shared("ensemble"), penalized(), candidates(S, S)
    functions = [acq.qSimpleRegret(m, sampler(m), objective) for m in (model, *copies)]
    assert type(objective) is PenalizedMCObjective and functions[1].objective is objective
    assert isinstance(functions[0].objective, PenalizedMCObjective)
    objective.regularization_parameter = 7.0
    expected = average(function(X) for function in functions[1:])
    for function in (
        functions[0],
        copy.deepcopy(functions[0]),
        pickle.loads(pickle.dumps(functions[0])),
    ):
        assert_close(function(X), expected)
    reused = acq.qSimpleRegret(copies[0], sampler(model), functions[0].objective)
    assert_close(reused(X), functions[1](X))


@pytest.mark.parametrize("makes_room", [False, True])
def test_a_users_class_that_attaches_its_objective_first(makes_room):
    class Own(acq.AcquisitionFunction):
        def __init__(self, model):
            torch.nn.Module.__init__(self)
            self.objective = GenericMCObjective(net)
            self.model = model

        def forward(self, X):
            samples = self.model.posterior(X).mean[None]
            return self.objective(samples, X.unsqueeze(-3) if makes_room else X)[0].mean((-1, -2))

    (model, copies), X = shared("ensemble"), candidates(S, S)
    assert_close(Own(model)(X), net(moments(copies, X)[0], X).mean(-1))


def test_a_fault_in_an_objective_is_not_hidden():
    function = acq.qSimpleRegret(
        shared("ensemble")[0], objective=GenericMCObjective(lambda s, X: 1 / 0)
    )
    with pytest.raises(ZeroDivisionError):
        function(candidates(S, S))


def test_a_learned_objective_that_is_an_ensemble():
    (utility, copies), samples = shared("ensemble"), candidates(1, S, S)
    values = LearnedObjective(utility, torch.Size([2**12]), seed=0)(samples)
    mean, variance = moments(copies, samples[0])
    assert ((values.mean(0) - mean[..., 0]).abs() < 5 * (variance[..., 0] / 2**12).sqrt()).all()
    assert_close(values.var(0), variance[..., 0], rtol=0.1, atol=0)


def cost_model():
    X = data()[0]
    return SingleTaskGP(X, 1 + 5 * X[:, 2:], outcome_transform=Log())


def gradient_for_cost(cls, model, cost, count=S, **kwargs):
    utility = acq.InverseCostWeightedUtility(cost, **kwargs)
    return seeded(cls, model, count, current_value=torch.tensor(-5.0), cost_aware_utility=utility)


@pytest.mark.parametrize("size", [S, S + 1, "MAP"])
@pytest.mark.parametrize("kind", ["ensemble", "MAP"])
def test_multi_fidelity_knowledge_gradient_divides_by_the_mean_cost(kind, size):
    (model, copies), (cost, costs) = (
        fitted("multi-fidelity", S),
        fitted(cost_model, {"MAP": 1}.get(size, size)),
    )
    model, copies = (model, copies) if kind == "ensemble" else (copies[0], copies[:1])
    cost = costs[0] if size == "MAP" else cost
    function = gradient_for_cost(acquisition.qMultiFidelityKnowledgeGradient, model, cost)
    mean_cost = GenericDeterministicModel(lambda X: moments(costs, X)[0])
    singles = [gradient_for_cost(acq.qMultiFidelityKnowledgeGradient, c, mean_cost) for c in copies]
    for batch in (S, 3):
        X = candidates(batch, 2 * S)
        assert_close(function(X), average(single(X) for single in singles))


def test_sampled_costs_come_from_the_mixture():
    cost, costs = fitted(cost_model, S)
    X, deltas = candidates(S, S), torch.ones(2**10, S)

    def value(cost):
        utility = acq.InverseCostWeightedUtility(cost, use_mean=False)
        return utility(X, deltas, sampler(cost, 2**10)).mean(0)

    assert_close(value(cost), average(map(value, costs)), rtol=0.002, atol=0)


def test_a_cost_model_that_is_fitted_after_its_utility_is_built():
    cost, (model, _), X = cost_model(), shared("ensemble"), candidates(S, 2 * S)
    utility = acq.InverseCostWeightedUtility(cost)
    gpnuts.fit_fully_bayesian(cost, **BRIEF)
    cls = acquisition.qMultiFidelityKnowledgeGradient
    function = seeded(cls, model, S, current_value=torch.tensor(-5.0), cost_aware_utility=utility)
    assert_close(function(X), gradient_for_cost(cls, model, cost)(X))


@pytest.mark.parametrize("options", [{}, {"use_posterior_mean": False}, {"log": True}], ids=str)
def test_hypervolume_knowledge_gradient_is_optimised(options):
    model, copies = shared("list with MAP")
    cls, X = hypervolume_knowledge_gradient.qHypervolumeKnowledgeGradient, candidates(S, 6)
    function, *singles = (seeded(cls, m, ORIGIN, S, S, **options) for m in (model, *copies))
    assert_close(function(X), average((single(X) for single in singles), function._log))
    search = {"maxiter": 2, "num_inner_restarts": 2, "raw_inner_samples": 8}
    best, value = optimize_acqf(function, UNIT_CUBE, 1, 2, 8, search)
    assert best.shape == (1, D) and value.isfinite()


def test_the_posterior_mean_model_is_averaged():
    (model, copies), X = shared("ensemble"), candidates(S, 1)
    function = acq.qSimpleRegret(PosteriorMeanModel(model))
    assert_close(function(X), moments(copies, X)[0].flatten())


@pytest.mark.parametrize("count", [S, 4])
def test_the_input_constructor_of_hypervolume_improvement(count):
    (model, copies), (inputs, Y), X = shared("list"), data(m=2), candidates(S, S)
    cls, dataset = (
        logei.qLogExpectedHypervolumeImprovement,
        SupervisedDataset(inputs, Y, feature_names=[*"xyz"], outcome_names=[*"ab"]),
    )

    def value(model):
        construct = input_constructors.get_acqf_input_constructor(cls)
        draw = sampler(model, count)
        return cls(**construct(model=model, training_data=dataset, ref_point=ORIGIN, sampler=draw))(
            X
        )

    assert_close(value(model), average(map(value, copies), log=True))


@pytest.mark.parametrize("name", ["qLogEI", "qUCB", "qLogEHVI"])
def test_the_factory_with_an_objective_that_uses_the_candidates(name):
    model, copies = shared("list")
    objective = GenericMCObjective(net)
    if name == "qLogEHVI":
        objective = GenericMCMultiOutputObjective(lambda Y, X: Y if X is None else Y + X[..., :2])
    options = {"seed": 0, "mc_samples": S, "beta": 2.0, "ref_point": ORIGIN, "Y": data(m=2)[1]}
    function, *singles = (
        get_acquisition_function(name, each, objective, data()[0], **options)
        for each in (model, *copies)
    )
    X = candidates(S, S)
    assert_close(function(X), average((single(X) for single in singles), function._log))


def opposed_members():
    """Two members: far from the data, one rises along the first input and the other falls."""
    model = build(lambda: stock(mean_module=VectorMean()))
    raw = {"mean_module.weights": torch.tensor([[1.0, 0, 0], [-1.0, 0, 0]], dtype=torch.float64)}
    return convert(model, raw, hyperposterior_of(model, raw)), 200 * UNIT_CUBE - 100


def test_optimal_points_come_from_all_members():
    model, bounds = opposed_members()
    with pytest.raises(GPNutsError, match="gpnuts.acquisition.sample_optimal_points"):
        utils.sample_optimal_points(model, bounds, S, 1)
    search = {"optimizer_kwargs": {"pop_size": 64}}
    sets, fronts = acquisition.sample_optimal_points(model, bounds, 16, 1, **search)
    assert sets.shape == (16, 1, D) and fronts.shape == (16, 1, 1)
    assert (sets[..., 0].abs() > 80).all() and 3 <= (sets[..., 0] > 0).sum() <= 13
    sets, fronts = acquisition.sample_optimal_points(shared("list with MAP")[0], UNIT_CUBE, S, S)
    assert sets.shape == (S, S, D) and fronts.shape == (S, S, 2)


def test_botorchs_thompson_sampling_draws_a_member_for_each_sample():
    model, bounds = opposed_members()
    X = torch.cat([bounds, torch.zeros(1, D)])
    chosen = MaxPosteriorSampling(model)(X, num_samples=400)
    assert (chosen[:, 0].abs() == 100).all() and 160 < (chosen[:, 0] > 0).sum() < 240
    distinct = MaxPosteriorSampling(model, replacement=False)(X, num_samples=3)
    assert_close(distinct.sort(0).values, X.sort(0).values)


def test_sample_paths_of_a_list_with_a_map_model():
    (model, _), objective = shared("list with MAP"), GenericMCObjective(lambda Y, X: Y.sum(-1))
    values = get_matheron_path_model(model)(GRID)
    assert values.shape == (S, len(GRID), 2) and torch.equal(*values[..., 0])
    inputs, outputs = get_optimal_samples(model, UNIT_CUBE, 3, 16, 2, objective=objective)
    assert inputs.shape == (3, S, D) and outputs.shape == (3, S, 2)


def test_a_subclass_is_refused_unless_it_computes_in_its_own_way():
    class Preset(acq.qKnowledgeGradient):
        def __init__(self, model):
            super().__init__(model, num_fantasies=S)

        def describe(self): ...

    class ForEnsembles(acq.analytic.PosteriorStandardDeviation):
        def forward(self, X):
            return self.model.posterior(X).mixture_variance.sqrt().flatten()

    class PerMember(MaxPosteriorSampling):
        def maximize_samples(self, X, samples, num_samples):
            return samples

    (model, copies), X = shared("ensemble"), candidates(S, 1)
    with pytest.raises(GPNutsError, match="gpnuts.acquisition.qKnowledgeGradient"):
        Preset(model)
    assert_close(ForEnsembles(model)(X), moments(copies, X)[1].sqrt().flatten())
    assert PerMember(model)(GRID).shape == (1, S, len(GRID), 1)


@pytest.mark.parametrize("cls", [SingleTaskGP, EnsembleMapSaasSingleTaskGP])
def test_models_that_gpnuts_has_not_fitted_are_left_alone(cls):
    model, objective = cls(*data()), GenericMCObjective(net)
    assert type(ModelListGP(model, model)) is ModelListGP
    assert acq.qKnowledgeGradient(model, objective=objective).objective is objective
    assert MaxPosteriorSampling(model).model is model
    assert acq.InverseCostWeightedUtility(model).cost_model is model


def test_other_modules_may_use_the_same_attribute_names():
    names = [
        "model",
        "models",
        "objective",
        "cost_model",
        "cost_aware_utility",
        "acq_func",
        "_path",
    ]
    holder = torch.nn.Module()
    for value in (torch.nn.ModuleList(), shared("ensemble")[0], None):
        for name in names:
            setattr(holder, name, value)
            assert getattr(holder, name) is value
    for name in ("base_samples", "cell_lower_bounds"):
        holder.register_buffer(name, None)
        assert getattr(holder, name) is None
