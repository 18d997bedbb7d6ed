"""A moment layer's products, forward and backward. `triton/linear_backward.py` explains the backward form.

A job is a block of a result, one panel wide. Its sums stay in the cache until they are finished and written out.
"""

from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.cpu import simd
from aebgpu.kernels.cpu.jit import device_function, kernel, subroutine
from aebgpu.kernels.cpu.products import DEPTH, PANEL, STRIP, WIDTH, multiply, pieces
from aebgpu.kernels.cpu.simd import LANES, load, load_first, pointer, splat, store, store_first
from aebgpu.kernels.cpu.team import share, team_for

_HEIGHT = 384  # rows of a job, at most
_LEAST_HEIGHT = 48  # for which a thread should stage panels of its own
_AHEAD = 8  # rows that are fetched early, since a panel's rows lie too far apart for the processor to guess them
_ROUNDER = 1.5 * 2**23
_SUMS = _HEIGHT * WIDTH


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@device_function
def variance(log_var: Any) -> Any:
    """The exponential. `simd.exp` loses digits as its argument grows, so a power of two is taken out first."""
    near = simd.minimum(simd.maximum(log_var, -87), 87)
    power = (near * 1.4426950408889634 + _ROUNDER) - _ROUNDER
    rest = near - power * 0.693359375 + power * 2.12194440e-4  # log 2, in two parts
    var = simd.exp2(power) * simd.exp2(rest * 1.4426950408889634)
    return simd.where(log_var > 87, np.inf, simd.where(log_var < -87, 0, var))


@device_function
def _bands(threads: int, rows: int, columns: int) -> int:
    """Into how many bands a result's rows are cut. If it has few panels, each thread gets a band."""
    for_threads = min(threads, rows // _LEAST_HEIGHT) if columns < 4 * threads * WIDTH else 1
    return max(pieces(rows, _HEIGHT), for_threads)


@device_function
def _own_jobs(thread: int, threads: int, rows: int, columns: int) -> range:
    jobs = _bands(threads, rows, columns) * pieces(columns, WIDTH)
    return range(jobs * thread // threads, jobs * (thread + 1) // threads)


@device_function
def _block(job: int, threads: int, rows: int, columns: int) -> tuple[int, int, int, int]:
    """A job's first row and column, its height and its width."""
    band, panel = divmod(job, pieces(columns, WIDTH))
    bands = _bands(threads, rows, columns)
    top = rows * band // bands
    return top, panel * WIDTH, rows * (band + 1) // bands - top, min(WIDTH, columns - panel * WIDTH)


@subroutine
def _stage(panels: Any, mean: Any, var: Any, stride: int, depth: int, width: int, has_var: bool, is_log: bool) -> None:
    """Three panels from a block (depth, width) of a Gaussian: the mean, the variance and the second moment."""
    for k in range(depth):
        for column in range(0, width, LANES):
            simd.prefetch(mean + ((k + _AHEAD) * stride + column))
            simd.prefetch((var if has_var else mean) + ((k + _AHEAD) * stride + column))
            m = load_first(mean + (k * stride + column), width - column)
            v = load_first(var + (k * stride + column), width - column) if has_var else splat(0)
            if is_log:
                v = variance(v)
            to = panels + (column * DEPTH + k * LANES)
            store(to, m)
            store(to + PANEL, v)
            store(to + 2 * PANEL, m * m + v)


@subroutine
def _stage_transposed(panels: Any, block: Any, weight: Any, log_var: Any, stride: int, depth: int, width: int) -> None:
    """`_stage` for a block (width, depth) of the weights. `block` is room for two squares of lanes."""
    for column in range(0, width, LANES):
        for k in range(0, depth, LANES):
            for lane in range(LANES):
                at = min(column + lane, width - 1) * stride + k
                simd.prefetch(weight + (at + LANES * stride))
                simd.prefetch(log_var + (at + LANES * stride))
                store(block + lane * LANES, load_first(weight + at, depth - k))
                store(block + (LANES + lane) * LANES, variance(load_first(log_var + at, depth - k)))
            to = panels + (column * DEPTH + k * LANES)
            simd.transpose(to, block, LANES)
            simd.transpose(to + PANEL, block + LANES * LANES, LANES)
            for at in range(0, LANES * LANES, LANES):
                m = load(to + at)
                store(to + (2 * PANEL + at), m * m + load(to + (PANEL + at)))


@subroutine
def _forward_share(
    thread: int, threads: int, x: Any, weights: Any, out: Any, rows: int, inputs: int, units: int
) -> None:
    """The tuples hold addresses, as `forward` lists them, with zero for what is absent."""
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    memory = simd.aligned(3 * PANEL + 2 * _SUMS + _HEIGHT * DEPTH + STRIP)
    panels = pointer(memory.ctypes.data)
    mean_sums = panels + 3 * PANEL
    var_sums = mean_sums + _SUMS
    squares = var_sums + _SUMS
    block = squares + _HEIGHT * DEPTH
    for job in _own_jobs(thread, threads, rows, units):
        top, left, height, width = _block(job, threads, rows, units)
        vectors = pieces(width, LANES)
        for first in range(0, inputs, DEPTH):
            depth = min(DEPTH, inputs - first)
            corner = left * inputs + first
            weight = pointer(weights[0]) + corner
            _stage_transposed(panels, block, weight, pointer(weights[1]) + corner, inputs, depth, width)
            mean = pointer(x[0]) + (top * inputs + first)
            for row in range(height):
                for k in range(0, depth, LANES):
                    m = load_first(mean + (row * inputs + k), depth - k)
                    store(squares + (row * DEPTH + k), m * m)
            multiply(mean_sums, mean, (inputs, 1), panels, height, depth, vectors, first > 0)
            multiply(var_sums, squares, (DEPTH, 1), panels + PANEL, height, depth, vectors, first > 0)
            if x[1]:
                var = pointer(x[1]) + (top * inputs + first)
                multiply(var_sums, var, (inputs, 1), panels + 2 * PANEL, height, depth, vectors, True)

        for column in range(0, width, LANES):
            live = width - column
            bias = bias_var = splat(0)
            if weights[2]:
                bias = load_first(pointer(weights[2]) + (left + column), live)
                bias_var = variance(load_first(pointer(weights[3]) + (left + column), live))
            store(block + column, bias)
            store(block + (WIDTH + column), bias_var)
        for row in range(height):
            for column in range(0, width, LANES):
                at = (top + row) * units + left + column
                cell = row * WIDTH + column
                store_first(pointer(out[0]) + at, width - column, load(mean_sums + cell) + load(block + column))
                store_first(pointer(out[1]) + at, width - column, load(var_sums + cell) + load(block + WIDTH + column))
    simd.swap_float_mode(mode)
    memory[0] = 0  # keeps it alive until here


@subroutine
def _gradients(
    thread: int, threads: int, own: Any, other: Any, deltas: Any, out: int, count: int, total_depth: int, inputs: int,
    own_is_weight: bool, panels: Any,
) -> None:  # fmt: skip
    """Derivatives by the own factor (count, inputs), given the other (total_depth, inputs)."""
    by_mean = panels + 3 * PANEL
    through_var = by_mean + _SUMS
    by_var = through_var + _SUMS
    strides = (1, count) if own_is_weight else (total_depth, 1)
    for job in _own_jobs(thread, threads, count, inputs):
        top, left, height, width = _block(job, threads, count, inputs)
        vectors = pieces(width, LANES)
        for first in range(0, total_depth, DEPTH):
            depth = min(DEPTH, total_depth - first)
            corner = first * inputs + left
            other_mean = pointer(other[0]) + corner
            other_var = pointer(other[1]) + corner
            _stage(panels, other_mean, other_var, inputs, depth, width, other[1] != 0, not own_is_weight)
            d_mean = pointer(deltas[0]) + (top * strides[0] + first * strides[1])
            d_var = pointer(deltas[1]) + (top * strides[0] + first * strides[1])
            multiply(by_mean, d_mean, strides, panels, height, depth, vectors, first > 0)
            if other[1]:
                multiply(through_var, d_var, strides, panels + PANEL, height, depth, vectors, first > 0)
            if own[1]:
                multiply(by_var, d_var, strides, panels + 2 * PANEL, height, depth, vectors, first > 0)

        for row in range(height):
            for column in range(0, width, LANES):
                at = (top + row) * inputs + left + column
                cell = row * WIDTH + column
                live = width - column
                ahead = at + _AHEAD * inputs
                simd.prefetch(pointer(own[0]) + ahead)
                simd.prefetch(pointer(out) + ahead)
                if own[1]:
                    simd.prefetch(pointer(own[1]) + ahead)
                    simd.prefetch(pointer(out) + (count * inputs + ahead))
                total = load(by_mean + cell)
                if other[1]:
                    total += 2 * load_first(pointer(own[0]) + at, live) * load(through_var + cell)
                store_first(pointer(out) + at, live, total)
                if own[1]:
                    total = load(by_var + cell)
                    if own_is_weight:
                        total *= variance(load_first(pointer(own[1]) + at, live))
                    store_first(pointer(out) + (count * inputs + at), live, total)


@subroutine
def _bias_gradients(deltas: Any, log_var: Any, out: Any, rows: int, units: int) -> None:
    """Sums a block of rows at a time, so that rounding does not grow with their number."""
    for first in range(0, rows, DEPTH):
        for unit in range(0, units, LANES):
            live = units - unit
            by_mean = by_var = splat(0)
            for row in range(first, min(first + DEPTH, rows)):
                by_mean += load_first(pointer(deltas[0]) + (row * units + unit), live)
                by_var += load_first(pointer(deltas[1]) + (row * units + unit), live)
            by_var *= variance(load_first(log_var + unit, live))
            if first:
                by_mean += load_first(out + unit, live)
                by_var += load_first(out + (units + unit), live)
            store_first(out + unit, live, by_mean)
            store_first(out + (units + unit), live, by_var)


@subroutine
def _backward_share(
    thread: int, threads: int, x: Any, weights: Any, deltas: Any, out: Any, rows: int, inputs: int, units: int
) -> None:
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    memory = simd.aligned(3 * PANEL + 3 * _SUMS)
    panels = pointer(memory.ctypes.data)
    matrix = weights[0], weights[1]
    for is_weight in (False, True):
        own, other = (matrix, x) if is_weight else (x, matrix)
        count, depth = (units, rows) if is_weight else (rows, units)
        to = out[1] if is_weight else out[0]
        if to:
            _gradients(thread, threads, own, other, deltas, to, count, depth, inputs, is_weight, panels)
    if out[2] and thread == threads - 1:
        _bias_gradients(deltas, pointer(weights[2]), pointer(out[2]), rows, units)
    simd.swap_float_mode(mode)
    memory[0] = 0  # keeps it alive until here


@kernel
def _forward(team: Any, *arguments: Any) -> None:
    share(_forward_share, team, arguments)


@kernel
def _backward(team: Any, *arguments: Any) -> None:
    share(_backward_share, team, arguments)


def forward(
    mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor, bias: Tensor | None, bias_log_var: Tensor | None,
    out_mean: Tensor, out_var: Tensor,
) -> None:  # fmt: skip
    """Write the moments before any activation. Every tensor is contiguous."""
    rows, inputs = mean.shape
    units = weight.shape[0]
    x = mean.data_ptr(), address(var)
    weights = weight.data_ptr(), log_var.data_ptr(), address(bias), address(bias_log_var)
    out = out_mean.data_ptr(), out_var.data_ptr()
    _forward(_team(rows, inputs, units), x, weights, out, rows, inputs, units)


def backward(
    d_mean: Tensor, d_var: Tensor, mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor,
    bias_log_var: Tensor | None, d_input: Tensor, d_weight: Tensor, d_bias: Tensor,
) -> None:  # fmt: skip
    """Write the stacked derivatives by the input, the weight and the bias, each unless it is empty."""
    rows, inputs = mean.shape
    units = weight.shape[0]
    x = mean.data_ptr(), address(var)
    weights = weight.data_ptr(), log_var.data_ptr(), address(bias_log_var)
    deltas = d_mean.data_ptr(), d_var.data_ptr()
    out = d_input.data_ptr(), d_weight.data_ptr(), d_bias.data_ptr()  # an empty tensor's is zero
    _backward(_team(rows, inputs, units), x, weights, deltas, out, rows, inputs, units)


def _team(rows: int, inputs: int, units: int) -> tuple[int, int, int]:
    """Staging a weight costs about as much as multiplying it by sixteen rows, and a vector is never less than full."""
    work = 3 * (rows + 16) * inputs * max(units, LANES)
    return team_for(max(rows, inputs, units) // _LEAST_HEIGHT, work)
