"""The real Ax client, with a brief sampler and a brief optimiser."""

import importlib
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from ax import ChoiceParameterConfig, Client, RangeParameterConfig
from ax.adapter.cross_validation import cross_validate
from ax.adapter.registry import Generators, Mixed_transforms, Y_trans
from ax.adapter.transfer_learning import transfer_learning_generator_specs_constructor
from ax.adapter.transforms.choice_encode import ChoiceToNumericChoice
from ax.adapter.transforms.standardize_y import StandardizeY
from ax.core import (
    Arm,
    ChoiceParameter,
    Data,
    Experiment,
    ParameterType,
    RangeParameter,
    SearchSpace,
)
from ax.core.auxiliary import AuxiliaryExperimentPurpose
from ax.core.auxiliary_source import AuxiliarySource
from ax.generation_strategy.generation_node import GenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.generator_spec import GeneratorSpec
from ax.generators.torch.botorch_modular.surrogate import Surrogate, SurrogateSpec
from ax.generators.torch.botorch_modular.utils import ModelConfig
from botorch.acquisition import qKnowledgeGradient
from botorch.models import PairwiseGP
from botorch.models.transforms import Bilog, Log

from gpnuts import GPNutsError, SaasGP, acquisition, fit_fully_bayesian, member_models
from gpnuts.ax import (
    NutsMixedGP,
    NutsMultiFidelityGP,
    NutsMultiTaskGP,
    NutsSaasGP,
    NutsSingleTaskGP,
    use_gpnuts,
)
from gpnuts.predict.compiled import _Evaluator
from tests.examples import BRIEF, ignore_mixing, mostly_slow

pytestmark = ignore_mixing

RANGES = [RangeParameterConfig(name, (0.0, 10.0), "float") for name in ("x", "z")]
COLOURS = ["red", "green", "blue"]
QUICK_SEARCH = {"num_restarts": 1, "raw_samples": 16, "options": {"maxiter": 2}}


def outcomes(parameters):
    bonus = 2.0 * (parameters.get("colour") == "green")
    return {"a": float(np.sin(parameters["x"] / 3)) + bonus, "b": parameters["z"] / 10}


def started(
    parameters=RANGES, objective="a", method="fast", experiment=None, extra=(), measure=outcomes
):
    """A client with 12 results, whose next trial needs a model."""
    client, rng = Client(random_seed=0), np.random.default_rng(0)
    if experiment is None:
        client.configure_experiment(parameters=parameters)
    else:
        client.set_experiment(experiment)
    client.configure_optimization(objective=objective)
    client.configure_generation_strategy(method, 0, initialize_with_center=False)
    spec(client).generator_gen_kwargs["model_gen_options"] = {"optimizer_kwargs": QUICK_SEARCH}
    for index in range(12):
        point = dict(zip("xz", rng.uniform(0, 10, 2).tolist(), strict=True))
        point |= {name: values[index % len(values)] for name, values in dict(extra).items()}
        data = {name: value for name, value in measure(point).items() if name in objective}
        client.complete_trial(client.attach_trial(point), data)
    return client


def spec(client):
    return client._generation_strategy.nodes_by_name["MBM"].generator_specs[0]


def next_model(client):
    assert len(client.get_next_trials(max_trials=1)) == 1
    return spec(client).fitted_adapter.generator.surrogate.model


@pytest.fixture(scope="module")
def saas_client():
    client = use_gpnuts(started(), SaasGP, num_members=4, num_samples=200, num_chains=1)
    next_model(client)
    return client


def test_sampler_options_take_effect(saas_client):
    model = spec(saas_client).fitted_adapter.generator.surrogate.model
    assert isinstance(model, NutsSaasGP) and model.batch_shape == (4,)
    assert model.hyperposterior.draws["mean_module.constant"].shape == (1, 200)
    assert "jax" not in sys.modules


def test_predicts_and_ranks_features(saas_client):
    (prediction,) = saas_client.predict([{"x": 4.0, "z": 5.0}])
    assert prediction["a"][0] == pytest.approx(np.sin(4 / 3), abs=0.05)
    assert spec(saas_client).fitted_adapter.feature_importances("a")["x"] > 0.8


def test_leave_one_out_equals_cross_validation_fold_by_fold(saas_client):
    adapter = spec(saas_client).fitted_adapter
    by_formula, by_fold = (
        {result.observed.arm_name: result.predicted for result in results}
        for results in (
            cross_validate(adapter),
            cross_validate(adapter, test_selector=lambda observation: True),
        )
    )
    assert len(by_fold) == 12
    for arm, predicted in by_fold.items():
        np.testing.assert_allclose(predicted.means, by_formula[arm].means, rtol=1e-5)
        np.testing.assert_allclose(predicted.covariance, by_formula[arm].covariance, rtol=1e-4)


def test_saved_client_resumes_in_a_new_process(saas_client, tmp_path):
    saas_client.save_to_json_file(str(tmp_path / "client.json"))
    script = """
import gpnuts.ax
from ax import Client
client = Client.load_from_json_file("client.json")
client.get_next_trials(max_trials=1)
model = client._generation_strategy.adapter.generator.surrogate.model
print(isinstance(model, gpnuts.ax.NutsSaasGP), model.num_mcmc_samples, len(client.summarize()))
print(client._generation_strategy.adapter.generator.acquisition_class.__name__)
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert run.stdout.split() == ["True", "4", "14", "CompiledAcquisition"], run.stderr


@pytest.mark.parametrize("objective", ["a", pytest.param("a, b", marks=pytest.mark.slow)])
def test_each_trial_is_compiled_and_starts_from_its_metrics_last_fit(objective, monkeypatch):
    client, fits, evaluators = use_gpnuts(started(objective=objective), **BRIEF), [], set()
    evaluate = _Evaluator._evaluate

    def fit(model, **options):
        earlier = getattr(model, "hyperposterior", None)
        fits.append((earlier, fit_fully_bayesian(model, **options).hyperposterior))

    monkeypatch.setattr("gpnuts.ax.fit_fully_bayesian", fit)
    monkeypatch.setattr(_Evaluator, "_evaluate", lambda e, *x: evaluators.add(e) or evaluate(e, *x))
    for _ in range(2):
        ((index, point),) = client.get_next_trials(max_trials=1).items()
        client.complete_trial(index, {k: v for k, v in outcomes(point).items() if k in objective})
    first, second = fits[: len(fits) // 2], fits[len(fits) // 2 :]
    assert [earlier for earlier, _ in first] == [None] * len(objective.split())
    assert [earlier for earlier, _ in second] == [result for _, result in first]
    assert len(evaluators) == 2 and not any(each._is_refused for each in evaluators)


def test_several_objectives_and_a_categorical_parameter():
    parameters = [*RANGES, ChoiceParameterConfig("colour", COLOURS, "str", is_ordered=False)]
    client = use_gpnuts(started(parameters, "a, b", extra={"colour": COLOURS}), **BRIEF)
    models = next_model(client).models
    assert [isinstance(model, NutsSingleTaskGP) for model in models] == [True, True]
    red, green = client.predict([{"x": 4.0, "z": 5.0, "colour": c} for c in COLOURS[:2]])
    assert green["a"][0] - red["a"][0] > 1 and green["b"][0] == pytest.approx(0.5, abs=0.15)
    results = cross_validate(spec(client).fitted_adapter, folds=3)
    errors = [result.predicted.means - result.observed.data.means for result in results]
    assert len(errors) == 12 and np.median(np.abs(errors)) < 0.3


def test_quality_method_needs_no_jax_and_keeps_its_warp():
    model = next_model(use_gpnuts(started(method="quality"), **BRIEF))
    assert isinstance(model, NutsSaasGP)
    assert any("concentration0" in name for name in model.hyperposterior.draws)


def test_takes_over_in_the_middle_of_a_campaign_and_repeats_with_the_clients_seed():
    def members():
        client = started()
        assert not hasattr(next_model(client), "hyperposterior")
        return next_model(use_gpnuts(client, **BRIEF)).hyperposterior.members

    torch.testing.assert_close(members(), members(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "parameter, values, expected",
    [
        (
            ChoiceParameter("p", ParameterType.INT, [0, 1], is_task=True, target_value=1),
            [0, 1],
            NutsMultiTaskGP,
        ),
        (
            RangeParameter("p", ParameterType.FLOAT, 0, 1, is_fidelity=True, target_value=1.0),
            [0.5, 1.0],
            NutsMultiFidelityGP,
        ),
    ],
)
def test_tasks_and_fidelities_get_their_models(parameter, values, expected):
    ranges = [RangeParameter(name, ParameterType.FLOAT, 0, 10) for name in "xz"]
    experiment = Experiment(SearchSpace([*ranges, parameter]))
    client = use_gpnuts(started(experiment=experiment, extra={"p": values}), **BRIEF)
    spec(client).fit(experiment)
    model = spec(client).fitted_adapter.generator.surrogate.model
    assert isinstance(model, expected) and model.num_mcmc_samples == 4


def test_mixed_model_takes_categories_that_are_not_one_hot_encoded():
    client = use_gpnuts(with_colours(), NutsMixedGP, **BRIEF)
    spec(client).generator_kwargs["transforms"] = [ChoiceToNumericChoice, StandardizeY]
    assert isinstance(next_model(client), NutsMixedGP)


def with_generators(client, *specs, **node_options):
    for each in specs:
        each.generator_gen_kwargs["model_gen_options"] = {"optimizer_kwargs": QUICK_SEARCH}
    node = GenerationNode(name="MBM", generator_specs=specs, **node_options)
    client.set_generation_strategy(GenerationStrategy(nodes=[node]))
    return client


def with_colours():
    parameters = [*RANGES, ChoiceParameterConfig("colour", COLOURS, "str", is_ordered=False)]
    return started(parameters, extra={"colour": COLOURS})


def with_a_source(source=started):
    client, earlier = started(), source()._experiment
    earlier.name = "earlier"
    purpose = AuxiliaryExperimentPurpose.TRANSFERABLE_EXPERIMENT
    client._experiment.add_auxiliary_experiment(purpose, AuxiliarySource(earlier))
    return client


def with_two_batches():
    client = Client(random_seed=0)
    client.configure_experiment(parameters=RANGES)
    client.configure_optimization(objective="a")
    experiment = client._experiment
    experiment.status_quo = Arm({"x": 5.0, "z": 5.0})
    for seed in range(2):
        run = Generators.SOBOL(experiment=experiment, seed=seed).gen(5)
        trial = experiment.new_batch_trial(run, should_add_status_quo_arm=True)
        trial.mark_running(no_runner_required=True)
        rows = [
            {"trial_index": trial.index, "arm_name": arm.name, "sem": None}
            | {"metric_name": "a", "metric_signature": "a", "mean": outcomes(arm.parameters)["a"]}
            for arm in trial.arms
        ]
        experiment.attach_data(Data(df=pd.DataFrame(rows)))
        trial.mark_completed()
    return client


# For each of Ax's generators: a client that suits it, and the model that it fits or its refusal.
GENERATORS = {
    "BOTORCH_MODULAR": (with_colours, NutsSingleTaskGP),
    "BO_MIXED": (with_colours, NutsMixedGP),
    "SAASBO": (started, NutsSaasGP),
    "ST_MTGP": (with_two_batches, NutsMultiTaskGP),
    "BOTL": (with_a_source, NutsMultiTaskGP),
    "SAAS_MTGP": (started, "'MBM' .SAAS_MTGP.* model_class=gpnuts.ax.NutsMultiTaskGP"),
} | dict.fromkeys(
    ["SOBOL", "UNIFORM", "IN_SAMPLE_UNIFORM", "FACTORIAL", "THOMPSON"]
    + ["EMPIRICAL_BAYES_THOMPSON", "EB_ASHR"],
    (started, "fits no BoTorch model"),
)


@pytest.mark.parametrize("generator", Generators, ids=lambda generator: generator.name)
def test_every_generator_is_converted_or_refused(generator):
    build, expected = GENERATORS[generator.name]
    client = with_generators(build(), GeneratorSpec(generator))
    if isinstance(expected, str):
        with pytest.raises(GPNutsError, match=expected):
            use_gpnuts(client)
        assert spec(client).generator_kwargs == {}
    else:
        model = next_model(use_gpnuts(client, **BRIEF))
        assert isinstance(model, expected) and model.num_mcmc_samples == 4


def test_the_advice_for_multi_task_saas_works_and_one_task_is_refused():
    client = with_generators(with_two_batches(), GeneratorSpec(Generators.SAAS_MTGP))
    with pytest.raises(GPNutsError, match="multi-task model"):
        use_gpnuts(client, NutsSaasGP)
    assert next_model(use_gpnuts(client, NutsMultiTaskGP, **BRIEF)).num_mcmc_samples == 4


def with_a_third_parameter():
    return started(
        [*RANGES, RangeParameterConfig("w", (0.0, 1.0), "float")], extra={"w": [0.2, 0.7]}
    )


@pytest.mark.parametrize("source", [started, with_a_third_parameter])
def test_both_models_of_the_transfer_learning_strategy_are_fully_bayesian(source):
    specs, selector = transfer_learning_generator_specs_constructor()
    client = with_generators(with_a_source(source), *specs, best_model_selector=selector)
    assert len(use_gpnuts(client, **BRIEF).get_next_trials(max_trials=1)) == 1
    transferring, alone = (each.fitted_adapter.generator.surrogate.model for each in specs)
    assert isinstance(transferring, NutsMultiTaskGP) and isinstance(alone, NutsSingleTaskGP)
    assert transferring.num_mcmc_samples == alone.num_mcmc_samples == 4
    assert transferring.train_targets.shape[-1] == 24


def test_the_choice_of_model_follows_the_transforms_and_is_saved(tmp_path):
    client = with_colours()
    spec(client).generator_kwargs["transforms"] = Mixed_transforms + Y_trans
    use_gpnuts(use_gpnuts(client), **BRIEF).save_to_json_file(path := str(tmp_path / "client.json"))
    assert isinstance(next_model(Client.load_from_json_file(path)), NutsMixedGP)


def test_a_generator_that_is_given_a_surrogate():
    surrogate = Surrogate(refit_on_cv=True)
    generator = GeneratorSpec(Generators.BOTORCH_MODULAR, {"surrogate": surrogate})
    client = use_gpnuts(with_generators(started(), generator), **BRIEF)
    assert isinstance(next_model(client), NutsSingleTaskGP)
    assert generator.fitted_adapter.generator.surrogate.refit_on_cv


def test_knowledge_gradient_is_replaced_and_saved(tmp_path):
    client = started()
    spec(client).generator_kwargs["botorch_acqf_class"] = qKnowledgeGradient
    spec(client).generator_kwargs["botorch_acqf_options"] = {"num_fantasies": 2}
    use_gpnuts(client, **BRIEF).save_to_json_file(path := str(tmp_path / "client.json"))
    client = Client.load_from_json_file(path)
    assert next_model(client).num_mcmc_samples == 4
    assert (
        spec(client).fitted_adapter.generator.botorch_acqf_class is acquisition.qKnowledgeGradient
    )


def positive(parameters):
    return {name: np.exp(2 * value) for name, value in outcomes(parameters).items()}


def marginal_samples(posterior):
    """The first output at evenly spaced levels of its normal distribution, `level x point`."""
    posterior = getattr(posterior, "posteriors", [posterior])[0]
    normal = torch.special.ndtri((torch.arange(2**14, dtype=torch.float64) + 0.5) / 2**14)
    base = normal.view(-1, 1, 1).expand(-1, *posterior.base_sample_shape)
    return posterior.rsample_from_base_samples(normal.shape, base).detach().flatten(1)


@pytest.mark.parametrize("objective", ["a", "a, b"])
@pytest.mark.parametrize("transform", mostly_slow([Log, Bilog]))
def test_predictions_under_an_outcome_transform_are_the_mixtures(transform, objective):
    config = ModelConfig(outcome_transform_classes=[transform])
    arguments = {"surrogate_spec": SurrogateSpec([config]), "transforms": []}
    generator = GeneratorSpec(Generators.BOTORCH_MODULAR, arguments)
    client = use_gpnuts(
        with_generators(started(objective=objective, measure=positive), generator), **BRIEF
    )
    # Only a fit: Ax's default acquisition functions take no model with a nonlinear transform.
    client._generation_strategy.fit(client._experiment)
    members = member_models(generator.fitted_adapter.generator.surrogate.model)
    X = 10 * torch.rand(32, 2, dtype=torch.float64)
    samples = torch.stack([marginal_samples(each.posterior(X[:, None])) for each in members])
    predictions = client.predict([dict(zip("xz", x, strict=True)) for x in X.tolist()])
    mean, sem = torch.tensor([prediction["a"] for prediction in predictions]).T
    torch.testing.assert_close(mean, samples.mean((0, 1)), rtol=1e-3, atol=0)
    torch.testing.assert_close(sem, samples.std((0, 1)), rtol=5e-3, atol=0)
    within = samples.var(1).mean(0).sqrt()
    assert not torch.allclose(sem, within, rtol=0.01, atol=0)  # the members' spread shows
    by_default, by_fold = (
        cross_validate(generator.fitted_adapter, **options)
        for options in ({}, {"test_selector": lambda observation: True})
    )
    assert [r.predicted for r in by_default] == [r.predicted for r in by_fold]


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"num_sampels": 3}, "num_sampels"),
        ({"num_members": 0}, "num_members"),
        ({"backend": "jax"}, "backend"),
        ({"executor": object()}, "executor"),
        ({"data": ([0.0], [0.0])}, "does not take data"),
        ({"model_class": PairwiseGP}, "PairwiseGP"),
    ],
)
def test_bad_arguments_are_refused_at_once_and_change_nothing(saas_client, arguments, words):
    before = spec(saas_client).generator_kwargs["surrogate_spec"]
    with pytest.raises(GPNutsError, match=words):
        use_gpnuts(saas_client, **arguments)
    assert spec(saas_client).generator_kwargs["surrogate_spec"] is before


def test_client_without_an_experiment_or_a_model_is_refused():
    client = Client()
    with pytest.raises(GPNutsError, match="configure_experiment"):
        use_gpnuts(client)
    client.configure_experiment(parameters=RANGES)
    client.configure_generation_strategy("random_search")
    with pytest.raises(GPNutsError, match="fits no BoTorch model"):
        use_gpnuts(client)


def test_missing_ax_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ax", None)
    monkeypatch.delitem(sys.modules, "gpnuts.ax")
    with pytest.raises(GPNutsError, match=r"gpnuts\[ax\]"):
        importlib.import_module("gpnuts.ax")
