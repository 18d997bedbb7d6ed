"""Which backend runs an operation, and why."""

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion

from aebgpu.kernels.stack import Visits
from aebgpu.ops import selfcheck
from aebgpu.ops.operation import Backend, Operation

_DEVICE_TYPES = {"cuda": "cuda", "triton": "cuda", "numba": "cpu"}
_LIBRARIES = {"cuda": "cupy", "triton": "triton"}
_OLDEST_VERSIONS = {"cuda": "14", "triton": "3.6"}


class Choice(NamedTuple):
    backend: Backend
    reason: str


def choose(operation: Operation, device: torch.device, dtype: torch.dtype) -> Choice:
    """The first kernel that serves `device` and `dtype`, if it works there, or else the plain-torch definition."""
    if forced := selfcheck.forced_backend():
        return Choice(forced, "a self-check is running")
    for backend, dtypes in operation.kernels.items():
        if dtype in dtypes and serves(backend, device):
            if problem := why_unusable(operation, device, dtype):
                warn_once(f"aebgpu is falling back to plain torch, which is slower: {problem}.")
                return Choice("torch", problem)
            return Choice(backend, f"the {backend} kernel serves {dtype} on {device.type}")
    return Choice("torch", f"no kernel serves {dtype} on {device.type}")


def implementation(operation: Operation, definition: Callable[..., None], like: torch.Tensor) -> Callable[..., None]:
    """The function of the operation's name in the chosen backend's module of that name, or else the definition."""
    chosen = choose(operation, like.device, like.dtype).backend
    if chosen == "torch":
        return definition
    return getattr(_module(chosen, operation.name), operation.name)


def require_rows_beside(weights: torch.Tensor, visits: Visits) -> None:
    """Kernels get the rows as bare addresses, so one on another device would end the process or spoil its GPU."""
    index = weights.get_device()
    for rows in visits.distinct:
        for tensor in rows[:3]:
            if tensor is not None and tensor.get_device() != index:
                raise ValueError(
                    f"The rows are on {tensor.device}, but the networks are on {weights.device}. Move one to the other."
                )


def serves(backend: Backend, device: torch.device) -> bool:
    return _DEVICE_TYPES[backend] == device.type


def why_unusable(operation: Operation, device: torch.device, dtype: torch.dtype) -> str | None:
    """The cause and the cure, if an operation's kernel cannot be trusted on a GPU."""
    if device.type != "cuda":
        return None
    return missing_library(operation.gpu_backend) or selfcheck.failure(operation, device, dtype)


@functools.cache
def missing_library(backend: Backend) -> str | None:
    """The cause and the cure, if the library behind `backend` is absent, broken, too old or for another make of GPU."""
    if backend not in _LIBRARIES:
        return None
    if torch.version.hip:
        return "this build of torch is for ROCm, and the kernels are for NVIDIA's GPUs. Use one with a CUDA build"
    name = _LIBRARIES[backend]
    oldest = _OLDEST_VERSIONS[backend]
    package = f"cupy-cuda{(torch.version.cuda or '13')[:2]}x" if backend == "cuda" else name
    cure = f'Run `pip install {package}">={oldest}"`'
    try:
        version = importlib.import_module(name).__version__
    except Exception as error:  # a library built for another CUDA or NumPy may raise anything
        return f"{name} does not load ({selfcheck.brief(error)}). {cure}"
    return f"{name} {version} is too old. {cure}" if TorchVersion(version) < oldest else None


@functools.cache
def _module(backend: Backend, name: str) -> ModuleType:
    return importlib.import_module(f"aebgpu.kernels.{'cpu' if backend == 'numba' else backend}.{name}")


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
