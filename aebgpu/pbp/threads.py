"""Keeping other libraries' threads off the cores that the kernels need.

After even a tiny parallel operation, the threads of OpenMP and OpenBLAS spin for milliseconds in wait for the next.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from threadpoolctl import ThreadpoolController

_BLAS_IN_USE = threading.Lock()  # its limit is the whole process's, so two callers would restore each other's


@functools.cache
def _libraries(api: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=api)


@contextlib.contextmanager
def serial_torch() -> Iterator[None]:
    """For this thread alone, unlike `torch.set_num_threads`."""
    torch.get_num_threads()  # a new thread would otherwise set its own number at its first operation
    with _libraries("openmp").limit(limits=1):
        yield


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    with _BLAS_IN_USE, _libraries("blas").limit(limits=1):
        yield
