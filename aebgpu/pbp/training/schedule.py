"""Which rows of a pass are absorbed one at a time, and which in batches. No timing has a say."""

import math

import numpy as np

from aebgpu.kernels.encoding import Encoding
from aebgpu.kernels.stack import Shape

MAX_BATCH = 16_384
_MAX_AUTOMATIC_BATCH = 4096
_MAX_ACTIVATIONS = 2**24  # in one batch
_STEP_COST = 2**19  # in the exact sweep's weight updates
_MOST_CACHED_WEIGHTS = 2**16
_SMALLEST_BATCH = 16
_BATCH_THAT_ALWAYS_PAYS = 128


def sweeps_throughout(shape: Shape, encoding: Encoding) -> bool:
    """A CPU's sweep skips inputs that are zero, as most tents are. Its batches cannot, and so they are slower."""
    reads_tents = shape.sizes[0] > encoding.plain + encoding.ranked
    return reads_tents and encoding.source.is_cpu and shape.weights <= _MOST_CACHED_WEIGHTS


def step_bounds(
    shape: Shape, coupling: float, batch_size: int | None, absorbed: int, count: int, sweeping: bool
) -> np.ndarray:
    """Positions that split `count` rows: those before the first go through the exact sweep, the rest into batches.

    Weights that move together overshoot unless a batch is small beside the rows `absorbed` so far. Damping keeps
    such a step safe, but it teaches little. So batches grow with those rows: an automatic one slowly enough to match
    the exact sweep, which serves until batches are quicker (if `sweeping`), and a given one sooner.
    """
    if batch_size == 1:
        return np.array([count])
    hidden = shape.sizes[1:-1]
    smallest = _SMALLEST_BATCH
    start = 0
    if batch_size is None:
        growth = 1 / (2 * sum(hidden) * len(hidden) * coupling)
        largest = _MAX_AUTOMATIC_BATCH
        if sweeping and _STEP_COST // shape.weights > smallest:
            smallest = min(_STEP_COST // shape.weights, _BATCH_THAT_ALWAYS_PAYS)
            start = max(math.ceil(smallest / growth) - absorbed, 0)
            start = start if start + smallest <= count else count
    else:
        growth = 1 / (sum(hidden) * coupling)
        largest = min(batch_size, MAX_BATCH)
    largest = max(min(largest, _MAX_ACTIVATIONS // sum(shape.sizes)), 1)

    bounds = [start]
    while bounds[-1] < count:
        batch = max(int((absorbed + bounds[-1]) * growth), smallest) // _SMALLEST_BATCH * _SMALLEST_BATCH
        if batch >= largest:
            return np.r_[bounds, bounds[-1] + largest : count : largest, count].astype(np.int64)
        bounds.append(min(bounds[-1] + batch, count))
    return np.array(bounds)


def bounds_by_network(plans: list[np.ndarray], totals: np.ndarray, counts: list[int]) -> np.ndarray:
    """(networks, steps + 1), from each fit's `step_bounds` and the rows (fits, members) that all ranks have in total.

    This rank has `counts` of them, and takes that share of every step.
    """
    bounds = np.empty((*totals.shape, max(map(len, plans))), np.int64)
    for fit, plan in zip(bounds, plans, strict=True):
        fit[:] = plan[-1]
        fit[:, : len(plan)] = plan
    bounds = np.minimum(bounds, totals[..., None]).reshape(len(counts), -1)
    return bounds * np.array(counts)[:, None] // np.maximum(totals.reshape(-1, 1), 1)
