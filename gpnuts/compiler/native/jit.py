"""From LLVM IR to machine code in this process."""

import functools
import threading
from collections.abc import Sequence

from llvmlite import binding
from numba.extending import get_cython_function_address

_LOCK = threading.RLock()  # LLVM's global context serves one thread at a time.


@functools.cache
def processor() -> tuple[str, str, str]:
    """Return the target triple, the CPU's name and its features."""
    features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def _target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, cpu, features = processor()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)


def assemble(code: str) -> bytes:
    """Optimise a module and return it as an object file."""
    with _LOCK:
        machine, module = _target_machine(), binding.parse_assembly(code)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The loops are written vectorised, so the tidying passes of -O1 are all they need.
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)


class Library:
    """An object file, loaded for as long as this lives.

    Args:
        object_file: From `assemble`.
        imports: The functions of SciPy that it calls, as `linalg.cython_blas.dgemm`.
    """

    def __init__(self, object_file: bytes, imports: Sequence[str]) -> None:
        for symbol in imports:
            address = get_cython_function_address(*f"scipy.{symbol}".rsplit(".", 1))
            binding.add_symbol(symbol, address)
        with _LOCK:
            empty = binding.parse_assembly("")
            self._engine = binding.create_mcjit_compiler(empty, _target_machine())
            self._engine.add_object_file(binding.ObjectFileRef.from_data(object_file))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)
