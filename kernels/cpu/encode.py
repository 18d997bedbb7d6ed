"""Standardise rows in float64, then do the rest of their encoding in float32 while they are in the cache."""

from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.constants import MAX_INPUT, MAX_RAW_VALUE
from aebgpu.kernels.cpu import simd
from aebgpu.kernels.cpu.jit import device_function, kernel, section
from aebgpu.kernels.cpu.matrices import matrix, multiply
from aebgpu.kernels.cpu.simd import LANES, absolute, load, load_first, maximum, minimum, pointer, splat, store_first
from aebgpu.kernels.cpu.threads import run_in_parallel
from aebgpu.kernels.encoding import GAP, SEGMENTS, Encoding

_ROWS = 32


@section
def _standardise(row: Any, source: Any, level: Any, shift: Any, factor: Any, to: Any) -> None:
    for i in range(len(source)):
        feature = np.float64(row[np.uint64(source[i])])
        number = shift[i] if np.isnan(feature) else feature
        flag = np.float64((GAP if np.isnan(feature) else feature) == level[i])
        z = ((number if np.isnan(level[i]) else flag) - shift[i]) * factor[i]
        to[i] = MAX_INPUT if z > MAX_INPUT else -MAX_INPUT if z < -MAX_INPUT else z


@device_function
def _soft_clip(to: Any, source: Any, count: int, limits: Any) -> None:
    for i in range(0, count, LANES):
        z = load_first(source + i, count - i)
        limit = load_first(pointer(limits.ctypes.data) + i, count - i)
        inside = minimum(maximum(z, 0 - limit), limit)
        excess = z - inside
        store_first(to + i, count - i, inside + excess * limit / (limit + absolute(excess)))


@section
def _rank_and_tent(z: Any, segments: Any, least_rank: Any, tents: Any, tent_ends: Any, to: Any) -> None:
    """Write the ranks, and after them the tents."""
    table = pointer(tents.ctypes.data)
    all_tents = tents.shape[1]
    first_tent = 0
    for column in range(len(least_rank)):
        own = pointer(segments.ctypes.data) + column * 3 * SEGMENTS
        ramps = rises = splat(0)
        for i in range(0, SEGMENTS, LANES):
            ramp = minimum(maximum((z[column] - load(own + i)) * load(own + (SEGMENTS + i)), 0), 1)
            ramps += ramp
            rises += ramp * load(own + (2 * SEGMENTS + i))
        position, rise = simd.totals(ramps, rises)
        to[column] = least_rank[column] + rise
        for i in range(first_tent, tent_ends[column], LANES):
            count = tent_ends[column] - i
            up = (position - load_first(table + i, count)) * load_first(table + (all_tents + i), count)
            down = (load_first(table + (2 * all_tents + i), count) - position) * load_first(
                table + (3 * all_tents + i), count
            )
            store_first(to + (len(least_rank) + i), count, maximum(minimum(up, down), 0))
        first_tent = tent_ends[column]


@kernel
def _encode(
    thread: int,
    threads: int,
    x: Any,
    source: Any,
    level: Any,
    shift: Any,
    factor: Any,
    whitener: Any,
    segments: Any,
    least_rank: Any,
    tents: Any,
    tent_ends: Any,
    limit: Any,
    out: Any,
    too_large: Any,
) -> None:
    count, width = out.shape
    whitened = len(whitener)
    stride = simd.padded(whitened)
    memory = simd.aligned((whitened + _ROWS) * stride)
    for i in range(whitened):
        for j in range(0, whitened, LANES):
            lanes = load_first(pointer(whitener.ctypes.data) + (i * whitened + j), whitened - j)
            simd.store(pointer(memory.ctypes.data) + (i * stride + j), lanes)

    found = False
    end = count * (thread + 1) // threads
    for start in range(count * thread // threads, end, _ROWS):
        rows = min(_ROWS, end - start)
        inputs = pointer(out.ctypes.data) + start * width
        for row in range(rows):
            features = x[start + row]
            for i in range(len(features)):
                found |= bool(abs(np.float64(features[i])) >= MAX_RAW_VALUE)
            z = inputs + row * width
            _standardise(features, source, level, shift, factor, z)
            _rank_and_tent(z, segments, least_rank, tents, tent_ends, z + len(source))
            _soft_clip(z, z, len(source), limit)
        whitening = matrix(pointer(memory.ctypes.data), stride, LANES)
        products = matrix(whitening.at + whitened * stride, stride, LANES)
        multiply(products, matrix(inputs, width, 1), whitening, rows, whitened, stride // LANES, np.False_)
        for row in range(rows):
            _soft_clip(inputs + row * width, products.at + row * stride, whitened, limit)
    if found:
        too_large[0] = 1


def encode(x: Tensor, encoding: Encoding, out: Tensor, too_large: Tensor) -> None:
    work = len(x) * (8 * encoding.width + encoding.whitener.numel() // 8)
    run_in_parallel(_encode, len(x), work, x, *encoding, out, too_large)
