"""How the Numba kernels are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba

from aebgpu.kernels.cpu.cache import DiskCache

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def device_function(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def subroutine(function: Callable[..., Any]) -> Any:
    """A device function that is too long to copy into each of its callers."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It releases the GIL, and is cached on disk where that is possible."""
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    with contextlib.suppress(RuntimeError):  # Numba finds no folder that can be written
        compiled._cache = DiskCache(function)
    return compiled
