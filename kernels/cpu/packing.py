"""How the exact sweep keeps a network in a core's memory: room for a row, then each layer's units and weights.

Weights lie in pairs of vectors, LANES means and then their variances. A hidden layer has one more unit, which is
always 1 and feeds the next layer's biases. All padding is zero.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from aebgpu.kernels.cpu import shuffles, simd
from aebgpu.kernels.cpu.jit import device_function, subroutine
from aebgpu.kernels.cpu.likelihoods import room_for_outputs
from aebgpu.kernels.cpu.shuffles import QUAD
from aebgpu.kernels.cpu.simd import LANES

PAIR = 2 * LANES
_RECORD = np.dtype(
    [*((name, np.int64) for name in ("inputs", "width", "height", "size", "start")), ("scale", "f4")], True
)


class PackedLayer(NamedTuple):
    inputs: int
    """With the bias."""
    width: int
    height: int
    """The units, padded to whole quads."""
    size: int
    """The units, padded to whole vectors."""
    scale: float
    mean: Any
    var: Any
    z: Any
    """The mean after the ReLU."""
    z_var: Any
    z_square: Any
    cdf: Any
    density: Any
    d_mean: Any
    d_var: Any
    mean_quads: Any
    """The means, part of the way through their sums across the lanes."""
    var_quads: Any
    weights: Any
    """In the first layer (vectors of units, inputs, PAIR), and in the others (vectors of inputs, height, PAIR)."""


_FIELDS = 9 + 2 * LANES // QUAD


@device_function
def locate(record: Any, memory: Any) -> PackedLayer:
    start = memory + record.start
    pitch = record.size + LANES
    return PackedLayer(
        record.inputs,
        record.width,
        record.height,
        record.size,
        record.scale,
        start,
        start + pitch,
        start + 2 * pitch,
        start + 3 * pitch,
        start + 4 * pitch,
        start + 5 * pitch,
        start + 6 * pitch,
        start + 7 * pitch,
        start + 8 * pitch,
        start + 9 * pitch,
        start + (9 + LANES // QUAD) * pitch,
        start + _FIELDS * pitch,
    )


@functools.lru_cache(maxsize=32)
def lay_out(sizes: tuple[int, ...]) -> tuple[np.ndarray, int]:
    """One record a layer, and the number of floats in all."""
    padded = simd.padded.py_func
    end = 5 * padded(sizes[0] + 1) + room_for_outputs(sizes[-1])
    records = []
    for index, (features, width) in enumerate(itertools.pairwise(sizes)):
        inputs = features + 1
        units = width + (index < len(sizes) - 2)
        height = -(-units // QUAD) * QUAD
        size = padded(units)
        records.append((inputs, width, height, size, end, inputs**-0.5))
        end += _FIELDS * (size + LANES) + 2 * (height * padded(inputs) if index else size * inputs)
    return np.array(records, _RECORD), end


@device_function
def _exchange_first(layer: Any, packed: Any, flat: Any, packing: bool) -> None:
    inputs = layer.inputs
    for unit in range(0, layer.width, LANES):
        units = min(LANES, layer.width - unit)
        if packing:
            shuffles.copy_transposed(packed + 2 * unit * inputs, PAIR, flat + unit * inputs, inputs, units, inputs)
        else:
            shuffles.copy_transposed(flat + unit * inputs, inputs, packed + 2 * unit * inputs, PAIR, inputs, units)


@device_function
def _exchange_later(layer: Any, packed: Any, flat: Any, packing: bool) -> None:
    for unit in range(layer.width):
        for i in range(0, layer.inputs, LANES):
            packed_at = packed + (2 * i * layer.height + unit * PAIR)
            flat_at = flat + (unit * layer.inputs + i)
            if packing:
                simd.store(packed_at, simd.load_first(flat_at, layer.inputs - i))
            else:
                simd.store_first(flat_at, layer.inputs - i, simd.load(packed_at))


@subroutine
def exchange(plan: Any, memory: Any, mean: Any, var: Any, packing: bool) -> None:
    """Copy flat weights into zeroed `memory` if `packing`, and otherwise back."""
    offset = 0
    for index in range(len(plan)):
        layer = locate(plan[index], memory)
        for packed, flat in ((layer.weights, mean), (layer.weights + LANES, var)):
            if index == 0:
                _exchange_first(layer, packed, flat + offset, packing)
            else:
                _exchange_later(layer, packed, flat + offset, packing)
        offset += layer.width * layer.inputs

        constant_unit = layer.width
        bias = layer.inputs - 1
        if index == 0:
            at = (constant_unit // LANES * layer.inputs + bias) * PAIR + constant_unit % LANES
        else:
            at = (bias // LANES * layer.height + constant_unit) * PAIR + bias % LANES
        if index < len(plan) - 1:
            layer.weights[at] = 1 / layer.scale
