"""Device functions that take a tile of rows through one layer, forward or back. `ops/network.py` defines them.

Tiles are (units, rows): with the weights on the left of each product, a few rows fill Hopper's tensor cores.
`weights` points to a network's planes of means and variances, and `records` (1, rows) to each row's record.
The threads of a program read what the others wrote there, so callers put a barrier between one layer and the next.
"""

import triton
import triton.language as tl

from aebgpu.kernels.triton import visits
from aebgpu.kernels.triton.moments import rectify, rectify_backward
from aebgpu.kernels.triton.tiles import rounded

_DEPTH = tl.constexpr(16)
_GATHERED = tl.constexpr(128)


@triton.jit
def add_dot(total: tl.tensor, left: tl.tensor, right: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    PRECISION: tl.constexpr = PLAN.precision
    return tl.dot(rounded(left, PRECISION), rounded(right, PRECISION), total, input_precision=PRECISION)


@triton.jit
def tile_of_units(tile: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    return tile * LAYER.tile + tl.arange(0, LAYER.tile)[:, None]


@triton.jit
def load_weights(plane: tl.tensor, unit: tl.tensor, feature: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    return tl.load(plane + LAYER.weights + unit * LAYER.depth + feature, unit < LAYER.width, 0.0)


@triton.jit
def _as_inputs(mean: tl.tensor, feature: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    return tl.where(feature == INPUTS, 1.0, mean) * (INPUTS + 1) ** -0.5


@triton.jit
def _read_inputs(x: tl.tensor, feature: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    return _as_inputs(tl.load(x + feature, feature < LAYER.inputs, 0.0), feature, LAYER.inputs)


@triton.jit
def locate(visit: tl.tensor, row: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Pointers (1, rows) to rows of the network's `x`."""
    return visits.floats(visit, visits.X) + row[None, :] * PLAN.layers[0].inputs


@triton.jit
def gather(x: tl.tensor, records: tl.tensor, LAYER: tl.constexpr) -> None:
    """Start each record with the first layer's inputs."""
    for first in range(0, LAYER.depth, _GATHERED):
        feature = first + tl.arange(0, _GATHERED)[:, None]
        tl.store(records + feature, _read_inputs(x, feature, LAYER), feature < LAYER.depth)


@triton.jit
def linear(
    weights: tl.tensor, rows: tl.tensor, unit: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr, FROM_X: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The units' moments before the ReLU. `rows` points to records or, with `FROM_X`, into the user's `x`."""
    mean = tl.zeros((unit.shape[0], rows.shape[1]), tl.float32)
    var = tl.zeros_like(mean)
    for first in range(0, LAYER.depth, _DEPTH):
        feature = first + tl.arange(0, _DEPTH)
        weight_mean = load_weights(weights, unit, feature[None, :], LAYER)
        weight_var = load_weights(weights + PLAN.plane, unit, feature[None, :], LAYER)
        z = _read_inputs(rows, feature[:, None], LAYER) if FROM_X else tl.load(rows + LAYER.source + feature[:, None])
        mean = add_dot(mean, weight_mean, z, PLAN)
        var = add_dot(var, weight_var, z * z, PLAN)
        if not LAYER.is_first:
            z_var = tl.load(rows + LAYER.source + LAYER.depth + feature[:, None])
            var = add_dot(var, weight_mean * weight_mean + weight_var, z_var, PLAN)
    return mean, var


@triton.jit
def activate(mean: tl.tensor, var: tl.tensor, unit: tl.tensor, LAYER: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The next layer's inputs, and the `cdf` and `density` of the ReLU."""
    mean, var, cdf, _, density = rectify(mean, var)
    return _as_inputs(mean, unit, LAYER.units), var * (1 / (LAYER.units + 1)), cdf, density


@triton.jit
def forward(
    weights: tl.tensor, records: tl.tensor, tile: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr,
    FOR_BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Record the moments that a tile of units passes on. What `backward` needs waits in the planes of derivatives."""
    unit = tile_of_units(tile, LAYER)
    planes, inside = records + LAYER.planes + unit, unit < LAYER.width
    mean, var = linear(weights, records, unit, LAYER, PLAN, False)
    if not LAYER.is_last:
        mean, var, cdf, density = activate(mean, var, unit, LAYER)
        if FOR_BACKWARD:
            tl.store(planes + 2 * LAYER.width, cdf, inside)
            tl.store(planes + 3 * LAYER.width, density, inside)
    tl.store(planes, mean, inside)
    tl.store(planes + LAYER.width, var, inside)


@triton.jit
def backward(
    weights: tl.tensor, records: tl.tensor, tile: tl.tensor, LAYER: tl.constexpr, ABOVE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Record the derivatives by a tile of a hidden layer's units, from those of the layer above."""
    unit = tile_of_units(tile, LAYER)
    planes, inside = records + LAYER.planes + unit, unit < LAYER.width
    by_mean = tl.zeros(planes.shape, tl.float32)
    by_var, through_var = tl.zeros_like(by_mean), tl.zeros_like(by_mean)
    for first in range(0, ABOVE.width, _DEPTH):
        above = first + tl.arange(0, _DEPTH)
        transposed = weights + ABOVE.weights + above[None, :] * ABOVE.depth + unit
        weight_mean, weight_var = tl.load(transposed, inside, 0.0), tl.load(transposed + PLAN.plane, inside, 0.0)
        deltas = records + ABOVE.planes + 2 * ABOVE.width + above[:, None]
        d_var = tl.load(deltas + ABOVE.width)
        by_mean = add_dot(by_mean, weight_mean, tl.load(deltas), PLAN)
        through_var = add_dot(through_var, weight_var, d_var, PLAN)
        by_var = add_dot(by_var, weight_mean * weight_mean + weight_var, d_var, PLAN)

    SCALE: tl.constexpr = (LAYER.units + 1) ** -0.5
    z, cdf = tl.load(planes, inside, 0.0), tl.load(planes + 2 * LAYER.width, inside, 0.0)
    density = tl.load(planes + 3 * LAYER.width, inside, 0.0)
    by_mean, by_var = rectify_backward(
        z * (1 / SCALE), cdf, 1 - cdf, density, (by_mean + 2 * z * through_var) * SCALE, by_var * (SCALE * SCALE)
    )
    tl.debug_barrier()  # every thread has read what the derivatives replace
    tl.store(planes + 2 * LAYER.width, by_mean, inside)
    tl.store(planes + 3 * LAYER.width, by_var, inside)


@triton.jit
def derivative_along(
    weights: tl.tensor, step: tl.tensor, records: tl.tensor, tile: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """How fast each row's log Z changes as the means of a tile of units move along `step`."""
    unit = tile_of_units(tile, LAYER)
    deltas, inside = records + LAYER.planes + 2 * LAYER.width + unit, unit < LAYER.width
    mean_change = tl.zeros(deltas.shape, tl.float32)
    var_change = tl.zeros_like(mean_change)
    for first in range(0, LAYER.depth, _DEPTH):
        feature = first + tl.arange(0, _DEPTH)
        move, inputs = load_weights(step, unit, feature[None, :], LAYER), records + LAYER.source + feature[:, None]
        mean_change = add_dot(mean_change, move, tl.load(inputs), PLAN)
        if not LAYER.is_first:
            move *= load_weights(weights, unit, feature[None, :], LAYER)
            var_change = add_dot(var_change, move, tl.load(inputs + LAYER.depth), PLAN)
    change = mean_change * tl.load(deltas, inside, 0.0)
    if not LAYER.is_first:
        change += 2 * var_change * tl.load(deltas + LAYER.width, inside, 0.0)
    return tl.sum(change, 0)
