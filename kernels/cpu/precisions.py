"""Both steps of the paper's Algorithm 1 for a weight, in one call. `aeb/update.py` defines them.

X is the weight or its transpose, whichever is wide. Its short side has a dense precision, and its long side a low-rank
one, unless X is square.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from aebgpu.kernels.cpu.blas import serial_blas
from aebgpu.kernels.cpu.jit import device_function, kernel, subroutine
from aebgpu.kernels.cpu.kron_penalty import times_low_rank, widened
from aebgpu.kernels.cpu.products import doubles, product
from aebgpu.kernels.cpu.threads import run_in_parallel

_EPSILON = float(np.finfo(np.float64).eps)
_THREADED_LAPACK = 32  # the size from which it may start threads of its own


@device_function
def _clipped_inverse(value: float, scale: int, bounds: Any) -> float:
    return bounds[1] if value <= 0 else min(max(scale / value, bounds[0]), bounds[1])


@subroutine
def _inv_threshold(scatter: Any, scale: int, bounds: Any) -> Any:
    values, vectors = np.linalg.eigh(scatter)
    roots = vectors.T  # with a square root on each side, the product is exactly symmetric
    for k in range(len(values)):
        root = np.sqrt(_clipped_inverse(values[k], scale, bounds))
        for i in range(len(values)):
            roots[k, i] *= root
    return product(roots.T, roots)


@subroutine
def _inv_threshold_of_gram(factor: Any, scale: int, bounds: Any) -> Any:
    """The basis and the gains, as `ops/linalg/inv_threshold.py` finds them."""
    size = len(factor)
    values, vectors = np.linalg.eigh(product(factor, factor.T))
    gains = np.empty(size)
    mixing = np.empty((size, size))
    for k in range(size):
        value = values[size - 1 - k]
        gains[k] = (
            _clipped_inverse(0 if value < 16 * size * _EPSILON * values[-1] else value, scale, bounds) - bounds[1]
        )
        norm = 1 / np.sqrt(value) if gains[k] else 0
        for i in range(size):
            mixing[k, i] = vectors[i, size - 1 - k] * norm
    directions = product(mixing, factor)
    overlaps = product(directions, directions.T)
    for k in range(size):
        overlaps[k, k] += gains[k] == 0
    return product(_inverse_of_lower(np.linalg.cholesky(overlaps)), directions), gains


@device_function
def _inverse_of_lower(root: Any) -> Any:
    inverse = np.zeros(root.shape)
    for k in range(len(root)):
        row = inverse[k]
        row[k] = 1 / root[k, k]
        for j in range(k):
            share = root[k, j] / root[k, k]
            earlier = inverse[j]
            for i in range(j + 1):
                row[i] -= share * earlier[i]
    return inverse


@subroutine
def _write(address: int, array: Any) -> None:
    for at, value in enumerate(array.ravel()):
        doubles(address)[at] = value


@kernel
def _update(weight: int, is_single: bool, p: int, d: int, old: Any, new: Any, bounds: Any) -> None:
    """`old` has the addresses of Ω_c's parts, and `new` those of Ω_r's and then of Ω_c's. Each list ends in zeros."""
    w = widened(weight, is_single, p, d)
    if p <= d:
        if p < d:
            weighted = times_low_rank(
                w, doubles(old[0])[0], carray(doubles(old[1]), (p, d)), carray(doubles(old[2]), p)
            )
        else:
            weighted = product(w, carray(doubles(old[0]), (d, d)))
        rows = _inv_threshold(product(weighted, w.T), d, bounds)
        _write(new[0], rows)
        if p == d:
            _write(new[1], _inv_threshold(product(w.T, product(rows, w)), p, bounds))
            return
        basis, gains = _inv_threshold_of_gram(product(np.linalg.cholesky(rows).T, w), p, bounds)
        low_rank = new[1], new[2], new[3]
    else:
        x = w.T.copy()
        root = np.linalg.cholesky(carray(doubles(old[0]), (d, d)))
        basis, gains = _inv_threshold_of_gram(product(root.T, x), d, bounds)
        _write(new[3], _inv_threshold(product(times_low_rank(x, bounds[1], basis, gains), w), p, bounds))
        low_rank = new[0], new[1], new[2]
    doubles(low_rank[0])[0] = bounds[1]
    _write(low_rank[1], basis)
    _write(low_rank[2], gains)


def update(
    weights: Sequence[Tensor], old: Sequence[Sequence[Tensor]], new: Sequence[Sequence[Tensor]], bounds: Any
) -> list[int]:
    """Write each weight's new precisions, and return the indices of those that failed. All tensors are contiguous."""
    failed = []
    shapes = [(weight.shape[0], weight.numel() // weight.shape[0]) for weight in weights]
    costs = [p * d * min(p, d) for p, d in shapes]
    waiting = iter(sorted(range(len(weights)), key=costs.__getitem__, reverse=True))

    def work(_thread: int, _threads: int) -> None:
        for index in waiting:
            weight = weights[index]
            addresses = _addresses(old[index], 3), _addresses(new[index], 4)
            try:
                _update(weight.data_ptr(), weight.dtype == torch.float32, *shapes[index], *addresses, bounds)
            except np.linalg.LinAlgError:  # also for a matrix that is not finite
                failed.append(index)

    is_small = max(map(min, shapes)) < _THREADED_LAPACK
    with contextlib.nullcontext() if is_small else serial_blas():
        run_in_parallel(work, len(weights), sum(costs))
    return sorted(failed)


def _addresses(tensors: Sequence[Tensor], length: int) -> tuple[int, ...]:
    return *[tensor.data_ptr() for tensor in tensors], *[0] * (length - len(tensors))
