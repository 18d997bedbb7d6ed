"""The forward pass of a slab: one vector of rows, in which each unit has one vector for each of its fields.

A lone row can have its units along the lanes instead. It goes through the same operations in the same order, so a
prediction does not depend on the rows that come with it.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from aebgpu.kernels.constants import BLOCK
from aebgpu.kernels.cpu import simd
from aebgpu.kernels.cpu.jit import device_function, subroutine
from aebgpu.kernels.cpu.matrices import Matrix, matrix, multiply
from aebgpu.kernels.cpu.moments import rectify
from aebgpu.kernels.cpu.order import row_at
from aebgpu.kernels.cpu.simd import LANES, load, load_first, pointer, splat, store

_DEPTH = 256  # inputs whose vectors stay in L1 while every unit reads them
# Offsets into what a slab keeps for the rest of its step, and into scratch that later slabs overwrite.
_KEPT = "z", "z_var", "mean", "var"
_SCRATCH = "z_square", "cdf", "density"
_INTEGERS = "inputs", "width", "weights", "sums", "factors", *_KEPT, *_SCRATCH
_LAYER = np.dtype([*((name, np.int64) for name in _INTEGERS), ("scale", "f4")], True)


class Slabs(NamedTuple):
    """Slabs that go through each layer together. Their scratch lies as far apart as what they keep."""

    rows: int
    """In each: LANES, or one if it is a lone row."""
    count: int  # type: ignore[assignment]
    stride: int


@device_function
def together(rows: int, count: int, stride: int) -> Slabs:
    """Numba would make a type of each constant, and compile the callees again for it."""
    return Slabs(int64(rows), int64(count), stride)


@functools.lru_cache(maxsize=32)
def lay_out(sizes: tuple[int, ...]) -> np.ndarray:
    """One record a layer, and a last one whose offsets are the totals. The z are its inputs, scaled by 1/√n."""
    plan = np.zeros(len(sizes), _LAYER)
    plan["inputs"] = np.add(sizes, 1)
    plan["width"][:-1] = sizes[1:]
    plan["scale"] = plan["inputs"] ** -0.5
    width = plan["width"]
    inputs = simd.padded.py_func(plan["inputs"])
    uncertain_inputs = np.r_[0, inputs[1:]]
    plan["weights"][1:] = np.cumsum(plan["inputs"] * width)[:-1]
    plan["sums"][1:] = np.cumsum(inputs * width)[:-1]
    plan["factors"][1:] = np.cumsum((plan["inputs"] + width) * BLOCK)[:-1]
    vectors = {
        _KEPT: [inputs, uncertain_inputs, width, width],
        _SCRATCH: [inputs, uncertain_inputs, uncertain_inputs],
    }
    for fields, counts in vectors.items():
        extents = LANES * np.transpose(counts)
        starts = extents.cumsum().reshape(extents.shape) - extents
        for name, offsets in zip(fields, starts.T, strict=True):
            plan[name] = offsets
    plan["z"][-1] = max(plan["z"][-1], plan["z_square"][-1])  # so that one stride serves both
    return plan


@subroutine
def _apply_to_row(out: Any, weights: Any, stride: int, z: Any, width: int, inputs: int, add: bool) -> None:
    tile = simd.local_tile()
    for unit in range(0, width, LANES):
        total = splat(0)
        for start in range(0, inputs, LANES):
            for lane in range(LANES):
                row = weights + min(unit + lane, width - 1) * stride
                store(tile + lane * LANES, load_first(row + start, inputs - start))
            simd.transpose(tile, tile, LANES)
            for i in range(min(LANES, inputs - start)):
                total += load(tile + i * LANES) * z[start + i]
        store(out + unit, load(out + unit) + total if add else total)


@device_function
def of_slabs(at: Any, slabs: Slabs) -> Matrix:
    """A field's vectors, with a column for each slab."""
    return matrix(at, LANES, slabs.stride)


@device_function
def apply_weights(out: Any, weights: Any, z: Any, layer: Any, slabs: Slabs, add: bool) -> None:
    for start in range(0, layer.inputs, _DEPTH):
        part = weights + (layer.weights + start)
        depth = min(_DEPTH, layer.inputs - start)
        adding = add or start > 0
        if slabs.rows == 1:
            _apply_to_row(out, part, layer.inputs, z + start, layer.width, depth, adding)
        else:
            left = matrix(part, layer.inputs, 1)
            multiply(
                of_slabs(out, slabs), left, of_slabs(z + start * LANES, slabs), layer.width, depth, slabs.count, adding
            )


@device_function
def square_means(plan: Any, mean: Any, square: Any) -> None:
    """Of the weights after the first layer, whose inputs alone have no variance. `square` has a vector to spare."""
    end = plan[-1].weights
    for at in range(plan[1].weights, end, LANES):
        lanes = load_first(mean + at, end - at)
        store(square + at, lanes * lanes)


@device_function
def choose(visit: Any, order: Any, start: int, stop: int, features: int, chosen: Any) -> None:
    """Find the rows of a slab, and start to fetch them. Lanes past `stop` repeat the last row."""
    for lane in range(LANES):
        chosen[lane] = row_at(order, min(start + lane, stop - 1))
        simd.prefetch_row(pointer(visit[0]) + chosen[lane] * features, features)


@device_function
def read_inputs(row: Any, start: int, first: Any) -> Any:
    """A vector of a row's scaled inputs, which end with the bias and then zeros."""
    left = first.inputs - 1 - start
    return simd.where(simd.lane_indices() != left, load_first(row + start, left), 1) * first.scale


@device_function
def gather(x: Any, chosen: Any, first: Any, z: Any) -> None:
    tile = simd.local_tile()
    for start in range(0, first.inputs, LANES):
        for lane in range(LANES):
            store(tile + lane * LANES, read_inputs(x + chosen[lane] * (first.inputs - 1), start, first))
        simd.transpose(z + start * LANES, tile, LANES)


@subroutine
def forward(plan: Any, slabs: Slabs, mean: Any, var: Any, square: Any, kept: Any, scratch: Any) -> None:
    """From the first layer's z through weights of these means, variances and squared means."""
    for index in range(len(plan) - 1):
        layer = plan[index]
        z = kept + layer.z
        z_square = scratch + layer.z_square
        for own in range(0, slabs.count * slabs.stride, slabs.stride):
            if index == 0:
                for at in range(own, own + layer.inputs * slabs.rows, LANES):
                    store(z_square + at, load(z + at) * load(z + at))
            else:
                _rectify_inputs(plan[index - 1], layer, slabs.rows, kept + own, scratch + own)
        apply_weights(kept + layer.mean, mean, z, layer, slabs, np.False_)
        apply_weights(kept + layer.var, var, z_square, layer, slabs, np.False_)
        if index > 0:
            apply_weights(kept + layer.var, square, kept + layer.z_var, layer, slabs, np.True_)


@device_function
def _rectify_inputs(below: Any, layer: Any, rows: int, kept: Any, scratch: Any) -> None:
    scale = layer.scale
    bias = below.width * rows
    for at in range(0, bias, LANES):
        z, z_var, cdf, density = rectify(load(kept + below.mean + at), load(kept + below.var + at))
        z *= scale
        z_var *= scale * scale
        store(kept + layer.z + at, z)
        store(kept + layer.z_var + at, z_var)
        store(scratch + layer.z_square + at, z * z + z_var)
        store(scratch + layer.cdf + at, cdf)
        store(scratch + layer.density + at, density)
    store(kept + layer.z + bias, scale)
    store(kept + layer.z_var + bias, 0)
    store(scratch + layer.z_square + bias, scale * scale)
