"""Records one forward pass of a torch function as a graph.

A tensor is live if it depends on an input. Torch runs every operation as usual, and those without
a live argument leave no trace but their result. Python that reads a live value leaves a guard: a
check, in each later evaluation, that it would read the same.
"""

import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Graph, Node
from gpnuts.compiler.operations import BOOLEAN_RULES, MOVES, RESHAPES, RULES, SHAPE_ONLY
from gpnuts.compiler.scalars import STOP_GRADIENT
from gpnuts.compiler.structure import SINGULAR, Recording, TraceInvalid
from gpnuts.compiler.trace.aliasing import Storages
from gpnuts.compiler.trace.indexing import PUTS, Indexing, tensors_in
from gpnuts.runtime.torch_internals import (
    DispatchMode,
    Overload,
    decomposition,
    is_composite,
    is_in_own_function,
    written_arguments,
)

Function = Callable[..., Sequence[Tensor]]
"""Maps tensors to tensors."""

_COMPILER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__) + os.sep

# Work is counted in elements. Torch takes as long to start an operation as to do this many.
_CALL_WORK = 2_000
_MAX_WORK_RATIO, _NEGLIGIBLE_WORK = 4, 100_000


@torch.inference_mode(False)
def record(
    function: Function,
    inputs: Sequence[Tensor],
    differentiated: Sequence[int] = (),
    stops_gradients: bool = True,
    rewrite: Callable[[list[Node]], list[Node]] = list,
) -> Recording:
    """Run `function` once, or raise `TraceInvalid` if it cannot be compiled.

    Args:
        function: It gets copies of the inputs on the CPU, with floats in float64.
        inputs: Examples, which fix the shapes.
        differentiated: The places of the inputs that will need gradients.
        stops_gradients: Whether `detach` and `torch.no_grad` stop them, as they do in torch.
        rewrite: Takes the outputs, with the status second, and returns ones with the same values.
    """
    recorder, copies, leaves = _Recorder(stops_gradients), [], []
    for place, x in enumerate(inputs):
        dtype = torch.float64 if x.is_floating_point() else x.dtype
        copy = x.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        copies.append(copy.requires_grad_(stops_gradients and place in differentiated))
        leaves.append(recorder.graph.node("input", x.shape, static=place))
        recorder.storages.define(copy, leaves[-1])
    with torch.set_grad_enabled(stops_gradients), recorder, _Escapes(recorder):
        results = function(*copies)
    if recorder.failure:
        raise TraceInvalid(recorder.failure)
    outputs = list(map(recorder.storages.read, results))
    status = recorder.graph.constant(0)
    for node in recorder.graph.gaussians:
        status = g.where(g.total(g.pointwise("eq", node, -math.inf)), SINGULAR, status)
    for number, failures in reversed(list(enumerate(recorder.guards, 1))):
        status = g.where(failures, number, status)
    outputs.insert(1, status)
    lines = list(recorder.guards.values())
    return Recording.of(leaves, rewrite(outputs), differentiated, lines, recorder.has_own_gradients)


@functools.cache
def describe(func: Overload) -> tuple[str, list[tuple[int, str]]]:
    """Return the name of the out-of-place form of `func`, and the arguments that it overwrites."""
    name = func.overloadpacket.__name__.removesuffix("_")
    may_have_rule = func.namespace in ("aten", "gpnuts") and not is_composite(func)
    return name if may_have_rule else str(func), written_arguments(func)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    code = frame.f_code
    is_mode = code.co_name in ("__torch_function__", "__torch_dispatch__")
    return not (is_mode or code.co_filename.startswith((_TORCH, _COMPILER)))


def _calling_line() -> str:
    frame = next(filter(_is_users, _frames()))
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def _is_in_distribution() -> bool:
    inner = itertools.takewhile(lambda frame: not _is_users(frame), _frames())
    return any(frame.f_code.co_filename.startswith(_DISTRIBUTIONS) for frame in inner)


class _Escapes(TorchFunctionMode):
    """Sees what no ATen operation shows: reads of a tensor's memory, and changes to autograd."""

    READS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__)
    FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.READS:
            self._recorder.freeze(args[0])
        elif func in self.FROM_LISTS:
            for tensor in tensors_in(x for x in args if not isinstance(x, Tensor)):
                self._recorder.freeze(tensor)
        elif func is Tensor.register_hook:
            self._recorder.has_own_gradients = True
        elif func in (Tensor.detach, torch.detach):
            return self._recorder.detach(args[0])
        return func(*args, **kwargs or {})


class _Recorder(DispatchMode):
    def __init__(self, stops_gradients: bool) -> None:
        super().__init__()
        self.graph = Graph()
        self.storages = Storages(self.graph)
        self.guards: dict[Node, str] = {}
        self.failure = ""
        self.has_own_gradients = False
        self._stops_gradients = stops_gradients
        self._indexing = Indexing(self.storages, self._guard)
        self._decomposing: list[Overload] = []
        self._spare_work = _NEGLIGIBLE_WORK

    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_in((*args, *kwargs.values())))
        live = [x for x in tensors if self.storages.is_live(x)]
        if not live or describe(func)[0] in SHAPE_ONLY or self.failure:
            return func(*args, **kwargs)
        self.has_own_gradients |= is_in_own_function()
        self.graph.largest = 0
        result = self._record(func, args, kwargs, tensors, live)
        self._account(func, [*tensors, *tensors_in([result])])
        return result

    def freeze(self, tensor: Tensor) -> None:
        """Guard that `tensor` keeps its present values."""
        if self.storages.is_live(tensor):
            self._guard(self.storages.read(tensor), self.storages.snapshot(tensor))

    def detach(self, tensor: Tensor) -> Tensor:
        """Detach a tensor. Nodes belong to memory, so one without a gradient needs its own."""
        if self._stops_gradients and self.storages.is_live(tensor):
            with torch.no_grad():
                return tensor.clone()
        return tensor.detach()

    def _account(self, func: Overload, tensors: list[Tensor]) -> None:
        """Give up once the graph does far more work than torch, as for a write of each element."""
        work = max(x.numel() for x in tensors)
        if "dist" in describe(func)[0]:  # Torch loops over the columns without storing them.
            work *= tensors[0].shape[-1]
        self._spare_work += _MAX_WORK_RATIO * (_CALL_WORK + work) - self.graph.largest
        if self._spare_work < 0 and not self.failure:
            self.failure = f"Compiled, {func} ({_calling_line()}) would be slower than torch."

    def _record(
        self, func: Overload, args: Any, kwargs: Any, tensors: list[Tensor], live: list[Tensor]
    ) -> Any:
        name, written = describe(func)
        if any(x.is_complex() for x in tensors):
            self.failure = f"The compiler lacks complex numbers ({_calling_line()})."
            return func(*args, **kwargs)
        if name in ("equal", "_local_scalar_dense"):
            return self._read_into_python(func, args)
        if name == "_linalg_check_errors":
            # The caller may catch the error. A distribution's factor is NaN then, or unused.
            if args[0].any() or not _is_in_distribution():
                failed = g.pointwise("ne", self.storages.read(args[0]), 0)
                self._guard(failed, self.storages.snapshot(args[0] != 0))
            return func(*args, **kwargs)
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
        # The strides of a view will tell which elements it holds.
        if func.is_view and not is_composite(func):
            return func(*args, **kwargs)
        if (result := self._decompose(func, args, kwargs)) is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        outputs = list(tensors_in([result]))
        # Such as `nonzero` of a mask or `unique` tasks, which seldom change.
        is_discrete = name == "_unique2" or not any(x.is_floating_point() for x in live)
        if not targets and is_discrete:
            for tensor in live:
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
        if name in PUTS and (node := self._indexing.put(name, *args)) is not NotImplemented:
            return node
        if name in MOVES and "reduce" not in options:
            return self._indexing.move(name, func, args, options)
        rule = RULES.get(name)
        if name in BOOLEAN_RULES and all(x.dtype == torch.bool for x in tensors_in(args)):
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
            if self._stops_gradients and not (torch.is_grad_enabled() or is_in_own_function()):
                node = g.pointwise(STOP_GRADIENT, node)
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
        self.guards.setdefault(g.total(g.pointwise("ne", node, expected)), _calling_line())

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
