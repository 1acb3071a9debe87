"""The machine code: leapfrog, tree, jumps, leaps and dual averaging, with no GIL or allocation.

The dynamics run in whitened coordinates, where the momentum is standard normal. All compiled
functions share this file because Numba's disk cache watches only the file of its entry point.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray
from numpy.random import Generator

from gpnuts.runtime.numba_cache import machine_code

# The rows of a point. The first two are in the potential's own coordinates.
POSITION, GRADIENT, WHITE_POSITION, WHITE_GRADIENT, MOMENTUM = range(5)
# The points of a block: its ends in the order they were built, and its candidate draw.
FIRST, LAST, CANDIDATE = range(3)
# The numbers of a block: its candidate's potential and energy, and its total weight.
VALUE, ENERGY, LOG_WEIGHT = range(3)
# The cells of a monitor.
TRANSITIONS, STOP = range(2)
STATISTICS = ("lp", "energy", "step_size", "tree_depth", "n_steps", "acceptance_rate", "diverging")
LP, DRAW_ENERGY, STEP_SIZE, TREE_DEPTH, N_STEPS, ACCEPTANCE_RATE, DIVERGING = range(7)

MAX_ENERGY_ERROR = 1000.0  # Beyond it, a trajectory has diverged.
TYPICAL_ENERGY_ERROR = 2.0  # Beyond it, a point is too far out to inform the metric.
STEP_JITTER = 0.1  # Keeps trajectories from resonating with the target.
STEP_DAMPING, STEP_DELAY, STEP_MEMORY = 0.25, 10.0, 0.75  # Dual averaging's gamma, t0 and kappa.
HOPELESS_ACCEPTANCE, STEP_CUT = 0.01, 4.0
LEAP_SIZE = 2.5  # About the width of a weak prior, on unconstrained coordinates.
FAR_SQUARES = 80.0  # A jump lands further than this from its centre once in 10¹² attempts.

# Helpers need no Python wrappers or reference counts, which would double the compile time.
helper = numba.njit(
    error_model="numpy",
    fastmath={"reassoc", "contract"},
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    _nrt=False,
)  # type: ignore[call-overload]


@intrinsic
def call(_: Any, function: Any, context: Any, position: Any, gradient: Any, value: Any) -> Any:
    """Call `int32 function(context, position, gradient, value)`, all given as addresses."""

    def emit(_: Any, builder: Any, __: Any, addresses: list[Any]) -> Any:
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.IntType(32), [pointer] * 4).as_pointer()
        arguments = [builder.inttoptr(address, pointer) for address in addresses[1:]]
        return builder.call(builder.inttoptr(addresses[0], kind), arguments)

    return types.int32(function, context, position, gradient, value), emit


@helper
def copy(source: ndarray, target: ndarray) -> None:
    """Copy the leading rows of `source` that `target` has room for."""
    for row in range(target.shape[0]):
        for i in range(target.shape[1]):
            target[row, i] = source[row, i]


@helper
def dot(left: ndarray, right: ndarray) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@helper
def add(target: ndarray, factor: float, source: ndarray) -> None:
    for i in range(len(target)):
        target[i] += factor * source[i]


@helper
def stretch(vector: ndarray, metric: tuple) -> None:
    """Multiply `vector` in place by the low-rank part of the metric's square root."""
    _, axes, lengths = metric
    for k in range(len(lengths)):
        add(vector, (lengths[k] - 1.0) * dot(axes[k], vector), axes[k])


@helper
def evaluate_value(function: int, potential: tuple, point: ndarray, numbers: ndarray) -> bool:
    """Call one of the potential's functions at a point's position; return whether that worked."""
    _, _, fallback, context, monitor, power = potential
    position, gradient = point[POSITION].ctypes.data, point[GRADIENT].ctypes.data
    # Numba supplies the first argument of `call`.
    status: int = call(function, context, position, gradient, numbers.ctypes.data)  # type: ignore
    if status != 0:
        status = call(fallback, context, position, gradient, numbers.ctypes.data)  # type: ignore
    numbers[VALUE] *= power
    return status == 0 and monitor[STOP] == 0


@helper
def evaluate(potential: tuple, metric: tuple, point: ndarray, numbers: ndarray) -> bool:
    """Fill in the value and gradients at a point's position; return whether that worked."""
    function, _, _, _, _, power = potential
    worked = evaluate_value(function, potential, point, numbers)
    for i in range(point.shape[1]):
        point[WHITE_GRADIENT, i] = power * metric[0][i] * point[GRADIENT, i]
    stretch(point[WHITE_GRADIENT], metric)
    return worked


@helper
def leapfrog(
    potential: tuple, metric: tuple, step: float, point: ndarray, numbers: ndarray
) -> bool:
    """Move `point` by a signed step and note its value and energy; return whether that worked."""
    momentum = point[MOMENTUM]
    add(momentum, -0.5 * step, point[WHITE_GRADIENT])
    add(point[WHITE_POSITION], step, momentum)
    velocity = point[GRADIENT]  # Free until the next evaluation.
    for i in range(len(velocity)):
        velocity[i] = momentum[i]
    stretch(velocity, metric)
    for i in range(len(velocity)):
        point[POSITION, i] += step * metric[0][i] * velocity[i]
    worked = evaluate(potential, metric, point, numbers)
    add(momentum, -0.5 * step, point[WHITE_GRADIENT])
    numbers[ENERGY] = numbers[VALUE] + 0.5 * dot(momentum, momentum)
    return worked


@helper
def turns(earlier: ndarray, later: ndarray, step: float) -> bool:
    """Whether two points, in the order they were built, have begun to approach each other."""
    at_earlier = at_later = 0.0
    for i in range(earlier.shape[1]):
        gap = later[WHITE_POSITION, i] - earlier[WHITE_POSITION, i]
        at_earlier += gap * earlier[MOMENTUM, i]
        at_later += gap * later[MOMENTUM, i]
    return step * at_earlier < 0.0 or step * at_later < 0.0


@helper
def join(blocks: ndarray, numbers: ndarray, top: int, step: float, uniform: float) -> bool:
    """Join block `top` to the one below it; return whether the two make a U-turn."""
    old, new = blocks[top - 1], blocks[top]
    turned = (
        turns(old[FIRST], new[LAST], step)
        or turns(old[FIRST], new[FIRST], step)
        or turns(old[LAST], new[LAST], step)
    )
    odds = math.exp(numbers[top, LOG_WEIGHT] - numbers[top - 1, LOG_WEIGHT])
    # Block 0 is the trajectory itself, where favouring the new half moves the chain further.
    chance = odds if top == 1 else 1.0 / (1.0 + 1.0 / odds)
    if uniform < chance:
        copy(new[CANDIDATE], old[CANDIDATE])
        numbers[top - 1, VALUE] = numbers[top, VALUE]
        numbers[top - 1, ENERGY] = numbers[top, ENERGY]
    if odds < 1.0:
        numbers[top - 1, LOG_WEIGHT] += math.log1p(odds)
    else:
        numbers[top - 1, LOG_WEIGHT] = numbers[top, LOG_WEIGHT] + math.log1p(1.0 / odds)
    copy(new[LAST], old[LAST])
    return turned


@helper
def transition(
    potential: tuple,
    metric: tuple,
    step: float,
    rng: Generator,
    blocks: ndarray,
    numbers: ndarray,
    visited: ndarray,
    statistics: ndarray,
) -> bool:
    """Replace the candidate of block 0 by the next draw; return whether that worked.

    `blocks` is a stack. Block 0 is the trajectory, and those above it are the finished parts of
    its next doubling: as in a binary counter, each new point joins all blocks of equal size.
    """
    start = blocks[0, CANDIDATE]
    for i in range(start.shape[1]):
        start[WHITE_POSITION, i] = 0.0
        start[MOMENTUM, i] = rng.standard_normal()
    energy = numbers[0, VALUE] + 0.5 * dot(start[MOMENTUM], start[MOMENTUM])
    numbers[0, ENERGY], numbers[0, LOG_WEIGHT] = energy, 0.0
    copy(start, blocks[0, FIRST])
    copy(start, blocks[0, LAST])
    for slot in range(len(visited)):
        copy(start, visited[slot])

    size, top, depth, accepted = 1, 0, 0, 0.0
    turned = diverged = False
    while not turned and (top > 0 or depth < len(blocks) - 1):
        if top == 0:
            depth += 1
            if rng.random() < 0.5:  # Grow from the other end.
                step = -step
                copy(blocks[0, FIRST], blocks[1, FIRST])
                copy(blocks[0, LAST], blocks[0, FIRST])
                copy(blocks[1, FIRST], blocks[0, LAST])
        top += 1
        size += 1
        point = blocks[top, LAST]
        copy(blocks[top - 1, LAST], point)
        if not leapfrog(potential, metric, step, point, numbers[top]):
            return False
        error = numbers[top, ENERGY] - energy
        if not math.isfinite(error) or error > MAX_ENERGY_ERROR:
            diverged = True
            break
        accepted += math.exp(-error) if error > 0.0 else 1.0
        if error < TYPICAL_ENERGY_ERROR:  # Spread the slots evenly over this doubling.
            copy(point, visited[(((size - 1) * len(visited)) >> (depth - 1)) - len(visited)])
        numbers[top, LOG_WEIGHT] = -error
        copy(point, blocks[top, FIRST])
        copy(point, blocks[top, CANDIDATE])
        carry = size
        while carry & 1 == 0 and not turned:
            turned = join(blocks, numbers, top, step, rng.random())
            top -= 1
            carry >>= 1

    statistics[LP], statistics[DRAW_ENERGY] = -numbers[0, VALUE], numbers[0, ENERGY]
    statistics[STEP_SIZE], statistics[TREE_DEPTH] = abs(step), depth
    statistics[N_STEPS], statistics[ACCEPTANCE_RATE] = size - 1, accepted / (size - 1)
    statistics[DIVERGING] = 1.0 if diverged else 0.0
    return True


@helper
def proposal_density(jumps: tuple, slow: ndarray) -> float:
    """Return the density of a jump's proposal in its leading coordinates, up to a constant."""
    _, _, centres, widths, _ = jumps
    total = 0.0
    for centre in range(len(centres)):
        squares, volume = 0.0, 1.0
        for k in range(len(slow)):
            gap = (slow[k] - centres[centre, k]) / widths[centre, k]
            squares += gap * gap
            volume *= widths[centre, k]
            if squares > FAR_SQUARES:
                break
        else:
            total += math.exp(-0.5 * squares) / volume
    return total


@helper
def take_trial(blocks: ndarray, numbers: ndarray, bar: float) -> bool:
    """Make block 1's candidate that of block 0, if their densities' ratio is above `bar`."""
    gain = numbers[0, VALUE] - numbers[1, VALUE]
    is_taken = math.isfinite(gain) and bar < math.exp(gain)
    if is_taken:
        copy(blocks[1, CANDIDATE], blocks[0, CANDIDATE])
        numbers[0, VALUE] = numbers[1, VALUE]
    return is_taken


@helper
def jump(
    potential: tuple,
    metric: tuple,
    jumps: tuple,
    attempts: int,
    rng: Generator,
    blocks: ndarray,
    numbers: ndarray,
) -> bool:
    """Try to move the candidate of block 0 by the fields of a `Jumps`; return whether that worked.

    Each attempt is an independence Metropolis-Hastings step in the slow coordinates.
    """
    readers, movers, centres, widths, is_whole = jumps
    # Half the time only the slowest few jump, which is accepted more often.
    size = min(len(readers), 1 + int(rng.random() * 2 * len(readers)))
    size = len(readers) if is_whole else size
    position, trial = blocks[0, CANDIDATE, POSITION], blocks[1, CANDIDATE]
    here, there = blocks[1, FIRST, POSITION, :size], blocks[1, LAST, POSITION, :size]
    for k in range(size):
        here[k] = dot(readers[k], position)
    density = proposal_density(jumps, here)
    for _ in range(attempts):
        copy(blocks[0, CANDIDATE], trial)
        centre = int(rng.random() * len(centres))
        for k in range(size):
            there[k] = centres[centre, k] + widths[centre, k] * rng.standard_normal()
            add(trial[POSITION], there[k] - here[k], movers[k])
        if not evaluate_value(potential[1], potential, trial, numbers[1]):
            return False
        new_density = proposal_density(jumps, there)
        if take_trial(blocks, numbers, rng.random() * new_density / density):
            density = new_density
            for k in range(size):
                here[k] = there[k]
    return evaluate(potential, metric, blocks[0, CANDIDATE], numbers[0])


@helper
def leap(
    potential: tuple, metric: tuple, count: int, rng: Generator, blocks: ndarray, numbers: ndarray
) -> bool:
    """Try long Metropolis steps in single coordinates of block 0's candidate, as `jump` does.

    They need no learning, so they reach modes that no chain has seen.
    """
    trial = blocks[1, CANDIDATE]
    for _ in range(count):
        copy(blocks[0, CANDIDATE], trial)
        trial[POSITION, int(rng.random() * trial.shape[1])] += LEAP_SIZE * rng.standard_normal()
        if not evaluate_value(potential[1], potential, trial, numbers[1]):
            return False
        take_trial(blocks, numbers, rng.random())
    return evaluate(potential, metric, blocks[0, CANDIDATE], numbers[0])


def run(
    potential: tuple,
    metric: tuple,
    jumps: tuple,
    attempts: int,
    leaps: int,
    step_size: float,
    target_accept: float,
    rng: Generator,
    blocks: ndarray,
    numbers: ndarray,
    positions: ndarray,
    square_moves: ndarray,
    visited: ndarray,
    statistics: ndarray,
) -> float:
    """Make one transition for each row of `positions`, from the candidate of block 0.

    Args:
        potential: The four addresses of an `Evaluator`, a monitor's cells, and the power of the
            density to sample.
        metric: The fields of a `Metric`.
        jumps: The fields of a `Jumps`.
        attempts: How many jumps to try before each transition.
        leaps: How many leaps.
        step_size: The first step size.
        target_accept: What dual averaging aims for; 0 keeps the step size.
        rng: The chain's random numbers.
        blocks: Workspace `[max depth + 1, 3, 5, dim]`.
        numbers: Workspace `[max depth + 1, 3]`.
        positions: Receives the draws, `[draws, dim]`.
        square_moves: Sums each coordinate's squared change in a transition, `[dim]`.
        visited: Receives positions and gradients along the latest trajectories,
            `[trajectories, points, 2, dim]`.
        statistics: Receives `STATISTICS`, `[draws, 7]`.

    Returns:
        The step size to go on with, or NaN if the potential or the monitor stopped the chain.
    """
    if not evaluate(potential, metric, blocks[0, CANDIDATE], numbers[0]):
        return math.nan
    centre = log_step = average = math.log(step_size)
    shortfall = count = 0.0
    for draw in range(len(positions)):
        if attempts and not jump(potential, metric, jumps, attempts, rng, blocks, numbers):
            return math.nan
        if leaps and not leap(potential, metric, leaps, rng, blocks, numbers):
            return math.nan
        step = math.exp(log_step) * (1.0 + STEP_JITTER * (2.0 * rng.random() - 1.0))
        trail = visited[draw % len(visited)]
        copy(blocks[0, CANDIDATE], positions[draw : draw + 1])
        if not transition(potential, metric, step, rng, blocks, numbers, trail, statistics[draw]):
            return math.nan
        for i, value in enumerate(blocks[0, CANDIDATE, POSITION]):
            square_moves[i] += (value - positions[draw, i]) * (value - positions[draw, i])
            positions[draw, i] = value
        potential[4][TRANSITIONS] += 1
        if target_accept == 0.0:
            continue
        acceptance = statistics[draw, ACCEPTANCE_RATE]
        if count == 0.0 and acceptance < HOPELESS_ACCEPTANCE:  # Find a step that moves at all.
            centre = log_step = average = log_step - math.log(STEP_CUT)
        else:
            count += 1.0
            shortfall += (target_accept - acceptance - shortfall) / (count + STEP_DELAY)
            log_step = centre - shortfall * math.sqrt(count) / STEP_DAMPING
            average += (log_step - average) / count**STEP_MEMORY
    return math.exp(average) if target_accept > 0.0 else step_size


@functools.cache
def compiled_run() -> Callable[..., float]:
    """Return `run` as machine code."""
    vector, matrix, hypercube = (types.Array(types.float64, rank, "C") for rank in (1, 2, 4))
    signature = (
        types.Tuple((*[types.int64] * 4, types.int64[::1], types.float64)),
        types.Tuple((vector, matrix, vector)),
        types.Tuple((*[matrix] * 4, types.boolean)),
        types.int64,
        types.int64,
        types.float64,
        types.float64,
        numba.typeof(np.random.default_rng(0)),
        *(hypercube, matrix, matrix, vector, hypercube, matrix),
    )
    return machine_code(run, signature)
