"""From a recorded structure to a program: what is stored, and what is fused into a loop."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

from gpnuts.compiler.native.program import (
    NEUTRAL,
    Buffer,
    Element,
    Expr,
    Index,
    Lowering,
    Program,
    Slots,
    indices,
    integer,
    number,
    slot,
)
from gpnuts.compiler.scalars import SPECIAL
from gpnuts.compiler.structure import ONE, Operation, Structure

_MAX_FUSED_DEPTH = 48  # Bounds Python's recursion, whatever the length of the graph.


def lower(structure: Structure, primitives: Mapping[str, Lowering]) -> Program:
    """Return the forward pass of `structure`."""
    operations, lowerings = structure.operations, {**_STORED, **primitives}
    program = Program(long=set(structure.long), large=set(structure.large))
    stored = _stored_pointwise(structure)
    elements: list[Element] = []
    for place, operation in enumerate(operations):
        inputs = [elements[source] for source in operation.inputs]
        shapes = [operations[source].shape for source in operation.inputs]
        if operation.op == "input":
            is_active = place in structure.differentiated
            program.inputs.append(Buffer.row_major(operation.shape, active=is_active))
            elements.append(program.inputs[-1].__getitem__)
        elif operation.op == "constant":
            program.constants[place] = Buffer(operation.shape)
            elements.append(program.constants[place].__getitem__)
        elif operation.op in _FUSED:
            element = functools.cache(functools.partial(_FUSED[operation.op], operation, inputs))
            buffer = program.store(element, Buffer(operation.shape)) if place in stored else None
            elements.append(buffer.__getitem__ if buffer else element)
        else:
            elements.append(lowerings[operation.op](program, operation, inputs, shapes).__getitem__)
        # Each output is stored as early as its turn allows, so that the value's steps come first.
        while len(program.outputs) < len(structure.outputs):
            if (output := structure.outputs[len(program.outputs)]) > place:
                break
            buffer = Buffer.row_major(operations[output].shape)
            program.outputs.append(program.store(elements[output], buffer))
            program.ends.append(len(program.steps))
    return program


def _stored_pointwise(structure: Structure) -> set[int]:
    """Return the operations that fusing would compute more than once for each element.

    The backward pass computes again all that is fused, so special functions are stored too.
    """
    users: defaultdict[int, set[Hashable]] = defaultdict(set)
    depth: defaultdict[int, int] = defaultdict(int)
    repeated, stored = set(), set()
    for k, place in enumerate(structure.outputs):
        users[place].add(("output", k))
    for place, operation in reversed(list(enumerate(structure.operations))):
        is_shared = len(users[place]) > 1 or place in repeated or depth[place] > _MAX_FUSED_DEPTH
        is_dear = operation.op == "pointwise" and operation.static in SPECIAL
        if operation.op in ("pointwise", "take", "gather") and (is_shared or is_dear):
            stored.add(place)
            users[place], depth[place] = {place}, 0
        for k, source in enumerate(operation.inputs):
            if operation.op not in _FUSED:
                users[source].add((place, k))
                if operation.op == "reduce" and operation.static[0] == "amax":
                    repeated.add(source)  # Its gradient compares the same bits again.
                continue
            users[source] |= users[place]
            depth[source] = max(depth[source], depth[place] + 1)
            is_broadcast = operation.op == "view" and (place in repeated or _broadcasts(operation))
            if is_broadcast or operation.op in ("take", "gather"):
                repeated.add(source)
    return stored


def _broadcasts(view: Operation) -> bool:
    read = {source for source, _, _ in view.static}
    return any(size != ONE and dim not in read for dim, size in enumerate(view.shape))


def _view(operation: Operation, inputs: list[Element], index: Index) -> Expr:
    def position(axis: tuple[int | None, int, bool], start: int) -> Expr:
        source, step, is_shifted = axis
        stepped = integer(0) if source is None else Expr.of("imul", index[source], integer(step))
        return Expr.of("iadd", stepped, slot(start)) if is_shifted else stepped

    return inputs[0](tuple(map(position, operation.static, operation.offsets)))


def _gather(operation: Operation, inputs: list[Element], index: Index) -> Expr:
    dim, stop = operation.static[0], sum(operation.static)
    return inputs[0]((*index[:dim], Expr.of("to_int", inputs[1](index[dim:stop])), *index[stop:]))


_FUSED: dict[str, Callable[[Operation, list[Element], Index], Expr]] = {
    "view": _view,
    "gather": _gather,
    "pointwise": lambda op, inputs, index: Expr.of(op.static, *(x(index) for x in inputs)),
    "iota": lambda op, _, index: Expr.of("to_float", index[op.static]),
    "take": lambda _, inputs, index: inputs[0]((Expr.of("to_int", inputs[1](index)),)),
}


def _reshape(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    base = program.store(inputs[0], Buffer.row_major(shapes[0]))
    return Buffer.row_major(op.shape, base=base, active=base.active)


def _cat(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    result = Buffer(op.shape)
    for part, shape, start in zip(inputs, shapes, op.offsets, strict=True):
        shifted = list(index := indices(shape))
        shifted[op.static] = Expr.of("iadd", index[op.static], slot(start))
        program.loop(shape, result[tuple(shifted)], part(index))
    return result


def _scatter(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    result, index = Buffer.row_major(op.shape, zeroed=True), indices(shapes[0])
    program.loop(shapes[0], result[(Expr.of("to_int", inputs[1](index)),)], inputs[0](index), "add")
    return result


def _reduce(program: Program, op: Operation, inputs: list[Element], shapes: list[Slots]) -> Buffer:
    combine, _ = op.static
    result = Buffer(op.shape, zeroed=combine == "add")
    if not result.zeroed:
        program.store(lambda _: number(NEUTRAL[combine]), result)
    program.loop(shapes[0], result[indices(op.shape)], inputs[0](indices(shapes[0])), combine)
    return result


_STORED = {"reshape": _reshape, "cat": _cat, "scatter": _scatter, "reduce": _reduce}
