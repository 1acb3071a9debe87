"""The machine code around a compiled loss: noise, minibatches and Adam, with no allocation."""

import functools
import math
from collections.abc import Callable

import numba
import numpy as np
from numba import types
from numpy import ndarray
from numpy.random import Generator

from gpnuts.runtime.numba_cache import machine_code
from gpnuts.sampling.nuts.kernel import call, helper

# The cells of a clock: all finite steps, Adam's, and the latest in a row that were not finite.
STEPS, UPDATES, FAILURES = range(3)
FORGETTING = 9.0  # The average of the params lags by one in this many of the steps so far.
RUNNING = 2  # This many numbers follow the params. The gradient holds their next values.


@helper
def fill_noise(rng: Generator, noise: ndarray, needs: tuple, orders: ndarray) -> None:
    """Write normals, uniforms, and each plate's minibatch: the start of its shuffled order."""
    normals, uniforms, plates = needs
    for i in range(normals):
        noise[i] = rng.standard_normal()
    place, first = max(normals, 1), 0
    for i in range(uniforms):
        noise[place + i] = rng.random()
    place += max(uniforms, 1)
    for k in range(len(plates)):
        size, count = plates[k, 0], plates[k, 1]
        for i in range(count):
            here, there = first + i, first + i + int(rng.random() * (size - i))
            orders[here], orders[there] = orders[there], orders[here]
            noise[place + i] = orders[here]
        place, first = place + count, first + size


@helper
def blend(target: ndarray, kept: float, source: ndarray, added: float) -> None:
    """Write a weighted sum of `target` and the start of `source` to `target`."""
    for i in range(len(target)):
        target[i] = kept * target[i] + added * source[i]


@helper
def adam(values: ndarray, slopes: ndarray, moments: ndarray, settings: tuple, step: int) -> None:
    """Move `values` as `torch.optim.Adam` does."""
    rate, first_memory, second_memory, floor = settings
    length = rate / (1.0 - math.pow(first_memory, step))
    correction = 1.0 / math.sqrt(1.0 - math.pow(second_memory, step))
    firsts, seconds = moments[0], moments[1]
    for i in range(len(slopes)):
        slope = slopes[i] + 1e-140  # Moments that decay to denormal numbers would be slow.
        firsts[i] += (1.0 - first_memory) * (slope - firsts[i])
        seconds[i] += (1.0 - second_memory) * (slope * slope - seconds[i])
        values[i] -= length * firsts[i] / (math.sqrt(seconds[i]) * correction + floor)


def run(
    loss: tuple,
    needs: tuple,
    settings: tuple,
    num_samples: int,
    max_failures: int,
    rng: Generator,
    point: ndarray,
    gradient: ndarray,
    slopes: ndarray,
    moments: ndarray,
    average: ndarray,
    orders: ndarray,
    clock: ndarray,
    losses: ndarray,
) -> int:
    """Take one step for each entry of `losses`, and return how many were taken.

    A step whose loss or gradient is not finite changes no param, and its loss is NaN.

    Args:
        loss: The address, the fallback address and the context of an `Evaluator`.
        needs: The numbers of normals and uniforms, and each plate's size and subsample size.
        settings: Adam's learning rate, betas and epsilon. At a rate of NaN, no param changes.
        num_samples: The draws that each step averages.
        max_failures: The run ends after this many steps in a row that are not finite.
        rng: Gives the noise.
        point: The params, the running means and the noise.
        gradient: Workspace for that of the params and the running means.
        slopes: Receives the last step's gradient for the params.
        moments: Adam's, `[2, params]`.
        average: That of the params over the latest steps.
        orders: Each plate's rows in any order, end to end.
        clock: See `STEPS`.
        losses: Receives each step's.
    """
    function, fallback, context = loss
    size, noise, share = len(slopes), point[len(gradient) :], 1.0 / num_samples
    for step in range(len(losses)):
        total = 0.0
        for sample in range(num_samples):
            fill_noise(rng, noise, needs, orders)
            where = point.ctypes.data, gradient.ctypes.data, losses.ctypes.data + 8 * step
            # Numba supplies the first argument of `call`.
            if call(function, context, where[0], where[1], where[2]):  # type: ignore
                if call(fallback, context, where[0], where[1], where[2]):  # type: ignore
                    return step
                for i in range(len(gradient)):
                    total += 0.0 * gradient[i]
            total += share * losses[step]
            if not math.isfinite(total):
                break
            blend(slopes, 1.0 if sample else 0.0, gradient, share)
            for i in range(size, size + RUNNING):
                point[i] = gradient[i]
        if math.isfinite(total):
            losses[step], clock[FAILURES] = total, 0
            weight = FORGETTING / (clock[STEPS] + FORGETTING)
            clock[STEPS] += 1
            blend(average, 1.0 - weight, point, weight)
            if not math.isnan(settings[0]):
                clock[UPDATES] += 1
                adam(point, slopes, moments, settings, clock[UPDATES])
        else:
            losses[step] = math.nan
            clock[FAILURES] += 1
            if clock[FAILURES] >= max_failures:
                return step + 1
    return len(losses)


@functools.cache
def compiled_run() -> Callable[..., int]:
    """Return `run` as machine code."""
    vector, whole = types.float64[::1], types.int64
    signature = (
        types.UniTuple(whole, 3),
        types.Tuple((whole, whole, whole[:, ::1])),
        types.UniTuple(types.float64, 4),
        *(whole, whole, numba.typeof(np.random.default_rng(0))),
        *(vector, vector, vector, types.float64[:, ::1], vector, whole[::1], whole[::1], vector),
    )
    return machine_code(run, signature)
