"""`aebgpu info`: the versions, the devices, each operation's backend and its self-check. It is a whole bug report."""

import argparse
import os
import platform
import shutil
import sys
import traceback
import warnings
from importlib import metadata

import torch

from aebgpu.ops import backend, devices, selfcheck
from aebgpu.ops.catalogue import OPERATIONS

_PACKAGES = ("aebgpu", "torch", "numpy", "numba", "scikit-learn", "triton", "cupy", "nvidia-cuda-nvrtc")
"""Also any whose name adds a version of CUDA to one of these."""
_ROW = "{:<16}{:<9}{}"


def run(options: argparse.Namespace) -> None:
    print(f"{_versions()}\nPython {platform.python_version()} on {platform.platform()}")
    print(f"CPU: {os.cpu_count()} cores ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads")
    print(*_gpus(), sep="\n")
    refusal = None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the report gives every reason
        try:
            device = devices.resolve_device(options.device)
        except RuntimeError as error:
            refusal = error
        else:
            print(f"Device: {device} ({_reason(device, options.device)})")
        _print_cpu_backends()
        if gpu := _gpu_to_check(options.device):
            _print_gpu_checks(gpu)
    if refusal:
        raise refusal


def _versions() -> str:
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions() if each.name}
    names = [name for package in _PACKAGES for name in installed if name == package or name.startswith(f"{package}-cu")]
    return ", ".join(f"{name} {installed[name]}" for name in names)


def _gpus() -> list[str]:
    if not torch.cuda.is_available():
        return [f"GPU: none ({_why_no_gpu()})"]
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    lines = [f"{toolkit}; C compiler {compiler}; float32 products {torch.get_float32_matmul_precision()!r}"]
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        shared_bytes = getattr(card, "shared_memory_per_block_optin", 0)
        lines.append(
            f"GPU {index}: {card.name}, compute capability {card.major}.{card.minor}, {card.multi_processor_count} "
            f"multiprocessors with {shared_bytes // 1024} KB of shared memory, {card.total_memory / 2**30:.0f} GB"
        )
    return lines


def _why_no_gpu() -> str:
    if not torch.version.cuda:
        return "this build of torch has no CUDA"
    return f"torch sees no CUDA GPU; this build needs an NVIDIA driver for CUDA {torch.version.cuda}"


def _reason(device: torch.device, request: str) -> str:
    if request != "auto":
        return "as asked"
    if device.type == "cuda":
        return "for rows that are on it, and for work that is quicker there"
    if torch.cuda.is_available():
        return f"there is a GPU, but {devices.why_gpu_is_unusable(torch.device('cuda'))}"
    return "there is no GPU"


def _gpu_to_check(request: str) -> torch.device | None:
    if request.startswith("cpu") or not torch.cuda.is_available():
        return None
    index = int(request.partition(":")[2] or torch.cuda.current_device())
    return torch.device("cuda", index) if index < torch.cuda.device_count() else None


def _print_cpu_backends() -> None:
    print("\n" + _ROW.format("On the CPU", "Backend", "Reason"))
    for operation in OPERATIONS:
        print(_ROW.format(operation.name, *backend.choose(operation, torch.device("cpu"), torch.float32)))


def _print_gpu_checks(device: torch.device) -> None:
    print("\n" + _ROW.format(f"On {device}", "Backend", "Self-check"))
    exceptions: dict[str, Exception] = {}
    for operation in OPERATIONS:
        for dtype in operation.kernels[operation.gpu_backend]:
            if problem := backend.missing_library(operation.gpu_backend):
                verdict = selfcheck.Verdict(problem)
            else:
                verdict = selfcheck.verdict(operation, device, dtype)
            chosen = "torch" if verdict.failure else operation.gpu_backend
            outcome = verdict.failure or f"passed with a relative error of {verdict.error:.0e}, {verdict.seconds:.2f} s"
            print(_ROW.format(operation.name, chosen, f"{dtype}: {outcome}"), flush=True)
            if verdict.exception:
                exceptions.setdefault(selfcheck.brief(verdict.exception), verdict.exception)
    for exception in exceptions.values():
        print()
        traceback.print_exception(exception, file=sys.stdout)
