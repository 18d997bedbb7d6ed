"""Repeating a few short kernels without the host's cost of launching each."""

import threading
from collections.abc import Callable

import torch

from aebgpu.kernels.compiling import announced

_UNROLLED = 16  # steps in the long graph: the card idles between two graphs for longer than between two kernels
_CAPTURING = threading.Lock()  # torch supports one capture at a time


class Repeater:
    """Runs `step` on the current device and stream. It must always launch the same kernels and allocate nothing."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step
        self._warm = False
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, times: int) -> None:
        if times and not self._warm:  # kernels compile and load at their first launch, which a capture forbids
            with announced():
                self._step()
            self._warm, times = True, times - 1
        for steps in [_UNROLLED] * (times // _UNROLLED) + [1] * (times % _UNROLLED):
            if steps not in self._graphs:
                self._graphs[steps] = self._capture(steps)
            self._graphs[steps].replay()

    def _capture(self, steps: int) -> torch.cuda.CUDAGraph:
        """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        # Streams come from a small pool for each priority, so an ordinary one might be another thread's.
        with _CAPTURING, torch.inference_mode(False), torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(steps):
                    self._step()
            finally:
                graph.capture_end()
        return graph
