"""Writes LLVM IR as text, from Python operators on scalars and vectors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

DOUBLE, INTEGER, BOOLEAN, POINTER = "double", "i64", "i1", "ptr"


def type_of(kind: str, width: int) -> str:
    return kind if width == 1 else f"<{width} x {kind}>"


@dataclass(frozen=True)
class Value:
    """A register or a constant. A scalar that meets a vector is repeated across it."""

    function: Function
    name: str
    kind: str
    width: int = 1

    @property
    def type(self) -> str:
        return type_of(self.kind, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def spread(self, width: int) -> Value:
        if self.width == width:
            return self
        wide, emit = type_of(self.kind, width), self.function.emit
        if not self.name.startswith("%"):
            return Value(self.function, f"splat ({self})", self.kind, width)
        first = emit(f"insertelement {wide} poison, {self}, i64 0", self.kind, width)
        zeros = f"<{width} x i32> zeroinitializer"
        return emit(f"shufflevector {first}, {wide} poison, {zeros}", self.kind, width)

    def _binary(self, other: Operand, on_doubles: str, on_integers: str, kind: str = "") -> Value:
        left, right = self.function.align(self, other)
        name = on_doubles if self.kind == DOUBLE else on_integers
        return self.function.emit(f"{name} {left}, {right.name}", kind or self.kind, left.width)

    def __add__(self, other: Operand) -> Value:
        if self.kind == POINTER:
            return self.element(other, DOUBLE)
        return self._binary(other, "fadd contract", "add")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "fsub contract", "sub")

    def __rsub__(self, other: float) -> Value:
        return self.function.constant(other, self.kind) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "fmul contract", "mul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "fdiv", "sdiv")

    def __rtruediv__(self, other: float) -> Value:
        return self.function.constant(other, self.kind) / self

    def __neg__(self) -> Value:
        return self.function.emit(f"fneg {self}", DOUBLE, self.width)

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "", "and")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "", "or")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "ashr")

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp olt", "icmp slt", BOOLEAN)

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ole", "icmp sle", BOOLEAN)

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ogt", "icmp sgt", BOOLEAN)

    def equals(self, other: Operand) -> Value:
        return self._binary(other, "fcmp oeq", "icmp eq", BOOLEAN)

    def differs(self, other: Operand) -> Value:
        return self._binary(other, "fcmp une", "icmp ne", BOOLEAN)

    __radd__, __rmul__ = __add__, __mul__

    def select(self, then: Operand, otherwise: Operand) -> Value:
        """Choose by this boolean."""
        width = max(x.width for x in (self, then, otherwise) if isinstance(x, Value))
        first, second = (x.spread(width) for x in self.function.align(then, otherwise))
        return self.function.emit(f"select {self}, {first}, {second}", first.kind, width)

    def cast(self, instruction: str, kind: str) -> Value:
        return self.function.emit(
            f"{instruction} {self} to {type_of(kind, self.width)}", kind, self.width
        )

    def lane(self, place: int) -> Value:
        return self.function.emit(f"extractelement {self}, i64 {place}", self.kind)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes of a vector, half with half."""
        if self.width == 2:
            return combine(self.lane(0), self.lane(1))
        half = self.width // 2
        masks = (", ".join(f"i32 {k + start}" for k in range(half)) for start in (0, half))
        shuffles = (f"shufflevector {self}, {self}, <{half} x i32> <{mask}>" for mask in masks)
        return combine(*(self.function.emit(x, self.kind, half) for x in shuffles)).fold(combine)

    def element(self, offset: Operand, kind: str) -> Value:
        """Return this pointer advanced by `offset` elements of `kind`."""
        steps = offset if isinstance(offset, Value) else self.function.constant(offset, INTEGER)
        return self.function.emit(f"getelementptr {kind}, {self}, {steps}", POINTER, steps.width)

    def load(self, width: int = 1, kind: str = DOUBLE) -> Value:
        return self.function.emit(f"load {type_of(kind, width)}, {self}, align 4", kind, width)

    def store(self, value: Operand) -> None:
        stored = value if isinstance(value, Value) else self.function.constant(value)
        self.function.lines.append(f"store {stored}, {self}, align 4")


Operand = Value | float


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.address = initial.function.allocate(initial.type)
        self._kind, self._width = initial.kind, initial.width
        self.set(initial)

    def get(self) -> Value:
        return self.address.load(self._width, self._kind)

    def set(self, value: Value) -> None:
        self.address.store(value.spread(self._width))


class Function:
    """The body of one function."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self._count = 0

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit(self, instruction: str, kind: str, width: int = 1) -> Value:
        name = f"%{self._fresh()}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, name, kind, width)

    def allocate(self, type_name: str) -> Value:
        name = f"%{self._fresh()}"
        self.allocations.append(f"{name} = alloca {type_name}")
        return Value(self, name, POINTER)

    def constant(self, number: float, kind: str = DOUBLE) -> Value:
        text = f"0x{struct.pack('>d', number).hex()}" if kind == DOUBLE else str(int(number))
        return Value(self, text, kind)

    def lanes(self, width: int, kind: str = INTEGER) -> Value:
        """Return the vector 0, 1, 2, …"""
        numbers = ", ".join(str(self.constant(k, kind)) for k in range(width))
        return Value(self, f"<{numbers}>", kind, width)

    def align(self, *operands: Operand) -> list[Value]:
        """Give operands one kind and one width."""
        values = [x for x in operands if isinstance(x, Value)]
        kind, width = values[0].kind if values else DOUBLE, max([1] + [x.width for x in values])
        return [
            (x if isinstance(x, Value) else self.constant(x, kind)).spread(width) for x in operands
        ]

    def call(
        self, name: str, arguments: Sequence[Value], kind: str = "void", width: int = 1
    ) -> Value:
        """Call a function of this module, or declare and call one from outside."""
        result = type_of(kind, width)
        signature = ", ".join(argument.type for argument in arguments)
        self.module.functions.setdefault(name, f"declare {result} @{name}({signature})")
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.emit(text, kind, width)
        self.lines.append(text)
        return Value(self, "", kind)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """Call an LLVM intrinsic on doubles."""
        values = self.align(*operands)
        width = values[0].width
        return self.call(f"llvm.{name}.{f'v{width}' * (width > 1)}f64", values, DOUBLE, width)

    @contextmanager
    def loop(self, start: Value | int, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        counter = Variable(self.align(start, stop)[0])
        head, body, end = (self._fresh() for _ in range(3))
        self.lines += [f"br label %{head}", f"{head}:"]
        index = counter.get()
        self.lines += [f"br {index < stop}, label %{body}, label %{end}", f"{body}:"]
        yield index
        counter.set(index + step)
        self.lines += [f"br label %{head}", f"{end}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, end = self._fresh(), self._fresh()
        self.lines += [f"br {condition}, label %{body}, label %{end}", f"{body}:"]
        yield
        self.lines += [f"br label %{end}", f"{end}:"]


class Module:
    """Functions by name."""

    def __init__(self) -> None:
        self.functions: dict[str, str] = {}

    def define(
        self, name: str, types: Sequence[tuple[str, int]], body: Callable[..., Any], public: bool
    ) -> None:
        """Define `name` as `body(function, *parameters)`, which returns a value or nothing."""
        function = Function(self)
        parameters = [Value(function, f"%p{k}", *kind) for k, kind in enumerate(types)]
        result = body(function, *parameters)
        header = f"{result.type if result else 'void'} @{name}({', '.join(map(str, parameters))})"
        lines = "\n  ".join([*function.allocations, *function.lines, f"ret {result or 'void'}"])
        linkage = "" if public else "internal "
        self.functions[name] = f"define {linkage}{header} noinline nounwind {{\n  {lines}\n}}"

    def __str__(self) -> str:
        return "\n".join(self.functions.values())


def call_shared(body: Callable[..., Any], *arguments: Value, returns: bool = False) -> Value:
    """Call `body(function, *arguments)` as a function, which is written once for each module."""
    function, width = arguments[0].function, arguments[0].width
    name = f"{body.__name__}.{width}"
    if name not in function.module.functions:
        function.module.define(name, [(x.kind, x.width) for x in arguments], body, public=False)
    return function.call(name, arguments, DOUBLE if returns else "void", width)
