"""Which node each tensor holds, through views and in-place writes."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Graph, Node
from gpnuts.compiler.primitives.distance import fill_diagonal
from gpnuts.runtime.torch_internals import viewed_tensor

Layout = tuple[tuple[int, ...], tuple[int, ...], int]
"""A tensor's shape, strides and offset in its storage."""


def _layout(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


@dataclass
class _Contents:
    """A storage: the first of `views` covers all of it."""

    views: dict[Layout, Node]
    diagonal_of: dict[Layout, Layout] = field(default_factory=dict)

    def places(self, capacity: int) -> tuple[Layout, Node, Tensor]:
        """Return the whole, and for each element of the storage its flat index in the whole."""
        layout, whole = next(iter(self.views.items()))
        places = torch.zeros(capacity, dtype=torch.long, device="cpu")
        places.as_strided(*layout).copy_(torch.arange(whole.size, device="cpu").view(whole.shape))
        return layout, whole, places


class Storages:
    """Tracks the storages whose values depend on an input. All others are data."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._live: WeakKeyDictionary[torch.UntypedStorage, _Contents] = WeakKeyDictionary()

    def is_live(self, tensor: Tensor) -> bool:
        is_dense = tensor.layout == torch.strided
        return is_dense and tensor.untyped_storage() in self._live and tensor.numel() > 0

    def read(self, tensor: Tensor) -> Node:
        """Return the node for the present values of `tensor`."""
        if not self.is_live(tensor):
            return self.snapshot(tensor)
        contents, layout = self._live[tensor.untyped_storage()], _layout(tensor)
        if layout not in contents.views:
            _, whole, places = contents.places(_capacity(tensor))
            contents.views[layout] = g.take(whole, places.as_strided(*layout).numpy())
        return contents.views[layout]

    def snapshot(self, tensor: Tensor) -> Node:
        """Return the present values of `tensor` as data, storing what is broadcast only once."""
        dense = tensor.detach().to_dense()
        compact = dense[tuple(slice(None if stride else 1) for stride in dense.stride())]
        return g.expand(self._graph.constant(compact.cpu().double().numpy()), tuple(dense.shape))

    def define(self, tensor: Tensor, node: Node) -> None:
        """Note that `tensor`, a new tensor or a view of a live one, holds `node`."""
        contents = self._live.setdefault(tensor.untyped_storage(), _Contents({}))
        contents.views.setdefault(_layout(tensor), node)

    def define_diagonal(self, diagonal: Tensor, matrix: Tensor) -> None:
        """Note that `diagonal` may be the main diagonal of the square matrices `matrix`."""
        is_whole_square = matrix.numel() == _capacity(matrix) and matrix.size(-1) == matrix.size(-2)
        if is_whole_square and _layout(diagonal) == _layout(matrix.diagonal(0, -2, -1)):
            self._live[matrix.untyped_storage()].diagonal_of[_layout(diagonal)] = _layout(matrix)

    def write(self, tensor: Tensor, node: Node) -> None:
        """Note that `tensor` was overwritten with `node`, which outdates its other views."""
        storage, layout, capacity = tensor.untyped_storage(), _layout(tensor), _capacity(tensor)
        if tensor.numel() == capacity:
            self._live[storage] = _Contents({layout: node})
            return
        if storage not in self._live:
            data, base = tensor.as_strided((capacity,), (1,), 0), viewed_tensor(tensor)
            data = base if base.numel() == capacity and base.is_contiguous() else data
            self.define(data, self.snapshot(data))
        contents = self._live[storage]
        if whole_layout := contents.diagonal_of.get(layout):
            whole = fill_diagonal(contents.views[whole_layout], node)
        elif replaced := _with_slice(*next(iter(contents.views.items())), layout, node):
            whole_layout, whole = next(iter(contents.views)), replaced
        else:
            whole_layout, whole, places = contents.places(capacity)
            written = torch.arange(whole.size, whole.size + node.size, device="cpu")
            places.as_strided(*layout).copy_(written.view(node.shape))
            both = g.cat([g.flatten(whole), g.flatten(node)])
            whole = g.take(both, places.as_strided(*whole_layout).numpy())
        self._live[storage] = _Contents({whole_layout: whole, layout: node})


def _with_slice(whole_layout: Layout, whole: Node, layout: Layout, node: Node) -> Node | None:
    """Return `whole` with `node` written to `layout`, if that is a slice along one dimension."""
    shape, strides, origin = whole_layout
    steps = [(size, stride) for size, stride in zip(*layout[:2], strict=True) if size > 1]
    for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        length, (start, rest) = node.size * size // whole.size, divmod(layout[2] - origin, stride)
        block = (*shape[:dim], length, *shape[dim + 1 :])
        is_same = steps == [(n, step) for n, step in zip(block, strides, strict=True) if n > 1]
        if is_same and length and not rest and 0 <= start <= size - length:
            before = g.narrow(whole, dim, 0, start)
            after = g.narrow(whole, dim, start + length, size - start - length)
            return g.cat([before, g.reshape(node, block), after], dim)
    return None
