"""Peak memory of a call."""

import contextlib
import ctypes
import re
import threading
from collections.abc import Callable
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")


def peak_megabytes(call: Callable[[], object], device: torch.device) -> dict[str, float | None]:
    """What `call` adds at its peak: anonymous host memory, sampled every 10 ms on Linux, and torch's on a GPU."""
    with contextlib.suppress(AttributeError):  # what glibc has kept from earlier calls would hide the growth
        ctypes.CDLL(None).malloc_trim(0)
    samples, done = [_anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(_anonymous_bytes())

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        call()
    finally:
        done.set()
        sampler.join()
    peaks = {"Host MB": (max(samples) - samples[0]) / 1e6 if samples[0] else None}
    if device.type == "cuda":
        peaks["GPU MB"] = (torch.cuda.max_memory_allocated(device) - before) / 1e6
    return peaks


def _anonymous_bytes() -> int:
    found = re.search(r"RssAnon:\s*(\d+)", _STATUS.read_text()) if _STATUS.exists() else None
    return 1024 * int(found[1]) if found else 0
