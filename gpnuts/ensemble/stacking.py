"""Stack the members' values in a model's own modules, and take them out again.

Each module keeps the record of what was changed in it. So a kernel that is reused in a new model,
or shared by two, can always be put back.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from botorch.models.transforms import Warp
from gpytorch.kernels import Kernel
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, Noise
from gpytorch.means import Mean
from torch import Size, Tensor
from torch.nn import Module, Parameter

from gpnuts.ensemble.layout import Layout
from gpnuts.modules.copying import Record, clear_cache

Values = Mapping[str, Tensor]

_RECORD = "_gpnuts_original"


@dataclass
class Original(Record):
    """What a module was before it joined an ensemble.

    Attributes:
        cls: Its class.
        layout: The layout that it was stacked in.
        names: The names of its attributes.
        tensors: The parameters and buffers that now have a member dimension.
        attributes: The plain attributes that were replaced.
    """

    cls: type
    layout: Layout
    names: set[str]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)


def original_of(module: Module) -> Original | None:
    """Return a module's record, or `None` if it is no part of an ensemble."""
    return vars(module).get(_RECORD)


def layout_of(module: Module) -> Layout:
    """Return the layout of a module that is part of an ensemble."""
    return vars(module)[_RECORD].layout


def stack_members(model: Module, values: Values, layout: Layout) -> None:
    """Give a model's modules a frozen set of parameters for each member.

    Args:
        model: A model with no member dimension.
        values: `{path of a parameter or buffer: [member, *shape]}`.
        layout: The model's layout.
    """
    tensors = named_tensors(model)
    members = {id(tensors[name]): value for name, value in values.items()}
    transform = getattr(model, "input_transform", None)
    sees_data = set(transform.modules()) if isinstance(transform, Module) else set()
    stacked: dict[int, Tensor] = {}  # by identity, so that tied parameters stay tied
    # A kernel's batch shape derives from its children's, so read them all before changing any.
    declared = {module: getattr(module, "batch_shape", None) for module in _holders(model)}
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
                    stacked[id(tensor)] = _frozen(tensor, value)
                original.tensors[name] = tensor
                _table(module, name)[name] = stacked[id(tensor)]
                for attribute in {"batch_shape", "_batch_shape"} & vars(module).keys():
                    original.attributes.setdefault(attribute, vars(module)[attribute])
                    vars(module)[attribute] = shape[: 1 + batch]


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
                value = table[name][member].reshape(tensor.shape).clone()
                chosen[id(tensor)] = _frozen(tensor, value)
            table[name] = chosen.get(id(tensor), tensor)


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
    return {
        path: stacked[path].detach().reshape(len(stacked[path]), *original.shape)
        for path, original in originals.items()
    }


def mix_in(module: Module, first: type, *last: type) -> None:
    """Change a module's class to one that puts `first` before its own class and `last` after."""
    module.__class__ = _mixed_class((first, type(module), *last))


def named_tensors(model: Module) -> dict[str, Tensor]:
    """Return a model's parameters and buffers, under every path that leads to them."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return buffers | dict(model.named_parameters(remove_duplicate=False))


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


def _frozen(original: Tensor, value: Tensor) -> Tensor:
    return Parameter(value, requires_grad=False) if isinstance(original, Parameter) else value


def _table(module: Module, name: str) -> dict[str, Any]:
    return module._parameters if name in module._parameters else module._buffers


def _holders(model: Module) -> list[Module]:
    return [module for module in model.modules() if module._parameters and module is not model]


def _is_batchable(module: Module, name: str) -> bool:
    # These modules expect all their parameters to share a batch shape, held ones too.
    return isinstance(module, Kernel | Mean | Noise) and name in module._parameters


def _stacked_shape(
    module: Module, tensor: Tensor, declared: tuple[int, ...] | None, layout: Layout
) -> tuple[int, Size]:
    """Return the batch rank and the shape of a stacked tensor, padded to the model's batch rank.

    Which dimensions are batch dimensions is a guess, and the check at conversion tests it.
    """
    batch = layout.batch if declared is None else tuple(declared)
    while tensor.shape[: len(batch)] != batch:
        batch = batch[1:]
    padding = [1] * (len(layout.batch) - len(batch))
    rank = len(padding) + len(batch)
    if isinstance(module, Warp) and not batch:
        padding.append(1)  # a batched Warp has a dimension for the rows
    return rank, Size((layout.size, *padding, *tensor.shape))


def fixed_noise_of(likelihood: Module) -> FixedGaussianNoise | None:
    """Return the module that holds a likelihood's known noise variances, if it has one."""
    module = getattr(likelihood, "noise_covar", None)
    return module if isinstance(module, FixedGaussianNoise) else None
