"""Writes the steps of a program as vectorised LLVM functions."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from gpnuts.compiler.native import vector_math
from gpnuts.compiler.native.llvm import (
    BOOLEAN,
    DOUBLE,
    INTEGER,
    POINTER,
    Function,
    Value,
    Variable,
    call_shared,
)
from gpnuts.compiler.native.memory import Table
from gpnuts.compiler.native.program import (
    NEUTRAL,
    Buffer,
    Call,
    Expr,
    Loop,
    Step,
    Store,
    integer,
    slot,
    walk,
)
from gpnuts.compiler.native.traversal import is_strided
from gpnuts.compiler.scalars import SOFTPLUS, SPECIAL, STOP_GRADIENT, VECTORISED
from gpnuts.compiler.structure import LONG_WIDTH, ONE


def _as_double(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: compare(x, y).select(1.0, 0.0)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].function.intrinsic(name, *operands)


_INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("add", "iadd"), operator.add),
    **dict.fromkeys(("mul", "imul"), operator.mul),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "maximum")},
    "amax": _intrinsic("maximum"),
    STOP_GRADIENT: lambda x: x,
    "sub": operator.sub,
    "neg": operator.neg,
    "div": lambda x, y: x / y if y.width >= x.width else x * (1.0 / y),
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("roundeven"),
    "sign": lambda x: (x > 0.0).select(1.0, (x < 0.0).select(-1.0, 0.0)),
    "lt": _as_double(operator.lt),
    "le": _as_double(operator.le),
    "eq": _as_double(Value.equals),
    "ne": _as_double(Value.differs),
    "where": lambda condition, x, y: condition.differs(0.0).select(x, y),
    # Through 32 bits, which vector units convert directly.
    "to_int": lambda x: x.cast("fptosi", "i32").cast("sext", INTEGER),
    "to_float": lambda x: x.cast("trunc", "i32").cast("sitofp", DOUBLE),
}


def write_step(function: Function, pointer: Value, table: Table, step: Step) -> None:
    """Write the body of a function that takes the pointer to the table and does `step`."""
    writer = _Writer(function, pointer, table)
    if isinstance(step, Call):
        writer.call(step)
    else:
        writer.loop(step)


class _Writer:
    def __init__(self, function: Function, pointer: Value, table: Table) -> None:
        self.function, self.pointer, self.table = function, pointer, table
        self.values: dict[Expr, Value] = {}
        self.rows: dict[Expr, Value] = {}
        self.inner, self.width, self.is_hot = -1, 1, False
        self.mask = self.first_lane = pointer  # Set by the innermost loop.

    def call(self, step: Call) -> None:
        with self._outer_loops(step.shape):
            arguments = [self._evaluate(argument) for argument in step.arguments]
            call_shared(step.routine, *arguments)

    def loop(self, step: Loop) -> None:
        # Twice the usual width hides the latency of exp and sqrt where most time is spent.
        self.is_hot = step.triangle is not None or step.is_long or step.inner in step.large
        if step.inner is not None:
            self.inner = step.inner
            self.width = LONG_WIDTH if step.is_long else 8 if self.is_hot else 4
        expressions = list(walk(x for s in step.stores for x in (s.value, *s.target.args)))
        self._hoist([x for x in expressions if not x.variables])
        with self._outer_loops(step.shape):
            self._hoist(expressions)
            if step.inner is None:
                for store in step.stores:
                    self._store_scalar(store, self.values[store.value])
            else:
                self._inner_loop(step, expressions)

    @contextmanager
    def _outer_loops(self, shape: tuple[int, ...]) -> Iterator[None]:
        with ExitStack() as stack:
            for dim, size in enumerate(shape):
                if size != ONE and dim != self.inner:
                    loop = self.function.loop(0, self._entry(size))
                    self.values[Expr.of("var", data=dim)] = stack.enter_context(loop)
            yield

    def _hoist(self, expressions: list[Expr]) -> None:
        for expr in expressions:
            if self.inner not in expr.variables:
                self._evaluate(expr)

    def _inner_loop(self, step: Loop, expressions: list[Expr]) -> None:
        f, inner, width = self.function, self.inner, self.width
        variable = Expr.of("var", data=inner)
        for access in step.accesses():
            if inner in access.variables:
                self.rows[access] = self._row(access)
        partial = {
            store: Variable(f.constant(NEUTRAL[store.combine]).spread(width))
            for store in step.stores
            if store.combine and inner not in store.target.variables
        }
        start = self.values.get(Expr.of("var", data=step.triangle[0]), 0) if step.triangle else 0
        stop = self._evaluate(slot(step.shape[inner]))
        # The last vector runs past the end: memory is padded, and the mask drops those lanes.
        with f.loop(start, stop, width) as self.first_lane:
            self.values[variable] = self.first_lane + f.lanes(width)
            numbers = self.first_lane.cast("sitofp", DOUBLE) + f.lanes(width, DOUBLE)
            self.values[Expr.of("to_float", variable)] = numbers
            self.mask = numbers < stop.cast("sitofp", DOUBLE)
            if step.is_long:
                self.mask = f.constant(1, BOOLEAN).spread(width)
            for expr in expressions:
                self._evaluate(expr)
            for store in step.stores:
                value = self.values[store.value].spread(width)
                if store in partial:
                    partial[store].set(self._update(store, partial[store].get(), value))
                else:
                    self._store_vector(store, value)
        for store, lanes in partial.items():
            self._store_scalar(store, lanes.get().fold(_INSTRUCTIONS[store.combine or ""]))

    def _update(self, store: Store, old: Value, value: Value) -> Value:
        if store.combine == "add":  # This form keeps the select off the chain of additions.
            return old + self.mask.select(value, 0.0)
        new = _INSTRUCTIONS[store.combine](old, value) if store.combine else value
        return self.mask.select(new, old)

    def _store_scalar(self, store: Store, value: Value, address: Value | None = None) -> None:
        address = address or self._row(store.target)
        address.store(
            _INSTRUCTIONS[store.combine](address.load(), value) if store.combine else value
        )

    def _store_vector(self, store: Store, value: Value) -> None:
        if not is_strided(store.target, self.inner):
            address = self.rows[store.target] + self.first_lane
            address.store(self._update(store, address.load(self.width), value))
            return
        # Lane by lane, since two lanes may have one address.
        for lane, address in enumerate(self._lane_addresses(store.target)):
            with self.function.when(self.mask.lane(lane)):
                self._store_scalar(store, value.lane(lane), address)

    def _entry(self, place: int, kind: str = INTEGER) -> Value:
        address = self.pointer.element(place, INTEGER)
        return self.function.emit(f"load {kind}, {address}, !invariant.load !{{}}", kind)

    def _stride(self, buffer: Buffer, dim: int) -> Value:
        if dim == buffer.fastest:
            return self.function.constant(1, INTEGER)
        return self._entry(self.table.place(buffer) + 1 + dim)

    def _row(self, access: Expr) -> Value:
        """Return the part of an address that the innermost loop does not change."""
        address = self._entry(self.table.place(access.data), POINTER)
        is_contiguous = not is_strided(access, self.inner)
        for dim, index in enumerate(access.args):
            if self.inner in index.variables and is_contiguous:
                while index.op == "iadd":
                    index, start = index.args
                    address += self._evaluate(start)
            elif self.inner not in index.variables and index is not integer(0):
                address += self._evaluate(index) * self._stride(access.data, dim)
        return address

    def _lane_addresses(self, access: Expr) -> list[Value]:
        offset = sum(
            self.values[index] * self._stride(access.data, dim)
            for dim, index in enumerate(access.args)
            if self.inner in index.variables
        )
        inside = self.mask.select(offset, 0)
        return [self.rows[access] + inside.lane(lane) for lane in range(self.width)]

    def _evaluate(self, expr: Expr) -> Value:
        if expr not in self.values:
            self.values[expr] = self._compute(expr)
        return self.values[expr]

    def _compute(self, expr: Expr) -> Value:
        f = self.function
        if expr.op in ("number", "int"):
            return f.constant(expr.data, DOUBLE if expr.op == "number" else INTEGER)
        if expr.op == "slot":
            return self._entry(expr.data)
        if expr.op == "stride":
            return self._stride(*expr.data)
        if expr.op == "address":
            return self._row(expr)
        if expr.op == "load":
            if self.inner not in expr.variables:
                return self._row(expr).load()
            if is_strided(expr, self.inner):
                return self._vector([address.load() for address in self._lane_addresses(expr)])
            return (self.rows[expr] + self.first_lane).load(self.width)
        operands = [self.values[operand] for operand in expr.args]
        if expr.op in _INSTRUCTIONS:
            return _INSTRUCTIONS[expr.op](*operands)
        operands = f.align(*operands)
        if expr.op in (*VECTORISED, SOFTPLUS):
            body = getattr(vector_math, expr.op)
            return body(f, *operands) if self.is_hot else call_shared(body, *operands, returns=True)
        if operands[0].width == 1:
            return self._library_call(expr.op, operands)
        lanes = ([operand.lane(lane) for operand in operands] for lane in range(self.width))
        return self._vector([self._library_call(expr.op, scalars) for scalars in lanes])

    def _library_call(self, name: str, operands: list[Value]) -> Value:
        if name in SPECIAL:  # Cython's functions take a flag besides.
            flag = self.function.constant(0, "i32")
            return self.function.call(
                f"special.cython_special.{SPECIAL[name]}", [*operands, flag], DOUBLE
            )
        return self.function.call(name, operands, DOUBLE)

    def _vector(self, scalars: list[Value]) -> Value:
        vector = Value(self.function, "poison", DOUBLE, self.width)
        for lane, scalar in enumerate(scalars):
            instruction = f"insertelement {vector}, {scalar}, i64 {lane}"
            vector = self.function.emit(instruction, DOUBLE, self.width)
        return vector
