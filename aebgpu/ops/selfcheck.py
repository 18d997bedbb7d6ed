"""Before a GPU kernel is first trusted on a device, it must agree with its definition on a tiny problem.

Each such trial runs in a thread of its own, which inherits none of the caller's grad mode,
autocast, hooks, tracers, default device or stream, and so neither depends on them nor leaves a trace in them.
"""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from aebgpu.kernels.compiling import announced
from aebgpu.ops.operation import Backend, Operation

_OLDEST_CARD = (7, 5)
_TF32_EPSILON = 2.0**-10
_LONGEST_MESSAGE = 300


class Verdict(NamedTuple):
    failure: str | None
    """The cause and the cure, or None if the kernel passed."""
    error: float = torch.nan
    """The worst relative error among its results."""
    seconds: float = 0.0
    exception: Exception | None = None


class _Forced(threading.local):
    backend: Backend | None = None


_forced = _Forced()
_verdicts: dict[tuple[str, torch.device, torch.dtype], Verdict] = {}


def forced_backend() -> Backend | None:
    """In a trial's thread, the backend that is on trial or "torch" for its definition. Elsewhere None."""
    return _forced.backend


def failure(operation: Operation, device: torch.device, dtype: torch.dtype) -> str | None:
    """The cause and the cure, if an operation's GPU kernel fails its check."""
    return verdict(operation, device, dtype).failure


def verdict(operation: Operation, device: torch.device, dtype: torch.dtype) -> Verdict:
    """The result of the check, which runs once a process."""
    key = operation.name, device, dtype
    if key not in _verdicts:
        if _is_capturing(device):  # a check waits for the GPU, which would spoil the capture
            cause = "a kernel's first use is inside a CUDA graph, where it cannot be checked"
            return Verdict(f"{cause}. Run the call once before capturing it")
        with announced(), ThreadPoolExecutor(1) as thread:
            _verdicts[key] = thread.submit(_check, operation, device, dtype).result()
    return _verdicts[key]


def brief(error: Exception) -> str:
    """An exception on one line. A compiler's message ends with what matters."""
    text = " ".join(str(error).split())
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE // 2]} ... {text[-_LONGEST_MESSAGE // 2 :]}"
    return f"{type(error).__name__}: {text}"


def _is_capturing(device: torch.device) -> bool:
    """If CUDA does not start, the check will say so."""
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _check(operation: Operation, device: torch.device, dtype: torch.dtype) -> Verdict:
    start = time.perf_counter()
    backend = operation.gpu_backend
    kernel = f"the {backend} kernel for {operation.name}"
    expected = _run(operation, "torch", torch.device("cpu"), torch.float64)
    try:
        with torch.cuda.device(device):
            results = _run(operation, backend, device, dtype)
    except torch.OutOfMemoryError:  # this says nothing of the kernel, so it is not remembered
        raise
    except Exception as exception:  # the compilers and the driver have no common type of error
        cause = f"{kernel} does not compile or launch on {device} ({brief(exception)})"
        return Verdict(f"{cause}. {_cure(backend, device)}", exception=exception)

    errors = torch.stack([(got - right).norm() / right.norm() for got, right in zip(results, expected, strict=True)])
    error = errors.max().item()
    seconds = time.perf_counter() - start
    if error <= _tolerance(results[0].dtype):
        return Verdict(None, error, seconds)
    cause = f"{kernel} gives wrong numbers on {device} (a relative error of {error:.2g})"
    return Verdict(f"{cause}. {_cure(backend, device)}", error, seconds)


def _run(operation: Operation, backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    assert operation.trial, f"{operation.name} has a GPU kernel, and so needs a trial"
    _forced.backend = backend
    with torch.autograd.set_multithreading_enabled(False):  # a backward pass stays in this thread
        return [result.detach().cpu() for result in operation.trial(device, dtype)]


def _tolerance(dtype: torch.dtype) -> float:
    """Half of the digits. Rounding loses one or two, and a fault loses them all."""
    rounds_to_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (_TF32_EPSILON if rounds_to_tf32 else torch.finfo(dtype).eps) ** 0.5


def _cure(backend: Backend, device: torch.device) -> str:
    if torch.cuda.is_initialized() and (capability := torch.cuda.get_device_capability(device)) < _OLDEST_CARD:
        card = f"{torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}"
        return f"{card}. Use a card of {_OLDEST_CARD[0]}.{_OLDEST_CARD[1]} or later"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if backend == "triton" and not any(map(shutil.which, compilers)):
        return "Triton builds its launcher with a C compiler. Install gcc and Python's headers"
    return "Update the NVIDIA driver, CuPy and Triton, and report it with the output of `aebgpu info` if it stays"
