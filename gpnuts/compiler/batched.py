"""The compiler's client for a scalar function of one point that is wanted at many."""

import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler.backends.machine_code import Native
from gpnuts.compiler.passes.pruning import pruned
from gpnuts.compiler.passes.unflattening import unflattened
from gpnuts.compiler.passes.unrolling import unrolled
from gpnuts.compiler.structure import TraceInvalid
from gpnuts.compiler.trace.recorder import record
from gpnuts.runtime.limits import count_cores, free_memory
from gpnuts.runtime.threads import blas_threads

_HAND_OVER_SECONDS = 1e-4  # Less work than this is not worth another thread.
_LARGE_BYTES = 2**27


class Batched:
    """Machine code for one point, run for each of many on threads.

    No number of points needs a new recording, and a thread's workspace stays in its cache.

    Args:
        function: Takes a float64 tensor on the CPU, and returns a scalar.
        example: A point.
        long: The size of the dimension to run the innermost loops along, such as that of samples.

    Raises:
        TraceInvalid: If the function cannot be compiled.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor, long: int) -> None:
        recording = record(
            lambda x: [function(x).reshape(())],
            [example],
            [0],
            rewrite=lambda outputs: pruned(unrolled(unflattened(outputs, long), long), [example]),
        )
        self._native = Native(recording.with_long_loops(long))
        self._threads, self._seconds = min(count_cores(), torch.get_num_threads()), 0.0
        if (size := self._native.bytes_per_caller) > _LARGE_BYTES:
            self._threads = min(self._threads, free_memory() // 4 // size)
            if not self._threads:
                raise TraceInvalid(f"Compiled, it would take {size / 1e9:.1f} GB of memory.")

    def __call__(self, points: np.ndarray, with_gradients: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the values `[N]` and any gradients `[N, size]` at float64 `points` `[N, size]`.

        A value is NaN where a guard has failed, or where it or its gradient is not finite.
        """
        points, count = np.ascontiguousarray(points), len(points)
        values, gradients = np.empty(count), np.empty((count, points.shape[1] * with_gradients))
        threads = max(1, min(self._threads, count, int(count * self._seconds / _HAND_OVER_SECONDS)))
        shares = [slice(count * k // threads, count * (k + 1) // threads) for k in range(threads)]
        own, *others = ((points[x], values[x], gradients[x]) for x in shares)
        with blas_threads.limit(1):
            futures = [_pool(os.getpid()).submit(self._native.each, *share) for share in others]
            start = time.perf_counter()
            self._native.each(*own)
            self._seconds = (time.perf_counter() - start) / max(1, len(own[0]))
            for future in futures:
                future.result()
        return values, gradients

    def failed_guard(self, point: np.ndarray) -> str | None:
        """Return the line of Python that goes another way at this point, if there is one."""
        status = self._native.value_and_grad(point)[2]
        return self._native.recording.guards[status - 1] if status > 0 else None


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, because a fork has no threads."""
    return ThreadPoolExecutor(count_cores(), "gpnuts")
