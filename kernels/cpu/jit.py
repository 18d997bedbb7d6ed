"""How the Numba kernels are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy.ma  # noqa: F401  (Numba would import it in the first call, where a fork could not wait for it)

from aebgpu.kernels.cpu.cache import DiskCache, NoCache

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def device_function(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def subroutine(function: Callable[..., Any]) -> Any:
    """A device function that is too long to copy into each of its callers."""
    compiled = numba.njit(function, forceinline=False, no_cpython_wrapper=True, **_OPTIONS)
    find = compiled.get_call_template  # Numba would compile it again for each constant among the arguments
    compiled.get_call_template = lambda kinds, named: find(tuple(map(numba.types.unliteral, kinds)), named)
    return compiled


def section(function: Callable[..., Any]) -> Any:
    """A large device function with one caller. It is pasted in as source, which saves compiling it twice."""
    return numba.njit(function, inline="always", **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It releases the GIL, and is cached on disk where that is possible."""
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    compiled._cache = NoCache()
    with contextlib.suppress(RuntimeError):  # Numba finds no folder that can be written
        compiled._cache = DiskCache(function)
    return compiled
