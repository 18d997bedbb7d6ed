"""Σ tr(L X R Xᵀ) and its gradients 2 L X R, in float64, in the form that `triton/kron_penalty.py` gives.

Each row of L X R needs only its own row of L, so threads share the rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from aebgpu.kernels.cpu.jit import device_function, kernel, subroutine
from aebgpu.kernels.cpu.products import doubles, product
from aebgpu.kernels.cpu.simd import pointer
from aebgpu.kernels.cpu.team import share, team_for

_LEAST_ROWS = 24  # for a thread, which stages all of X and of R for itself


@device_function
def widened(address: int, is_single: bool, rows: int, columns: int) -> Any:
    """A float64 copy of a contiguous matrix."""
    matrix = np.empty((rows, columns))
    to = doubles(matrix.ctypes.data)
    for at in range(rows * columns):
        to[at] = pointer(address)[at] if is_single else doubles(address)[at]
    return matrix


@device_function
def times_low_rank(z: Any, base: float, basis: Any, gains: Any) -> Any:
    """Z (base · I + basisᵀ diag(gains) basis)."""
    projected = product(z, basis.T)
    for row in range(len(z)):
        for k in range(len(gains)):
            projected[row, k] *= gains[k]
    out = product(projected, basis)
    for row in range(len(z)):
        for column in range(z.shape[1]):
            out[row, column] += base * z[row, column]
    return out


@subroutine
def _layer_share(
    thread: int, threads: int, addresses: Any, shape: Any, is_single: bool, scale: float, traces: Any
) -> None:
    gradient, weight, left, base, right, gains = addresses
    m, n, rank, transposed = shape
    top = m * thread // threads
    height = m * (thread + 1) // threads - top
    rows = carray(doubles(left), (m, m))[top : top + height]
    x = widened(weight, is_single, n if transposed else m, m if transposed else n)
    z = product(rows, x.T) if transposed else product(rows, x)
    if base:
        out = times_low_rank(z, doubles(base)[0], carray(doubles(right), (rank, n)), carray(doubles(gains), rank))
    else:
        out = product(z, carray(doubles(right), (n, n)))

    step = m if transposed else 1
    sums = np.zeros(n)  # by column, so that the loop needs no reordering to run on vectors
    for row in range(height):
        start = (top + row) * (1 if transposed else n)
        values = out[row]
        own = doubles(x.ctypes.data) + start
        for column in range(n):
            sums[column] += values[column] * own[column * step]
        for column in range(n):
            if is_single:
                pointer(gradient)[start + column * step] = 2 * scale * values[column]
            else:
                doubles(gradient)[start + column * step] = 2 * scale * values[column]
    traces[thread] += sums.sum() + 0 * x[0, 0]  # which keeps x alive until here


@kernel
def _layer(team: Any, *arguments: Any) -> None:
    share(_layer_share, team, arguments)


def value_and_gradient(layers: Sequence[tuple[bool, Sequence[Tensor]]], scale: float = 1) -> tuple[Tensor, Tensor]:
    """`scale` times the sum, and its gradients end to end. The weights share one dtype; precisions are float64."""
    like = layers[0][1][0]
    gradient = like.new_empty(sum(tensors[0].numel() for _, tensors in layers))
    to = gradient.data_ptr()
    item = gradient.element_size()
    traces = np.zeros(torch.get_num_threads())
    for transposed, (weight, left, *right) in layers:
        size = weight.numel()
        m = left.shape[0]
        right_addresses = [tensor.data_ptr() for tensor in right]
        is_dense = len(right) == 1
        addresses = to, weight.data_ptr(), left.data_ptr(), *((0, *right_addresses, 0) if is_dense else right_addresses)
        shape = m, size // m, 0 if is_dense else right[2].numel(), int(transposed)
        jobs = min(m // _LEAST_ROWS, len(traces))
        _layer(team_for(jobs, 4 * size * m), addresses, shape, item == 4, float(scale), traces)
        to += size * item
    return like.new_full((), scale * sum(traces.tolist())), gradient
