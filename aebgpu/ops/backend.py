"""Which device does an estimator's work and which backend runs an operation, and why."""

import functools
import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch.torch_version import TorchVersion

from aebgpu.kernels.stack import Visits
from aebgpu.ops import cost, selfcheck

Backend = Literal["cuda", "triton", "numba", "torch"]
Kernels = Mapping[Backend, tuple[torch.dtype, ...]]
"""An operation's kernels, best first, each with the dtypes that it serves."""

_CPU = torch.device("cpu")
_DEVICE_TYPES = {"cuda": "cuda", "triton": "cuda", "numba": "cpu"}
_LIBRARIES = {"cuda": "cupy", "triton": "triton"}
_OLDEST_VERSIONS = {"cuda": "14", "triton": "3.6"}


class Choice(NamedTuple):
    backend: Backend
    reason: str


def choose(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> Choice:
    """The first kernel that serves `device` and `dtype`, if it works there, or else the plain-torch definition."""
    if forced := selfcheck.forced_backend():
        return Choice(forced, "a self-check is running")
    for backend, dtypes in kernels.items():
        if dtype in dtypes and serves(backend, device):
            if problem := why_unusable(kernels, backend, device, dtype):
                _warn_once(f"aebgpu is falling back to plain torch, which is slower: {problem}.")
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
    return getattr(_module(chosen, name), name)


def resolve_device(
    request: str | torch.device, data: torch.device | None = None, work: Sequence[cost.Work] = ()
) -> torch.device:
    """The device for an estimator's `device` parameter.

    Parameters
    ----------
    request : str or torch.device
        "auto", "cpu", "cuda" or "cuda:N". "auto" takes the GPU that holds the data, or else the device that
        `ops.cost` expects to be quicker. If that GPU cannot run the kernels, it warns once and takes the CPU.
    data : torch.device, optional
        Where the rows are. None stands for the host.
    work : sequence of ops.cost.Work
        What each stack of networks is about to do. Without it, "auto" takes any GPU that can run the kernels.

    Raises
    ------
    RuntimeError
        If a GPU that is asked for by name cannot run the kernels. The message gives the cause and the cure.

    Examples
    --------
    >>> from aebgpu.kernels.stack import GAUSSIAN, Shape
    >>> small_fit = cost.Work(Shape((13, 50, 1), GAUSSIAN), networks=1, rows=500, epochs=40)
    >>> resolve_device("auto", work=[small_fit])
    device(type='cpu')
    """
    if request == "auto":
        return _automatic_device(data, work)
    device = _parse(request)
    if device.type == "cpu":
        return _CPU
    if (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(
            f"device={str(request)!r}, but torch {torch.__version__} sees {torch.cuda.device_count()} CUDA GPUs. "
            "Install a CUDA build of torch and an NVIDIA driver, or pass device='cpu'."
        )
    if problem := why_gpu_is_unusable(device, work):
        raise RuntimeError(f"device={str(request)!r}, but {problem}, or pass device='cpu'.")
    return _numbered(device)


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


def why_unusable(kernels: Kernels, backend: Backend, device: torch.device, dtype: torch.dtype) -> str | None:
    """The cause and the cure, if one of an operation's kernels cannot be trusted on `device`."""
    if problem := missing_library(backend):
        return problem
    return selfcheck.failure(kernels, backend, device, dtype) if device.type == "cuda" else None


def why_gpu_is_unusable(device: torch.device, work: Sequence[cost.Work] = ()) -> str | None:
    """The cause and the cure, if a GPU cannot run every kernel that an estimator needs for `work`."""
    from aebgpu.ops import trials  # which imports every operation, as each of them imports this module

    predicting = bool(work) and not any(each.epochs for each in work)
    operations = trials.FOR_PREDICTION if predicting else trials.FOR_TRAINING
    for operation in operations:
        if problem := missing_library(operation.gpu_backend):
            return problem
    try:
        device = _numbered(device)
    except RuntimeError as error:  # as in a process forked from one that had used the GPU
        return f"CUDA does not start ({selfcheck.brief(error)}). Mend that"
    for operation in operations:
        if problem := selfcheck.failure(operation.kernels, operation.gpu_backend, device, torch.float32):
            return problem
    return None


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


def _automatic_device(data: torch.device | None, work: Sequence[cost.Work]) -> torch.device:
    if data is not None and data.type == "cuda":
        device = data
    elif torch.cuda.is_available() and (not work or cost.gpu_is_quicker(work)):
        device = torch.device("cuda")
    else:
        return _CPU
    if problem := why_gpu_is_unusable(device, work):
        _warn_once(f"aebgpu is running on the CPU although there is a GPU: {problem}.")
        return _CPU
    return _numbered(device)


def _parse(request: str | torch.device) -> torch.device:
    kind, numbered, number = str(request).partition(":")
    if kind not in ("cpu", "cuda") or (numbered and not number.isdecimal()):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {request!r}")
    return torch.device(request)


def _numbered(gpu: torch.device) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if gpu.index is None else gpu


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
