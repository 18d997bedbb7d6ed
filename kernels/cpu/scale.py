"""Standardise rows in float64, then whiten them in float32, a few at a time while they are in the cache."""

from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.constants import MAX_INPUT, MAX_RAW_VALUE
from aebgpu.kernels.cpu import simd
from aebgpu.kernels.cpu.jit import device_function, kernel
from aebgpu.kernels.cpu.simd import LANES, padded, pointer
from aebgpu.kernels.cpu.slab import multiply
from aebgpu.kernels.cpu.threads import run_in_parallel

_ROWS = 32


@device_function
def _clipped(value: Any) -> Any:
    return MAX_INPUT if value > MAX_INPUT else -MAX_INPUT if value < -MAX_INPUT else value


@kernel
def _scale(thread: int, threads: int, x: Any, shift: Any, factor: Any, whitener: Any, out: Any, bad: Any) -> None:
    count, features = x.shape
    whitened, stride = len(whitener), padded(features)
    memory = simd.aligned((whitened + _ROWS) * stride if whitened else 0)
    matrix = pointer(memory.ctypes.data)
    products = matrix + whitened * stride
    for i in range(whitened):
        for j in range(stride):
            matrix[i * stride + j] = whitener[i, j] if j < features else 0
    end, good = count * (thread + 1) // threads, True
    for start in range(count * thread // threads, end, _ROWS):
        rows = min(_ROWS, end - start)
        for row in range(start, start + rows):
            source, to = x[row], out[row]
            for i in range(features):
                good &= bool(abs(np.float64(source[i])) < MAX_RAW_VALUE)
                to[i] = _clipped((source[i] - shift[i]) * factor[i])
        z = pointer(out[start].ctypes.data)
        for j in range(0, whitened, LANES):
            multiply(products + j, stride, z, features, 1, matrix + j, stride, rows, features, False)
        for row in range(rows if whitened else 0):
            product, to = memory[(whitened + row) * stride :], out[start + row]
            for i in range(features):
                to[i] = _clipped(product[i])
    if not good:
        bad[0] = 1


def scale(x: Tensor, shift: Tensor, factor: Tensor, whitener: Tensor, out: Tensor, bad: Tensor) -> None:
    run_in_parallel(
        _scale, len(x), x.numel() * (8 + len(whitener) // 8), x, shift, factor, whitener.contiguous(), out, bad
    )
