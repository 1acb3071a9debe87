"""Turn a model into an ensemble, in place, and back."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from botorch.models.model import ModelList
from gpytorch.models import IndependentModelList
from torch import Tensor

from gpnuts.ensemble.check import PARTS, Check, quietly
from gpnuts.ensemble.exact import StackedExactGP
from gpnuts.ensemble.layout import Layout, event_rank_of
from gpnuts.ensemble.lists import update_list_class
from gpnuts.ensemble.loaded import Loaded, unload
from gpnuts.ensemble.looped import LoopedLikelihood, LoopedTransform
from gpnuts.ensemble.model import Ensemble
from gpnuts.ensemble.single import OWN_ATTRIBUTES, learned_buffers, refresh, training_pass
from gpnuts.ensemble.stacking import (
    fixed_noise_of,
    layout_of,
    mix_in,
    named_tensors,
    stack_members,
    unstack_members,
)
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import ModuleT, in_double, private_copy, restored_on_failure


def convert(model: ModuleT, raw_members: Mapping[str, Tensor], hyperposterior: Any) -> ModuleT:
    """Load members into a model, in place, and leave it in eval mode. A failure changes nothing.

    Args:
        model: An `ExactGP`, fitted or not.
        raw_members: `{path in the unfitted model's named_parameters(): [member, *shape]}`, raw
            values. The other parameters are held.
        hyperposterior: Becomes `model.hyperposterior`.

    Raises:
        GPNutsError: The ensemble would not predict what single-draw copies of the model do.
    """
    with restored_on_failure([model]):
        unfit(model)
        install(model, _settled(model, raw_members), hyperposterior)
    return model


def is_ensemble(model: Any) -> bool:
    """Return whether gpnuts has converted this very model. A list of models is never converted."""
    return isinstance(model, Ensemble)


def unfit(model: ModuleT) -> ModuleT:
    """Give a fitted model, or each in a list, its original class, shapes and values back.

    The model keeps its current data. An unfitted model is left as it is.
    """
    with restored_on_failure([model]):
        for child in children_of(model):
            if isinstance(child, Ensemble):
                _unfit(child)
            elif isinstance(child, Loaded):
                unload(child)
            unstack_members(child)  # an unfitted model may have borrowed a fitted one's kernel
        update_list_class(model)
    return model


def children_of(model: Any) -> list[Any]:
    """Return the models in a list of models, or else the model itself."""
    if isinstance(model, IndependentModelList | ModelList):
        return [child for entry in model.models for child in children_of(entry)]
    return [model]


def install(model: Any, values: Mapping[str, Tensor], hyperposterior: Any) -> None:
    """Make an unfitted model the ensemble of `values`, looping where batching fails the check."""
    layout = unfitted_layout(model, len(next(iter(values.values()))))
    _become_ensemble(model, values, layout, _parts_to_loop(model, values, layout))
    model.hyperposterior = hyperposterior
    model.eval()


def unfitted_layout(model: Any, size: int) -> Layout:
    """Return the layout that an unfitted model takes on with `size` members."""
    event_rank = event_rank_of(model)
    shapes = [x.shape[:-2] for x in model.train_inputs or ()]
    if model.train_targets is not None:
        shapes.append(model.train_targets.shape[:-event_rank])
    noise = getattr(getattr(model.likelihood, "noise_covar", None), "raw_noise", None)
    if noise is not None and event_rank == 1:
        shapes.append(noise.shape[:-1])
    outputs_in_batch = isinstance(model, BatchedMultiOutputGPyTorchModel) and model.num_outputs > 1
    return Layout(size, tuple(torch.broadcast_shapes(*shapes)), outputs_in_batch, event_rank)


def _become_ensemble(
    model: Any, values: Mapping[str, Tensor], layout: Layout, looped: Collection[str]
) -> None:
    model._was_training = model.training
    if "likelihood" in looped:
        refresh(model)  # SparseOutlierNoise has to see the training rows to tell others from them
    model.train()  # puts the untransformed inputs back
    stack_members(model, values, layout)
    mix_in(model, Ensemble, StackedExactGP)
    model._loops_forward, model._given_noise = bool({"forward", "likelihood"} & {*looped}), None
    if model.train_targets is not None:
        model.train_targets = layout.expand(model.train_targets, layout.event_rank)
    if (fixed := fixed_noise_of(model.likelihood)) is not None:
        fixed.noise = layout.expand(fixed.noise, 1)
    if "likelihood" in looped:
        mix_in(model.likelihood, LoopedLikelihood)
    if "input_transform" in looped:
        mix_in(model.input_transform, LoopedTransform)


def _parts_to_loop(model: Any, values: Mapping[str, Tensor], layout: Layout) -> list[str]:
    """Convert a float64 copy, and compare it part by part with single-draw models."""
    if model.train_inputs is None or model.train_targets is None:
        return ["forward", "likelihood"]  # with no inputs to try, only the loop is known to work
    template = private_copy(model, in_double).train()
    with quietly():
        singles = {s: refresh(_single(template, values, s)) for s in _spread(layout.size)}
    check = Check(singles, template.train_inputs, layout)

    def convert_copy(looped: Collection[str]) -> Any:
        trial = private_copy(template)
        with quietly():
            _become_ensemble(trial, values, layout, looped)
        for module in trial.modules():
            module.training = False  # not eval(), which would run a transform that may fail
        return trial

    trial = convert_copy([])
    looped = [part for part in PARTS if part in check.unreadable or check.fault(trial, part)]
    trial = convert_copy(looped) if looped else trial
    # A looped forward runs the very models that it would be compared with.
    for part in (*(part for part in looped if part != "forward"), "posterior"):
        if fault := check.fault(trial, part):
            raise GPNutsError(
                f"The {part} of {type(model).__name__} does not work as an ensemble: {fault}. "
                "Build the model from a mean, a kernel, a likelihood and transforms that depend on "
                "their inputs and parameters alone, and leave prediction to GPyTorch and BoTorch."
            )
    return looped


def _settled(model: Any, raw_members: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Add to the members what the model's own code derives from them before it predicts.

    `MultiTaskGP.eval` fills in the rows of unobserved tasks, and a buffer that is learned in train
    mode, such as `Normalize`'s bounds after a `Warp`, may differ from member to member.
    """
    size = len(next(iter(raw_members.values())))
    template, learns = private_copy(model, in_double), learned_buffers(model)
    paths = [*dict(model.named_parameters()), *learns]

    def settle(member: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        single = _single(template, raw_members, member)
        start = {path: value.detach().clone() for path, value in single.named_parameters()}
        with quietly():
            if learns:
                training_pass(single)
            return start, named_tensors(single.eval())

    tried = [settle(member) for member in _spread(size)]
    changed = [
        path
        for path in paths
        if any(
            not after[path].equal(before.get(path, tried[0][1][path])) for before, after in tried
        )
    ]
    states = [settle(member)[1] for member in range(size)] if changed else []
    return {**raw_members, **{path: torch.stack([s[path] for s in states]) for path in changed}}


def _spread(size: int) -> list[int]:
    return sorted({0, size // 2, size - 1})


def _single(template: ModuleT, values: Mapping[str, Tensor], member: int) -> ModuleT:
    model = private_copy(template).train()
    tensors = named_tensors(model)
    for path, value in values.items():
        tensors[path].data = value[member].to(tensors[path], copy=True)
    return model


def _unfit(model: Any) -> None:
    layout = layout_of(model)
    model.train()
    if model.train_inputs is not None:
        model.train_inputs = tuple(_shared(x, layout, 2) for x in model.train_inputs)
    if model.train_targets is not None:
        model.train_targets = _shared(model.train_targets, layout, layout.event_rank)
    if (fixed := fixed_noise_of(model.likelihood)) is not None:
        fixed.noise = _shared(fixed.noise, layout, 1)
    was_training = model._was_training
    for name in OWN_ATTRIBUTES:
        del vars(model)[name]
    unstack_members(model)
    model.train(was_training)


def _shared(data: Tensor, layout: Layout, trailing: int) -> Tensor:
    first = layout.pick(data, 0, trailing)
    if data.dim() > -layout.dim(trailing) or not torch.allclose(data, first, 0, 0, equal_nan=True):
        raise GPNutsError(
            "This model holds fantasies, or other data that differ from member to member, so it "
            "has no single data set. Use the model that it was conditioned from."
        )
    return first
