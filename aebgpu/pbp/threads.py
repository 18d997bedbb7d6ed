"""Sharing the cores: keeping other libraries' threads off them, and running pieces of work side by side.

After even a tiny parallel operation, the threads of OpenMP spin for milliseconds in wait for the next.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from threadpoolctl import ThreadpoolController


@functools.cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@contextlib.contextmanager
def serial_torch() -> Iterator[None]:
    """For this thread alone, unlike `torch.set_num_threads`. The Numba kernels follow it too."""
    if torch.get_num_threads() == 1:  # asking also stops a new thread from setting its own number later
        yield
        return
    with _openmp().limit(limits=1):
        yield


def on_all_cores(tasks: Sequence[Callable[[], None]], device: torch.device) -> None:
    """On a CPU, give each task one core. On a GPU, queue them in turn."""
    _in_threads([serial_torch()(task) for task in tasks] if len(tasks) > 1 else tasks, _threads_for(device))


def side_by_side(tasks: Sequence[Callable[[], None]], device: torch.device, in_turn: bool) -> None:
    """For a few tasks that each could fill only part of the device: a thread for each, or on a GPU a stream."""
    if device.type != "cuda" or len(tasks) == 1 or in_turn:
        _in_threads(tasks, len(tasks) if _threads_for(device) > 1 and not in_turn else 1)
        return
    main = torch.cuda.current_stream(device)
    streams = [side_stream(device, index) for index in range(len(tasks))]
    try:
        for stream, task in zip(streams, tasks, strict=True):
            stream.wait_stream(main)
            with torch.cuda.device(device), torch.cuda.stream(stream):
                task()
    finally:
        for stream in streams:
            main.wait_stream(stream)


def _threads_for(device: torch.device) -> int:
    return torch.get_num_threads() if device.type == "cpu" else 1


def _in_threads(tasks: Sequence[Callable[[], None]], threads: int) -> None:
    """The first task's error is raised once none is running."""
    if min(threads, len(tasks)) <= 1:
        for task in tasks:
            task()
        return
    pool = ThreadPoolExecutor(threads)
    try:
        for running in [pool.submit(task) for task in tasks]:
            running.result()
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def side_stream(device: torch.device, _purpose: int | str) -> torch.cuda.Stream:
    """One stream for each purpose, kept for good: torch's cache of memory is by stream."""
    return torch.cuda.Stream(device)
