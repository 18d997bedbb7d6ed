"""The one timer."""

import statistics
import time
from collections.abc import Callable

import torch


def seconds_once(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Wall time of one call, host overhead included, once the device has finished."""
    _wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _wait(device)
    return (time.perf_counter() - start) / repeats


def seconds(call: Callable[[], object], device: torch.device, budget: float = 0.5) -> float:
    """The median wall time of a warmed-up call, over about `budget` seconds and at least three samples.

    A call that takes over a second is timed once.
    """
    call()
    estimate = seconds_once(call, device)
    if estimate > 1:
        return estimate
    samples = min(max(int(budget / estimate), 3), 9)
    repeats = max(int(budget / samples / estimate), 1)
    return statistics.median(seconds_once(call, device, repeats) for _ in range(samples))


def graphed(call: Callable[[], object]) -> Callable[[], None]:
    """Capture `call` in a CUDA graph, after one run to warm it up, and return what replays it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
