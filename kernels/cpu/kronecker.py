"""A minibatch step's Kronecker factors, and the move that they shape. `ops/pbp/kronecker.py` defines them."""

from typing import Any

import numpy as np

from aebgpu.kernels.constants import BLOCK, RIDGE
from aebgpu.kernels.cpu import shuffles, simd
from aebgpu.kernels.cpu.jit import device_function, subroutine
from aebgpu.kernels.cpu.matrices import Matrix, matrix, multiply
from aebgpu.kernels.cpu.simd import LANES, load, load_first, maximum, minimum, padded, splat, sqrt, store, store_first
from aebgpu.kernels.cpu.slab import Slabs
from aebgpu.kernels.cpu.sums import GROUP, INVERSE_REPEATS, by_rows, transposed


def room_to_spare(sizes: tuple[int, ...]) -> int:
    return max(2 * BLOCK * max(BLOCK, GROUP * LANES), 2 * (max(sizes) + 2 * LANES))


@device_function
def _vectors(at: Any) -> Matrix:
    """Rows of BLOCK floats."""
    return matrix(at, BLOCK, LANES)


@subroutine
def _add_second_moments(
    factor: Any, count: int, group: Any, offset: int, slabs: Slabs, of_deltas: bool, spare: Any
) -> None:
    """Of the `count` vectors at `offset` in each slab. Deltas carry their rows' repeats already, and inputs do not."""
    rows = slabs.count * LANES
    for first in range(0, count, BLOCK):
        size = min(BLOCK, count - first)
        strips = padded(size) // LANES
        values = group + offset + first * LANES
        for index in range(slabs.count):
            inverse = load(group + index * slabs.stride + INVERSE_REPEATS)
            scale = inverse if of_deltas else 1 / inverse
            for i in range(size):
                store(spare + i * rows + index * LANES, scale * load(values + index * slabs.stride + i * LANES))
        right = transposed(spare + BLOCK * rows, values, strips, slabs)
        multiply(_vectors(factor + first * BLOCK), by_rows(spare, slabs), right, size, rows, strips, np.True_)


@device_function
def add_second_moments(layer: Any, group: Any, slabs: Slabs, room: Any) -> None:
    of_inputs = room.factors + layer.factors
    of_units = of_inputs + layer.inputs * BLOCK
    _add_second_moments(of_inputs, layer.inputs, group, layer.z, slabs, np.False_, room.spare)
    _add_second_moments(of_units, layer.width, group, layer.mean, slabs, np.True_, room.spare)


@subroutine
def _invert_factor(factor: Any, count: int, learnt: Any) -> None:
    """From second moments to inverse correlations, by Gauss-Jordan elimination. The ridge bounds every pivot."""
    for i in range(count):
        learnt[i] = np.sqrt(learnt[i] * (1 - RIDGE) / (factor[i * BLOCK + i % BLOCK] + 1e-30))
    for first in range(0, count, BLOCK):
        size = min(BLOCK, count - first)
        block = factor + first * BLOCK
        for i in range(size):
            for j in range(0, size, LANES):
                at = block + i * BLOCK + j
                store(at, load(at) * learnt[first + i] * load_first(learnt + first + j, size - j))
            block[i * BLOCK + i] = 1
        for k in range(size):
            pivot_row = block + k * BLOCK
            inverse = 1 / pivot_row[k]
            for j in range(0, size, LANES):
                store(pivot_row + j, load(pivot_row + j) * inverse)
            pivot_row[k] = 1 + inverse  # so that column k of the other rows becomes that of the inverse
            for i in range(size):
                multiple = block[i * BLOCK + k]
                for j in range(0, 0 if i == k else size, LANES):
                    at = block + i * BLOCK + j
                    store(at, load(at) - multiple * load(pivot_row + j))
            pivot_row[k] = inverse


@device_function
def invert_factors(layer: Any, var: Any, memory: Any, room: Any) -> None:
    """Once the sums and the second moments are those of the whole probe."""
    remembered = memory[0]
    new = memory[1]
    by_input = room.spare
    by_unit = by_input + padded(layer.inputs)
    for i in range(0, layer.inputs, LANES):
        store(by_input + i, 0)
    for unit in range(layer.width):
        of_unit = splat(0)
        for i in range(0, layer.inputs, LANES):
            left = layer.inputs - i
            curvature = load_first(room.curvatures + layer.sums + unit * padded(layer.inputs) + i, left)
            by_probe = load_first(var + layer.weights + unit * layer.inputs + i, left) * maximum(curvature, 0)
            learnt = minimum(by_probe * remembered / (1 + by_probe * new), 1)
            store(by_input + i, load(by_input + i) + learnt / layer.width)
            of_unit += learnt
        by_unit[unit] = simd.first(shuffles.total(of_unit)) / layer.inputs
    _invert_factor(room.factors + layer.factors, layer.inputs, by_input)
    _invert_factor(room.factors + layer.factors + layer.inputs * BLOCK, layer.width, by_unit)


@device_function
def propose(layer: Any, mean: Any, var: Any, room: Any) -> None:
    """Update a layer's variances, and find its undamped move. `room.square` gets that of the squared means."""
    stride = padded(layer.inputs)
    slopes = room.slopes + layer.sums
    stds = room.curvatures + layer.sums
    for unit in range(layer.width):
        for i in range(0, layer.inputs, LANES):
            own = var + layer.weights + unit * layer.inputs + i
            at = unit * stride + i
            old = load_first(own, layer.inputs - i)
            new = old / maximum(1 + old * load(stds + at), 0.5)
            store_first(own, layer.inputs - i, new)
            store(stds + at, sqrt(new))
            store(slopes + at, sqrt(new) * load(slopes + at))

    of_inputs = room.factors + layer.factors
    of_units = of_inputs + layer.inputs * BLOCK
    halfway = _vectors(room.spare)
    moves = _vectors(room.spare + BLOCK * BLOCK)
    for first in range(0, layer.width, BLOCK):
        units = min(BLOCK, layer.width - first)
        for start in range(0, layer.inputs, BLOCK):
            inputs = min(BLOCK, layer.inputs - start)
            strips = padded(inputs) // LANES
            scaled_slopes = matrix(slopes + first * stride + start, stride, 1)
            multiply(halfway, scaled_slopes, _vectors(of_inputs + start * BLOCK), units, inputs, strips, np.False_)
            inverse = matrix(of_units + first * BLOCK, BLOCK, 1)
            multiply(moves, inverse, halfway, units, units, strips, np.False_)
            for unit in range(units):
                for i in range(0, inputs, LANES):
                    at = layer.weights + (first + unit) * layer.inputs + start + i
                    move = load(stds + (first + unit) * stride + start + i) * load(moves.at + unit * BLOCK + i)
                    store_first(room.step + at, inputs - i, move)
                    if layer.weights > 0:  # the first layer's inputs have no variance
                        store_first(room.square + at, inputs - i, 2 * load_first(mean + at, inputs - i) * move)
