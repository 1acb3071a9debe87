"""The native backend: a recording, run as machine code."""

import functools
import math
import threading

import numpy as np

from gpnuts.compiler.cache import cached
from gpnuts.compiler.native.codegen import EACH_SIGNATURE, ENTRY_POINTS, SIGNATURE, Binary, build
from gpnuts.compiler.native.jit import Library
from gpnuts.compiler.native.memory import Layout, Memory
from gpnuts.compiler.primitives import PRIMITIVES
from gpnuts.compiler.structure import Recording, Structure
from gpnuts.compiler.trace.aot import scalar_gradients
from gpnuts.runtime.garbage import note_allocation

_BUILDING = threading.Lock()  # All programs share one table of expressions.


@functools.lru_cache(maxsize=64)
def _load(structure: Structure) -> tuple[Binary, Library]:
    def build_anew() -> Binary:
        lowerings = {name: primitive.lower for name, primitive in PRIMITIVES.items()}
        return build(structure, lowerings, cached("scalar gradients", scalar_gradients))

    with _BUILDING:
        binary = cached(repr(structure), build_anew)
    return binary, Library(binary.object_file, binary.imports)


class Native:
    """Machine code that holds no GIL and allocates nothing.

    Attributes:
        code: The LLVM IR.
        addresses: Of each of the `ENTRY_POINTS`.
        bytes_per_caller: The size of one `Memory`.
    """

    name = "native"

    def __init__(self, recording: Recording) -> None:
        self.recording, structure = recording, recording.structure
        self._binary, self._library = _load(structure)
        self._layout = Layout(self._binary.arrays, recording.slots)
        self.addresses = {name: self._library.address(name) for name in ENTRY_POINTS}
        self._call = {name: SIGNATURE(address) for name, address in self.addresses.items()}
        self._each = EACH_SIGNATURE(self._library.address("each"))
        self.code, self.bytes_per_caller = self._binary.code, 8 * self._layout.size
        inputs = [k for k, operation in enumerate(structure.operations) if operation.op == "input"]
        self._sizes = [
            sum(math.prod(recording.shape(k)) for k in places)
            for places in (inputs, structure.differentiated)
        ]
        self._idle: list[Memory] = []
        note_allocation(sum(x.nbytes for x in recording.constants.values()))

    def memory(self) -> Memory:
        """Return buffers that no other caller uses, with the constants in place."""
        try:
            return self._idle.pop()
        except IndexError:
            note_allocation(self.bytes_per_caller)
            memory = Memory(self._layout, *self._sizes)
        for node, place in self._binary.constants.items():
            memory.array(place)[...] = self.recording.constants[node]
        return memory

    def value_and_grad(self, point: np.ndarray) -> tuple[float, np.ndarray, int]:
        """Return the value, the gradient and the status, which is -1 if either is not finite."""
        memory = self.memory()
        memory.point[:] = point
        status = self._call["value_and_gradient"](*memory.arguments)
        status = status and (int(memory.array(self._binary.outputs[1])) or -1)
        result = float(memory.value[0]), memory.gradient.copy(), status
        self._idle.append(memory)
        return result

    def each(self, points: np.ndarray, values: np.ndarray, gradients: np.ndarray) -> None:
        """Fill in `values` `[N]`, with NaN for one in doubt, and `gradients` `[N, size or 0]`."""
        memory, addresses = self.memory(), (x.ctypes.data for x in (points, gradients, values))
        self._each(memory.address, *addresses, *points.shape, gradients.shape[1])
        self._idle.append(memory)

    def outputs(self, points: np.ndarray) -> list[np.ndarray]:
        """Return the recording's outputs at `points` `[N, size]`, each as `[N, *shape]`."""
        points, memory = np.ascontiguousarray(points, dtype=np.float64), self.memory()
        sources = [memory.array(place) for place in self._binary.outputs]
        results = [np.empty((len(points), *source.shape)) for source in sources]
        call, (table, _, _, value) = self._call["outputs"], memory.arguments
        first, step = points.ctypes.data, 8 * points.shape[1]
        for k in range(len(points)):
            call(table, first + k * step, None, value)
            for result, source in zip(results, sources, strict=True):
                result[k] = source
        self._idle.append(memory)
        return results

    def __reduce__(self) -> tuple[type, tuple]:
        return Native, (self.recording,)  # Machine code is for one processor.
