"""The first phase of a minibatch step: each weight's slope and curvature, summed over the rows a group at a time."""

from typing import Any, NamedTuple

import numpy as np

from aebgpu.kernels.cpu import likelihoods, shuffles, simd, slab
from aebgpu.kernels.cpu.jit import device_function
from aebgpu.kernels.cpu.moments import rectify_backward
from aebgpu.kernels.cpu.shuffles import QUAD
from aebgpu.kernels.cpu.simd import LANES, load, maximum, padded, pointer, splat, store

GROUP = 8
"""Slabs that share one pass over the sums."""
STIFFNESS = -2 * LANES
INVERSE_REPEATS = -LANES
EXTRAS = 2 * LANES
"""The two vectors above lie just before their slab."""


class Workspace(NamedTuple):
    square: Any
    """The weights' squared means."""
    step: Any
    spare: Any
    scratch: Any
    """For each slab of a group."""
    slabs: Any
    """What each slab of the batch keeps."""
    slopes: Any
    """Each unit's are padded to whole vectors, as are the curvatures."""
    curvatures: Any
    tally: Any
    """For each noise, the rows' weight and the sum of ∂log Z/∂log(noise variance)."""


def room_to_spare(sizes: tuple[int, ...]) -> int:
    rows = GROUP * LANES
    return max(LANES + likelihoods.room_for_outputs(LANES * sizes[-1]), 2 * rows * (LANES + max(sizes[1:])))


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
def _apply_transposed(out: Any, weights: Any, deltas: Any, layer: Any) -> None:
    units = layer.inputs - 1
    slab.multiply(out, LANES, weights + layer.weights, 1, layer.inputs, deltas, LANES, units, layer.width, np.False_)


@device_function
def backward(below: Any, layer: Any, mean: Any, var: Any, kept: Any, scratch: Any, room: Any) -> None:
    """Replace the moments of the layer below by their deltas."""
    d_mean = kept + below.mean
    d_var = kept + below.var
    _apply_transposed(d_mean, mean, kept + layer.mean, layer)
    _apply_transposed(d_var, room.square, kept + layer.var, layer)
    _apply_transposed(room.spare, var, kept + layer.var, layer)
    scale = layer.scale
    for at in range(0, below.width * LANES, LANES):
        z = load(kept + layer.z + at)
        cdf = load(scratch + layer.cdf + at)
        density = load(scratch + layer.density + at)
        through_var = load(room.spare + at)
        by_mean = (load(d_mean + at) + 2 * z * through_var) * scale
        by_var = (load(d_var + at) + through_var) * (scale * scale)
        by_mean, by_var = rectify_backward(z * (1 / scale), cdf, density, by_mean, by_var)
        store(d_mean + at, by_mean)
        store(d_var + at, by_var)


@device_function
def add_first_layer(plan: Any, group: Any, slabs: int, room: Any) -> None:
    """Its sums are two matrix products, of the units' slopes with the inputs and their curvatures with the squares."""
    first = plan[0]
    slab_size = plan[-1].z + EXTRAS
    rows = slabs * LANES
    inputs = room.spare
    squares = inputs + rows * LANES
    slopes = squares + rows * LANES
    curvatures = slopes + rows * first.width
    for index in range(slabs):
        kept = group + index * slab_size
        for unit in range(first.width):
            slope = load(kept + first.mean + unit * LANES)
            curvature = slope * load(kept + INVERSE_REPEATS) * slope - 2 * load(kept + first.var + unit * LANES)
            store(slopes + unit * rows + index * LANES, slope)
            store(curvatures + unit * rows + index * LANES, curvature)
    stride = padded(first.inputs)
    for i in range(0, stride, LANES):
        for index in range(slabs):
            simd.transpose(inputs + index * LANES * LANES, group + index * slab_size + first.z + i * LANES, LANES)
        for at in range(0, rows * LANES, LANES):
            store(squares + at, load(inputs + at) * load(inputs + at))
        slab.multiply(room.slopes + i, stride, slopes, rows, 1, inputs, LANES, first.width, rows, np.True_)
        slab.multiply(room.curvatures + i, stride, curvatures, rows, 1, squares, LANES, first.width, rows, np.True_)


@device_function
def _add_rows(sums: Any, mean: Any, inputs: Any, at: int, deltas: Any, weighted: bool) -> Any:
    """For one weight, with g = δm z + 2 δv m vz: add g to its slope, and g² − 2 δv (z² + vz) to its curvature."""
    slope, curvature = sums
    z, z_var, z_square = inputs
    d_mean, twice_d_var, inverse = deltas
    g = d_mean * load(z + at) + mean * (twice_d_var * load(z_var + at))
    curvature -= twice_d_var * load(z_square + at)
    return slope + g, curvature + g * (g * inverse if weighted else g)


@device_function
def add_layer(layer: Any, total: Any, mean: Any, group: Any, slabs: int, weighted: bool, room: Any) -> None:
    """The sums of a later layer, for a quad of weights at a time."""
    slope_quads = simd.local_tile()
    curvature_quads = simd.local_tile()
    means = simd.local_tile()
    for start in range(0, layer.inputs, LANES):
        for unit in range(layer.width):
            store(means, simd.load_first(mean + layer.weights + unit * layer.inputs + start, layer.inputs - start))
            for i in range(0, min(LANES, layer.inputs - start), QUAD):
                a = b = c = d = splat(0), splat(0)
                at = (start + i) * LANES
                for index in range(slabs):
                    kept = group + index * (total.z + EXTRAS)
                    scratch = room.scratch + index * total.z_square
                    inputs = kept + layer.z, kept + layer.z_var, scratch + layer.z_square
                    d_mean = load(kept + layer.mean + unit * LANES)
                    d_var = load(kept + layer.var + unit * LANES)
                    deltas = d_mean, d_var + d_var, load(kept + INVERSE_REPEATS)
                    a = _add_rows(a, means[i], inputs, at, deltas, weighted)
                    b = _add_rows(b, means[i + 1], inputs, at + LANES, deltas, weighted)
                    c = _add_rows(c, means[i + 2], inputs, at + 2 * LANES, deltas, weighted)
                    d = _add_rows(d, means[i + 3], inputs, at + 3 * LANES, deltas, weighted)
                store(slope_quads + i // QUAD * LANES, shuffles.quad_sums(a[0], b[0], c[0], d[0]))
                store(curvature_quads + i // QUAD * LANES, shuffles.quad_sums(a[1], b[1], c[1], d[1]))
            at = layer.sums + unit * padded(layer.inputs) + start
            store(room.slopes + at, load(room.slopes + at) + shuffles.join_quad_sums(slope_quads))
            store(room.curvatures + at, load(room.curvatures + at) + shuffles.join_quad_sums(curvature_quads))
