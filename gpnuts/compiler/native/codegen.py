"""Compiles a structure into the entry points that the native backend calls."""

import ctypes
import functools
import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from gpnuts.compiler.native.backward import backward
from gpnuts.compiler.native.jit import assemble, processor
from gpnuts.compiler.native.llvm import BOOLEAN, INTEGER, POINTER, Function, Module, Value, Variable
from gpnuts.compiler.native.loops import write_step
from gpnuts.compiler.native.lowering import lower
from gpnuts.compiler.native.memory import Array, Table
from gpnuts.compiler.native.program import Buffer, Lowering, Step
from gpnuts.compiler.native.traversal import plan_traversal
from gpnuts.compiler.scalars import Gradients
from gpnuts.compiler.structure import Structure

SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)
"""`is_in_doubt = f(context, point, gradient, value)`.

`point` holds all inputs end to end, and `gradient` receives those of the differentiated ones. A
result is in doubt if a guard has failed, or if the value or the gradient is not finite.
"""

EACH_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)
"""`each(context, points, gradients, values, count, point's size, gradient's size)`.

A value that is in doubt is NaN. A gradient's size of 0 asks for the values alone.
"""

ENTRY_POINTS = ("value", "value_and_gradient", "outputs")

_FLUSH_DENORMALS = 0x8040


@dataclass
class Binary:
    """A compiled structure, which serves every size.

    Its `ENTRY_POINTS` have the type `SIGNATURE`, with a `Memory`'s table as their context. The
    value is the first element of the first output. `outputs` leaves all of them in the memory.

    Attributes:
        code: The LLVM IR.
        imports: The functions of SciPy that it calls.
        constants: For each constant's place in the structure, its place in the table.
        outputs: The places in the table of the structure's outputs.
    """

    code: str
    object_file: bytes
    imports: list[str]
    arrays: list[Array]
    constants: dict[int, int]
    outputs: list[int]


def build(structure: Structure, primitives: Mapping[str, Lowering], gradients: Gradients) -> Binary:
    """Lower, differentiate and compile `structure`."""
    program = lower(structure, primitives)
    plan_traversal(program)
    backward_steps = backward(program, gradients) if structure.differentiated else []
    module, table, names = Module(), Table(structure.slots), dict[Step, str]()
    for kind, steps in (("forward", program.steps), ("backward", backward_steps)):
        backward_from = table.size
        for count, step in enumerate(steps):
            names[step] = f"{kind}.{count}"
            body = functools.partial(write_step, table=table, step=step)
            module.define(names[step], [(POINTER, 1)], body, public=False)

    def entry(f: Function, *parameters: Value, name: str) -> Value:
        context, point, gradient, value = parameters

        def read(place: int, kind: str = INTEGER) -> Value:
            return context.element(place, INTEGER).load(kind=kind)

        def address(buffer: Buffer) -> Value:
            return read(table.place(buffer), POINTER)

        def run(steps: list[Step]) -> None:
            for step in steps:
                f.call(names[step], [context])

        def end_to_end(start: Value, buffers: list[Buffer]) -> Iterator[tuple[Value, Value, Value]]:
            for buffer in buffers:
                size = math.prod(map(read, buffer.shape), start=f.constant(1, INTEGER))
                yield start, address(buffer), size
                start += size

        def is_finite(number: Value) -> Value:
            return f.intrinsic("fabs", number) < math.inf

        plain = f.constant(0, BOOLEAN)
        length = read(table.zeroed + 1 + (name == "value_and_gradient"))
        zeros = [read(table.zeroed, POINTER), f.constant(0, "i8"), length, plain]
        f.call("llvm.memset.p0.i64", zeros)
        for source, target, size in end_to_end(point, program.inputs):
            f.call("llvm.memcpy.p0.p0.i64", [target, source, size * 8, plain])
        with _denormals_flushed(f):
            run(program.steps[: program.ends[-1 if name == "outputs" else 1]])
            value.store(result := address(program.outputs[0]).load())
            is_sound = Variable(is_finite(result) & address(program.outputs[1]).load().equals(0.0))
            if name == "value_and_gradient":
                adjoints = [program.inputs[k].adjoint for k in structure.differentiated]
                with f.when(is_sound.get()):
                    run(backward_steps)
                for target, source, size in end_to_end(gradient, adjoints):
                    f.call("llvm.memcpy.p0.p0.i64", [target, source, size * 8, plain])
                    with f.loop(0, size, 8) as k:  # Buffers are whole cache lines.
                        slopes = (f.lanes(8) < size - k).select((source + k).load(8), 0.0)
                        is_sound.set(is_sound.get() & is_finite(slopes).fold(operator.and_))
        return is_sound.get().select(f.constant(0, "i32"), 1)

    for name in ENTRY_POINTS:
        module.define(name, [(POINTER, 1)] * 4, functools.partial(entry, name=name), public=True)
    module.define("each", [(POINTER, 1)] * 4 + [(INTEGER, 1)] * 3, _each, public=True)
    code = str(module)
    return Binary(
        code=code,
        object_file=assemble(code),
        imports=[name for name in module.functions if ".cython_" in name],
        constants={k: table.places[x] for k, x in program.constants.items() if x in table.places},
        outputs=[table.place(output) for output in program.outputs],
        arrays=table.arrays(backward_from),
    )


def _each(f: Function, context: Value, *parameters: Value) -> None:
    points, gradients, values, count, point_size, gradient_size = parameters
    for name, is_asked in (
        ("value", gradient_size.equals(0)),
        ("value_and_gradient", gradient_size > 0),
    ):
        with f.when(is_asked), f.loop(0, count) as k:
            arguments = [
                context,
                points + k * point_size,
                gradients + k * gradient_size,
                values + k,
            ]
            with f.when(f.call(name, arguments, "i32").differs(0)):
                (values + k).store(math.nan)


@contextmanager
def _denormals_flushed(f: Function) -> Iterator[None]:
    """Far-apart points give denormal covariances, on which x86 processors are very slow."""
    if not processor()[0].startswith("x86_64"):
        yield
        return
    before = Variable(f.constant(0, "i32"))
    f.call("llvm.x86.sse.stmxcsr", [before.address])
    f.call("llvm.x86.sse.ldmxcsr", [Variable(before.get() | _FLUSH_DENORMALS).address])
    yield
    f.call("llvm.x86.sse.ldmxcsr", [before.address])
