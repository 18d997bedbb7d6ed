"""How a kernel's work is shared among the cores.

Plain threads, unlike Numba's own, are safe across `fork` and when several callers train at once.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch

# Work is counted in weights times rows of the exact sweep, which are about 0.1 ns each.
_WORK_PER_THREAD = 1_000_000  # about what waking a thread costs
_LONG_WORK = 300_000_000


def run_in_parallel(function: Callable[..., None], jobs: int, work: int, *arguments: Any) -> None:
    """Call `function(thread, threads, *arguments)` on as many of torch's threads as the work is worth."""
    _run(_shares(function, jobs, work, arguments))


def run_interruptibly(function: Callable[..., None], jobs: int, work: int, *arguments: Any) -> None:
    """As `run_in_parallel`, for a `function(thread, threads, cancelled, *arguments)` that may run for long.

    Ctrl-C sets `cancelled[0]`, upon which the function should return.
    """
    cancelled = np.zeros(1, np.int64)
    shares = _shares(function, jobs, work, (cancelled, *arguments))
    if work < _LONG_WORK:
        return _run(shares)
    running: list[Future[None]] = []
    try:  # Python handles a signal only if this thread stays out of the kernel
        running.extend(map(_start, shares))
        wait(running)
    finally:
        cancelled[0] = 1
        _finish(running)
    return None


def _shares(function: Callable[..., None], jobs: int, work: int, arguments: tuple) -> list[Callable[[], None]]:
    arrays = [each.numpy() if isinstance(each, torch.Tensor) else each for each in arguments]
    threads = max(min(torch.get_num_threads(), jobs, work // _WORK_PER_THREAD), 1)
    return [functools.partial(function, thread, threads, *arrays) for thread in range(threads)]


def _run(shares: list[Callable[[], None]]) -> None:
    running = [_start(share) for share in shares[1:]]
    try:
        shares[0]()
    finally:
        _finish(running)


def _start(share: Callable[[], None]) -> Future[None]:
    try:
        return _pool().submit(share)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
    share()  # pools close when the main thread ends, but another may still be fitting
    done: Future[None] = Future()
    done.set_result(None)
    return done


def _finish(running: list[Future[None]]) -> None:
    """Kernels know the rows only by their addresses, so none may outlive its caller."""
    for error in [each.exception() for each in running]:
        if error is not None:
            raise error


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """Its threads start on demand, so no caller waits for another's."""
    return ThreadPoolExecutor(max_workers=4096, thread_name_prefix="aebgpu")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # the child has none of its parent's threads
