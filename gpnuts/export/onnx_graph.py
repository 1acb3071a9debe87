"""Writes the graph of one test point in ONNX operators, with a first dimension for many points."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpnuts.compiler import graph as g
from gpnuts.compiler.graph import Node, Shape
from gpnuts.errors import GPNutsError, import_extra
from gpnuts.export.folding import compact

_ARITHMETIC = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "neg", "abs", "sqrt")},
    **{name: name.capitalize() for name in ("floor", "round", "sign", "pow", "exp", "log")},
    **{"sin": "Sin", "tanh": "Tanh", "maximum": "Max"},
}
_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "amax": "ReduceMax", "maximum": "ReduceMax"}
_NAMES_IN_TORCH = {
    "cholesky": "linalg.cholesky",
    "jitter": "linalg.cholesky",
    "solve": "linalg.solve_triangular",
    "lu": "linalg.inv, linalg.solve or linalg.det",
}
_MAX_BYTES = 2**31 - 2**24  # Protocol buffers hold 2 GB.


class Operators:
    """Collects the nodes and the constants of an ONNX graph, each only once."""

    def __init__(self, prefix: str) -> None:
        self.onnx: Any = import_extra("onnx", "onnx")
        self._prefix, self._bytes = prefix, 0
        self._nodes: dict[Any, Any] = {}
        self._constants: dict[Any, Any] = {}

    def __call__(self, op: str, *inputs: Any, results: int = 1, **attributes: Any) -> Any:
        """Return the name of the result, or a list of them. Inputs are names or constants."""
        names = tuple(x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs)
        key = op, names, "" if "body" in attributes else repr(attributes)
        if key not in self._nodes:
            outputs = [f"{self._prefix}{op}{len(self._nodes)}_{k}" for k in range(results)]
            self._nodes[key] = self.onnx.helper.make_node(op, names, outputs, **attributes)
        return self._nodes[key].output[0] if results == 1 else list(self._nodes[key].output)

    def graph(self, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        """Return the graph. Inputs have a shape, and outputs a source and a shape."""
        helper, double = self.onnx.helper, self.onnx.TensorProto.DOUBLE
        renamed = [helper.make_node("Identity", [x], [name]) for name, (x, _) in outputs.items()]
        return helper.make_graph(
            [*self._nodes.values(), *renamed],
            f"{self._prefix}graph",
            [helper.make_tensor_value_info(name, double, shape) for name, shape in inputs.items()],
            [helper.make_tensor_value_info(name, double, x[1]) for name, x in outputs.items()],
            list(self._constants.values()),
        )

    def _constant(self, array: np.ndarray) -> str:
        key = array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constants:
            self._bytes += array.nbytes
            if self._bytes > _MAX_BYTES:
                raise GPNutsError(
                    "One ONNX file holds 2 GB, and this model needs more. Export it to .pt2, or "
                    "keep fewer members with gpnuts.select_members."
                )
            name = f"{self._prefix}constant{len(self._constants)}"
            self._constants[key] = self.onnx.numpy_helper.from_array(array, name)
        return self._constants[key].name


class _Value(NamedTuple):
    """A node's elements. To move them about changes `elements`, and costs nothing at run time.

    Attributes:
        elements: In the node's shape: the values of data, or else flat positions in `tensor`.
        tensor: The name of a `points x *stored` tensor. Data have none.
    """

    elements: np.ndarray
    tensor: str = ""
    stored: Shape = ()
    is_boolean: bool = False


class Translation:
    """The operators that compute folded nodes from the tensor `points`, `points x 1 x d`.

    Attributes:
        add: Holds the operators.
        largest: The most elements that a tensor has for each point.
    """

    def __init__(self, outputs: Sequence[Node], points: str) -> None:
        self.add, self.largest, self._points = Operators("point_"), 1, points
        self._values: dict[Node, _Value] = {}
        for node in g.in_order(outputs):
            self._values[node] = self._translate(node, *(self._values[x] for x in node.inputs))

    def whole(self, node: Node) -> str:
        """Return the name of the float64 tensor `points x *node.shape`."""
        value = self._values[node]
        if value.tensor:
            return self._read(value, value.elements)
        return self._for_each_point(value.elements)

    def _translate(self, node: Node, *operands: _Value) -> _Value:
        match node.op:
            case "input":
                return self._result(node, self._points, node.shape)
            case "constant":
                return _Value(node.value)
            case "view" | "reshape" | "gather":
                return operands[0]._replace(elements=_moved(node, *(x.elements for x in operands)))
            case "take":
                return self._take(node, *operands)
            case "pointwise":
                return self._pointwise(node, operands)
            case "reduce":
                return self._reduce(node, _REDUCTIONS[node.static[0]], operands[0], node.static[1])
            case "matmul":
                return self._product(node, *operands)
            case "cross_distance":
                return self._distance(node, *operands)
        return self._result(node, self._on_whole_operands(node), node.shape)

    def _on_whole_operands(self, node: Node) -> str:
        first, *others = map(self.whole, node.inputs)
        match node.op:
            case "cat":
                return self.add("Concat", first, *others, axis=1 + node.static)
            case "running_sum":
                return self.add("CumSum", first, len(node.shape))
            case "order":
                order = self.add("TopK", first, [node.shape[-1]], largest=0, results=2)[1]
                return self.add("Cast", order, to=self.add.onnx.TensorProto.DOUBLE)
            case "scatter":
                index = self._for_each_point(self._values[node.inputs[1]].elements.ravel())
                zeros = self._for_each_point(np.zeros(node.shape))
                flat = self.add("Reshape", first, [0, -1])
                return self.add(
                    "ScatterElements", zeros, self._integers(index), flat, axis=1, reduction="add"
                )
        raise _lacking(_NAMES_IN_TORCH.get(node.op, node.op))

    def _take(self, node: Node, table: _Value, index: _Value) -> _Value:
        if not index.tensor:
            return table._replace(elements=np.asarray(table.elements[index.elements.astype(int)]))
        flat = self._integers(self._read(index, index.elements.ravel()))
        if table.tensor:
            taken = self.add("GatherElements", self._read(table, table.elements), flat, axis=1)
        else:
            taken = self.add("Gather", table.elements, flat)
        return self._result(node, taken, node.shape)._replace(stored=(node.size,))

    def _pointwise(self, node: Node, operands: Sequence[_Value]) -> _Value:
        name = node.static
        if name not in (*_ARITHMETIC, *_COMPARISONS, "where"):
            raise _lacking(name.removeprefix("special_"))
        shape = np.broadcast_shapes(*(compact(x.elements).shape for x in operands))
        if name == "where":
            condition = self._read(operands[0], compact(operands[0].elements), as_boolean=True)
            tensor = self.add("Where", condition, *map(self._compact, operands[1:]))
        else:
            tensor = self.add((_ARITHMETIC | _COMPARISONS)[name], *map(self._compact, operands))
        return self._result(node, tensor, shape)._replace(is_boolean=name in _COMPARISONS)

    def _reduce(self, node: Node, op: str, x: _Value, dims: Sequence[int]) -> _Value:
        varying = compact(x.elements).shape
        shape = [n if d in dims else varying[d] for d, n in enumerate(x.elements.shape)]
        tensor = self._read(x, x.elements[tuple(map(slice, shape))])
        reduced = self.add(op, tensor, [1 + d for d in dims])
        return self._result(node, reduced, [1 if d in dims else n for d, n in enumerate(shape)])

    def _product(self, node: Node, left: _Value, right: _Value) -> _Value:
        first, second = compact(left.elements, keep=2), compact(right.elements, keep=2)
        *batch, rows, inner = first.shape
        shape = *np.broadcast_shapes(batch, second.shape[:-2]), *node.shape[-2:]
        if right.tensor:
            product = self.add("MatMul", self._read(left, first), self._read(right, second))
            return self._result(node, product, shape)
        # All points become rows of one product, which reads the data once.
        dims = list(range(len(shape) + 1))
        inward = [*dims[1:-2], 0, *dims[-2:]]
        tensor = self.add("Transpose", self._read(left, first), perm=inward)
        tensor = self.add("MatMul", self.add("Reshape", tensor, [*batch, -1, inner]), second)
        tensor = self.add("Reshape", tensor, [*shape[:-2], -1, rows, shape[-1]])
        outward = [inward.index(d) for d in dims]
        return self._result(node, self.add("Transpose", tensor, perm=outward), shape)

    def _distance(self, node: Node, left: _Value, right: _Value) -> _Value:
        """Take differences: the expansion into a matrix product cancels for close points."""
        first = compact(left.elements, keep=1)[..., :, None, :]
        second = compact(right.elements, keep=1)[..., None, :, :]
        *shape, width = np.broadcast_shapes(first.shape, second.shape)
        self.largest = max(self.largest, math.prod(shape) * width)
        differences = self.add("Sub", self._read(left, first), self._read(right, second))
        return self._result(node, self.add("ReduceSumSquare", differences, [-1], keepdims=0), shape)

    def _result(self, node: Node, tensor: str, stored: Sequence[int]) -> _Value:
        self.largest = max(self.largest, size := math.prod(stored))
        return _Value(
            np.broadcast_to(np.arange(size).reshape(stored), node.shape), tensor, (*stored,)
        )

    def _compact(self, value: _Value) -> Any:
        return self._read(value, compact(value.elements))

    def _read(self, value: _Value, elements: np.ndarray, as_boolean: bool = False) -> Any:
        """Return some of a value's `elements` as a tensor for each point, or as a constant."""
        if not value.tensor:
            return elements[None] != 0 if as_boolean else elements[None]
        tensor, size = value.tensor, math.prod(value.stored)
        self.largest = max(self.largest, elements.size)
        if not np.array_equal(elements.ravel(), np.arange(size)):
            flat = self.add("Reshape", tensor, [0, size]) if value.stored != (size,) else tensor
            tensor = self.add("Gather", flat, elements.astype(np.int32), axis=1)
        elif elements.shape != value.stored:
            tensor = self.add("Reshape", tensor, [0, *elements.shape])
        if value.is_boolean == as_boolean:
            return tensor
        types = self.add.onnx.TensorProto
        return self.add("Cast", tensor, to=types.BOOL if as_boolean else types.DOUBLE)

    def _for_each_point(self, data: np.ndarray) -> str:
        count = self.add("Shape", self._points, end=1)
        shape = self.add("Concat", count, np.array(data.shape, np.int64), axis=0)
        return self.add("Expand", compact(data)[None], shape)

    def _integers(self, tensor: str) -> str:
        return self.add("Cast", tensor, to=self.add.onnx.TensorProto.INT64)


def _moved(node: Node, elements: np.ndarray, index: Any = None) -> np.ndarray:
    if node.op == "reshape":
        return elements.reshape(node.shape)
    if node.op == "gather":
        return np.asarray(elements.take(index.astype(int), node.static[0]))
    grids = np.indices(node.shape, sparse=True)
    axes = g.axes_of(node)
    subscript = tuple(x.start + (0 if x.source is None else x.step * grids[x.source]) for x in axes)
    return np.broadcast_to(elements[subscript], node.shape)


def _lacking(operation: str) -> GPNutsError:
    return GPNutsError(
        f"The model applies {operation} to the test points, which ONNX lacks. Export it to .pt2, "
        "or write the model without it."
    )
