"""How a kernel's work is shared among the cores.

Plain threads, unlike Numba's own, are safe across `fork` and when several callers train at once.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
import torch

# Work is counted in weights times rows of the exact sweep, which are about 0.1 ns each.
_WORK_PER_THREAD = 1_000_000  # about what waking a thread costs
_LONG_WORK = 300_000_000

Result = TypeVar("Result")


class _Task(threading.local):
    cancelled: np.ndarray | None = None
    """That of the `run_tasks` that this thread works for."""


_task = _Task()


def run_in_parallel(function: Callable[..., None], jobs: int, work: int, *arguments: Any) -> None:
    """Call `function(thread, threads, *arguments)` on as many of torch's threads as the work is worth."""
    _run(_shares(function, jobs, work, arguments))


def run_interruptibly(function: Callable[..., None], jobs: int, work: int, *arguments: Any) -> None:
    """As `run_in_parallel`, for a `function(thread, threads, cancelled, *arguments)` that may run for long.

    Ctrl-C sets `cancelled[0]`, upon which the function should return.
    """
    cancelled = np.zeros(1, np.int64) if _task.cancelled is None else _task.cancelled
    shares = _shares(function, jobs, work, (cancelled, *arguments))
    if work < _LONG_WORK or cancelled is _task.cancelled:
        return _run(shares)
    running: list[Future[None]] = []
    try:  # Python handles a signal only if this thread stays out of the kernel
        running.extend(submit(_pool(), share) for share in shares)
        _await(running)
    finally:
        cancelled[0] = 1
        _finish(running)
    return None


def run_tasks(tasks: Sequence[Callable[[], None]], threads: int) -> None:
    """Run Python tasks that call kernels. Ctrl-C or an error cancels the kernels, and is raised once none runs."""
    cancelled = np.zeros(1, np.int64)
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_task, "cancelled", cancelled))
    try:
        for running in [submit(pool, task) for task in tasks]:
            _await([running])
            running.result()
    finally:
        cancelled[0] = 1
        pool.shutdown(cancel_futures=True)


def submit(pool: ThreadPoolExecutor, task: Callable[[], Result]) -> Future[Result]:
    """Pools close when the main thread ends. Another thread that is still fitting then runs its tasks itself."""
    try:
        return pool.submit(task)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
    done: Future[Result] = Future()
    done.set_result(task())
    return done


def _shares(function: Callable[..., None], jobs: int, work: int, arguments: tuple) -> list[Callable[[], None]]:
    arrays = [each.numpy() if isinstance(each, torch.Tensor) else each for each in arguments]
    threads = max(min(torch.get_num_threads(), jobs, work // _WORK_PER_THREAD), 1)
    return [functools.partial(function, thread, threads, *arrays) for thread in range(threads)]


def _run(shares: list[Callable[[], None]]) -> None:
    running = [submit(_pool(), share) for share in shares[1:]]
    try:
        shares[0]()
    finally:
        _finish(running)


def _await(running: list[Future[None]]) -> None:
    """In short spells: polars installs a handler of Ctrl-C after which an endless wait would just go on."""
    while wait(running, timeout=0.05).not_done:
        pass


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
