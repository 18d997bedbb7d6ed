"""Device functions that take a tile of rows through one layer, forward or back. `ops/pbp/network.py` defines them.

Tiles are (units, rows): with the weights on the left of each product, a few rows fill Hopper's tensor cores.
`weights` points to a network's planes of means and variances, and `records` (1, rows) to each row's record.
The threads of a program read what the others wrote there, so callers put a barrier between one layer and the next.
"""

import triton
import triton.language as tl

from aebgpu.kernels.triton import visits
from aebgpu.kernels.triton.moments import rectify, rectify_backward
from aebgpu.kernels.triton.plan import Layer
from aebgpu.kernels.triton.tiles import pad, rounded

_DEPTH = tl.constexpr(16)
_GATHERED = tl.constexpr(128)


@triton.jit
def add_dot(total: tl.tensor, left: tl.tensor, right: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    PRECISION: tl.constexpr = PLAN.precision
    return tl.dot(rounded(left, PRECISION), rounded(right, PRECISION), total, input_precision=PRECISION)


@triton.jit
def tile_of_units(tile: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    return tile * GROUP.tile + tl.arange(0, GROUP.tile)[:, None]


@triton.jit
def _load_weights(plane: tl.tensor, unit: tl.tensor, feature: tl.tensor, layer: Layer) -> tl.tensor:
    return tl.load(plane + layer.weights + unit * layer.depth + feature, unit < layer.height, 0.0)


@triton.jit
def _thin_weights(plane: tl.tensor, output: tl.tensor, layer: Layer, GROUP: tl.constexpr) -> tl.tensor:
    """One output's weights, as a column."""
    feature = tl.arange(0, GROUP.thin_inputs)
    return tl.load(plane + layer.weights + output * layer.depth + feature, feature < layer.depth, 0.0)[:, None]


@triton.jit
def _bias_apart(plane: tl.tensor, output: tl.tensor, layer: Layer, GROUP: tl.constexpr) -> tl.tensor:
    """The weight that is not in that column, if `GROUP.bias_is_apart`."""
    return tl.load(plane + layer.weights + output * layer.depth + GROUP.thin_inputs)


@triton.jit
def _thin_inputs(records: tl.tensor, layer: Layer, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    feature = tl.arange(0, GROUP.thin_inputs)[:, None]
    inputs = records + layer.source + feature
    return tl.load(inputs, feature < layer.depth, 0.0), tl.load(inputs + layer.depth, feature < layer.depth, 0.0)


@triton.jit
def _as_inputs(mean: tl.tensor, feature: tl.tensor, count: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(feature == count, 1.0, mean) * scale


@triton.jit
def _read_inputs(x: tl.tensor, feature: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    """The load is flat because Triton 3.6 buffers an unaligned tile by columns, with 16-way bank conflicts."""
    at, real = tl.broadcast(x[:, None] + feature[None, :], feature[None, :] < FEATURES)
    flat = tl.load(tl.ravel(at), tl.ravel(real), 0.0)
    return _as_inputs(tl.reshape(flat, at.shape).T, feature[:, None], FEATURES, (FEATURES + 1) ** -0.5)


@triton.jit
def locate(visit: tl.tensor, row: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Pointers (rows,) into the network's `x`."""
    return visits.floats(visit, visits.X) + row * PLAN.features


@triton.jit
def gather(x: tl.tensor, records: tl.tensor, FEATURES: tl.constexpr) -> None:
    """Start each record with the first layer's inputs."""
    depth = pad(FEATURES + 1)
    for first in range(0, depth, _GATHERED):
        feature = first + tl.arange(0, _GATHERED)[:, None]
        mean = tl.load(x[None, :] + feature, feature < FEATURES, 0.0)
        tl.store(records + feature, _as_inputs(mean, feature, FEATURES, (FEATURES + 1) ** -0.5), feature < depth)


@triton.jit
def linear(
    weights: tl.tensor, rows: tl.tensor, unit: tl.tensor, layer: Layer, GROUP: tl.constexpr, PLAN: tl.constexpr,
    FROM_X: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The units' moments before the ReLU. `rows` are the records or, with `FROM_X`, what `locate` returned."""
    mean = tl.zeros((unit.shape[0], rows.shape[-1]), tl.float32)
    var = tl.zeros_like(mean)
    tl.assume(layer.depth > 0)  # a path around a loop makes ptxas run the tensor-core instructions one at a time
    for first in range(0, layer.depth, _DEPTH):
        feature = first + tl.arange(0, _DEPTH)
        weight_mean = _load_weights(weights, unit, feature[None, :], layer)
        weight_var = _load_weights(weights + PLAN.plane, unit, feature[None, :], layer)
        z = _read_inputs(rows, feature, PLAN.features) if FROM_X else tl.load(rows + layer.source + feature[:, None])
        mean = add_dot(mean, weight_mean, z, PLAN)
        var = add_dot(var, weight_var, z * z, PLAN)
        if not GROUP.is_first:
            z_var = tl.load(rows + layer.source + layer.depth + feature[:, None])
            var = add_dot(var, weight_mean * weight_mean + weight_var, z_var, PLAN)
    return mean, var


@triton.jit
def thin_linear(
    weights: tl.tensor, z: tl.tensor, z_var: tl.tensor, output: tl.tensor, layer: Layer, GROUP: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The moments (1, rows) of one output of a thin layer."""
    weight_mean = _thin_weights(weights, output, layer, GROUP)
    weight_var = _thin_weights(weights + PLAN.plane, output, layer, GROUP)
    mean = tl.sum(weight_mean * z, 0, keep_dims=True)
    var = tl.sum(weight_var * z * z + (weight_mean * weight_mean + weight_var) * z_var, 0, keep_dims=True)
    if GROUP.bias_is_apart:
        mean += _bias_apart(weights, output, layer, GROUP) * (GROUP.thin_inputs + 1) ** -0.5
        var += _bias_apart(weights + PLAN.plane, output, layer, GROUP) * (1 / (GROUP.thin_inputs + 1))
    return mean, var


@triton.jit
def activate(mean: tl.tensor, var: tl.tensor, unit: tl.tensor, layer: Layer) -> tuple[tl.tensor, ...]:
    """The next layer's inputs, and the `cdf` and `density` of the ReLU."""
    mean, var, cdf, _, density = rectify(mean, var)
    return _as_inputs(mean, unit, layer.units, layer.scale), var * (layer.scale * layer.scale), cdf, density


@triton.jit
def _record_bias_input(records: tl.tensor, layer: Layer) -> None:
    """For a layer whose units fill their tiles. Otherwise the place after the last unit is in one."""
    unit = layer.height + tl.arange(0, 16)[:, None]
    tl.store(records + layer.planes + unit, _as_inputs(0.0, unit, layer.units, layer.scale))
    tl.store(records + layer.planes + layer.width + unit, 0.0)


@triton.jit
def forward(
    weights: tl.tensor, records: tl.tensor, tile: tl.tensor, layer: Layer, GROUP: tl.constexpr, PLAN: tl.constexpr,
    FOR_BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Record the moments that a tile of units passes on. What `backward` needs waits in the planes of derivatives."""
    if GROUP.thin_inputs > 0:
        z, z_var = _thin_inputs(records, layer, GROUP)
        for output in range(layer.units):
            mean, var = thin_linear(weights, z, z_var, output, layer, GROUP, PLAN)
            tl.store(records + layer.planes + output, mean)
            tl.store(records + layer.planes + layer.width + output, var)
    else:
        unit = tile_of_units(tile, GROUP)
        planes = records + layer.planes + unit
        mean, var = linear(weights, records, unit, layer, GROUP, PLAN, False)
        if not GROUP.is_last:
            mean, var, cdf, density = activate(mean, var, unit, layer)
            if FOR_BACKWARD:
                tl.store(planes + 2 * layer.width, cdf, unit < layer.height)
                tl.store(planes + 3 * layer.width, density, unit < layer.height)
            if (layer.units % GROUP.tile == 0) & (tile == 0):
                _record_bias_input(records, layer)
        tl.store(planes, mean, unit < layer.width)
        tl.store(planes + layer.width, var, unit < layer.width)


@triton.jit
def _linear_backward(
    weights: tl.tensor, records: tl.tensor, feature: tl.tensor, z: tl.tensor, layer: Layer, GROUP: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The derivatives by the moments of some of a layer's inputs, whose means are `z`."""
    deltas = records + layer.planes + 2 * layer.width
    by_mean = tl.zeros_like(z)
    by_var = tl.zeros_like(z)
    if GROUP.thin_inputs > 0:
        for output in range(layer.units):
            weight_mean = _thin_weights(weights, output, layer, GROUP)
            weight_var = _thin_weights(weights + PLAN.plane, output, layer, GROUP)
            d_var = tl.load(deltas + layer.width + output)
            by_mean += weight_mean * tl.load(deltas + output) + 2 * weight_var * d_var * z
            by_var += (weight_mean * weight_mean + weight_var) * d_var
    else:
        through_var = tl.zeros_like(z)
        tl.assume(layer.height > 0)
        for first in range(0, layer.height, _DEPTH):
            unit = first + tl.arange(0, _DEPTH)
            transposed = weights + layer.weights + unit[None, :] * layer.depth + feature
            weight_mean = tl.load(transposed, feature < layer.depth, 0.0)
            weight_var = tl.load(transposed + PLAN.plane, feature < layer.depth, 0.0)
            d_var = tl.load(deltas + layer.width + unit[:, None])
            by_mean = add_dot(by_mean, weight_mean, tl.load(deltas + unit[:, None]), PLAN)
            through_var = add_dot(through_var, weight_var, d_var, PLAN)
            by_var = add_dot(by_var, weight_mean * weight_mean + weight_var, d_var, PLAN)
        by_mean += 2 * z * through_var
    return by_mean, by_var


@triton.jit
def backward(
    weights: tl.tensor, records: tl.tensor, tile: tl.tensor, layer: Layer, above: Layer, GROUP: tl.constexpr,
    GROUP_ABOVE: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Record the derivatives by a tile of a hidden layer's units, from those of the layer above."""
    unit = tile_of_units(tile, GROUP)
    planes = records + layer.planes + unit
    inside = unit < layer.height
    z = tl.load(planes, inside, 0.0)
    by_mean, by_var = _linear_backward(weights, records, unit, z, above, GROUP_ABOVE, PLAN)
    cdf = tl.load(planes + 2 * layer.width, inside, 0.0)
    density = tl.load(planes + 3 * layer.width, inside, 0.0)
    by_mean, by_var = rectify_backward(
        z * (1 / layer.scale), cdf, 1 - cdf, density, by_mean * layer.scale, by_var * (layer.scale * layer.scale)
    )
    tl.debug_barrier()  # every thread has read what the derivatives replace
    tl.store(planes + 2 * layer.width, by_mean, inside)
    tl.store(planes + 3 * layer.width, by_var, inside)


@triton.jit
def derivative_along(
    weights: tl.tensor, step: tl.tensor, records: tl.tensor, tile: tl.tensor, layer: Layer, GROUP: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How fast each row's log Z changes as the means of a tile of units move along `step`."""
    deltas = records + layer.planes + 2 * layer.width
    if GROUP.thin_inputs > 0:
        z, z_var = _thin_inputs(records, layer, GROUP)
        change = tl.zeros_like(z)
        for output in range(layer.units):
            d_mean = tl.load(deltas + output)
            d_var = tl.load(deltas + layer.width + output)
            slope = thin_slope(_thin_weights(weights, output, layer, GROUP), z, z_var, d_mean, d_var)
            change += slope * _thin_weights(step, output, layer, GROUP)
            if GROUP.bias_is_apart:
                by_bias = d_mean * _bias_apart(step, output, layer, GROUP) * (GROUP.thin_inputs + 1) ** -0.5
                change += tl.where(tl.arange(0, GROUP.thin_inputs)[:, None] == 0, by_bias, 0.0)
    else:
        unit = tile_of_units(tile, GROUP)
        mean_change = tl.zeros((unit.shape[0], records.shape[1]), tl.float32)
        var_change = tl.zeros_like(mean_change)
        tl.assume(layer.depth > 0)
        for first in range(0, layer.depth, _DEPTH):
            feature = first + tl.arange(0, _DEPTH)
            inputs = records + layer.source + feature[:, None]
            move = _load_weights(step, unit, feature[None, :], layer)
            mean_change = add_dot(mean_change, move, tl.load(inputs), PLAN)
            if not GROUP.is_first:
                move *= _load_weights(weights, unit, feature[None, :], layer)
                var_change = add_dot(var_change, move, tl.load(inputs + layer.depth), PLAN)
        change = mean_change * tl.load(deltas + unit, unit < layer.height, 0.0)
        if not GROUP.is_first:
            change += 2 * var_change * tl.load(deltas + layer.width + unit, unit < layer.height, 0.0)
    return tl.sum(change, 0)


@triton.jit
def thin_slope(
    weight_mean: tl.tensor, z: tl.tensor, z_var: tl.tensor, d_mean: tl.tensor, d_var: tl.tensor
) -> tl.tensor:
    """Each row's ∂log Z/∂m for the weights of one output."""
    return d_mean * z + 2 * d_var * weight_mean * z_var
