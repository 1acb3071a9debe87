"""Records one forward pass of a density as a graph.

Torch runs every operation as usual. Those that depend on data alone leave no trace but their
result, which folds them. Python that reads a sampled value leaves a guard.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Graph, Node
from gpnuts.compiler.operations import BOOLEAN_RULES, MOVES, RESHAPES, RULES, SHAPE_ONLY
from gpnuts.compiler.trace.aliasing import Storages
from gpnuts.compiler.trace.structure import Recording, TraceInvalid
from gpnuts.compiler.trace.torch_internals import (
    DispatchMode,
    Overload,
    decomposition,
    is_composite,
    written_arguments,
)

Density = Callable[[Tensor], tuple[Tensor, Sequence[Tensor]]]
"""Maps a flat float64 position to its negative log density and the tensors to report."""

_PLUMBING = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


@torch.inference_mode(False)
@torch.no_grad()
def record(density: Density, start: np.ndarray) -> Recording:
    """Run `density` once, or raise `TraceInvalid` if it cannot be compiled."""
    recorder, position = _Recorder(), torch.tensor(start, dtype=torch.float64, device="cpu")
    leaf = recorder.graph.node("position", position.shape)
    recorder.storages.define(position, leaf)
    with recorder, _Escapes(recorder):
        value, reports = density(position)
    if recorder.failure:
        raise TraceInvalid(recorder.failure)
    status = recorder.graph.constant(0)
    for number, flipped in reversed(list(enumerate(recorder.guards, 1))):
        status = g.where(flipped, number, status)
    outputs = [g.reshape(recorder.storages.read(value), ()), status]
    return Recording.of(
        leaf, outputs + [recorder.storages.read(x) for x in reports], [*recorder.guards.values()]
    )


@functools.cache
def describe(func: Overload) -> tuple[str, list[tuple[int, str]]]:
    """Return the name of the out-of-place form of `func`, and the arguments that it overwrites."""
    name = func.overloadpacket.__name__.removesuffix("_")
    may_have_rule = func.namespace in ("aten", "gpnuts") and not is_composite(func)
    return name if may_have_rule else str(func), written_arguments(func)


def _tensors(items: Any) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors(item)


def _calling_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and (
        frame.f_code.co_filename.startswith(_PLUMBING)
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    assert frame is not None
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


class _Escapes(TorchFunctionMode):
    """Guards the reads that go to a tensor's memory without any ATen operation."""

    READS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__)
    FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.READS:
            self._recorder.freeze(args[0])
        elif func in self.FROM_LISTS:
            for tensor in _tensors(x for x in args if not isinstance(x, Tensor)):
                self._recorder.freeze(tensor)
        return func(*args, **kwargs or {})


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.storages = Storages(self.graph)
        self.guards: dict[Node, str] = {}
        self.failure = ""
        self._decomposing: list[Overload] = []

    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, written = describe(func)
        tensors = list(_tensors((*args, *kwargs.values())))
        live = [x for x in tensors if self.storages.is_live(x)]
        if not live or name in SHAPE_ONLY or self.failure:
            return func(*args, **kwargs)
        if any(x.is_complex() for x in tensors):
            self.failure = f"The compiler lacks complex numbers ({_calling_line()})."
            return func(*args, **kwargs)
        if name in ("equal", "_local_scalar_dense"):
            return self._read_into_python(func, args)
        if name == "allclose":
            with self:
                return bool(torch.isclose(*args, **kwargs).all())
        targets = [args[k] if k < len(args) else kwargs[key] for k, key in written]
        options = {key: x for key, x in kwargs.items() if key not in dict(written).values()}
        if name in RESHAPES or name == "expand":
            source, result = self.storages.read(args[0]), func(*args, **kwargs)
            node = (g.expand if name == "expand" else g.reshape)(source, tuple(result.shape))
            return self._keep(result, node, targets)
        if (node := self._apply_rule(func, args, options)) is not NotImplemented:
            result = func(*args, **kwargs)
            if name == "diagonal":
                self.storages.define_diagonal(result, args[0])
            if name in ("_to_copy", "copy") and not result.is_floating_point():
                node = g.pointwise("trunc", node) if result.dtype != torch.bool else node
            return self._keep(result, node, targets)
        if func.is_view and not is_composite(
            func
        ):  # Its strides will tell which elements it holds.
            return func(*args, **kwargs)
        if (result := self._decompose(func, args, kwargs)) is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        outputs = list(_tensors([result]))
        if not targets and not any(x.is_floating_point() for x in live):
            for tensor in live:  # Such as `nonzero` of a mask, which seldom changes.
                self.freeze(tensor)
            return result
        label = f"{func} ({_calling_line()})"
        if not outputs or any(x.layout != torch.strided for x in outputs):
            self.failure = f"The compiler lacks the operation {label}."
            return result
        unknown = [self.graph.node("unsupported", x.shape, static=label) for x in outputs]
        self._keep(outputs, unknown, targets)
        return result

    def _apply_rule(self, func: Overload, args: Any, options: dict[str, Any]) -> Any:
        name = describe(func)[0]
        is_put = name in ("index_put", "_index_put_impl", "scatter_add")
        if is_put and (node := self._put(name, *args)) is not NotImplemented:
            return node
        if name in MOVES and "reduce" not in options:
            return self._move(func, MOVES[name], args, options)
        rule = RULES.get(name)
        if name in BOOLEAN_RULES and all(x.dtype == torch.bool for x in _tensors(args)):
            rule = BOOLEAN_RULES[name]
        if rule is None or any(isinstance(x, complex) for x in args):
            return NotImplemented
        return rule(*self._nodes(args), **{key: self._nodes(x) for key, x in options.items()})

    def _nodes(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._nodes(x) for x in item]
        return self.storages.read(item) if isinstance(item, Tensor) else item

    def _keep(self, result: Any, node: Any, targets: list[Tensor]) -> Any:
        """Attach nodes to the tensors that an operation returned, and return those."""
        if isinstance(result, list | tuple):
            for one, its_node in zip(result, node, strict=True):
                self._keep(one, its_node, targets)
        elif node is not None and result.numel():
            if result.dtype == torch.bool and node.static not in ("lt", "le", "eq", "ne"):
                node = g.pointwise("ne", node, 0)
            store = self.storages.write if targets else self.storages.define
            store(result, g.expand(node, tuple(result.shape)))
        return result

    def _decompose(self, func: Overload, args: Any, kwargs: Any) -> Any:
        if (simpler := decomposition(func)) is None or func in self._decomposing:
            return NotImplemented
        self._decomposing.append(func)
        try:
            with self:
                return simpler(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def _guard(self, node: Node, expected: Any) -> None:
        flipped = g.total(g.pointwise("ne", node, expected))
        self.guards.setdefault(flipped, _calling_line())

    def freeze(self, tensor: Tensor) -> None:
        """Guard that `tensor` keeps its present values."""
        if self.storages.is_live(tensor):
            self._guard(self.storages.read(tensor), self.storages.snapshot(tensor))

    def _read_into_python(self, func: Overload, args: Any) -> Any:
        result = func(*args)
        if len(args) == 1:
            self.freeze(args[0])
            return result
        first, second = self._nodes(args)
        if first.token == second.token:
            return True
        if first.shape == second.shape:
            self._guard(g.pointwise("eq", g.total(g.pointwise("ne", first, second)), 0), result)
        return result

    def _move(self, func: Overload, moved: tuple[int, ...], args: Any, options: Any) -> Node:
        """Learn where an operation puts each element by running it on the elements' numbers."""
        numbered, sources, count = list(args), [], 0
        numbered += [0] * (moved[-1] + 1 - len(args))  # The default padding.
        for tensor in _tensors(x for place, x in enumerate(args) if place not in moved):
            self.freeze(tensor)
        for place in moved:
            item = numbered[place]
            if isinstance(item, Tensor):
                sources.append(self.storages.read(item))
                numbers = torch.arange(count, count + item.numel(), device=item.device)
                numbered[place] = numbers.view(item.shape)
            else:
                sources.append(self.graph.constant(item))
                numbered[place] = count
            count += sources[-1].size
        index = func(*numbered, **options).cpu().numpy()
        return g.take(g.cat([g.flatten(source) for source in sources]), index)

    def _put(self, name: str, base: Tensor, *args: Any) -> Node:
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
                    self._nodes(mask), (*mask.shape, *[1] * (base.dim() - mask.dim()))
                )
                return g.where(condition, self._nodes(values), self._nodes(base))
            select = functools.partial(torch.ops.aten.index.Tensor, indices=indices)
        for tensor in _tensors(indices):
            self.freeze(tensor)
        places = select(torch.arange(base.numel(), device=base.device).view(base.shape))
        if not places.numel():
            return self._nodes(base)
        added = g.scatter(self._nodes(values), places.cpu().numpy(), tuple(base.shape))
        return self._nodes(base) + added
