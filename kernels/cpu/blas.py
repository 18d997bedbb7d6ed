"""Keeping the threads of NumPy's and SciPy's BLAS off the cores. After any call they spin for milliseconds."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import scipy.linalg  # noqa: F401  (it loads the LAPACK that Numba calls, which the controller must find)
from threadpoolctl import ThreadpoolController


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _lock(_process: int) -> threading.Lock:
    """The limit is the whole process's, so two callers would restore each other's. A forked child gets its own."""
    return threading.Lock()


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    with _lock(os.getpid()), _libraries().limit(limits=1):
        yield
