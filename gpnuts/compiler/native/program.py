"""A program: loops over scalar expressions, and calls of matrix routines, on buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from gpnuts.compiler.structure import ONE, Operation

Slots = tuple[int, ...]
"""A shape, as the slots that hold its sizes."""

NEUTRAL = {"add": 0.0, "mul": 1.0, "maximum": -math.inf, "amax": -math.inf}
"""What each kind of reduction starts from."""


@dataclass(eq=False)
class Buffer:
    """An array in a `Memory`.

    Attributes:
        order: Its dimensions from slowest to fastest; empty until `traversal` has chosen.
        padded: Whether its matrices have the spare rows and columns that tiles need.
        zeroed: Whether each evaluation starts by clearing it.
        active: Whether the gradient flows through it.
        base: The buffer whose memory it shares.
        seed: Its gradient at an index, where that is not simply stored in `adjoint`.
    """

    shape: Slots
    order: list[int] = field(default_factory=list)
    padded: bool = False
    zeroed: bool = False
    active: bool = False
    base: Buffer | None = None
    seed: Callable[[Index], Expr] | None = None

    @classmethod
    def row_major(cls, shape: Slots, **options: Any) -> Buffer:
        return cls(shape, list(range(len(shape))), **options)

    @cached_property
    def adjoint(self) -> Buffer:
        """The gradient of the value with respect to this buffer."""
        base = self.base and self.base.adjoint
        return Buffer(self.shape, self.order, self.padded, zeroed=True, base=base)

    @property
    def fastest(self) -> int | None:
        """The dimension with stride 1."""
        return next((dim for dim in reversed(self.order) if self.shape[dim] != ONE), None)

    def __getitem__(self, index: Index) -> Expr:
        return Expr.of("load", *index, data=self)


@dataclass(eq=False)
class Expr:
    """A scalar. Equal expressions are one object.

    Integers are `var` (a loop's index), `slot`, `int`, `stride`, `iadd`, `imul` and `to_int`.
    Floats are `number`, `load`, `to_float` and the scalar functions. `address` is a pointer.
    """

    op: str
    args: tuple[Expr, ...]
    data: Any
    variables: frozenset[int]

    @staticmethod
    def of(op: str, *args: Expr | float, data: Any = None) -> Expr:
        operands = tuple(x if isinstance(x, Expr) else number(x) for x in args)
        if op in ("add", "iadd", "mul", "imul"):
            neutral = 0 if "add" in op else 1
            for one, other in (operands, operands[::-1]):
                if one.op in ("number", "int") and one.data == neutral:
                    return other
        if op == "imul" and any(x.op == "int" and x.data == 0 for x in operands):
            return integer(0)
        key = (op, operands, repr(data) if op == "number" else data)
        if (known := _EXPRESSIONS.get(key)) is None:
            own = frozenset([data] if op == "var" else ())
            variables = own.union(*(x.variables for x in operands))
            known = _EXPRESSIONS[key] = Expr(op, operands, data, variables)
        return known

    def __add__(self, other: Expr | float) -> Expr:
        return Expr.of("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return Expr.of("sub", self, other)

    def __mul__(self, other: Expr | float) -> Expr:
        return Expr.of("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return Expr.of("div", self, other)


_EXPRESSIONS: WeakValueDictionary[Any, Expr] = WeakValueDictionary()

Index = tuple[Expr, ...]
Element = Callable[[Index], Expr]
"""A tensor, as a function from an index to the expression for that element."""


def number(value: float) -> Expr:
    return Expr.of("number", data=float(value))


def integer(value: int) -> Expr:
    return Expr.of("int", data=int(value))


def slot(place: int) -> Expr:
    return Expr.of("slot", data=place)


def indices(shape: Slots) -> Index:
    """Return the index of a loop over `shape`."""
    return tuple(integer(0) if n == ONE else Expr.of("var", data=d) for d, n in enumerate(shape))


def if_indices(relation: str, pair: Index, then: Expr | float, otherwise: Expr | float) -> Expr:
    """Choose between two floats by comparing a pair of integers."""
    holds = Expr.of(relation, *(Expr.of("to_float", index) for index in pair))
    return Expr.of("where", holds, then, otherwise)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Yield each expression under `roots` once, after its operands."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        expr, is_ready = pending.pop()
        if is_ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            pending += [(expr, True), *((x, False) for x in reversed(expr.args))]


class Store(NamedTuple):
    """`target = value`, or `target = combine(target, value)`; the target is a `load`."""

    target: Expr
    value: Expr
    combine: str | None = None


@dataclass(eq=False)
class Loop:
    """Does its stores at every index of `shape`.

    Attributes:
        triangle: Dimensions (i, j) of which only j ≥ i is visited.
        inner: The dimension that is innermost and vectorised.
        is_long: Whether that dimension is known to be long.
        large: Its dimensions that are known to be large.
        has_gradient: False where a primitive's closed form stands in for it.
    """

    shape: Slots
    stores: list[Store]
    triangle: tuple[int, int] | None = None
    inner: int | None = None
    is_long: bool = False
    large: tuple[int, ...] = ()
    has_gradient: bool = True

    def accesses(self) -> list[Expr]:
        """Return its loads, targets included."""
        roots = [expr for store in self.stores for expr in store[:2]]
        return [expr for expr in walk(roots) if expr.op == "load"]


@dataclass(eq=False)
class Call:
    """Calls a routine at every index of the batch `shape`.

    Attributes:
        routine: Writes the body of an LLVM function, given that function and its parameters.
        may_skip_lower_triangle: Whether its first argument is a symmetric result, and its last
            says whether all of that is needed.
        backward: Makes the steps that carry the gradient of its result to its operands.
    """

    shape: Slots
    routine: Callable[..., None]
    arguments: list[Expr]
    may_skip_lower_triangle: bool = False
    backward: Callable[[], list[Step]] = list


Step = Loop | Call


@dataclass
class Program:
    """The forward pass.

    Attributes:
        inputs: The buffer of each input.
        steps: In order. The first `ends[k]` of them give `outputs[k]`.
        outputs: As in the structure.
        constants: The buffer of each constant, by its place in the structure.
        long: The slots of the dimensions that loops should run along innermost.
        large: The slots of the dimensions that they should prefer.
    """

    inputs: list[Buffer] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    constants: dict[int, Buffer] = field(default_factory=dict)
    long: set[int] = field(default_factory=set)
    large: set[int] = field(default_factory=set)

    def loop(self, shape: Slots, target: Expr, value: Expr, combine: str | None = None) -> Loop:
        """Append a loop with one store."""
        reads_active = any(x.op == "load" and x.data.active for x in walk([value]))
        target.data.active |= reads_active and combine != "maximum"
        self.steps.append(loop := Loop(shape, [Store(target, value, combine)]))
        return loop

    def store(self, element: Element, buffer: Buffer) -> Buffer:
        """Append a loop that fills `buffer`, and return it."""
        index = indices(buffer.shape)
        self.loop(buffer.shape, buffer[index], element(index))
        return buffer

    def loaded(self, element: Element, shape: Slots) -> Element:
        """Return elements that are cheap to read many times: stored, unless they are already."""
        if element(indices(shape)).op == "load":
            return element
        return self.store(element, Buffer(shape)).__getitem__

    def operand(self, element: Element, shape: Slots) -> Buffer:
        """Return a row-major buffer for a routine to read. Data need no copy for that."""
        for data in self.constants.values():
            if element == data.__getitem__:
                data.order[:] = range(len(shape))
                return data
        return self.store(element, Buffer.row_major(shape))


Lowering = Callable[[Program, Operation, list[Element], list[Slots]], Buffer]
"""Takes an operation with the elements and shapes of its inputs, and stores its result."""
