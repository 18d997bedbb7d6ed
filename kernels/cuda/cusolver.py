"""cuSOLVER's `XsyevBatched`, which CuPy does not wrap and torch calls only from 2.12 on."""

import ctypes
import functools
import importlib
import threading
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p

import torch
from torch import Tensor

_WITH_VECTORS = 1  # CUSOLVER_EIG_MODE_VECTOR
_UPPER = 1  # CUBLAS_FILL_MODE_UPPER: in column-major order, which is the lower triangle of a row-major matrix
_DATA_TYPES = {torch.float32: 0, torch.float64: 1}  # CUDA_R_32F and CUDA_R_64F
_MOST_ELEMENTS = 2**31 - 1  # in one call

_lock = threading.Lock()  # a handle serves one call at a time


def available() -> bool:
    return _library() is not None


def eigh(stack: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues (NaN on failure) and eigenvectors in columns of a (batch, n, n) stack, from its lower triangles."""
    batch, n, _ = stack.shape
    vectors, values = stack.clone(memory_format=torch.contiguous_format), stack.new_empty(batch, n)
    info = stack.new_zeros(batch, dtype=torch.int32)
    step = max(_MOST_ELEMENTS // n**2, 1)
    with _lock, torch.cuda.device_of(stack):
        for start in range(0, batch, step):
            _solve_in_place(*(tensor[start : start + step] for tensor in (vectors, values, info)))
    return values.masked_fill_(info[:, None] != 0, torch.nan), vectors.mT


def _solve_in_place(vectors: Tensor, values: Tensor, info: Tensor) -> None:
    handle, parameters = _handle(vectors.device, torch.cuda.current_stream().cuda_stream)
    batch, n, kind = c_int64(len(vectors)), c_int64(vectors.shape[-1]), c_int(_DATA_TYPES[vectors.dtype])
    problem = (handle, parameters, c_int(_WITH_VECTORS), c_int(_UPPER), n)
    arrays = (kind, _pointer(vectors), n, kind, _pointer(values), kind)
    device_bytes, host_bytes = c_size_t(), c_size_t()
    _call("cusolverDnXsyevBatched_bufferSize", *problem, *arrays, byref(device_bytes), byref(host_bytes), batch)
    on_device = vectors.new_empty(device_bytes.value, dtype=torch.uint8)
    on_host = torch.empty(host_bytes.value, dtype=torch.uint8, device="cpu")
    workspaces = (_pointer(on_device), device_bytes, _pointer(on_host), host_bytes)
    _call("cusolverDnXsyevBatched", *problem, *arrays, *workspaces, _pointer(info), batch)
    if host_bytes.value:  # it must outlive the work that is queued
        torch.cuda.current_stream().synchronize()


@functools.cache
def _handle(_device: torch.device, stream: int) -> tuple[c_void_p, c_void_p]:
    handle, parameters = c_void_p(), c_void_p()
    _call("cusolverDnCreate", byref(handle))
    _call("cusolverDnSetStream", handle, c_void_p(stream))
    _call("cusolverDnCreateParams", byref(parameters))
    return handle, parameters


@functools.cache
def _library() -> ctypes.CDLL | None:
    """The copy that is loaded already, or else the one installed with torch. The routine came with CUDA 12.6.2."""
    try:
        pathfinder = importlib.import_module("cuda.pathfinder")  # CuPy depends on it
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cusolver").abs_path)
    except (ImportError, OSError, RuntimeError):
        return None
    return library if hasattr(library, "cusolverDnXsyevBatched") else None


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with cuSOLVER status {status}")


def _pointer(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
