"""Which device does an estimator's work, and why."""

from collections.abc import Sequence

import torch

from aebgpu.ops import backend, cost, selfcheck
from aebgpu.ops.operation import Operation
from aebgpu.ops.pbp import encode, minibatch, predict, refine, sweep

FOR_PREDICTION = encode.OPERATION, predict.OPERATION
FOR_TRAINING = sweep.OPERATION, refine.OPERATION, *FOR_PREDICTION, minibatch.OPERATION
_CPU = torch.device("cpu")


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


def why_gpu_is_unusable(device: torch.device, work: Sequence[cost.Work] = ()) -> str | None:
    """The cause and the cure, if a GPU cannot run every kernel that an estimator needs for `work`."""
    operations = _needed_for(work)
    for operation in operations:
        if problem := backend.missing_library(operation.gpu_backend):
            return problem
    try:
        device = _numbered(device)
    except RuntimeError as error:  # as in a process forked from one that had used the GPU
        return f"CUDA does not start ({selfcheck.brief(error)}). Mend that"
    for operation in operations:
        if problem := selfcheck.failure(operation, device, torch.float32):
            return problem
    return None


def _needed_for(work: Sequence[cost.Work]) -> Sequence[Operation]:
    if not work:
        return FOR_TRAINING
    if not any(each.epochs for each in work):
        return FOR_PREDICTION
    return refine.OPERATION, *FOR_PREDICTION, (sweep if work[0].batch_size == 1 else minibatch).OPERATION


def _automatic_device(data: torch.device | None, work: Sequence[cost.Work]) -> torch.device:
    if data is not None and data.type == "cuda":
        device = data
    elif cost.gpu_is_quicker(work) if work else torch.cuda.is_available():
        device = torch.device("cuda")
    else:
        return _CPU
    if problem := why_gpu_is_unusable(device, work):
        backend.warn_once(f"aebgpu is running on the CPU although there is a GPU: {problem}.")
        return _CPU
    return _numbered(device)


def _parse(request: str | torch.device) -> torch.device:
    kind, numbered, number = str(request).partition(":")
    if kind not in ("cpu", "cuda") or (numbered and not number.isdecimal()):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {request!r}")
    return torch.device(request)


def _numbered(gpu: torch.device) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if gpu.index is None else gpu
