"""The moments of a model's own `posterior` at one test point, as a graph."""

from typing import Any

import torch
from botorch.models.heterogeneous_mtgp import HeterogeneousMTGP
from botorch.models.model import ModelList
from botorch.models.multitask import MultiTaskGP
from botorch.models.transforms.input import AppendFeatures
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import IndependentModelList
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler import record
from gpnuts.compiler.graph import Node
from gpnuts.compiler.passes.pruning import pruned
from gpnuts.ensemble import update_list_class
from gpnuts.ensemble.as_one import SingleModel
from gpnuts.ensemble.lists import member_counts
from gpnuts.errors import GPNutsError
from gpnuts.export.guards import Guard, guards_on_the_input, is_check
from gpnuts.modules.copying import in_double, private_copy
from gpnuts.modules.inspection import children_of
from gpnuts.modules.numerics import Float64, exact_numerics
from gpnuts.predict import unclamped
from gpnuts.predict.mapping import Members
from gpnuts.runtime.overrides import Override
from gpnuts.world import without_validation

INPUT = "X"
OUTPUTS = ("mean", "variance", "member_mean", "member_variance")


def _floored_variance(normal: Any) -> Tensor:
    variance = unclamped.MultivariateNormal.variance.fget(normal)  # type: ignore[attr-defined]
    return variance.clamp_min(settings.min_variance.value(variance.dtype))


# GPyTorch's own looks at the values, to warn before it rounds them up.
_WITHOUT_WARNING = Override(MultivariateNormal, "variance", property(_floored_variance))
_OWN_CODE = Override(Members, "replay", lambda *_: None)


class Moments:
    """The function that a file computes, on a private float64 copy of the model.

    Attributes:
        num_members: The size of the ensemble.
        rows: The training inputs as test points, `n x d`. Several inputs stand side by side.
    """

    def __init__(self, model: Any, observation_noise: bool) -> None:
        model = model.original if isinstance(model, SingleModel) else model
        if isinstance(model, IndependentModelList):
            model = ModelList(*model.models)
        if not (counts := member_counts(model)):
            raise GPNutsError(
                f"This {type(model).__name__} has no members to export. Call "
                "gpnuts.fit_fully_bayesian(model) first."
            )
        self.num_members, self._noise = min(counts), observation_noise
        self._model = private_copy(model, lambda tensor: in_double(tensor.cpu())).eval()
        update_list_class(self._model)
        self._inputs = _inputs_of(self._model)
        self.rows = torch.cat([x.double() for x in self._inputs], -1)

    def __call__(self, X: Tensor) -> list[Tensor]:
        """Return the `OUTPUTS` at `q x d` points."""
        with torch.no_grad(), Float64(on_host=True):
            return self._at(X)

    def nudged(self) -> "Moments":
        """Return the function with each parameter moved in its last digits, to round otherwise."""
        nudged = Moments(self._model, self._noise)
        for parameter in nudged._model.parameters():
            parameter.data = parameter.data + (1e-14 * parameter.data).to(parameter.dtype)
        return nudged

    def graph(self, point: Tensor) -> list[Node]:
        """Return the `OUTPUTS` as functions of a `1 x d` input, NaN where that is invalid."""
        self(point)  # The factors of the training data are computed here, outside the recording.
        outputs, guards = self._record(point)
        if not all(map(is_check, guards)):
            # A member's code runs from a recording of its own, which hides the lines of its guards.
            with _OWN_CODE:
                branches = [guard for guard in self._record(point)[1] if not is_check(guard)]
            if branches:
                raise GPNutsError(
                    f"Python reads or branches on the test points at {branches[0].line}, and a "
                    "file would always go the same way. Write it with tensor operations, such as "
                    "torch.where."
                )
        for guard in guards:
            outputs = [g.where(guard.failures, torch.nan, output) for output in outputs]
        return pruned(outputs, [point])

    def _record(self, point: Tensor) -> tuple[list[Node], list[Guard]]:
        nodes: list[Node] = []

        def function(x: Tensor) -> list[Tensor]:
            with exact_numerics(), without_validation, _WITHOUT_WARNING:
                return self._task_by_task(x)

        def keep(outputs: list[Node]) -> list[Node]:
            nodes.extend(outputs)
            return outputs

        lines = record(function, [point], stops_gradients=False, rewrite=keep).guards
        status = nodes.pop(1)
        return nodes, guards_on_the_input(status, lines, point)

    def _task_by_task(self, x: Tensor) -> list[Tensor]:
        """BoTorch's multi-task models branch on the task, so each task gets its own recording."""
        multitask = [child for child in children_of(self._model) if isinstance(child, MultiTaskGP)]
        if not multitask:
            return self._at(x)
        is_heterogeneous = isinstance(multitask[0], HeterogeneousMTGP)
        column = x.shape[-1] - 1 if is_heterogeneous else multitask[0]._task_feature
        is_task = torch.arange(x.shape[-1]) == column
        results = [torch.tensor(torch.nan)] * len(OUTPUTS)
        for task in sorted(set.intersection(*map(_tasks_of, multitask))):
            own = zip(self._at(x.masked_fill(is_task, task)), results, strict=True)
            results = [new.where(x[0, column] == task, old) for new, old in own]
        return results

    def _at(self, X: Tensor) -> list[Tensor]:
        parts = X.split([x.shape[-1] for x in self._inputs], -1)
        inputs = [part.to(x.dtype, copy=True) for part, x in zip(parts, self._inputs, strict=True)]
        posterior = self._model.posterior(
            inputs[0] if len(inputs) == 1 else inputs, observation_noise=self._noise
        )
        mixture = posterior.mixture_mean, posterior.mixture_variance
        return [*mixture, posterior.mean, posterior.variance]


def _inputs_of(model: Any) -> list[Tensor]:
    """Return the training inputs of one data set, as `posterior` would take them."""
    holders = [child for child in children_of(model) if getattr(child, "_raw_inputs", None)]
    if not holders:
        raise GPNutsError(
            "The model has no training inputs, so the shape of a point is unknown. Give it data "
            "with model.set_train_data(X, y, strict=False)."
        )
    first, *others = (x[(0,) * (x.dim() - 2)] for x in holders[0]._raw_inputs)
    if isinstance(holders[0], HeterogeneousMTGP):  # It takes the features of the first task.
        first = first[first[:, -1] == 0][:, [*holders[0].feature_indices[0], -1]]
    for module in holders[0].modules():
        if isinstance(module, AppendFeatures) and not module.transform_on_train:
            # The training inputs have the columns already that test points get appended.
            first = first[:, : first.shape[-1] - _appended_width(module, first)]
    return [first, *others]


def _appended_width(transform: Any, rows: Tensor) -> int:
    return transform.transform(rows[:1]).shape[-1] - rows.shape[-1]


def _tasks_of(model: Any) -> set[int]:
    if isinstance(model, HeterogeneousMTGP):
        return {0}
    is_mapped = model._task_mapper is not None
    return set(model._expected_task_values if is_mapped else range(model.num_tasks))
