"""Which rows of a pass are absorbed one at a time, and which in batches. Only shapes and counts decide."""

import math

import numpy as np

from aebgpu.kernels.stack import Shape

MAX_BATCH = 16_384
_MAX_AUTOMATIC_BATCH = 4096
_MAX_ACTIVATIONS = 2**24  # in one batch
_STEP_COST = 2**19  # in the exact sweep's weight updates
_SMALLEST_BATCH, _BATCH_THAT_ALWAYS_PAYS = 16, 128


def step_bounds(shape: Shape, batch_size: int | str, absorbed: int, count: int, sweeping: bool = True) -> np.ndarray:
    """Positions that split `count` rows: those before the first go through the exact sweep, the rest into batches.

    An automatic batch is the rows absorbed so far over twice the hidden units: units that move together overshoot
    if a batch is much more. It starts once it is large enough to be quicker, or at once without `sweeping`.
    """
    largest = max(min(MAX_BATCH, _MAX_ACTIVATIONS // sum(shape.sizes)), 1)
    if batch_size == 1:
        return np.array([count])
    if not isinstance(batch_size, str):
        return np.r_[0 : count : min(batch_size, largest), count].astype(np.int64)

    growth, largest = 1 / (2 * sum(shape.sizes[1:-1])), min(largest, _MAX_AUTOMATIC_BATCH)
    smallest = min(max(_STEP_COST // shape.weights, _SMALLEST_BATCH), _BATCH_THAT_ALWAYS_PAYS)
    if not sweeping:
        smallest = _SMALLEST_BATCH
    bounds = [min(max(math.ceil(smallest / growth) - absorbed, 0), count) if sweeping else 0]
    if sweeping and count - bounds[0] < smallest:
        return np.array([count])
    while bounds[-1] < count:
        batch = max(int((absorbed + bounds[-1]) * growth), smallest) // _SMALLEST_BATCH * _SMALLEST_BATCH
        bounds.append(min(bounds[-1] + min(batch, largest), count))
    return np.array(bounds)
