"""`aebgpu info`: which backend each operation would use, and why."""

import argparse
import importlib
import os
import pkgutil
import platform
from importlib import metadata

import torch

from aebgpu import ops
from aebgpu.ops import backend

_NAMES = {"layer_support": "moment layers"}
"""For modules that are not named after their operation."""


def run(options: argparse.Namespace) -> None:
    versions = (f"{name} {metadata.version(name)}" for name in ("aebgpu", "torch", "numba", "scikit-learn"))
    print(f"{', '.join(versions)}, Python {platform.python_version()}")
    device = backend.resolve_device(options.device)
    print(f"Device: {device} ({_describe(device, options.device)})\n")
    print(f"{'Operation':<16}{'Backend':<9}Reason")
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        name = module.name.rpartition(".")[2]
        kernels = getattr(importlib.import_module(module.name), "KERNELS", None)
        if kernels is not None:
            choice = backend.choose(kernels, device, torch.float32)
            print(f"{_NAMES.get(name, name):<16}{choice.backend:<9}{choice.reason}")


def _describe(device: torch.device, request: str) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if request != "auto":
        reason = "as asked"
    elif torch.cuda.is_available():
        reason = f"there is a GPU, but {backend.missing_library('cuda')}"
    else:
        reason = "torch sees no CUDA GPU" if torch.version.cuda else "this build of torch has no CUDA"
    return f"{os.cpu_count()} cores; {reason}"
