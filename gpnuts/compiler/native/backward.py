"""The backward pass: one loop for each forward loop, which recomputes what it needs."""

import dataclasses
import math

from gpnuts.compiler.native.program import (
    Buffer,
    Call,
    Expr,
    Loop,
    Program,
    Step,
    Store,
    indices,
    number,
    walk,
)
from gpnuts.compiler.native.traversal import innermost
from gpnuts.compiler.scalars import Formula, Gradients
from gpnuts.compiler.structure import TraceInvalid

# Their slope is infinite at the edge of their domain, where a kernel's diagonal lies. It counts as
# 0 there, as it does in the hooks and `autograd.Function`s with which torch code protects itself.
_SINGULAR = ("sqrt", "pow", "asin", "acos", "acosh")


def backward(program: Program, gradients: Gradients) -> list[Step]:
    """Return the steps that add the gradient of the value to the adjoints of the active inputs."""
    value = program.outputs[0]
    steps: list[Step] = [Loop(value.shape, [Store(value.adjoint[indices(value.shape)], number(1))])]
    for step in reversed(program.steps[: program.ends[0]]):
        if isinstance(step, Call):
            steps += step.backward()
        elif step.has_gradient and (store := step.stores[0]).target.data.active:
            buffer, index = store.target.data, store.target.args
            seed = buffer.seed(index) if buffer.seed else buffer.adjoint[index]
            if store.combine == "mul":
                seed = seed * store.target / store.value
            elif store.combine == "amax":  # The entries that reach it share the gradient.
                reaches = Expr.of("eq", store.value, store.target)
                count = Buffer(buffer.shape, buffer.order, zeroed=True)[index]
                steps.append(dataclasses.replace(step, stores=[Store(count, reaches, "add")]))
                seed = Expr.of("where", reaches, seed / count, 0)
            if stores := _gradient_stores(store.value, seed, gradients):
                steps.append(dataclasses.replace(step, stores=stores))
    for step in steps:
        if isinstance(step, Loop) and step.inner is None:
            step.inner = innermost(step)
    return steps


def _gradient_stores(value: Expr, seed: Expr, gradients: Gradients) -> list[Store]:
    order, active = list(walk([value])), set[Expr]()
    for expr in order:
        if expr.data.active if expr.op == "load" else not active.isdisjoint(expr.args):
            active.add(expr)
    flowing = {value: seed}
    stores = []
    for expr in reversed(order):
        if expr not in active or expr not in flowing:
            continue
        if expr.op == "load":
            stores.append(Store(expr.data.adjoint[expr.args], flowing[expr], "add"))
            continue
        for operand, formula in zip(expr.args, gradients[expr.op], strict=True):
            if operand in active and formula != 0:
                if formula is None:
                    raise TraceInvalid(f"The compiler lacks the gradient of {expr.op}.")
                part = _substitute(formula, (flowing[expr], *expr.args))
                if expr.op in _SINGULAR:
                    part = Expr.of("where", Expr.of("lt", Expr.of("abs", part), math.inf), part, 0)
                flowing[operand] = flowing[operand] + part if operand in flowing else part
    return stores


def _substitute(formula: Formula, arguments: tuple[Expr, ...]) -> Expr:
    if isinstance(formula, float):
        return number(formula)
    name, *operands = formula
    if name == "argument":
        return arguments[operands[0]]
    return Expr.of(name, *(_substitute(operand, arguments) for operand in operands))
