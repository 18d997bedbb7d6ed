"""Which backend runs an operation, and why."""

import functools
import importlib
import warnings
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import torch

Backend = Literal["cuda", "triton", "numba", "torch"]
Kernels = Mapping[Backend, tuple[torch.dtype, ...]]
"""An operation's kernels, best first, each with the dtypes that it serves."""

_DEVICE_TYPES = {"cuda": "cuda", "triton": "cuda", "numba": "cpu"}
_LIBRARIES = {"cuda": "cupy", "triton": "triton"}


class Choice(NamedTuple):
    backend: Backend
    reason: str


def choose(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> Choice:
    """The first kernel that serves `device` and `dtype`, or else the plain-torch definition."""
    for backend, dtypes in kernels.items():
        if dtype in dtypes and serves(backend, device):
            if problem := missing_library(backend):
                _warn_once(f"aebgpu is falling back to plain torch, which is slower: {problem}")
                return Choice("torch", problem)
            return Choice(backend, f"the {backend} kernel serves {dtype} on {device.type}")
    return Choice("torch", f"no kernel serves {dtype} on {device.type}")


def implementation(
    kernels: Kernels, definition: Callable[..., None], name: str, like: torch.Tensor
) -> Callable[..., None]:
    """The function `name` in the module `name` of the chosen backend's folder, or else the definition."""
    chosen = choose(kernels, like.device, like.dtype).backend
    if chosen == "torch":
        return definition
    return getattr(importlib.import_module(f"aebgpu.kernels.{'cpu' if chosen == 'numba' else chosen}.{name}"), name)


def resolve_device(request: str | torch.device) -> torch.device:
    """The device for an estimator's `device` parameter. One asked for by name raises if it cannot run."""
    if request == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if problem := missing_library("cuda"):
            _warn_once(f"aebgpu is running on the CPU although there is a GPU: {problem}")
            return torch.device("cpu")
        request = "cuda"
    if str(request).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {request!r}")
    device = torch.device(request)
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(
            f"device={str(request)!r}, but torch {torch.__version__} sees {torch.cuda.device_count()} CUDA GPUs. "
            "Install a CUDA build of torch and an NVIDIA driver, or pass device='cpu'."
        )
    if problem := missing_library("cuda"):
        raise RuntimeError(f"device={str(request)!r}, but {problem}, or pass device='cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def serves(backend: Backend, device: torch.device) -> bool:
    return _DEVICE_TYPES[backend] == device.type


@functools.cache
def missing_library(backend: Backend) -> str | None:
    """The cause and the cure, if the library behind `backend` does not load."""
    if backend not in _LIBRARIES:
        return None
    try:
        importlib.import_module(_LIBRARIES[backend])
    except ImportError as error:
        package = f"cupy-cuda{(torch.version.cuda or '13')[:2]}x" if backend == "cuda" else "triton"
        return f"{_LIBRARIES[backend]} does not load ({error}). Run `pip install {package}`"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
