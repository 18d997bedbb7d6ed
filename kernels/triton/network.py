"""Device functions that take a tile of rows through one layer, forward or back. `ops/pbp/network.py` defines them.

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
def _load_weights(plane: tl.tensor, unit: tl.tensor, feature: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    return tl.load(plane + LAYER.weights + unit * LAYER.depth + feature, unit < LAYER.width, 0.0)


@triton.jit
def _thin_weights(plane: tl.tensor, output: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """One output's weights, as a column."""
    feature = tl.arange(0, LAYER.span)
    return tl.load(plane + LAYER.weights + output * LAYER.depth + feature, feature < LAYER.depth, 0.0)[:, None]


@triton.jit
def _thin_inputs(records: tl.tensor, LAYER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    feature = tl.arange(0, LAYER.span)[:, None]
    inputs, inside = records + LAYER.source + feature, feature < LAYER.depth
    return tl.load(inputs, inside, 0.0), tl.load(inputs + LAYER.depth, inside, 0.0)


@triton.jit
def _as_inputs(mean: tl.tensor, feature: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    return tl.where(feature == INPUTS, 1.0, mean) * (INPUTS + 1) ** -0.5


@triton.jit
def _read_inputs(x: tl.tensor, feature: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """The load is flat because Triton 3.6 buffers an unaligned tile by columns, with 16-way bank conflicts."""
    at, real = tl.broadcast(x[:, None] + feature[None, :], feature[None, :] < LAYER.inputs)
    flat = tl.load(tl.ravel(at), tl.ravel(real), 0.0)
    return _as_inputs(tl.reshape(flat, at.shape).T, feature[:, None], LAYER.inputs)


@triton.jit
def locate(visit: tl.tensor, row: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Pointers (rows,) into the network's `x`."""
    return visits.floats(visit, visits.X) + row * PLAN.layers[0].inputs


@triton.jit
def gather(x: tl.tensor, records: tl.tensor, LAYER: tl.constexpr) -> None:
    """Start each record with the first layer's inputs."""
    for first in range(0, LAYER.depth, _GATHERED):
        feature = first + tl.arange(0, _GATHERED)[:, None]
        mean = tl.load(x[None, :] + feature, feature < LAYER.inputs, 0.0)
        tl.store(records + feature, _as_inputs(mean, feature, LAYER.inputs), feature < LAYER.depth)


@triton.jit
def linear(
    weights: tl.tensor, rows: tl.tensor, unit: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr, FROM_X: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The units' moments before the ReLU. `rows` are the records or, with `FROM_X`, what `locate` returned."""
    mean = tl.zeros((unit.shape[0], rows.shape[-1]), tl.float32)
    var = tl.zeros_like(mean)
    for first in range(0, LAYER.depth, _DEPTH):
        feature = first + tl.arange(0, _DEPTH)
        weight_mean = _load_weights(weights, unit, feature[None, :], LAYER)
        weight_var = _load_weights(weights + PLAN.plane, unit, feature[None, :], LAYER)
        z = _read_inputs(rows, feature, LAYER) if FROM_X else tl.load(rows + LAYER.source + feature[:, None])
        mean = add_dot(mean, weight_mean, z, PLAN)
        var = add_dot(var, weight_var, z * z, PLAN)
        if not LAYER.is_first:
            z_var = tl.load(rows + LAYER.source + LAYER.depth + feature[:, None])
            var = add_dot(var, weight_mean * weight_mean + weight_var, z_var, PLAN)
    return mean, var


@triton.jit
def thin_linear(
    weights: tl.tensor, z: tl.tensor, z_var: tl.tensor, output: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The moments (1, rows) of one output of a thin layer."""
    weight_mean, weight_var = _thin_weights(weights, output, LAYER), _thin_weights(weights + PLAN.plane, output, LAYER)
    var = weight_var * z * z + (weight_mean * weight_mean + weight_var) * z_var
    return tl.sum(weight_mean * z, 0, keep_dims=True), tl.sum(var, 0, keep_dims=True)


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
    if LAYER.is_thin:
        z, z_var = _thin_inputs(records, LAYER)
        for output in range(LAYER.units):
            mean, var = thin_linear(weights, z, z_var, output, LAYER, PLAN)
            tl.store(records + LAYER.planes + output, mean)
            tl.store(records + LAYER.planes + LAYER.width + output, var)
    else:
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
def _linear_backward(
    weights: tl.tensor, records: tl.tensor, feature: tl.tensor, z: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The derivatives by the moments of some of a layer's inputs, whose means are `z`."""
    deltas, inside = records + LAYER.planes + 2 * LAYER.width, feature < LAYER.depth
    by_mean, by_var, through_var = tl.zeros_like(z), tl.zeros_like(z), tl.zeros_like(z)
    if LAYER.is_thin:
        for output in range(LAYER.units):
            weight_mean, d_var = _thin_weights(weights, output, LAYER), tl.load(deltas + LAYER.width + output)
            weight_var = _thin_weights(weights + PLAN.plane, output, LAYER)
            by_mean += weight_mean * tl.load(deltas + output) + 2 * weight_var * d_var * z
            by_var += (weight_mean * weight_mean + weight_var) * d_var
    else:
        for first in range(0, LAYER.width, _DEPTH):
            unit = first + tl.arange(0, _DEPTH)
            transposed = weights + LAYER.weights + unit[None, :] * LAYER.depth + feature
            weight_mean, weight_var = tl.load(transposed, inside, 0.0), tl.load(transposed + PLAN.plane, inside, 0.0)
            d_var = tl.load(deltas + LAYER.width + unit[:, None])
            by_mean = add_dot(by_mean, weight_mean, tl.load(deltas + unit[:, None]), PLAN)
            through_var = add_dot(through_var, weight_var, d_var, PLAN)
            by_var = add_dot(by_var, weight_mean * weight_mean + weight_var, d_var, PLAN)
        by_mean += 2 * z * through_var
    return by_mean, by_var


@triton.jit
def backward(
    weights: tl.tensor, records: tl.tensor, tile: tl.tensor, LAYER: tl.constexpr, ABOVE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Record the derivatives by a tile of a hidden layer's units, from those of the layer above."""
    SCALE: tl.constexpr = (LAYER.units + 1) ** -0.5
    unit = tile_of_units(tile, LAYER)
    planes, inside = records + LAYER.planes + unit, unit < LAYER.width
    z = tl.load(planes, inside, 0.0)
    by_mean, by_var = _linear_backward(weights, records, unit, z, ABOVE, PLAN)
    cdf, density = tl.load(planes + 2 * LAYER.width, inside, 0.0), tl.load(planes + 3 * LAYER.width, inside, 0.0)
    by_mean, by_var = rectify_backward(
        z * (1 / SCALE), cdf, 1 - cdf, density, by_mean * SCALE, by_var * (SCALE * SCALE)
    )
    tl.debug_barrier()  # every thread has read what the derivatives replace
    tl.store(planes + 2 * LAYER.width, by_mean, inside)
    tl.store(planes + 3 * LAYER.width, by_var, inside)


@triton.jit
def derivative_along(
    weights: tl.tensor, step: tl.tensor, records: tl.tensor, tile: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """How fast each row's log Z changes as the means of a tile of units move along `step`."""
    deltas = records + LAYER.planes + 2 * LAYER.width
    if LAYER.is_thin:
        z, z_var = _thin_inputs(records, LAYER)
        change = tl.zeros_like(z)
        for output in range(LAYER.units):
            d_mean, d_var = tl.load(deltas + output), tl.load(deltas + LAYER.width + output)
            slope = thin_slope(_thin_weights(weights, output, LAYER), z, z_var, d_mean, d_var)
            change += slope * _thin_weights(step, output, LAYER)
    else:
        unit = tile_of_units(tile, LAYER)
        mean_change = tl.zeros((unit.shape[0], records.shape[1]), tl.float32)
        var_change = tl.zeros_like(mean_change)
        for first in range(0, LAYER.depth, _DEPTH):
            feature = first + tl.arange(0, _DEPTH)
            move, inputs = _load_weights(step, unit, feature[None, :], LAYER), records + LAYER.source + feature[:, None]
            mean_change = add_dot(mean_change, move, tl.load(inputs), PLAN)
            if not LAYER.is_first:
                move *= _load_weights(weights, unit, feature[None, :], LAYER)
                var_change = add_dot(var_change, move, tl.load(inputs + LAYER.depth), PLAN)
        change = mean_change * tl.load(deltas + unit, unit < LAYER.width, 0.0)
        if not LAYER.is_first:
            change += 2 * var_change * tl.load(deltas + LAYER.width + unit, unit < LAYER.width, 0.0)
    return tl.sum(change, 0)


@triton.jit
def thin_slope(
    weight_mean: tl.tensor, z: tl.tensor, z_var: tl.tensor, d_mean: tl.tensor, d_var: tl.tensor
) -> tl.tensor:
    """Each row's ∂log Z/∂m for the weights of one output."""
    return d_mean * z + 2 * d_var * weight_mean * z_var
