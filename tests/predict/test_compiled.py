"""A compiled acquisition function equals the user's own, whatever happens to either."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from botorch import acquisition as bo
from botorch import optim
from botorch.acquisition.multi_objective import logei, parego
from botorch.acquisition.penalized import PenalizedAcquisitionFunction
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms.input import Round
from botorch.sampling import SobolQMCNormalSampler, StochasticSampler
from botorch.utils.transforms import average_over_ensemble_models, t_batch_mode_transform
from torch.testing import assert_close

import gpnuts
from gpnuts import GPNutsError, GPNutsWarning, compile_acquisition
from gpnuts.acquisition import qKnowledgeGradient
from gpnuts.compiler.backends import machine_code
from gpnuts.predict.compiled import _Evaluator
from tests.ensemble.zoo import D, data, fitted, labelled, points, rand
from tests.examples import mostly_slow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:botorch", "ignore::RuntimeWarning")

BASELINE, BOUNDS = data()[0][:4], torch.tensor([[0.0] * D, [1.0] * D], dtype=torch.float64)
SUM = bo.GenericMCObjective(lambda samples, X=None: samples.sum(-1))


def sampler(count=32):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


def noisy(model, baseline=BASELINE, **options):
    return bo.qLogNoisyExpectedImprovement(model, baseline, prune_baseline=False, **options)


def results(function, X):
    X = X.clone().requires_grad_()
    values = function(X)
    return values, torch.autograd.grad(values @ rand(len(X)).to(X), X)[0]


def assert_same(compiled, function, X, tolerance=1e-7):
    assert_close(results(compiled, X), results(function, X), rtol=tolerance, atol=tolerance)


@pytest.fixture
def check(monkeypatch):
    """Holds a function's compiled form to itself, and makes sure that machine code has answered."""

    def check(function, X, tolerance=1e-7):
        compiled = compile_acquisition(function)
        compiled(X.flip(0))
        with monkeypatch.context() as patch:
            patch.setattr(_Evaluator, "_own", None)
            actual = results(compiled, X)
            with torch.no_grad():
                assert_close(compiled(X), actual[0])
        assert not compiled._evaluator._is_refused
        assert_close(actual, results(function, X), rtol=tolerance, atol=tolerance)

    return check


class Hopeful(bo.MCAcquisitionFunction):
    """A class that no library has."""

    weight = 0.5

    @t_batch_mode_transform()
    @average_over_ensemble_models
    def forward(self, X):
        samples = self.objective(self.get_posterior_samples(self.model.posterior(X)), X=X)
        upper = samples + self.weight * (samples - samples.mean(0).detach()).abs()
        return upper.sort(-1).values[..., -1].tanh().mean(0) - X.square().sum((-1, -2))[..., None]


def costly(samples, X=None):
    return samples[..., 0] - (0 if X is None else X[..., 1])


ONE_OUTCOME = {
    "LogEI": (lambda m: bo.LogExpectedImprovement(m, 2.5), 1),
    "LogEI far in the tail": (lambda m: bo.LogExpectedImprovement(m, 300.0), 1),
    "PI": (lambda m: bo.ProbabilityOfImprovement(m, 2.5), 1),
    "UCB": (lambda m: bo.UpperConfidenceBound(m, 2.0), 1),
    "mean": (bo.PosteriorMean, 1),
    "qLogEI": (lambda m: bo.qLogExpectedImprovement(m, 2.5, sampler(24)), 3),
    "qLogNEI": (noisy, 1),
    "qLogNEI, pending": (lambda m: noisy(m, X_pending=rand(2, D, seed=5)), 2),
    "qLogNEI, no cache": (lambda m: noisy(m, sampler=sampler(), cache_root=False), 2),
    "qLogNEI, with X": (lambda m: noisy(m, objective=bo.GenericMCObjective(costly)), 2),
    "qUCB": (lambda m: bo.qUpperConfidenceBound(m, 2.0, sampler()), 2),
    "own class": (lambda m: Hopeful(m, sampler()), 3),
    "single model": (lambda m: noisy(gpnuts.as_single_model(m)), 2),
    "penalised": (
        lambda m: PenalizedAcquisitionFunction(noisy(m), lambda X: X.sum((-1, -2)), 0.1),
        1,
    ),
}


@pytest.mark.parametrize("name", ONE_OUTCOME)
def test_functions_of_one_outcome(name, check):
    build, q = ONE_OUTCOME[name]
    check(build(fitted("saas")[0]), rand(5, q, D, seed=7))


@pytest.mark.parametrize(
    "kind", ["warp", "log", "outputs", "mixed", "multitask", "kronecker", "own kernel", "plain"]
)
def test_models(kind, check):
    model = fitted(kind)[0]
    X = points(model, 4, 1)
    X = torch.cat([X[..., :-1], X[:1, :, -1:].expand(4, 1, 1)], -1)
    check(noisy(model, points(model, 3, seed=2), objective=SUM), X)


def hypervolume(model, **options):
    return logei.qLogNoisyExpectedHypervolumeImprovement(
        model, [0.0, 0.0], BASELINE, sampler(16), **options
    )


LIMIT = [lambda samples: samples[..., 1] - 2.8]
TWO_OUTCOMES = {
    "constrained": (
        lambda m: noisy(m, objective=bo.LinearMCObjective(rand(2)), constraints=LIMIT),
        1,
    ),
    "qLogNParEGO": (lambda m: parego.qLogNParEGO(m, BASELINE, sampler=sampler()), 2),
    "qLogNEHVI": (hypervolume, 1),
    "qLogNEHVI, q = 3, constrained": (lambda m: hypervolume(m, constraints=LIMIT), 3),
}


@pytest.mark.parametrize("name", TWO_OUTCOMES)
@pytest.mark.parametrize("with_map", mostly_slow([True, False]))
def test_lists(name, with_map, check):
    (build, q), (second, (ordinary, *_)) = TWO_OUTCOMES[name], fitted("stock", seed=9)
    model = ModelListGP(fitted("normalize")[0], ordinary if with_map else second)
    check(build(model), rand(3, q, D, seed=7))


@pytest.mark.slow
def test_hypervolume_equals_botorchs_own_extension(check):
    model = ModelListGP(fitted("normalize")[0], fitted("stock", seed=9)[0])
    check(hypervolume(model), rand(3, 1, D, seed=7))


def test_float32(check):
    check(bo.LogExpectedImprovement(fitted("stock")[0].float(), 2.5), rand(4, 1, D).float(), 1e-4)


def test_the_gradient_at_the_data_and_at_a_repeated_point():
    function = noisy(fitted("saas")[0])
    X = torch.stack([rand(2, D), data()[0][5:7], rand(1, D).expand(2, D), BASELINE[:2]])
    # Where the covariance is singular, rounding decides how much jitter it gets.
    assert_same(compile_acquisition(function), function, X[:2])
    assert all(x.isfinite().all() for x in results(compile_acquisition(function), X))


SEARCH = {
    "bounds": BOUNDS,
    "num_restarts": 3,
    "raw_samples": 16,
    "options": {"maxiter": 4, "seed": 0},
}
OPTIMISERS = {
    "joint": lambda f: optim.optimize_acqf(f, q=2, **SEARCH),
    "sequential": lambda f: optim.optimize_acqf(f, q=3, sequential=True, **SEARCH),
    "mixed": lambda f: optim.optimize_acqf_mixed(
        f, q=2, fixed_features_list=[{2: 0.0}, {2: 1.0}], **SEARCH
    ),
    "discrete": lambda f: optim.optimize_acqf_discrete(
        f, 3, rand(50, D, seed=8), max_batch_size=16
    ),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_botorchs_optimisers_find_the_same_candidates(name):
    model, found = fitted("saas")[0], []
    for wrap in compile_acquisition, lambda function: function:
        torch.manual_seed(0)
        found.append(OPTIMISERS[name](wrap(noisy(model, sampler=sampler()))))
    assert_close(*found, rtol=1e-6, atol=1e-6)


OFFSET = {"value": 0.0}
SCALE = 1.0


def change_global(function, held):
    global SCALE
    SCALE += 1


CHANGES = {
    "pending points": lambda f, _: f.set_X_pending(rand(2, D, seed=3)),
    "an attribute": lambda f, _: setattr(f, "tau_relu", 0.1),
    "a buffer, through data": lambda f, _: f.best_f.data.add_(0.3),
    "a lengthscale": lambda f, _: setattr(f.model.covar_module, "lengthscale", 0.1),
    "the data": lambda f, _: f.model.set_train_data(targets=rand(len(data()[0])), strict=False),
    "the members": lambda f, _: gpnuts.select_members(f.model, [3, 2, 1, 1]),
    "the sampler": lambda f, _: setattr(f, "sampler", sampler(48)),
    "a captured tensor": lambda _, held: held[0].mul_(2),
    "a captured array": lambda _, held: held[1].fill(3),
    "a global table": lambda *_: OFFSET.update(value=OFFSET["value"] + 1),
    "a global number": change_global,
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("through_compiled", [False, True])
def test_no_change_leaves_a_stale_value(name, through_compiled):
    held, X = (torch.ones(()), np.ones(1)), rand(3, 1, D)

    def objective(samples, X=None):
        return samples[..., 0] * held[0] * float(held[1][0]) * SCALE + OFFSET["value"]

    function = bo.qLogExpectedImprovement(
        fitted("stock")[0], 2.5, sampler(), bo.GenericMCObjective(objective)
    )
    before = (compiled := compile_acquisition(function))(X)
    CHANGES[name](compiled if through_compiled else function, held)
    assert not torch.equal(compiled(X), before)
    assert_same(compiled, function, X)


def test_a_class_attribute_is_followed(monkeypatch):
    function, X = Hopeful(fitted("stock")[0], sampler()), rand(3, 2, D)
    (compiled := compile_acquisition(function))(X)
    monkeypatch.setattr(Hopeful, "weight", 2.0)
    assert_same(compiled, function, X)


def test_new_sizes_compile_nothing_new(monkeypatch):
    def step(rows, baseline, batch):
        model = fitted(lambda: SingleTaskGP(rand(rows, D), rand(rows, 1)))[0]
        function = noisy(model, rand(baseline, D, seed=2))
        assert_same(compile_acquisition(function), function, rand(batch, 1, D, seed=3))

    step(9, 3, 5)
    misses = machine_code._load.cache_info().misses
    for sizes in (10, 2, 1), (16, 4, 16), (37, 16, 2), (4, 30, 100):
        step(*sizes)
    assert machine_code._load.cache_info().misses == misses


def test_each_task_is_compiled(monkeypatch):
    model = fitted("multitask")[0]
    function, X = bo.qSimpleRegret(model, sampler(), SUM), labelled(rand(6, D, seed=7))[:, None]
    (compiled := compile_acquisition(function))(X)
    monkeypatch.setattr(_Evaluator, "_own", None)
    assert len(X[..., -1].unique()) > 1
    assert_same(compiled, function, X)


def objective_of(function):
    return lambda m: bo.qSimpleRegret(m, sampler(), bo.GenericMCObjective(function))


def through_numpy(samples, X):
    return samples[..., 0] + torch.as_tensor(np.sin(X.detach().numpy()[..., 0]))


def rounded(_):
    model = fitted(
        lambda: SingleTaskGP(*data(), input_transform=Round([0], transform_on_train=False))
    )
    return bo.PosteriorMean(model[0])


UNCOMPILED = {
    "operation": (
        objective_of(lambda s, X: torch.special.bessel_j0(s[..., 0]).detach() + s[..., 0]),
        "bessel_j0",
    ),
    "NumPy": (objective_of(through_numpy), "test_compiled.py"),
    "across t-batches": (objective_of(lambda s, X: s[..., 0] / s.mean()), "compares t-batches"),
    "straight-through gradient": (rounded, "not its derivative"),
    "one-shot": (lambda m: qKnowledgeGradient(m, 1), "fantasy models"),
}


@pytest.mark.parametrize("name", UNCOMPILED)
def test_what_cannot_be_compiled_runs_as_before_with_one_warning(name):
    build, reason = UNCOMPILED[name]
    function, X = build(fitted("stock")[0]), rand(8, 1 + (name == "one-shot"), D)
    compiled = compile_acquisition(function)
    with pytest.warns(GPNutsWarning, match=reason) as caught:
        for each in X, X / 2:
            assert_same(compiled, function, each)
    assert [w.category for w in caught].count(GPNutsWarning) == 1


def test_a_function_that_draws_anew_keeps_doing_so():
    function = bo.qSimpleRegret(fitted("stock")[0], StochasticSampler(torch.Size([32])))
    compiled, X = compile_acquisition(function), rand(3, 1, D)
    with pytest.warns(GPNutsWarning, match="random numbers"):
        assert not torch.equal(compiled(X), compiled(X))


def test_bad_input_raises_and_does_no_harm(check):
    with pytest.raises(GPNutsError, match="takes an acquisition function"):
        compile_acquisition(fitted("stock")[0])
    compiled = compile_acquisition(function := bo.PosteriorMean(fitted("stock")[0]))
    with warnings.catch_warnings(), pytest.raises(AssertionError, match="q=1"):
        compiled(rand(4, 2, D))
    assert_same(compiled, function, rand(4, 1, D))
    assert compiled._evaluator._variants


def test_it_behaves_like_the_function():
    function, X = noisy(fitted("stock")[0]), rand(2, 3, 1, D, seed=7)
    compiled = compile_acquisition(function)
    assert isinstance(compiled, type(function)) and compile_acquisition(compiled) is compiled
    for each in X, X[0, 0]:
        assert_close(compiled(each), function(each))
    for twin in copy.deepcopy(compiled), pickle.loads(pickle.dumps(compile_acquisition(function))):
        assert type(twin) is type(compiled) and twin.model is not compiled.model
        assert_close(twin(X), function(X))
    assert_close(*(torch.autograd.functional.hessian(f, X[0, :1]) for f in (compiled, function)))
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(compiled, X)], [*map(function, X)])
