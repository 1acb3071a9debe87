"""Compiles a structure into the two entry points that the native backend calls."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpnuts.compiler.cache import cached
from gpnuts.compiler.native.backward import backward
from gpnuts.compiler.native.jit import assemble, processor
from gpnuts.compiler.native.llvm import BOOLEAN, INTEGER, POINTER, Function, Module, Value, Variable
from gpnuts.compiler.native.loops import write_step
from gpnuts.compiler.native.lowering import lower
from gpnuts.compiler.native.memory import Array, Table
from gpnuts.compiler.native.program import Buffer, Step
from gpnuts.compiler.native.traversal import schedule
from gpnuts.compiler.trace.aot import scalar_gradients
from gpnuts.compiler.trace.structure import Structure

_FLUSH_DENORMALS = 0x8040


@dataclass
class Binary:
    """A compiled structure, which serves every size.

    Both entry points have the type `SIGNATURE`, with a `Memory`'s table as their context.
    `evaluate` gives the value and gradient. `report` gives the value and fills the reports.

    Attributes:
        code: The LLVM IR.
        imports: The functions of SciPy that it calls.
        constants: For each constant's place in the structure, its place in the table.
        outputs: The places in the table of the value, the status and each report.
    """

    code: str
    object_file: bytes
    imports: list[str]
    arrays: list[Array]
    constants: dict[int, int]
    outputs: list[int]


def build(structure: Structure) -> Binary:
    """Lower, differentiate and compile `structure`."""
    program = lower(structure)
    schedule(program)
    backward_steps = backward(program, cached("scalar gradients", scalar_gradients))
    module, table, names = Module(), Table(structure.slots), dict[Step, str]()
    for kind, steps in (("forward", program.steps), ("backward", backward_steps)):
        for count, step in enumerate(steps):
            names[step] = f"{kind}.{count}"
            body = functools.partial(write_step, table=table, step=step)
            module.define(names[step], [(POINTER, 1)], body, public=False)

    def entry(f: Function, *parameters: Value, with_gradient: bool) -> Value:
        context, position, gradient, value = parameters

        def read(place: int, kind: str = INTEGER) -> Value:
            return context.element(place, INTEGER).load(kind=kind)

        def address(buffer: Buffer) -> Value:
            return read(table.place(buffer), POINTER)

        def run(steps: list[Step]) -> None:
            for step in steps:
                f.call(names[step], [context])

        length, plain = read(program.position.shape[0]) * 8, f.constant(0, BOOLEAN)
        zeros = [read(table.zeroed, POINTER), f.constant(0, "i8"), read(table.zeroed + 1), plain]
        f.call("llvm.memset.p0.i64", zeros)
        f.call("llvm.memcpy.p0.p0.i64", [address(program.position), position, length, plain])
        with _denormals_flushed(f):
            run(program.steps[: program.ends[1 if with_gradient else -1]])
            value.store(result := address(program.outputs[0]).load())
            is_finite = f.intrinsic("fabs", result) < float("inf")
            if with_gradient:
                with f.when(is_finite):
                    run(backward_steps)
                source = address(program.position.adjoint)
                f.call("llvm.memcpy.p0.p0.i64", [gradient, source, length, plain])
        # A divergence comes before the guards: an underflow can flip one without any branch.
        return is_finite.select(address(program.outputs[1]).load(), 0.0).cast("fptosi", "i32")

    for name in ("evaluate", "report"):
        write_entry = functools.partial(entry, with_gradient=name == "evaluate")
        module.define(name, [(POINTER, 1)] * 4, write_entry, public=True)
    code = str(module)
    return Binary(
        code=code,
        object_file=assemble(code),
        imports=[name for name in module.functions if ".cython_" in name],
        constants={k: table.places[x] for k, x in program.constants.items() if x in table.places},
        outputs=[table.place(output) for output in program.outputs],
        arrays=table.arrays(),
    )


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
