"""Telling the user why a first call is slow."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator

_PATIENCE = 4.0  # seconds, which is longer than it takes to start a GPU and load a kernel from a cache


@functools.cache
def announce() -> None:
    """Once a process. It reaches standard error unless the program has set up logging."""
    logging.getLogger("aebgpu").warning("aebgpu is compiling its kernels. Later runs will load them from disk.")


@contextlib.contextmanager
def announced() -> Iterator[None]:
    """Around the first launch of GPU kernels. Triton and CuPy do not say beforehand whether their caches have them."""
    timer = threading.Timer(_PATIENCE, announce)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
