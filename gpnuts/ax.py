"""Fully Bayesian models for Ax. Importing this module registers them for fitting and storage."""

# BoTorch's own bases disagree about `posterior`, which mypy reports for each subclass.
# mypy: disable-error-code="misc"

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from botorch.acquisition import OneShotAcquisitionFunction
from botorch.models import MixedSingleTaskGP, MultiTaskGP, SingleTaskGP, SingleTaskMultiFidelityGP
from botorch.models.fully_bayesian import SaasFullyBayesianSingleTaskGP
from botorch.models.fully_bayesian_multitask import SaasFullyBayesianMultiTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.utils.datasets import SupervisedDataset
from botorch.utils.types import DEFAULT, _DefaultType
from torch import Tensor

from gpnuts.acquisition import REPLACEMENTS
from gpnuts.ensemble import is_ensemble_state, load_state_dict
from gpnuts.errors import GPNutsError, import_extra
from gpnuts.fit import count_members, fit_fully_bayesian
from gpnuts.models import SaasGP
from gpnuts.predict.compiled import compile_acquisition
from gpnuts.sampling import Options

import_extra("ax", "ax")

import ax.adapter.transfer_learning  # noqa: E402, F401  (it adds BOTL to the generator registry)
from ax.adapter.registry import Generators  # noqa: E402
from ax.api.client import Client  # noqa: E402
from ax.generation_strategy.generation_strategy import GenerationStrategy  # noqa: E402
from ax.generation_strategy.generator_spec import GeneratorSpec  # noqa: E402
from ax.generators.torch.botorch_modular import surrogate, utils  # noqa: E402
from ax.generators.torch.botorch_modular.acquisition import Acquisition  # noqa: E402
from ax.generators.torch.botorch_modular.generator import BoTorchGenerator  # noqa: E402
from ax.storage import botorch_modular_registry as registry  # noqa: E402

# Ax copies and stores its options, which a model or a pool of workers would not survive.
# It brings the data itself.
SAMPLER_OPTIONS = tuple(
    name
    for name in inspect.signature(fit_fully_bayesian).parameters
    if name not in ("model", "data", "warm_start", "executor")
)


class NutsModel(GPyTorchModel):
    """Put this before a BoTorch model among the bases of a class, and Ax fits it with gpnuts.

    A `ModelConfig`'s `mll_options` are the keywords of `fit_fully_bayesian`. To save a class of
    your own, pass it to `ax.storage.botorch_modular_registry.register_model`.
    """

    _supports_batched_models = False  # one model for each metric

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load a state, an ensemble's too: cross-validation loads one into a fresh model."""
        if is_ensemble_state(state_dict):
            return load_state_dict(self, state_dict)
        return super().load_state_dict(state_dict, *args, **kwargs)


class NutsSingleTaskGP(NutsModel, SingleTaskGP):
    """BoTorch's `SingleTaskGP`, fitted by gpnuts."""


class NutsMixedGP(NutsModel, MixedSingleTaskGP):
    """BoTorch's `MixedSingleTaskGP`, for categories that Ax does not one-hot encode."""


class NutsMultiTaskGP(NutsModel, MultiTaskGP):
    """BoTorch's `MultiTaskGP`, fitted by gpnuts."""


class NutsMultiFidelityGP(NutsModel, SingleTaskMultiFidelityGP):
    """BoTorch's `SingleTaskMultiFidelityGP`, fitted by gpnuts."""


class NutsSaasGP(NutsModel, SaasGP):
    """`gpnuts.SaasGP`. Its `model_options` are `use_input_warping` and `indices_to_warp`."""

    def __init__(  # Ax does not see keyword-only arguments
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        outcome_transform: OutcomeTransform | _DefaultType | None = DEFAULT,
        input_transform: InputTransform | None = None,
        **warping: Any,
    ) -> None:
        super().__init__(
            train_X,
            train_Y,
            train_Yvar,
            outcome_transform=outcome_transform,
            input_transform=input_transform,
            **warping,
        )

    @classmethod
    def construct_inputs(cls, training_data: SupervisedDataset, **warping: Any) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {**super().construct_inputs(training_data), **warping}


class NutsDefaultGP(NutsModel):
    """Leaves the choice to Ax: each fit builds the counterpart of the model that Ax would use."""

    def __new__(cls, chosen_class: type, **inputs: Any) -> Any:
        return chosen_class(**inputs)


COUNTERPARTS: dict[type, type] = {
    SingleTaskGP: NutsSingleTaskGP,
    MixedSingleTaskGP: NutsMixedGP,
    MultiTaskGP: NutsMultiTaskGP,
    SingleTaskMultiFidelityGP: NutsMultiFidelityGP,
    SaasGP: NutsSaasGP,
    SaasFullyBayesianSingleTaskGP: NutsSaasGP,
}
MULTI_TASK_GENERATORS = (Generators.ST_MTGP, Generators.SAAS_MTGP, Generators.BOTL)

for _model_class in (*COUNTERPARTS.values(), NutsDefaultGP):
    registry.register_model(_model_class)
for _function in REPLACEMENTS.values():
    # Not `register_acquisition_function`, which would take the name of BoTorch's class.
    _name = f"gpnuts.{_function.__name__}"
    registry.ACQUISITION_FUNCTION_REGISTRY[_function] = _name
    registry.REVERSE_ACQUISITION_FUNCTION_REGISTRY[_name] = _function


class CompiledAcquisition(Acquisition):
    """Ax's acquisition step, with its function passed through `gpnuts.compile_acquisition`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        on_cpu = self.device is None or self.device.type == "cpu"
        if on_cpu and not isinstance(self.acqf, OneShotAcquisitionFunction):
            self.acqf = compile_acquisition(self.acqf)


registry.register_acquisition(CompiledAcquisition)

# Ax builds a model and then fits it, and tells only the first step which metric it is for.
_last_fit: ContextVar[Any] = ContextVar("last fit of the metric", default=None)


@surrogate.submodel_input_constructor.register(NutsModel)
@surrogate.submodel_input_constructor.register(NutsMultiTaskGP)
def _model_inputs(model_class: type, **context: Any) -> dict[str, Any]:
    _last_fit.set(_hyperposterior_of(context["surrogate"], context["dataset"]))
    parent = next(base for base in model_class.__mro__ if not issubclass(base, NutsModel))
    return surrogate.submodel_input_constructor.dispatch(parent)(model_class, **context)


def _hyperposterior_of(owner: surrogate.Surrogate, dataset: SupervisedDataset) -> Any:
    """Read the model that a surrogate keeps private for a metric, if it may start warm."""
    names: Any = tuple(dataset.outcome_names)
    model = owner._submodels.get(names)
    return getattr(model, "hyperposterior", None) if owner.warm_start_refit else None


@surrogate.submodel_input_constructor.register(NutsDefaultGP)
def _choose_model(_: type, **context: Any) -> dict[str, Any]:
    """Ax's choice depends on the search space after its transforms, so it waits until the fit."""
    chosen = _counterpart(
        utils.choose_model_class(context["dataset"], context["search_space_digest"])
    )
    return {"chosen_class": chosen, **surrogate.submodel_input_constructor(chosen, **context)}


@utils.fit_botorch_model.register(NutsModel)
def _fit(model: Any, mll_class: Any = None, mll_options: dict[str, Any] | None = None) -> None:
    if (earlier := _last_fit.get()) is not None and not hasattr(model, "hyperposterior"):
        # Unlike `warm_start`, a model's own earlier fit is passed over if its structure differs.
        model.hyperposterior = earlier
    _last_fit.set(None)
    fit_fully_bayesian(model, **{"disable_progbar": True, **(mll_options or {})})


def use_gpnuts(
    client: Client,
    model_class: type | None = None,
    *,
    model_options: dict[str, Any] | None = None,
    **sampler_options: Any,
) -> Client:
    """Make an Ax client fit its models with gpnuts from its next trial on.

    The rest of the client's generation strategy stays as it is. Call this after
    `configure_experiment`, and after `configure_generation_strategy` if you call that.

    Args:
        client: The client to change.
        model_class: A class of this module, or the class that it stands for. `None`: the
            counterpart of the model that Ax would use.
        model_options: Keywords for the model, such as `{"use_input_warping": True}`.
        **sampler_options: Keywords of `fit_fully_bayesian`, but `data`, `warm_start` and
            `executor`.

    Returns:
        The client.
    """
    _check_options(sampler_options)
    strategy = _strategy_of(client)

    def converted(config: utils.ModelConfig) -> utils.ModelConfig:
        current = config.botorch_model_class or NutsDefaultGP
        chosen = _counterpart(model_class or current)
        is_same = current is NutsDefaultGP or chosen is COUNTERPARTS.get(current, current)
        return dataclasses.replace(
            config,
            botorch_model_class=chosen,
            model_options={**(config.model_options if is_same else {}), **(model_options or {})},
            mll_options=dict(sampler_options),
        )

    changes = []  # applied only once every node is known to work
    for node in strategy.nodes_by_name.values():
        for spec in node.generator_specs:
            if issubclass(spec.generator_enum.generator_class, BoTorchGenerator):
                try:
                    changes.append((spec, _new_arguments(spec, converted)))
                except GPNutsError as error:
                    where = f"Node {node.name!r} ({spec.generator_enum.name})"
                    raise GPNutsError(f"{where} cannot be converted. {error}") from None
    if not changes:
        raise GPNutsError(
            f"The generation strategy {strategy.name!r} fits no BoTorch model. Call "
            'client.configure_generation_strategy(method="fast") first.'
        )
    for spec, arguments in changes:
        spec.generator_kwargs = spec.generator_kwargs | arguments
    client.set_generation_strategy(strategy)  # saves it, if the client has a database
    return client


def _check_options(options: dict[str, Any]) -> None:
    """Refuse now what would otherwise fail only after the initial trials have been run."""
    if unknown := sorted(set(options) - set(SAMPLER_OPTIONS)):
        raise GPNutsError(
            f"use_gpnuts does not take {', '.join(unknown)}. Its sampler options are "
            f"{', '.join(SAMPLER_OPTIONS)}. Set the rest with configure_generation_strategy first."
        )
    fields = {field.name for field in dataclasses.fields(Options)}
    checked = Options(**{name: value for name, value in options.items() if name in fields})
    count_members(options.get("num_members"), options.get("thinning"), checked.num_samples)


def _new_arguments(spec: GeneratorSpec, converted: Callable[[Any], Any]) -> dict[str, Any]:
    """Return the keywords that make a generator fit with gpnuts."""
    kind = spec.generator_enum
    defaults = kind.GENERATOR_KEY_TO_GENERATOR_SETUP[kind.value].default_generator_kwargs
    given = {**(defaults or {}), **spec.generator_kwargs}
    built = given.get("surrogate")
    old = (
        built.surrogate_spec if built else given.get("surrogate_spec") or surrogate.SurrogateSpec()
    )
    for_metrics = {k: [*map(converted, v)] for k, v in old.metric_to_model_configs.items()}
    configs = [*map(converted, old.model_configs)]
    if kind in MULTI_TASK_GENERATORS and not all(
        issubclass(config.botorch_model_class, MultiTaskGP | NutsDefaultGP) for config in configs
    ):
        raise GPNutsError("It needs a multi-task model. Leave model_class out.")
    new = dataclasses.replace(old, model_configs=configs, metric_to_model_configs=for_metrics)
    arguments: dict[str, Any] = {"surrogate_spec": new}
    if built:
        refits = {"refit_on_cv": built.refit_on_cv, "warm_start_refit": built.warm_start_refit}
        arguments = {"surrogate": surrogate.Surrogate(new, **refits)}
    has_several = len(given.get("botorch_acqf_classes_with_options") or ()) > 1
    if given.get("acquisition_class") in (None, Acquisition) and not has_several:
        arguments["acquisition_class"] = CompiledAcquisition
    if given.get("botorch_acqf_class") in REPLACEMENTS:
        arguments["botorch_acqf_class"] = REPLACEMENTS[given["botorch_acqf_class"]]
    return arguments


def _strategy_of(client: Client) -> GenerationStrategy:
    """Read what the client keeps private, and choose Ax's default strategy if it has none."""
    if not isinstance(client, Client):
        raise GPNutsError(f"use_gpnuts takes an ax.Client, not a {type(client).__name__}.")
    if client._maybe_experiment is None:
        raise GPNutsError("The client has no experiment. Call client.configure_experiment first.")
    return client._generation_strategy_or_choose()


def _counterpart(model_class: type) -> type:
    if isinstance(model_class, type) and issubclass(model_class, NutsModel):
        return model_class
    if model_class is SaasFullyBayesianMultiTaskGP:
        raise GPNutsError(
            "gpnuts.ax has no multi-task model with the SAAS prior. Pass "
            "model_class=gpnuts.ax.NutsMultiTaskGP, which has MultiTaskGP's priors."
        )
    if model_class not in COUNTERPARTS:
        name = getattr(model_class, "__name__", "MyGP")
        raise GPNutsError(
            f"gpnuts.ax has no counterpart of {model_class!r}. Choose one of its classes, or pass "
            f"your own as model_class: `class Nuts{name}(gpnuts.ax.NutsModel, {name}): pass`."
        )
    return COUNTERPARTS[model_class]
