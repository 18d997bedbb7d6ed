"""The first phase of a minibatch step: each weight's slope and curvature, summed over the rows a group at a time."""

from typing import Any, NamedTuple

import numpy as np

from aebgpu.kernels.cpu import likelihoods, simd
from aebgpu.kernels.cpu.jit import device_function, subroutine
from aebgpu.kernels.cpu.matrices import Matrix, matrix, multiply
from aebgpu.kernels.cpu.moments import rectify_backward
from aebgpu.kernels.cpu.simd import LANES, load, maximum, padded, pointer, splat, store
from aebgpu.kernels.cpu.slab import Slabs, of_slabs

GROUP = 8
"""Slabs that share one pass over the sums."""
PAIR = 2
"""Slabs that go through a layer together, and likewise vectors of inputs whose sums are taken together."""
STIFFNESS = -2 * LANES
INVERSE_REPEATS = -LANES
EXTRAS = 2 * LANES
"""The two vectors above lie just before their slab."""


class Workspace(NamedTuple):
    square: Any
    """The weights' squared means."""
    step: Any
    """The undamped move of the means."""
    velocity: Any
    spare: Any
    scratch: Any
    """For a pair of slabs."""
    slabs: Any
    """What each slab of the batch keeps."""
    slopes: Any
    """Each unit's are padded to whole vectors, as are the curvatures."""
    curvatures: Any
    tally: Any
    """For each noise, the rows' weight and the sum of ∂log Z/∂log(noise variance)."""
    factors: Any
    """For each layer, BLOCK numbers for each input and then for each unit: its row of its block."""


def room_to_spare(sizes: tuple[int, ...]) -> int:
    rows = GROUP * LANES
    return max(LANES + likelihoods.room_for_outputs(LANES * sizes[-1]), 4 * rows * (PAIR * LANES + max(sizes[1:])))


@device_function
def observe(likelihood: int, last: Any, noise: Any, visit: Any, chosen: Any, live: int, kept: Any, room: Any) -> None:
    """Replace the outputs' moments by their deltas, add to the noises' sums, and set the rows' extras."""
    targets = max(len(noise), 1)
    y = pointer(visit[1])
    weights = room.spare
    outputs = likelihoods.locate_outputs(LANES, last.width * LANES, kept + last.mean, kept + last.var, weights + LANES)
    for lane in range(LANES):
        weights[lane] = pointer(visit[2])[chosen[lane]] if visit[2] else 1
        for k in range(targets):
            outputs.y[k * LANES + lane] = y[chosen[lane] * targets + k]
    for k in range(len(noise)):
        store(outputs.noise + k * LANES, noise[k, 1] / (noise[k, 0] - 1))
    likelihoods.differentiate(likelihood, outputs)

    weight = simd.load_first(weights, live)
    times, inverse = likelihoods.repeats(outputs, weight)
    bent = sloped = splat(0)
    for at in range(0, outputs.size, LANES):
        var = load(outputs.var + at)
        slope = load(outputs.slope + at)
        curvature = load(outputs.curvature + at)
        bent += var * maximum(curvature, 0)
        sloped += var * slope * slope
        store(outputs.mean + at, times * slope)
        store(outputs.var + at, 0.5 * times * (slope * slope - curvature))
    store(kept + STIFFNESS, maximum(bent / maximum(sloped, 1e-20), 1))
    store(kept + INVERSE_REPEATS, inverse)
    for k in range(len(noise)):
        count, change = simd.totals(weight, weight * load(outputs.d_noise + k * LANES))
        room.tally[2 * k] += count
        room.tally[2 * k + 1] += change


@device_function
def _apply_transposed(out: Any, weights: Any, deltas: Any, layer: Any, slabs: Slabs) -> None:
    transposed = matrix(weights + layer.weights, 1, layer.inputs)
    multiply(
        of_slabs(out, slabs), transposed, of_slabs(deltas, slabs), layer.inputs - 1, layer.width, slabs.count, np.False_
    )


@device_function
def backward(below: Any, layer: Any, mean: Any, var: Any, kept: Any, slabs: Slabs, room: Any) -> None:
    """Replace the moments of the layer below by their deltas."""
    d_mean = kept + below.mean
    d_var = kept + below.var
    through_vars = room.scratch + layer.z_square  # which the forward pass is done with
    _apply_transposed(d_mean, mean, kept + layer.mean, layer, slabs)
    _apply_transposed(d_var, room.square, kept + layer.var, layer, slabs)
    _apply_transposed(through_vars, var, kept + layer.var, layer, slabs)
    scale = layer.scale
    for own in range(0, slabs.count * slabs.stride, slabs.stride):
        for at in range(own, own + below.width * LANES, LANES):
            z = load(kept + layer.z + at)
            cdf = load(room.scratch + layer.cdf + at)
            density = load(room.scratch + layer.density + at)
            through_var = load(through_vars + at)
            by_mean = (load(d_mean + at) + 2 * z * through_var) * scale
            by_var = (load(d_var + at) + through_var) * (scale * scale)
            by_mean, by_var = rectify_backward(z * (1 / scale), cdf, density, by_mean, by_var)
            store(d_mean + at, by_mean)
            store(d_var + at, by_var)


@subroutine
def transposed(to: Any, vectors: Any, strips: int, slabs: Slabs) -> Matrix:
    """From `strips` × LANES `vectors` of rows in each slab, to `strips` vectors for each row."""
    tile = LANES * LANES
    for strip in range(strips):
        for index in range(slabs.count):
            simd.transpose(
                to + (strip * slabs.count + index) * tile, vectors + index * slabs.stride + strip * tile, LANES
            )
    return matrix(to, LANES, slabs.count * tile)


@device_function
def by_rows(at: Any, slabs: Slabs) -> Matrix:
    """Numbers with a column for each row of the slabs."""
    return matrix(at, slabs.count * LANES, 1)


@device_function
def add_layer(layer: Any, mean: Any, group: Any, slabs: Slabs, room: Any) -> None:
    """`ops.pbp.minibatch.batch_sums`, as products of the units' deltas with a pair of vectors of inputs at a time."""
    rows = slabs.count * LANES
    inputs = room.spare
    squares = inputs + rows * PAIR * LANES
    d_means = by_rows(squares + rows * PAIR * LANES, slabs)
    d_vars = by_rows(d_means.at + rows * layer.width, slabs)
    curvatures = by_rows(d_vars.at + rows * layer.width, slabs)
    through_var = matrix(curvatures.at + rows * layer.width, PAIR * LANES, LANES)
    for index in range(slabs.count):
        kept = group + index * slabs.stride
        for unit in range(layer.width):
            d_mean = load(kept + layer.mean + unit * LANES)
            twice_d_var = 2 * load(kept + layer.var + unit * LANES)
            at = unit * rows + index * LANES
            store(d_means.at + at, d_mean)
            store(d_vars.at + at, twice_d_var)
            store(curvatures.at + at, d_mean * load(kept + INVERSE_REPEATS) * d_mean - twice_d_var)

    stride = padded(layer.inputs)
    is_first = layer.weights == 0  # its inputs have no variance
    for start in range(0, stride, PAIR * LANES):
        strips = min(PAIR, (stride - start) // LANES)
        slopes = matrix(room.slopes + layer.sums + start, stride, LANES)
        z = transposed(inputs, group + layer.z + start * LANES, strips, slabs)
        multiply(slopes, d_means, z, layer.width, rows, strips, np.True_)
        if not is_first:
            z_var = transposed(squares, group + layer.z_var + start * LANES, strips, slabs)
            multiply(through_var, d_vars, z_var, layer.width, rows, strips, np.False_)
            for unit in range(layer.width):
                own_mean = mean + layer.weights + unit * layer.inputs + start
                for i in range(0, strips * LANES, LANES):
                    to = slopes.at + unit * stride + i
                    weights = simd.load_first(own_mean + i, layer.inputs - start - i)
                    store(to, load(to) + weights * load(through_var.at + unit * through_var.down + i))
        for at in range(0, strips * rows * LANES, LANES):
            square = load(inputs + at) * load(inputs + at)
            store(squares + at, square if is_first else square + load(squares + at))
        to_curvatures = matrix(room.curvatures + layer.sums + start, stride, LANES)
        multiply(to_curvatures, curvatures, matrix(squares, z.down, z.across), layer.width, rows, strips, np.True_)
