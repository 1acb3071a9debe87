"""Records the operations that move elements, by running them on the elements' numbers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node
from gpnuts.compiler.operations import LOOKUPS, MOVES
from gpnuts.compiler.trace.aliasing import Storages
from gpnuts.runtime.torch_internals import Overload

PUTS = ("index_put", "_index_put_impl", "scatter_add")


def tensors_in(items: Any) -> Iterator[Tensor]:
    """Yield the tensors of a nested sequence."""
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from tensors_in(item)


class Indexing:
    """Makes the nodes of indexed reads and writes.

    Args:
        storages: Those of the recording.
        guard: Takes a node and the values that it must keep.
    """

    def __init__(self, storages: Storages, guard: Callable[[Node, Any], None]) -> None:
        self._storages, self._guard = storages, guard

    def move(self, name: str, func: Overload, args: Any, options: Any) -> Node:
        """Record one of `MOVES`."""
        if name == "repeat":
            pairs = list(itertools.zip_longest(args[0].shape[::-1], args[1][::-1], fillvalue=1))
            if all(1 in pair for pair in pairs):
                return g.expand(self._storages.read(args[0]), tuple(a * b for a, b in pairs[::-1]))
        moved = MOVES[name]
        indices = list(tensors_in(x for place, x in enumerate(args) if place not in moved))
        is_lookup = name in LOOKUPS and all(x.dtype != torch.bool and x.numel() for x in indices)
        if is_lookup and args[0].dim() and any(map(self._storages.is_live, indices)):
            return self._look_up(name, *args)
        self._freeze(indices)
        if name in ("index_select", "index") and is_lookup and len(indices) == 1 and args[0].dim():
            is_selection = name == "index_select"
            dim = args[1] if is_selection else [x is None for x in args[1]].index(False)
            index = indices[0].reshape(-1) if is_selection else indices[0]
            return g.gather(self._storages.read(args[0]), dim, index.numpy(force=True))
        numbered, sources, count = list(args), list[Node](), 0
        numbered += [0] * (moved[-1] + 1 - len(args))  # The default padding.
        graph = self._storages.read(args[0]).graph
        for place in moved:
            item = numbered[place]
            if isinstance(item, Tensor):
                sources.append(self._storages.read(item))
                numbered[place] = _numbers(item) + count
            else:
                sources.append(graph.constant(item))
                numbered[place] = count
            count += sources[-1].size
        index = func(*numbered, **options).cpu().numpy()
        return g.take(g.cat([g.flatten(source) for source in sources]), index)

    def put(self, name: str, base: Tensor, *args: Any) -> Node:
        """Record the indexed writes that are more than a move: sums, and fills under a mask."""
        if name == "scatter_add":
            dim, index, values = args
            values, indices = values[tuple(map(slice, index.shape))], [index]
            select = functools.partial(torch.gather, dim=dim, index=index)
        else:
            indices, values, *flags = args
            if not any(flags[:1]):  # The first is `accumulate`.
                mask = indices[0]
                if len(indices) > 1 or mask.dtype != torch.bool or values.dim():
                    return NotImplemented
                condition = g.reshape(
                    self._storages.read(mask), (*mask.shape, *[1] * (base.dim() - mask.dim()))
                )
                return g.where(condition, self._storages.read(values), self._storages.read(base))
            select = functools.partial(torch.ops.aten.index.Tensor, indices=indices)
        self._freeze(indices)
        places = select(_numbers(base))
        if not places.numel():
            return self._storages.read(base)
        added = g.scatter(self._storages.read(values), places.cpu().numpy(), tuple(base.shape))
        return self._storages.read(base) + added

    def _look_up(self, name: str, table: Tensor, *args: Any) -> Node:
        """Record a read whose indices are computed at run time."""
        source = self._storages.read(table)
        if name == "gather":
            return g.take_along(source, args[0], self._checked(args[1], table.shape[args[0]]))
        if name == "take":
            return g.take(source, self._checked(args[0], table.numel(), may_be_negative=True))
        if name == "index_select":
            indices = [*[None] * (args[0] % table.dim()), args[1].reshape(-1)]
            nodes = [g.flatten(self._checked(args[1], table.shape[args[0]]))]
        else:
            indices = [args[0]] if name == "embedding" else args[0]
            nodes = [
                self._checked(index, size, may_be_negative=name != "embedding")
                for index, size in zip(indices, table.shape, strict=False)
                if index is not None
            ]
        # With all indices 0, torch shows where each element of the result starts from.
        numbers = _numbers(table)
        zeros = [index if index is None else torch.zeros_like(index) for index in indices]
        starts = torch.ops.aten.index.Tensor(numbers, zeros)
        dims = [dim for dim, index in enumerate(indices) if index is not None]
        offsets = sum(x * numbers.stride(dim) for x, dim in zip(nodes, dims, strict=True))
        assert isinstance(offsets, Node)
        # The indices' dimensions take the place of the indexed ones if those are adjacent.
        before = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
        after = starts.dim() - before - len(offsets.shape)
        offsets = g.reshape(offsets, (*offsets.shape, *[1] * after))
        return g.take(source, offsets + source.graph.constant(starts.cpu().numpy()))

    def _checked(self, index: Tensor, size: int, may_be_negative: bool = False) -> Node:
        """Return indices that are safe to read at, and guard that they are the real ones."""
        node = self._storages.read(index)
        node = g.where(node < 0, node + size, node) if may_be_negative else node
        is_inside = (node >= 0) * (node < size)
        self._guard(is_inside, 1)
        return g.where(is_inside, node, 0)

    def _freeze(self, indices: Any) -> None:
        for index in filter(self._storages.is_live, tensors_in(indices)):
            self._guard(self._storages.read(index), self._storages.snapshot(index))


def _numbers(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape)
