"""The native backend: a recording, run as machine code."""

import functools

import numpy as np

from gpnuts.compiler.cache import cached
from gpnuts.compiler.native.codegen import Binary, build
from gpnuts.compiler.native.jit import Library
from gpnuts.compiler.native.memory import Layout, Memory
from gpnuts.compiler.potential import SIGNATURE, Evaluator, Potential
from gpnuts.compiler.primitives.matrices import LAPACK_ABOVE
from gpnuts.compiler.trace.recorder import Density
from gpnuts.compiler.trace.structure import Recording, Structure


@functools.lru_cache(maxsize=64)
def _load(structure: Structure) -> tuple[Binary, Library]:
    binary = cached(repr(structure), lambda: build(structure))
    return binary, Library(binary.object_file, binary.imports)


class NativePotential(Potential):
    """A potential in machine code, which holds no GIL and allocates nothing."""

    backend = "native"
    thread_safe = True

    def __init__(self, density: Density, start: np.ndarray, recording: Recording) -> None:
        super().__init__(density, start)
        self._recording = recording
        self._arguments += (recording,)
        self._binary, self._library = _load(self._recording.structure)
        self._layout = Layout(self._binary.arrays, self._recording.slots)
        self._evaluate = SIGNATURE(self._library.address("evaluate"))
        self._report = SIGNATURE(self._library.address("report"))
        self._idle: list[Memory] = []
        self.bytes_per_chain = 8 * self._layout.size
        self.uses_blas_threads = recording.largest_gaussian > LAPACK_ABOVE

    @property
    def code(self) -> str:
        """The LLVM IR."""
        return self._binary.code

    def evaluator(self) -> Evaluator:
        memory = self._borrow()
        raise_error = functools.partial(self._raise_guard, memory)
        evaluate, report = map(self._library.address, ("evaluate", "report"))
        return Evaluator(evaluate, report, memory.address, raise_error, memory)

    def _values_and_reports(self, points: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        points, memory = np.ascontiguousarray(points, dtype=np.float64), self._borrow()
        sources = [memory.array(place) for place in self._binary.outputs[2:]]
        results = [np.empty((len(points), *source.shape)) for source in sources]
        values = np.empty(len(points))
        first, step, value = points.ctypes.data, 8 * self.dim, values.ctypes.data
        for k in range(len(points)):
            if self._report(memory.address, first + k * step, None, value + 8 * k):
                self._raise_guard(memory)
            for result, source in zip(results, sources, strict=True):
                result[k] = source
        self._idle.append(memory)
        return values, results

    def _value_and_grad(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        memory = self._borrow()
        memory.position[:] = position
        if self._evaluate(*memory.arguments):
            self._raise_guard(memory)
        result = float(memory.value[0]), memory.gradient.copy()
        self._idle.append(memory)
        return result

    def _borrow(self) -> Memory:
        try:
            return self._idle.pop()
        except IndexError:
            memory = Memory(self._layout, self.dim)
        for node, place in self._binary.constants.items():
            memory.array(place)[...] = self._recording.constants[node]
        return memory

    def _raise_guard(self, memory: Memory) -> None:
        raise self._recording.flipped(memory.array(self._binary.outputs[1]).item())
