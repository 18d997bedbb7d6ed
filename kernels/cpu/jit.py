"""How the Numba kernels are compiled, cached and spread over the cores."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import torch

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = sorted([*Path(__file__).parents[1].glob("*.py"), *Path(__file__).parent.glob("*.py")])
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
_WORK_PER_THREAD = 1_000_000  # weights times rows: about what starting a thread costs


def device_function(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def subroutine(function: Callable[..., Any]) -> Any:
    """A device function that is too long to copy into each of its callers."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It releases the GIL and is cached on disk."""
    function.__qualname__ += f"_{_DIGEST}"  # Numba would not notice a change in a file that the kernel imports
    return numba.njit(function, cache=True, nogil=True, **_OPTIONS)


def spread(function: Callable[..., None], jobs: int, work: int, *arguments: Any) -> None:
    """Call `function(thread, threads, *arguments)` on as many of torch's threads as the work is worth.

    Plain threads, unlike Numba's own, are safe across `fork` and when several callers train at once.
    """
    arguments = tuple(each.numpy() if isinstance(each, torch.Tensor) else each for each in arguments)
    threads = max(min(torch.get_num_threads(), jobs, work // _WORK_PER_THREAD), 1)
    if threads == 1:
        return function(0, 1, *arguments)
    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(function, thread, threads, *arguments) for thread in range(1, threads)]
        function(0, threads, *arguments)
        for other in others:
            other.result()
    return None
