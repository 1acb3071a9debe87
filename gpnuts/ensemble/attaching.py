"""What happens when an ensemble is given to one of BoTorch's classes. Importing this turns it on.

Torch calls a hook whenever a module or a buffer becomes an attribute of a module. Where a class
would misread an ensemble, the hooks here give it a stand-in, or raise an error that says what to
use. They do nothing unless gpnuts has fitted the model.
"""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, cast

from botorch import acquisition
from botorch.acquisition import (
    analytic,
    bayesian_active_learning,
    joint_entropy_search,
    max_value_entropy_search,
    preference,
)
from botorch.acquisition.multi_objective import (
    hypervolume_knowledge_gradient,
    logei,
    monte_carlo,
    multi_fidelity,
    predictive_entropy_search,
    utils,
)
from botorch.acquisition.multi_objective import joint_entropy_search as pareto_entropy
from botorch.acquisition.multi_objective import max_value_entropy_search as pareto_max_value
from botorch.acquisition.multioutput_acquisition import MultiOutputPosteriorMean
from botorch.acquisition.objective import LearnedObjective, MCAcquisitionObjective
from botorch.generation import sampling
from botorch.models import PairwiseGP, deterministic
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import ModelList
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.sampling.pathwise import PathList
from botorch.utils.transforms import is_ensemble
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.nn.modules import module as torch_module

from gpnuts.ensemble.layout import Layout
from gpnuts.ensemble.lists import is_partly_ensemble, member_counts, update_list_class
from gpnuts.ensemble.loaded import Loaded
from gpnuts.ensemble.objectives import aligned
from gpnuts.ensemble.paths import MemberPaths
from gpnuts.ensemble.stand_ins import Pooled, Untransformed
from gpnuts.errors import GPNutsError
from gpnuts.modules.inspection import children_of
from gpnuts.modules.latent.kinds import is_latent

# Takes the class's instance and the model, and returns what to attach in the model's place.
Rule = Callable[[Any, Any], Module | None]

FOR_EACH_MEMBER = (
    "gpnuts.acquisition.MemberAverage(model, lambda member: ...), which builds one for each member"
)


def _refuse(name: str, replacement: str) -> NoReturn:
    raise GPNutsError(
        f"BoTorch's {name} does not work on a fully Bayesian ensemble. Use {replacement}."
    )


def _use(replacement: str) -> Rule:
    return lambda holder, model: _refuse(type(holder).__name__, replacement)


def _pool(holder: Module, model: Any) -> Module:
    return Pooled(model)


def _mark_as_ensemble(holder: Any, model: Any) -> None:
    holder._is_ensemble = True  # acquisition functions then average over the members


def _check_optima(holder: Any, model: Any) -> Module:
    if isinstance(model, Loaded):
        _refuse("qJointEntropySearch", "gpnuts.acquisition.qJointEntropySearch")
    check_optima(holder.optimal_inputs.squeeze(-2), model)
    return Untransformed(model)


def _check_normal(holder: Any, model: Any) -> None:
    transforms = [each for each in model.modules() if isinstance(each, OutcomeTransform)]
    if not isinstance(model, GPyTorchModel) or not all(each._is_linear for each in transforms):
        raise GPNutsError(
            f"{type(holder).__name__} needs normal predictions. Use a GP or a ModelListGP, and "
            "apply a nonlinear transform to the outcomes yourself, which leaves the value as it is."
        )


def _check_preferences(holder: Any, model: Any) -> None:
    if not isinstance(model, PairwiseGP):  # It reads that class's `datapoints`.
        _refuse(type(holder).__name__, "qExpectedUtilityOfBestOption")


def _check_caller(holder: Any, model: Any) -> None:
    if _arguments_of(utils.sample_optimal_points):
        _refuse("sample_optimal_points", "gpnuts.acquisition.sample_optimal_points")


REPLACED = (
    acquisition.qKnowledgeGradient,
    acquisition.qMultiFidelityKnowledgeGradient,
    acquisition.qMultiStepLookahead,
)
ONE_MEMBER_AT_A_TIME = (
    analytic.PosteriorStandardDeviation,
    analytic.qAnalyticProbabilityOfImprovement,
    acquisition.PriorGuidedAcquisitionFunction,
    max_value_entropy_search.qMaxValueEntropy,
    max_value_entropy_search.qLowerBoundMaxValueEntropy,
    multi_fidelity.MOMF,
    pareto_entropy.qLowerBoundMultiObjectiveJointEntropySearch,
    pareto_max_value.qLowerBoundMultiObjectiveMaxValueEntropySearch,
    predictive_entropy_search.qMultiObjectivePredictiveEntropySearch,
)
FANTASIZING = (
    *REPLACED,
    acquisition.qNegIntegratedPosteriorVariance,
    hypervolume_knowledge_gradient.qHypervolumeKnowledgeGradient,
)
ONE_OUTCOME = _use("outcome_model=FixedSingleSampleModel(model)")

# For the name of an attribute, the classes that need help when it is set to an ensemble.
RULES: dict[str, dict[type, Rule]] = {
    "model": {
        **{cls: _use(f"gpnuts.acquisition.{cls.__name__}") for cls in REPLACED},
        **dict.fromkeys(ONE_MEMBER_AT_A_TIME, _use(FOR_EACH_MEMBER)),
        preference.AnalyticExpectedUtilityOfBestOption: _check_preferences,
        bayesian_active_learning.qBayesianActiveLearningByDisagreement: _check_normal,
        sampling.MaxPosteriorSampling: _pool,
        MultiOutputPosteriorMean: _pool,
        deterministic.FixedSingleSampleModel: _pool,
        deterministic.PosteriorMeanModel: _mark_as_ensemble,
        deterministic.MatheronPathModel: _check_caller,
    },
    "constraint_model": {sampling.ConstrainedMaxPosteriorSampling: _pool},
    "cost_model": {acquisition.InverseCostWeightedUtility: _pool},
    "pref_model": {LearnedObjective: _pool},
    "initial_model": {joint_entropy_search.qJointEntropySearch: _check_optima},
    "outcome_model": {
        preference.AnalyticExpectedUtilityOfBestOption: ONE_OUTCOME,
        preference.qExpectedUtilityOfBestOption: ONE_OUTCOME,
        preference.PairwiseBayesianActiveLearningByDisagreement: ONE_OUTCOME,
    },
}


def check_optima(optimal_inputs: Tensor, model: Any) -> None:
    """Refuse optima for joint entropy search that are not given for each member."""
    if is_partly_ensemble(model):  # an ordinary model cannot hold each member's optima
        _refuse("qJointEntropySearch", FOR_EACH_MEMBER)
    if is_ensemble(model) and optimal_inputs.dim() != 3:
        raise GPNutsError(
            "On an ensemble, qJointEntropySearch needs each member's optima, `optima x member x "
            f"d`, but got shape {tuple(optimal_inputs.shape)}. Use get_optimal_samples(model, ...)."
        )


def _on_model(holder: Module, name: str, model: Any) -> Module | None:
    if not member_counts(model):
        return None
    update_list_class(model)  # its models may have been fitted one by one
    if name == "model" and isinstance(holder, acquisition.AcquisitionFunction):
        if isinstance(holder, FANTASIZING) and any(isinstance(m, Loaded) for m in model.modules()):
            raise GPNutsError(
                f"{type(holder).__name__} needs fantasies, which BoTorch's own fully Bayesian "
                "classes do not have. Use gpnuts.SaasGP, SingleTaskGP or MultiTaskGP."
            )
        if isinstance(holder, FANTASIZING) and any(map(is_latent, children_of(model))):
            raise GPNutsError(
                f"{type(holder).__name__} needs fantasies, which the ensemble of a latent GP does "
                "not have. Use qLogNoisyExpectedImprovement or qExpectedUtilityOfBestOption."
            )
        if isinstance(objective := getattr(holder, "objective", None), MCAcquisitionObjective):
            holder.objective = aligned(objective)
        if isinstance(holder, hypervolume_knowledge_gradient.qHypervolumeKnowledgeGradient):
            # Its value function averages over the members, in a subclass too. It must not again.
            return Pooled(model)
    rule = _rule_for(holder, RULES[name])
    return rule(holder, model) if rule else None


def _on_models(holder: Module, name: str, models: Module | None) -> None:
    if isinstance(models, ModuleList):
        update_list_class(holder, models)


def _on_objective(holder: Module, name: str, objective: Module) -> Module | None:
    is_used = isinstance(holder, acquisition.AcquisitionFunction)
    if is_used and isinstance(objective, MCAcquisitionObjective) and _ensemble_of(holder):
        return aligned(objective)
    return None


def _on_utility(holder: Module, name: str, utility: Any) -> None:
    if member_counts(cost_model := getattr(utility, "cost_model", None)):
        utility.cost_model = cost_model  # it may have been fitted since it was attached


def _on_function(holder: Module, name: str, function: Module) -> None:
    rule = _rule_for(holder, {acquisition.ProximalAcquisitionFunction: _use(FOR_EACH_MEMBER)})
    if rule and _ensemble_of(function):
        rule(holder, function)


def _on_paths(holder: Module, name: str, paths: Module) -> None:
    """Give the sample paths of a list's ordinary models a member dimension, like the others'."""
    if not (isinstance(holder, deterministic.MatheronPathModel) and isinstance(paths, PathList)):
        return
    if isinstance(holder.model, ModelList) and (sizes := member_counts(holder.model)):
        layout = Layout(max(sizes), (), False, 1)
        for index, model in enumerate(cast(Any, holder.model.models)):
            if not is_ensemble(model):
                paths[index] = MemberPaths([paths[index]] * layout.size, layout)


def _on_cell_bounds(holder: Any, name: str, bounds: Tensor) -> Tensor | None:
    """BoTorch's input constructors make cells for each member, which these take for samples."""
    given_cells = (
        monte_carlo.qExpectedHypervolumeImprovement,
        logei.qLogExpectedHypervolumeImprovement,
    )
    if type(holder) in given_cells and bounds.dim() == 3 and {len(bounds)} == _ensemble_of(holder):
        return bounds.expand(*holder.sample_shape, *bounds.shape)
    return None


def _on_base_samples(holder: Module, name: str, samples: Tensor | None) -> None:
    """These classes fail before they attach their model, and build only a sampler before that."""
    for cls in (analytic.LogNoisyExpectedImprovement, analytic.NoisyExpectedImprovement):
        if samples is None and member_counts(_arguments_of(cls.__init__).get("model")):
            _refuse(cls.__name__, f"qLogNoisyExpectedImprovement, or {FOR_EACH_MEMBER}")


def _ensemble_of(function: Module) -> set[int]:
    model = getattr(function, "model", None)
    return member_counts(model.original if isinstance(model, Pooled) else model)


def _rule_for(holder: Module, rules: dict[type, Rule]) -> Rule | None:
    """Return the rule of the nearest class, unless a subclass has changed what that computes."""
    overridden: set[str] = set()
    for cls in type(holder).__mro__:
        if cls in rules:
            return None if any(hasattr(cls, name) for name in overridden) else rules[cls]
        if not cls.__module__.startswith("botorch."):
            methods = (name for name, value in vars(cls).items() if callable(value))
            overridden.update(name for name in methods if not name.startswith("__"))
    return None


def _arguments_of(function: Any) -> dict[str, Any]:
    """Return the local variables of `function` if it is among the last few callers."""
    frame = inspect.currentframe()
    for _ in range(10):
        if frame is None:
            break
        if frame.f_code is function.__code__:
            return frame.f_locals
        frame = frame.f_back
    return {}


def _by_name(hooks: dict[str, Any]) -> Callable[[Module, str, Any], Any]:
    """Return a hook that costs one look-up for all other attributes in the process."""
    return lambda holder, name, value: hooks[name](holder, name, value) if name in hooks else None


MODULE_HOOKS = dict.fromkeys(RULES, _on_model) | {
    "models": _on_models,
    "objective": _on_objective,
    "cost_aware_utility": _on_utility,
    "acq_func": _on_function,
    "_path": _on_paths,
}
BUFFER_HOOKS = {
    "cell_lower_bounds": _on_cell_bounds,
    "cell_upper_bounds": _on_cell_bounds,
    "base_samples": _on_base_samples,
}
torch_module.register_module_module_registration_hook(_by_name(MODULE_HOOKS))
torch_module.register_module_buffer_registration_hook(_by_name(BUFFER_HOOKS))
