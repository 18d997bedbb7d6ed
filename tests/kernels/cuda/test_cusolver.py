import ctypes
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from aebgpu.kernels.cuda import cusolver


def stand_in_library():
    """cuSOLVER's C prototypes over NumPy. A matrix that starts with 13 does not converge."""
    problem = [c_void_p, c_void_p, c_int, c_int, c_int64, c_int, c_void_p, c_int64, c_int, c_void_p, c_int]

    @ctypes.CFUNCTYPE(c_int, *problem, POINTER(c_size_t), POINTER(c_size_t), c_int64)
    def buffer_size(*arguments):
        arguments[-3][0], arguments[-2][0] = 24, 0
        return 0

    @ctypes.CFUNCTYPE(c_int, *problem, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_int64)
    def solve(_handle, _parameters, job, fill, n, kind, a, lda, _kind, w, _compute, _work, size, _host, _, info, batch):
        real = POINTER([ctypes.c_float, ctypes.c_double][kind])
        matrices = np.ctypeslib.as_array(ctypes.cast(a, real), (batch, n, lda)).swapaxes(1, 2)  # column-major
        for index in range(batch):
            ctypes.cast(info, POINTER(c_int))[index] = int(matrices[index, 0, 0] == 13)
        np.ctypeslib.as_array(ctypes.cast(w, real), (batch, n))[:], matrices[:] = np.linalg.eigh(matrices, "LU"[fill])
        return 0 if (job, size) == (1, 24) else 3

    setup = dict.fromkeys(["cusolverDnCreate", "cusolverDnSetStream", "cusolverDnCreateParams"], lambda *_: 0)
    return SimpleNamespace(cusolverDnXsyevBatched_bufferSize=buffer_size, cusolverDnXsyevBatched=solve, **setup)


def check(a):
    values, vectors = cusolver.eigh(a)
    torch.testing.assert_close((vectors * values[:, None] @ vectors.mT).tril(), a.tril(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_follows_the_c_interface(monkeypatch, dtype):
    monkeypatch.setattr(cusolver, "_library", stand_in_library)
    monkeypatch.setattr(cusolver, "_MOST_ELEMENTS", 60)
    monkeypatch.setattr(cusolver, "_handle", cusolver._handle.__wrapped__)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    a = torch.randn(5, 5, 5, dtype=dtype, generator=torch.Generator().manual_seed(0))
    check(a)
    a[3, 0, 0] = 13
    assert cusolver.eigh(a)[0].isnan().any(1).tolist() == [False, False, False, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_real_library(dtype):
    assert cusolver.available()
    check(torch.randn(3, 131, 131, dtype=dtype, generator=torch.Generator().manual_seed(0)).cuda())
