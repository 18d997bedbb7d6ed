"""A whole step of ADF on fully connected layers, in one call. `ops/layers/adf_step.py` defines it.

A weight's `gain` is its variance times its curvature Σ (g² − 2h): the share by which the batch raises its precision.
"""

from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.adf_step import AGREEMENT, NOT_FINITE, NOT_SUMMED, NOT_THE_ROWS, ROWS, Noise, Posterior, Rows
from aebgpu.kernels.cpu import simd
from aebgpu.kernels.cpu.jit import device_function, kernel, subroutine
from aebgpu.kernels.cpu.linear import address, variance
from aebgpu.kernels.cpu.products import DEPTH, PANEL, WIDTH, multiply, pieces
from aebgpu.kernels.cpu.simd import LANES, load, load_first, maximum, padded, pointer, splat, store, store_first

# The columns of a layer's row in the table: its sizes, and then the addresses of its `Rows` and `Posterior`s.
_UNITS, _INPUTS, _MEAN, _VAR, _OUT_VAR, _D_MEAN, _D_VAR, _WEIGHT = range(8)
_BIAS = _WEIGHT + len(Posterior._fields)
_NO_BIAS = (0,) * len(Posterior._fields)


@device_function
def _total(lanes: Any) -> float:
    return simd.totals(lanes, lanes)[0]


@device_function
def _propose(posterior: Any, at: int, live: int, squares: Any, steps: Any, gains: Any) -> Any:
    """Note some weights' full steps and gains. Return the steps, and g · step, or NaN if a gain is not finite."""
    var = variance(load_first(pointer(posterior[1]) + at, live))
    slope = 0 - load_first(pointer(posterior[2]) + at, live)
    gain = var * squares + 2 * load_first(pointer(posterior[3]) + at, live)
    step = var * slope / maximum(1 + gain, 0.5)
    store_first(steps + at, live, step)
    store_first(gains + at, live, gain)
    return step, slope * step + (gain - gain)


@subroutine
def _sum_squares(layer: Any, rows: int, left: int, width: int, deltas: Any, panels: Any, sums: Any) -> None:
    """The three products of `expanded_squares` for one panel of inputs. `deltas` holds δm², δm δv and δv²."""
    units = layer[_UNITS]
    inputs = layer[_INPUTS]
    for first in range(0, rows, DEPTH):
        depth = min(DEPTH, rows - first)
        for k in range(depth):
            for column in range(0, width, LANES):
                at = (first + k) * inputs + left + column
                m = load_first(pointer(layer[_MEAN]) + at, width - column)
                v = load_first(pointer(layer[_VAR]) + at, width - column) if layer[_VAR] else splat(0)
                to = panels + (column * DEPTH + k * LANES)
                store(to, m * m)
                store(to + PANEL, m * v)
                store(to + 2 * PANEL, v * v)
        for term in range(3 if layer[_VAR] else 1):
            factor = deltas + (term * padded(rows * units) + first * units)
            out = sums + term * units * WIDTH
            multiply(out, factor, (1, units), panels + term * PANEL, units, depth, pieces(width, LANES), first > 0)


@subroutine
def _propose_weights(layer: Any, rows: int, deltas: Any, steps: Any, gains: Any, along: Any, panels: Any) -> float:
    """Add each row's g · step to its vector in `along`, and return the same sum as autograd's gradient gives it."""
    units = layer[_UNITS]
    inputs = layer[_INPUTS]
    sums = panels + 3 * PANEL
    changes = sums + 3 * units * WIDTH
    posterior = layer[_WEIGHT:_BIAS]
    claimed = splat(0)
    for left in range(0, inputs, WIDTH):
        width = min(WIDTH, inputs - left)
        _sum_squares(layer, rows, left, width, deltas, panels, sums)
        for first in range(0, units, DEPTH):
            depth = min(DEPTH, units - first)
            for k in range(depth):
                for column in range(0, width, LANES):
                    at = (first + k) * inputs + left + column
                    cell = sums + ((first + k) * WIDTH + column)
                    weight = load_first(pointer(posterior[0]) + at, width - column)
                    squares = load(cell)
                    if layer[_VAR]:
                        squares += 4 * weight * (load(cell + units * WIDTH) + weight * load(cell + 2 * units * WIDTH))
                    step, rise = _propose(posterior, at, width - column, squares, steps, gains)
                    claimed += rise
                    store(panels + (column * DEPTH + k * LANES), step)
                    store(panels + (PANEL + column * DEPTH + k * LANES), 2 * weight * step)
            for term in range(2 if layer[_VAR] else 1):
                factor = pointer(layer[_D_MEAN + term]) + first
                out = changes + term * rows * WIDTH
                multiply(out, factor, (units, 1), panels + term * PANEL, rows, depth, pieces(width, LANES), first > 0)
        for term in range(2 if layer[_VAR] else 1):
            for row in range(rows):
                total = load(along + row * LANES)
                for column in range(0, width, LANES):
                    moment = load_first(pointer(layer[_MEAN + term]) + (row * inputs + left + column), width - column)
                    total -= moment * load(changes + ((term * rows + row) * WIDTH + column))
                store(along + row * LANES, total)
    return _total(claimed)


@subroutine
def _propose_biases(layer: Any, rows: int, steps: Any, gains: Any, along: Any) -> float:
    units = layer[_UNITS]
    claimed = splat(0)
    for unit in range(0, units, LANES):
        squares = splat(0)
        for row in range(rows):
            delta = load_first(pointer(layer[_D_MEAN]) + (row * units + unit), units - unit)
            squares += delta * delta
        step, rise = _propose(layer[_BIAS:], unit, units - unit, squares, steps, gains)
        claimed += rise
        for row in range(rows):
            delta = load_first(pointer(layer[_D_MEAN]) + (row * units + unit), units - unit)
            store(along + row * LANES, load(along + row * LANES) - delta * step)
    return _total(claimed)


@subroutine
def _square_deltas(layer: Any, size: int, deltas: Any) -> None:
    for at in range(0, size, LANES):
        d_mean = load_first(pointer(layer[_D_MEAN]) + at, size - at)
        d_var = load_first(pointer(layer[_D_VAR]) + at, size - at)
        store(deltas + at, d_mean * d_mean)
        store(deltas + (padded(size) + at), d_mean * d_var)
        store(deltas + (2 * padded(size) + at), d_var * d_var)


@subroutine
def _rise_and_bend(last: Any, rows: int, along: Any) -> tuple[float, float, float]:
    """Σ s, Σ stiffness s² and Σ |s|, over the rows' slopes s along the step."""
    outputs, out_vars, d_means, d_vars = last
    rise = bend = scale = 0.0
    for row in range(rows):
        curvatures = squares = splat(0)
        for k in range(0, outputs, LANES):
            out_var = load_first(pointer(out_vars) + (row * outputs + k), outputs - k)
            d_mean = load_first(pointer(d_means) + (row * outputs + k), outputs - k)
            d_var = load_first(pointer(d_vars) + (row * outputs + k), outputs - k)
            curvatures += out_var * maximum(d_mean * d_mean + 2 * d_var, 0)
            squares += out_var * d_mean * d_mean
        curvature, square = simd.totals(curvatures, squares)
        slope = np.float64(_total(load(along + row * LANES)))
        rise += slope
        bend += max(curvature / max(square, 1e-20), 1) * slope * slope
        scale += abs(slope)
    return rise, bend, scale


@subroutine
def _absorb(posterior: Any, size: int, steps: Any, gains: Any, share: float) -> None:
    for at in range(0, size, LANES):
        mean = pointer(posterior[0]) + at
        log_var = pointer(posterior[1]) + at
        live = size - at
        growth = maximum(1 + share * load_first(gains + at, live), 0.5)
        store_first(mean, live, load_first(mean, live) + share * load_first(steps + at, live))
        store_first(log_var, live, load_first(log_var, live) - simd.log(growth))


@subroutine
def _absorb_noise(noise: Any) -> None:
    levels, targets, shapes, log_noise_vars, derivatives = noise
    for k in range(levels):
        a = np.float64(pointer(shapes)[k])
        evidence = max(targets / 2 - pointer(derivatives)[k], 0)
        pointer(log_noise_vars)[k] += np.log((a - 1 + evidence) / (a - 1 + targets / 2))
        pointer(shapes)[k] = a + targets / 2


@kernel
def _step(table: Any, rows: int, last: Any, d_log_z: int, noise: Any, tally: Any) -> None:
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    widest = size = 0
    for layer in table:
        widest = max(widest, layer[_UNITS])
        size += layer[_UNITS] * (layer[_INPUTS] + 1)
    scratch = 3 * PANEL + (3 * widest + 2 * rows) * WIDTH
    memory = simd.aligned(scratch + rows * LANES + 3 * padded(rows * widest) + 2 * size)
    panels = pointer(memory.ctypes.data)
    along = panels + scratch
    deltas = along + rows * LANES
    for row in range(rows):
        store(along + row * LANES, 0)

    claimed = 0.0
    steps = first_steps = deltas + 3 * padded(rows * widest)
    for layer in table:
        _square_deltas(layer, rows * layer[_UNITS], deltas)
        claimed += _propose_weights(layer, rows, deltas, steps, steps + size, along, panels)
        steps = steps + layer[_UNITS] * layer[_INPUTS]
        if layer[_BIAS]:
            claimed += _propose_biases(layer, rows, steps, steps + size, along)
        steps = steps + layer[_UNITS]
    rise, bend, scale = _rise_and_bend(last, rows, along)

    is_summed = True
    for row in range(rows if d_log_z else 0):
        is_summed &= pointer(d_log_z)[row] == -1 or not np.isfinite(pointer(d_log_z)[row])
    everything = claimed + bend
    for k in range(noise[0]):
        everything += pointer(noise[4])[k]
    if not is_summed:
        tally[NOT_SUMMED] += 1
    elif not np.isfinite(everything):
        tally[NOT_FINITE] += 1
    elif abs(claimed - rise) > AGREEMENT * scale + 1e-9:
        tally[NOT_THE_ROWS] += 1
    else:
        tally[ROWS] += rows
        share = max(rise / bend, 0.0) if bend > max(rise, 0.0) else 1.0
        steps = first_steps
        for layer in table:
            _absorb(layer[_WEIGHT:_BIAS], layer[_UNITS] * layer[_INPUTS], steps, steps + size, share)
            steps = steps + layer[_UNITS] * layer[_INPUTS]
            _absorb(layer[_BIAS:], layer[_UNITS] if layer[_BIAS] else 0, steps, steps + size, share)
            steps = steps + layer[_UNITS]
        _absorb_noise(noise)
    simd.swap_float_mode(mode)
    memory[0] = 0  # keeps it alive until here


def step(
    layers: list[tuple[list[Posterior], Rows]], last: Rows, d_log_z: Tensor | None, noise: Noise | None, tally: Tensor
) -> None:
    """Every tensor is contiguous."""
    table = [
        (*weight.mean.shape, *map(address, rows), *map(address, weight), *(map(address, *bias) if bias else _NO_BIAS))
        for (weight, *bias), rows in layers
    ]
    count, outputs = last.d_mean.shape
    outputs_at = outputs, *map(address, last[2:])
    noise_at = (noise.a.shape[0], noise.targets, *map(address, noise[:3])) if noise else (0,) * 5
    _step(np.array(table, np.int64), count, outputs_at, address(d_log_z), noise_at, tally.numpy())
