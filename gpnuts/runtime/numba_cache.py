"""Numba's disk cache, for a function of one signature."""

import functools
from collections.abc import Callable
from typing import Any

import numba


def machine_code(function: Callable, signature: tuple) -> Callable[..., Any]:
    """Compile a function that holds no GIL, or load it from the cache where that can be used."""
    jit = functools.partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        compiled = jit(cache=True)(function)
        try:
            compiled.compile(signature)
        except Exception:  # A corrupt file can raise anything. This empties the cache.
            compiled.recompile()
            compiled.compile(signature)
    except (OSError, RuntimeError):  # There is nowhere to write.
        return jit(signature)(function)
    return compiled
