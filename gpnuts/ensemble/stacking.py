"""Stack the members' values in a model's own modules, and take them out again.

Each module keeps the record of what was changed in it. So a kernel that is reused in a new model,
or shared by two, can always be put back.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, cast

from botorch.models.transforms import Warp
from gpytorch.kernels import Kernel
from gpytorch.likelihoods.noise_models import HomoskedasticNoise, Noise
from gpytorch.means import Mean
from torch import Size, Tensor
from torch.nn import Module, Parameter

from gpnuts.ensemble.layout import Layout
from gpnuts.modules.copying import Record, clear_cache
from gpnuts.modules.inspection import named_tensors, owner_of
from gpnuts.predict.mapping import Recordings

Values = Mapping[str, Tensor]

_RECORD = "_gpnuts_original"


@dataclass(eq=False)
class Original(Record):
    """What a module was before it joined an ensemble.

    Attributes:
        cls: Its class.
        layout: The layout that it was stacked in.
        names: The names of its attributes.
        tensors: The parameters and buffers that now have a member dimension.
        attributes: The plain attributes that were replaced.
        adjusted: The values from before the fit's adjustments. Members keep the adjusted ones.
        owners: The records of the fitted models that hold it.
        recordings: For mapping it over the members.
    """

    cls: type
    layout: Layout
    names: set[str]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    adjusted: dict[str, Any] = field(default_factory=dict)
    owners: list["Original"] = field(default_factory=list)
    recordings: Recordings = field(default_factory=Recordings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state)  # type: ignore[misc]  # A pickle may lack the later fields.


class StackedParameter(Parameter):
    """The members' values of one parameter. It needs no gradient, yet a user may want it held.

    Attributes:
        is_sampled: What the user has last set `requires_grad` to, for the next fit.
    """

    is_sampled: bool | None = None

    def requires_grad_(self, mode: bool = True) -> Self:
        self.is_sampled = mode
        return cast(Self, super().requires_grad_(mode))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.is_sampled = value
        super().__setattr__(name, value)


def original_of(module: Module) -> Original | None:
    """Return a module's record, or `None` if it is no part of an ensemble."""
    return vars(module).get(_RECORD)


def record_of(module: Module) -> Original:
    """Return the record of a module that is part of an ensemble."""
    return vars(module)[_RECORD]


def layout_of(module: Module) -> Layout:
    """Return the layout of a module that is part of an ensemble."""
    return record_of(module).layout


def stack_members(
    model: Module, values: Values, layout: Layout, replaced: Mapping[str, Any]
) -> None:
    """Give a model's modules a frozen set of parameters for each member.

    Args:
        model: A model with no member dimension.
        values: `{path of a parameter or buffer: [member, *shape]}`.
        layout: The model's layout.
        replaced: By path, the values from before the fit's adjustments.
    """
    tensors = named_tensors(model)
    members = {id(tensors[name]): value for name, value in values.items()}
    transform = getattr(model, "input_transform", None)
    sees_data = set(transform.modules()) if isinstance(transform, Module) else set()
    stacked: dict[int, Tensor] = {}  # by identity, so that tied parameters stay tied
    # A kernel's batch shape derives from its children's, so read them all before changing any.
    declared = {x: _declared_batch(x) for x in model.modules() if x._parameters and x is not model}
    for module in model.modules():
        original = Original(
            type(module), layout.of_data if module in sees_data else layout, set(vars(module))
        )
        vars(module)[_RECORD] = original
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and (id(tensor) in members or _is_batchable(module, name)):
                batch, shape = _stacked_shape(module, tensor, declared.get(module), original.layout)
                if id(tensor) not in stacked:
                    value = members.get(id(tensor), tensor.expand(layout.size, *tensor.shape))
                    value = value.detach().to(tensor, copy=True).reshape(shape)
                    stacked[id(tensor)] = _frozen(tensor, value, StackedParameter)
                original.tensors[name] = tensor
                _table(module, name)[name] = stacked[id(tensor)]
                for attribute in {"batch_shape", "_batch_shape"} & vars(module).keys():
                    original.attributes.setdefault(attribute, vars(module)[attribute])
                    vars(module)[attribute] = shape[: 1 + batch]
    for path, value in replaced.items():
        owner, name = owner_of(model, path)
        record_of(owner).adjusted[name] = value


def adjustments_of(model: Module) -> dict[str, Any]:
    """Return what a fit has adjusted in a model, by path, with the values that it has now."""
    return {
        f"{path}.{name}".lstrip("."): original.tensors.get(name, getattr(module, name))
        for path, module in model.named_modules()
        if (original := original_of(module)) is not None
        for name in original.adjusted
    }


def keep_edits(model: Module, sampled: Collection[str]) -> None:
    """Hand what the user has done to the stacked parameters on to the unfitted ones.

    That is `requires_grad`, and the value of each that is held: the median, if the members differ.

    Args:
        model: A model that holds stacked modules.
        sampled: The paths of the parameters that its fit has sampled.
    """
    tensors = named_tensors(model)
    drawn = {id(tensors[path]) for path in sampled if path in tensors}
    for module in model.modules():
        for name, own in original.tensors.items() if (original := original_of(module)) else ():
            if isinstance(stacked := module._parameters.get(name), Tensor):
                if (is_sampled := getattr(stacked, "is_sampled", None)) is not None:
                    own.requires_grad_(is_sampled)
                was_held = bool(sampled) and id(stacked) not in drawn
                if own.numel() and (was_held or not own.requires_grad):
                    own.data = _unpadded(stacked.detach(), own).median(0).values


def unstack_members(model: Module, member: int | None = None) -> None:
    """Give every module its own class and shapes back, with one member's values or its own."""
    chosen: dict[int, Tensor] = {}
    for module in model.modules():
        original = vars(module).pop(_RECORD, None)
        if original is None:
            continue
        clear_cache(module)
        for name in vars(module).keys() - original.names:
            if isinstance(vars(module)[name], Tensor):
                del vars(module)[name]  # cached from the stacked values
        module.__class__ = original.cls
        vars(module).update(original.attributes)
        for name, tensor in original.tensors.items():
            table = _table(module, name)
            if member is not None and id(tensor) not in chosen:
                value = _unpadded(table[name].detach(), tensor)[member].clone()
                chosen[id(tensor)] = _frozen(tensor, value, Parameter)
            table[name] = chosen.get(id(tensor), tensor)
        for name, value in original.adjusted.items() if member is None else ():
            setattr(module, name, value)


def original_values(model: Module) -> dict[str, Tensor]:
    """Return `{path: the unfitted model's tensor}` for all that now has a member dimension."""
    return {
        f"{path}.{name}".lstrip("."): tensor.detach()
        for path, module in model.named_modules(remove_duplicate=False)
        if (original := original_of(module)) is not None
        for name, tensor in original.tensors.items()
    }


def member_values(stacked: Values, originals: Values) -> Values:
    """Return stacked tensors without their padding, each `[member, *unfitted shape]`."""
    return {path: _unpadded(stacked[path], original) for path, original in originals.items()}


def _unpadded(stacked: Tensor, original: Tensor) -> Tensor:
    return stacked.reshape(len(stacked), *original.shape)


def mix_in(module: Module, first: type, *last: type) -> None:
    """Change a module's class to one that puts `first` before its own class and `last` after."""
    module.__class__ = _mixed_class((first, type(module), *last))


@functools.cache
def _mixed_class(bases: tuple[type, ...]) -> type:
    own = bases[1]
    namespace = {
        "__module__": own.__module__,
        "__doc__": own.__doc__,
        # `type(model)(X, Y)` builds an unfitted model; pickle cannot find this class by name.
        "__new__": lambda cls, *args, **kwargs: own(*args, **kwargs),
        "__reduce_ex__": lambda self, protocol: (_blank, (bases,), self.__getstate__()),
    }
    return type(f"{own.__name__}Ensemble", bases, namespace)


def _blank(bases: tuple[type, ...]) -> Any:
    return object.__new__(_mixed_class(bases))


def _frozen(original: Tensor, value: Tensor, kind: type[Parameter]) -> Tensor:
    return kind(value, requires_grad=False) if isinstance(original, Parameter) else value


def _table(module: Module, name: str) -> dict[str, Any]:
    return module._parameters if name in module._parameters else module._buffers


def _declared_batch(module: Any) -> tuple[int, ...] | None:
    if isinstance(module, HomoskedasticNoise):
        return module.raw_noise.shape[:-1]
    return getattr(module, "batch_shape", None)


def _is_batchable(module: Module, name: str) -> bool:
    # These modules expect all their parameters to share a batch shape, held ones too.
    return isinstance(module, Kernel | Mean | Noise) and name in module._parameters


def _stacked_shape(
    module: Module, tensor: Tensor, declared: tuple[int, ...] | None, layout: Layout
) -> tuple[int, Size]:
    """Return the batch rank and the shape of a stacked tensor, padded to the model's batch rank.

    For a module that declares no batch shape this is a guess, which shows in the tensor's shape
    alone: predictions come from unstacked copies.
    """
    batch = layout.batch if declared is None else tuple(declared)
    while tensor.shape[: len(batch)] != batch:
        batch = batch[1:]
    padding = [1] * (len(layout.batch) - len(batch))
    rank = len(padding) + len(batch)
    if isinstance(module, Warp) and not batch:
        padding.append(1)  # a batched Warp has a dimension for the rows
    return rank, Size((layout.size, *padding, *tensor.shape))
