"""Plates: batch dimensions along which a random variable is independent."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from gpnuts.errors import GPNutsError


class Axis(NamedTuple):
    """A plate that has been given its batch dimension."""

    name: str
    size: int
    dim: int
    subsample_size: int | None = None


class Scope(NamedTuple):
    """The open plates and, while a variable's function runs, every plate that it has entered."""

    axes: tuple[Axis, ...] = ()
    entered: list[Axis] | None = None


_OUTERMOST = Scope()
scope: ContextVar[Scope] = ContextVar("scope", default=_OUTERMOST)
minibatch: ContextVar[Callable[[Axis], Tensor] | None] = ContextVar("minibatch", default=None)
"""Gives the rows of a plate that has a `subsample_size`. Without it, plates are whole."""


class plate:
    """A context that broadcasts the random variables made inside it along one batch dimension.

    A variable is made inside a plate if its function enters the plate, is defined in it, or is
    called in it from outside the model. A variable that another one merely reads is not broadcast.
    Entering gives the indices, `[size]`. Iterating gives them one by one and broadcasts nothing.

    Args:
        name: Shown in errors.
        size: The length of the dimension.
        dim: A negative batch dimension. `None` takes the rightmost that no enclosing plate uses.
        subsample_size: Each step of variational inference takes this many indices at random, and
            scales their log density. All else uses the whole plate.
    """

    def __init__(
        self, name: str, size: int, dim: int | None = None, subsample_size: int | None = None
    ) -> None:
        if not hasattr(size, "__index__") or size < 1:
            raise GPNutsError(f"The size of plate {name!r} must be a positive integer, not {size}.")
        if dim is not None and (not isinstance(dim, int) or dim >= 0):
            raise GPNutsError(
                f"The dim of plate {name!r} must be negative, not {dim}: batch dimensions are "
                "counted from the right."
            )
        count = size if subsample_size is None else subsample_size
        if not hasattr(count, "__index__") or not 1 <= count <= size:
            raise GPNutsError(
                f"The subsample_size of plate {name!r} must be an integer from 1 to its size, "
                f"{size}, not {count}."
            )
        self.name, self.size, self.dim = name, operator.index(size), dim
        self.subsample_size = operator.index(count) if count < size else None

    def __enter__(self) -> Tensor:
        axes, entered = scope.get()
        if any(axis.name == self.name for axis in axes):
            raise GPNutsError(f"Plate {self.name!r} is inside itself. Give each its own name.")
        free = set(range(-len(axes) - 1, 0)) - {axis.dim for axis in axes}
        axis = Axis(self.name, self.size, self.dim or max(free), self.subsample_size)
        scope.set(Scope(merge([*axes, axis]), entered))
        if entered is not None:
            entered.append(axis)
        rows = minibatch.get()
        return rows(axis) if rows and self.subsample_size else torch.arange(self.size)

    def __exit__(self, *exception: object) -> None:
        axes, entered = scope.get()
        scope.set(Scope(axes[:-1], entered))

    def __iter__(self) -> Iterator[int]:
        if self.subsample_size:
            raise GPNutsError(
                f"Plate {self.name!r} has a subsample_size, so a loop cannot run over it. Write "
                "`with plate(...) as rows:` and index the data by `rows`."
            )
        return iter(range(self.size))

    def __len__(self) -> int:
        return self.size


def enclosing_axes() -> tuple[Axis, ...]:
    """The open plates, unless they belong to a variable whose function is running."""
    axes, entered = scope.get()
    return axes if entered is None else ()


def merge(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Drop repeats, and raise if two plates claim one dimension."""
    by_dim: dict[int, Axis] = {}
    for axis in axes:
        if (other := by_dim.setdefault(axis.dim, axis)) != axis:
            raise GPNutsError(
                f"Plates {other.name!r} and {axis.name!r} clash: both use dim={axis.dim}. Give one "
                "of them another dim, or nest them with dim=None."
            )
    return tuple(by_dim.values())


def broadcast(distribution: Distribution, axes: Iterable[Axis], name: object) -> Distribution:
    """Expand the distribution of the variable `name` along its plates."""
    shape = list(distribution.batch_shape)
    for axis in merge(axes):
        shape = [1] * (-axis.dim - len(shape)) + shape
        size = (minibatch.get() and axis.subsample_size) or axis.size
        if shape[axis.dim] == axis.size != size:
            raise GPNutsError(
                f"{name} has all {axis.size} rows of plate {axis.name!r}, which is subsampled. In "
                "its function, write `with plate(...) as rows:` and index the data by `rows`."
            )
        if shape[axis.dim] not in (1, size):
            raise GPNutsError(
                f"{name} has batch shape {tuple(distribution.batch_shape)}, which clashes with "
                f"plate {axis.name!r} of size {axis.size} at dim={axis.dim}. Give the plate "
                "another dim, or wrap the distribution in Independent."
            )
        shape[axis.dim] = size
    if shape == list(distribution.batch_shape):
        return distribution
    return distribution.expand(torch.Size(shape))


def subsampled(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Those plates of which only some rows are in use now."""
    return tuple(axis for axis in merge(axes) if axis.subsample_size and minibatch.get())


def weight_of(axes: Iterable[Axis]) -> float:
    """How many entries of the whole each entry of the minibatch stands for."""
    return math.prod(axis.size / (axis.subsample_size or axis.size) for axis in axes)


def select_rows(whole: Tensor, axes: Iterable[Axis], event_dims: int) -> Tensor:
    """Take the minibatch from a tensor, along each of these subsampled plates that it spans."""
    for axis in axes:
        dim, rows = axis.dim - event_dims, minibatch.get()
        if rows and whole.dim() >= -dim and whole.shape[dim] == axis.size:
            whole = whole.index_select(whole.dim() + dim, rows(axis))
    return whole
