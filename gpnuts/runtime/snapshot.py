"""Tells whether anything that a Python object can reach has changed."""

import operator
from collections import deque
from functools import partial
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from gpnuts.runtime.torch_internals import write_count

_PLAIN = {type(None), bool, int, float, complex, str, bytes}
# A tensor's count of writes misses those through `.data` or NumPy, so smaller ones are compared.
_MAX_COMPARED = 2**16


class Snapshot:
    """Holds the state of an object: its attributes, their contents, and so on.

    It also follows a function to its closure, its defaults and the globals that it names, and a
    class of the user's to its methods.

    Args:
        root: The object.
        opaque: Classes whose instances never change, so that they need not be looked into.
        libraries: The packages whose functions and classes hold no state.
    """

    def __init__(self, root: Any, opaque: tuple[type, ...], libraries: tuple[str, ...]) -> None:
        self._opaque, self._libraries = (ModuleType, *opaque), libraries
        self._views: list[Any] = []  # Each iterates over the present contents of a container.
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        seen, pending = dict[int, Any](), [root]
        while pending:
            if type(item := pending.pop()) not in _PLAIN and id(item) not in seen:
                seen[id(item)] = item
                pending += self._enter(item)
        self._items, self._numbers = list(chain(*self._views)), self._read_numbers()

    def holds(self) -> bool:
        """Return whether the object is still as it was."""
        items = list(chain(*self._views))
        if len(items) != len(self._items) or not all(map(operator.is_, items, self._items)):
            return False
        return self._read_numbers() == self._numbers

    def _read_numbers(self) -> list[list]:
        return [
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(write_count, self._tensors)),
            list(map(np.ndarray.tobytes, self._arrays)),
        ]

    def _enter(self, item: Any) -> list[Any]:
        """Watch an item, and return those that it holds."""
        if isinstance(item, dict | list | set | deque):
            self._views.append(contents := item.values() if isinstance(item, dict) else item)
            return list(contents)
        if isinstance(item, tuple):
            return list(item)
        if isinstance(item, Tensor):
            if not item.is_sparse:
                self._tensors.append(item)
                if item.is_cpu and item.numel() <= _MAX_COMPARED:
                    self._arrays.append(item.numpy(force=True))
            return []
        if isinstance(item, np.ndarray):
            self._arrays.append(item)
            return []
        if isinstance(item, MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, FunctionType):
            self._views.append(variables := _Variables(item, self._is_users(item)))
            wrapped = getattr(item, "__wrapped__", None)
            return [*variables, item.__defaults__, item.__kwdefaults__, wrapped]
        if isinstance(item, type):
            if not self._is_users(item):
                return []
            self._views.append(attributes := vars(item).values())
            return [*attributes, *item.__bases__]
        if isinstance(item, property):
            return [item.fget]
        if isinstance(item, self._opaque):
            return []
        return [getattr(item, "__dict__", None), type(item)]

    def _is_users(self, item: type | FunctionType) -> bool:
        return (item.__module__ or "").partition(".")[0] not in self._libraries


class _Variables:
    """Iterates over the values that a function reads from outside itself."""

    def __init__(self, function: FunctionType, with_globals: bool) -> None:
        self._cells, self._globals = function.__closure__ or (), function.__globals__
        codes = [function.__code__] if with_globals else []
        for code in codes:
            codes += (x for x in code.co_consts if isinstance(x, type(code)))
        self._names = [name for code in codes for name in code.co_names if name in self._globals]

    def __iter__(self) -> Any:
        for cell in self._cells:
            try:
                yield cell.cell_contents
            except ValueError:  # The variable has no value yet.
                yield None
        yield from map(self._globals.get, self._names)
