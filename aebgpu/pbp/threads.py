"""Sharing the cores: keeping other libraries' threads off them, and running pieces of work side by side.

After even a tiny parallel operation, the threads of OpenMP spin for milliseconds in wait for the next.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from threadpoolctl import ThreadpoolController

from aebgpu.kernels.cpu.threads import run_tasks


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
    if len(tasks) > 1 and _has_cores(device):
        run_tasks([serial_torch()(task) for task in tasks], torch.get_num_threads())
    else:
        _in_turn(tasks)


def side_by_side(tasks: Sequence[Callable[[], None]], device: torch.device, in_turn: bool) -> None:
    """For a few tasks that each could fill only part of the device: a thread for each, or on a GPU a stream."""
    if in_turn or len(tasks) == 1:
        _in_turn(tasks)
    elif device.type == "cuda":
        _on_streams(tasks, device)
    elif _has_cores(device):
        run_tasks(tasks, len(tasks))
    else:
        _in_turn(tasks)


def _on_streams(tasks: Sequence[Callable[[], None]], device: torch.device) -> None:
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


def _has_cores(device: torch.device) -> bool:
    return device.type == "cpu" and torch.get_num_threads() > 1


def _in_turn(tasks: Sequence[Callable[[], None]]) -> None:
    for task in tasks:
        task()


@functools.cache
def side_stream(device: torch.device, _purpose: int | str) -> torch.cuda.Stream:
    """One stream for each purpose, kept for good: torch's cache of memory is by stream."""
    return torch.cuda.Stream(device)
