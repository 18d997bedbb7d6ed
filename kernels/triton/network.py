"""Device functions that take a tile of rows through one layer, forward or back. `ops/pbp/network.py` defines them.

Tiles are (units, rows): with the weights on the left of each product, a few rows fill Hopper's tensor cores.
`weights` points to a network's means, `plane` before its variances, and `records` (1, rows) to each row's record.
The threads of a program read what the others wrote there, so callers put a barrier between one layer and the next.
The first layer's inputs are `CERTAIN`.
"""

import triton
import triton.language as tl

from aebgpu.kernels.triton import visits
from aebgpu.kernels.triton.moments import rectify, rectify_backward
from aebgpu.kernels.triton.plan import Layer

_DEPTH = tl.constexpr(16)
_GATHERED = tl.constexpr(128)


@triton.jit
def add_dot(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """As accurate as float32, whatever torch allows: tf32 alone would be the noise of a nearly noiseless target."""
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def tile_of_units(tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tile * TILE + tl.arange(0, TILE)[:, None]


@triton.jit
def scale_of(inputs: tl.tensor) -> tl.tensor:
    return tl.rsqrt(inputs.to(tl.float32))


@triton.jit
def locate_weights(unit: tl.tensor, feature: tl.tensor, layer: Layer) -> tuple[tl.tensor, tl.tensor]:
    """Their places in a plane, and which of them the layer has."""
    return layer.weights + unit * layer.depth + feature, (unit < layer.height) & (feature < layer.depth)


@triton.jit
def _load_weights(plane: tl.tensor, unit: tl.tensor, feature: tl.tensor, layer: Layer) -> tl.tensor:
    return tl.load(plane + layer.weights + (unit * layer.depth + feature), unit < layer.height, 0.0)


@triton.jit
def _as_inputs(mean: tl.tensor, feature: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    return tl.where(feature == inputs - 1, 1.0, mean) * scale_of(inputs)


@triton.jit
def _read_inputs(x: tl.tensor, feature: tl.tensor, first: Layer) -> tl.tensor:
    """The load is flat because Triton 3.6 buffers an unaligned tile by columns, with 16-way bank conflicts."""
    at, each = tl.broadcast(x[:, None] + feature[None, :], feature[None, :])
    flat = tl.load(tl.ravel(at), tl.ravel(each) < first.inputs - 1, 0.0)
    return tl.reshape(_as_inputs(flat, tl.ravel(each), first.inputs), at.shape).T


@triton.jit
def locate(visit: tl.tensor, row: tl.tensor, first: Layer) -> tl.tensor:
    """Pointers (rows,) into the network's `x`."""
    return visits.floats(visit, visits.X) + row * (first.inputs - 1)


@triton.jit
def gather(x: tl.tensor, records: tl.tensor, first: Layer) -> None:
    """Start each record with the first layer's inputs."""
    for start in range(0, first.depth, _GATHERED):
        feature = start + tl.arange(0, _GATHERED)[:, None]
        mean = tl.load(x[None, :] + feature, feature < first.inputs - 1, 0.0)
        tl.store(records + feature, _as_inputs(mean, feature, first.inputs), feature < first.depth)


@triton.jit
def linear(
    weights: tl.tensor, plane: tl.tensor, rows: tl.tensor, unit: tl.tensor, layer: Layer, CERTAIN: tl.constexpr,
    FROM_X: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The units' moments before the ReLU. `rows` are the records or, with `FROM_X`, what `locate` returned."""
    mean = tl.zeros((unit.shape[0], rows.shape[-1]), tl.float32)
    var = tl.zeros_like(mean)
    tl.assume(layer.depth > 0)  # a path around a loop makes ptxas run the tensor-core instructions one at a time
    for first in range(0, layer.depth, _DEPTH):
        feature = first + tl.arange(0, _DEPTH)
        weight_mean = _load_weights(weights, unit, feature[None, :], layer)
        weight_var = _load_weights(weights + plane, unit, feature[None, :], layer)
        z = _read_inputs(rows, feature, layer) if FROM_X else tl.load(rows + layer.source + feature[:, None])
        mean = add_dot(mean, weight_mean, z)
        var = add_dot(var, weight_var, z * z)
        if not CERTAIN:
            z_var = tl.load(rows + layer.source + layer.depth + feature[:, None])
            var = add_dot(var, weight_mean * weight_mean + weight_var, z_var)
    return mean, var


@triton.jit
def activate(mean: tl.tensor, var: tl.tensor, unit: tl.tensor, layer: Layer) -> tuple[tl.tensor, ...]:
    """The next layer's inputs, and the `cdf` and `density` of the ReLU."""
    mean, var, cdf, _, density = rectify(mean, var)
    scale = scale_of(layer.units + 1)
    return _as_inputs(mean, unit, layer.units + 1), var * (scale * scale), cdf, density


@triton.jit
def _record_bias_input(records: tl.tensor, layer: Layer) -> None:
    """For a layer whose units fill their tiles. Otherwise the place after the last unit is in one."""
    unit = layer.height + tl.arange(0, 16)[:, None]
    tl.store(records + layer.planes + unit, _as_inputs(0.0, unit, layer.units + 1))
    tl.store(records + layer.planes + layer.width + unit, 0.0)


@triton.jit
def forward(
    weights: tl.tensor, plane: tl.tensor, records: tl.tensor, tile: tl.tensor, layer: Layer, is_hidden: tl.tensor,
    TILE: tl.constexpr, CERTAIN: tl.constexpr, FOR_BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Record the moments that a tile of units passes on. What `backward` needs waits in the planes of derivatives."""
    unit = tile_of_units(tile, TILE)
    planes = records + layer.planes + unit
    mean, var = linear(weights, plane, records, unit, layer, CERTAIN, False)
    if is_hidden:
        mean, var, cdf, density = activate(mean, var, unit, layer)
        if FOR_BACKWARD:
            tl.store(planes + 2 * layer.width, cdf, unit < layer.height)
            tl.store(planes + 3 * layer.width, density, unit < layer.height)
        if (layer.units % TILE == 0) & (tile == 0):
            _record_bias_input(records, layer)
    tl.store(planes, mean, unit < layer.width)
    tl.store(planes + layer.width, var, unit < layer.width)


@triton.jit
def _linear_backward(
    weights: tl.tensor, plane: tl.tensor, records: tl.tensor, feature: tl.tensor, z: tl.tensor, layer: Layer
) -> tuple[tl.tensor, tl.tensor]:
    """The derivatives by the moments of some of a layer's inputs, whose means are `z`."""
    deltas = records + layer.planes + 2 * layer.width
    by_mean = tl.zeros_like(z)
    by_var = tl.zeros_like(z)
    through_var = tl.zeros_like(z)
    tl.assume(layer.height > 0)
    for first in range(0, layer.height, _DEPTH):
        unit = first + tl.arange(0, _DEPTH)
        transposed = weights + layer.weights + unit[None, :] * layer.depth + feature
        weight_mean = tl.load(transposed, feature < layer.depth, 0.0)
        weight_var = tl.load(transposed + plane, feature < layer.depth, 0.0)
        d_var = tl.load(deltas + layer.width + unit[:, None])
        by_mean = add_dot(by_mean, weight_mean, tl.load(deltas + unit[:, None]))
        through_var = add_dot(through_var, weight_var, d_var)
        by_var = add_dot(by_var, weight_mean * weight_mean + weight_var, d_var)
    return by_mean + 2 * z * through_var, by_var


@triton.jit
def backward(
    weights: tl.tensor, plane: tl.tensor, records: tl.tensor, tile: tl.tensor, layer: Layer, above: Layer,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Record the derivatives by a tile of a hidden layer's units, from those of the layer above."""
    unit = tile_of_units(tile, TILE)
    planes = records + layer.planes + unit
    inside = unit < layer.height
    z = tl.load(planes, inside, 0.0)
    by_mean, by_var = _linear_backward(weights, plane, records, unit, z, above)
    cdf = tl.load(planes + 2 * layer.width, inside, 0.0)
    density = tl.load(planes + 3 * layer.width, inside, 0.0)
    scale = scale_of(above.inputs)
    by_mean, by_var = rectify_backward(
        z * (1 / scale), cdf, 1 - cdf, density, by_mean * scale, by_var * (scale * scale)
    )
    tl.debug_barrier()  # every thread has read what the derivatives replace
    tl.store(planes + 2 * layer.width, by_mean, inside)
    tl.store(planes + 3 * layer.width, by_var, inside)


@triton.jit
def derivative_along(
    weights: tl.tensor, moves: tl.tensor, records: tl.tensor, tile: tl.tensor, layer: Layer, TILE: tl.constexpr,
    CERTAIN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How fast each row's log Z changes as the means of a tile of units move along `moves`."""
    deltas = records + layer.planes + 2 * layer.width
    unit = tile_of_units(tile, TILE)
    mean_change = tl.zeros((TILE, records.shape[1]), tl.float32)
    var_change = tl.zeros_like(mean_change)
    tl.assume(layer.depth > 0)
    for first in range(0, layer.depth, _DEPTH):
        feature = first + tl.arange(0, _DEPTH)
        inputs = records + layer.source + feature[:, None]
        move = _load_weights(moves, unit, feature[None, :], layer)
        mean_change = add_dot(mean_change, move, tl.load(inputs))
        if not CERTAIN:
            move *= _load_weights(weights, unit, feature[None, :], layer)
            var_change = add_dot(var_change, move, tl.load(inputs + layer.depth))
    change = mean_change * tl.load(deltas + unit, unit < layer.height, 0.0)
    if not CERTAIN:
        change += 2 * var_change * tl.load(deltas + layer.width + unit, unit < layer.height, 0.0)
    return tl.sum(change, 0)
