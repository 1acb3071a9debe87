"""Copies and snapshots of models that `copy.deepcopy` and `state_dict` cannot take."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import gpytorch
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.nn import Module, Parameter
from torch.nn.modules.module import _WrappedHook

from gpnuts.errors import GPNutsError

ModuleT = TypeVar("ModuleT", bound=Module)


# Steps by which a prior's constructor, or a later `.to()`, passes on a parameter unchanged.
_COPYING_STEPS = ("AccumulateGrad", "CloneBackward0", "ExpandBackward0", "ToCopyBackward0")
_TABLES = {dict, OrderedDict, set}
_IMMUTABLE = {type(None), bool, int, float, str, torch.Size}


class Record:
    """Base of the plain objects in a module whose attributes count as the module's own."""


class Copier:
    """Copies modules, priors and tensors. Whatever the original shares, the copy shares too.

    `copy.deepcopy` will not do: it is slow, it fails on tensors in an autograd graph, and
    `InducingPointKernel` makes it share the original's likelihood.

    Args:
        model: The model to be copied.
        convert: Makes the copy of a tensor.
        memo: That of the `copy.deepcopy` which this is part of. Without one, objects of other kinds
            are shared with the original.
    """

    def __init__(
        self, model: Module, convert: Callable[[Tensor], Tensor], memo: dict[int, Any] | None = None
    ) -> None:
        self.model, self.convert, self.is_deep = model, convert, memo is not None
        self.copies = {} if memo is None else memo
        self.inside_prior = False

    def copy(self, item: Any) -> Any:
        """Return the copy of anything that the model holds."""
        kind = type(item)
        if kind in (dict, OrderedDict):
            return kind(self.copy_values(item))
        if kind in (list, tuple, set):
            return kind(map(self.copy, item))
        if kind is partial:
            return partial(self.copy(item.func), *self.copy(item.args), **self.copy(item.keywords))
        if kind is MethodType and not isinstance(item.__self__, type):
            return MethodType(item.__func__, self.copy_object(item.__self__))
        if kind is weakref.ref and isinstance(item(), Module):  # from a hook to its module
            return weakref.ref(self.copy_object(item()))
        if isinstance(item, Tensor):
            if id(item) not in self.copies:
                self.copies[id(item)] = self.copy_tensor(item)
            return self.copies[id(item)]
        if isinstance(item, Module | Distribution | Transform | Record | _WrappedHook):
            return self.copy_object(item)
        return copy.deepcopy(item, self.copies) if self.is_deep else item

    def copy_values(self, table: dict) -> dict:
        """Return the copy of a dictionary. Most of a module's values are flags or empty tables."""
        copies = dict(table)
        for key, value in table.items():
            if (kind := type(value)) in _TABLES and not value:
                copies[key] = kind()
            elif kind not in _IMMUTABLE:
                copies[key] = self.copy(value)
        return copies

    def copy_object(self, item: Any) -> Any:
        """Return the copy of an object, attribute by attribute, without a module's caches."""
        if id(item) not in self.copies:
            new = self.copies[id(item)] = object.__new__(type(item))
            vars(new).update(vars(item))
            if isinstance(new, Module):
                clear_cache(new)
            outside, self.inside_prior = self.inside_prior, isinstance(item, Distribution)
            vars(new).update(self.copy_values(vars(new)))
            self.inside_prior = outside
        return self.copies[id(item)]

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        """Return the copy of a tensor. A prior that follows a parameter follows its copy."""
        if self.inside_prior and tensor.grad_fn is not None:
            source, is_unchanged = self.parameter_behind(tensor)
            if source is not None and is_unchanged:
                return self.copy(source)
        new = self.convert(tensor)
        if isinstance(tensor, Parameter):
            new = type(tensor)(new, tensor.requires_grad)
            vars(new).update(vars(tensor))
        return new

    def parameter_behind(self, tensor: Tensor) -> tuple[Tensor | None, bool]:
        """Return the model's parameter that `tensor` comes from, and whether it is a mere copy."""
        steps: list[Any] = [tensor.grad_fn] if tensor.grad_fn else []
        for step in steps:
            steps += {earlier for earlier, _ in step.next_functions if earlier} - set(steps)
        owned = {id(t) for module in self.model.modules() for t in _tensors(module)}
        leaves = (step.variable for step in steps if hasattr(step, "variable"))
        source = next((t for t in leaves if isinstance(t, Parameter) and id(t) in owned), None)
        return source, all(type(step).__name__ in _COPYING_STEPS for step in steps)


def private_copy(
    model: ModuleT,
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor.detach().clone(),
    memo: dict[int, Any] | None = None,
) -> ModuleT:
    """Return a copy of a model that shares no module or tensor with it. See `Copier`."""
    return Copier(model, convert, memo).copy(model)


def host_copy(model: ModuleT) -> tuple[ModuleT, list[Any]]:
    """Copy a model to float64 on the CPU for a fit, with the tensors that `Module.to` misses.

    Returns:
        The copy, and every tensor, module and prior in it.
    """
    copier = _StrictCopier(model, lambda tensor: in_double(tensor.cpu()))
    copy = copier.copy(model)
    pieces = list({id(piece): piece for piece in copier.copies.values()}.values())
    for piece in pieces:
        if isinstance(piece, Distribution):
            piece._validate_args = False
    return copy, pieces


class _StrictCopier(Copier):
    def copy_tensor(self, tensor: Tensor) -> Tensor:
        if self.inside_prior and tensor.grad_fn is not None:
            source, is_unchanged = self.parameter_behind(tensor)
            if source is not None and not is_unchanged:
                paths = (path for path, own in self.model.named_parameters() if own is source)
                raise GPNutsError(
                    "A prior was built from a value computed once from "
                    f"{next(paths, 'a parameter')}, so it cannot follow that parameter. "
                    "For a fixed prior, detach the value. For a hierarchical one, put the "
                    "parameter in the closure: lambda m: m.lengthscale / m.scale."
                )
        return super().copy_tensor(tensor)


def in_double(tensor: Tensor) -> Tensor:
    """Return a detached copy of a tensor, in float64 if it holds floats."""
    return as_double(tensor.detach()).clone()


def as_double(tensor: Tensor) -> Tensor:
    """Cast floats to float64, and leave indices as they are."""
    return tensor.double() if tensor.is_floating_point() else tensor


def clear_cache(module: Module) -> None:
    """Drop what one module has computed from its parameters or data."""
    vars(module).pop("_memoize_cache", None)
    if "prediction_strategy" in vars(module):
        vars(module)["prediction_strategy"] = None
    if isinstance(module, gpytorch.Module):
        module._clear_cache()
        module._added_loss_terms = dict.fromkeys(module._added_loss_terms)


@contextmanager
def restored_on_failure(models: Iterable[Module]) -> Iterator[None]:
    """Put models back exactly, fitted or not, if the block raises or is interrupted."""
    modules = [module for model in models for module in model.modules()]
    states = [(module, type(module), _attributes(module)) for module in modules]
    values = [(t, t.detach().clone()) for module in modules for t in _tensors(module) if t.is_leaf]
    try:
        yield
    except BaseException:
        for module, cls, attributes in states:
            module.__class__ = cls
            vars(module).clear()
            vars(module).update(attributes)
        for tensor, value in values:
            if not torch.equal(tensor, value):
                tensor.data = value
        raise


def _attributes(module: Module) -> dict[str, Any]:
    return {
        name: value.copy() if isinstance(value, dict | set) else value
        for name, value in vars(module).items()
    }


def _tensors(holder: Module | Record) -> Iterator[Tensor]:
    for value in vars(holder).values():
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Record):
            yield from _tensors(value)
        elif isinstance(value, dict | list | tuple) and value:
            items = value.values() if isinstance(value, dict) else value
            yield from (item for item in items if isinstance(item, Tensor))
