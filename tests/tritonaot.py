"""Compile, for real GPUs and without one, exactly the Triton launches that a call makes.

The compiler runs in a child process, because the interpreter rewrites `triton.language` in this one.
"""

import importlib
import os
import pickle
import pkgutil
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

SHARED_MEMORY_LIMITS = {80: 99 * 1024, 90: 227 * 1024}
"""Bytes for one program. The figure under 80 is that of sm_86 and sm_89, which have less than the A100."""


class Compiled(NamedTuple):
    name: str
    capability: int
    shared: int
    registers: int
    spilled: int
    """Bytes of stack for one thread."""
    ptx: str


@dataclass
class Pointer:
    dtype: torch.dtype
    address: int

    def data_ptr(self):
        return self.address


def compile_launches(call, capabilities=(80, 90)):
    """One `Compiled` for each distinct launch in `call()` and each capability. The launches are not run."""
    from triton.runtime.jit import KernelInterface

    launches = []

    def record(kernel, _grid):
        def launch(*args, **kwargs):
            assert kwargs.get("enable_fp_fusion"), f"{kernel.fn.__name__} is launched without FUSING"
            named = {name: _describe(value) for name, value in kwargs.items()}
            launches.append((kernel.fn.__module__, kernel.fn.__name__, _describe(args), named))

        return launch

    with mock.patch.object(KernelInterface, "__getitem__", record):
        call()
    assert launches, "the call launched no Triton kernel"

    child = subprocess.run(
        [sys.executable, "-c", "from tests.tritonaot import _serve; _serve()"],
        input=pickle.dumps((launches, capabilities)),
        capture_output=True,
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    assert child.returncode == 0, child.stderr.decode()
    return pickle.loads(child.stdout)


@dataclass
class DeviceFunction:
    module: str
    name: str

    def __reduce__(self):
        """It unpickles as the function itself, which in the child is a compiled one."""
        return pkgutil.resolve_name, (f"{self.module}:{self.name}",)


def _describe(value):
    if hasattr(value, "fn"):
        return DeviceFunction(value.fn.__module__, value.fn.__name__)
    if isinstance(value, torch.Tensor):
        return Pointer(value.dtype, value.data_ptr() % 16)
    if isinstance(value, tuple):
        parts = [_describe(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def _serve():
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    launches, capabilities = pickle.load(sys.stdin.buffer)
    kernels = {}
    for capability in capabilities:
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda capability=capability: capability,  # Triton keeps one cache per device
                get_current_stream=lambda _device: 0,
                get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
            )
        )
        for module, name, args, kwargs in launches:
            kernel = getattr(importlib.import_module(module), name).run(*args, grid=(1,), warmup=True, **kwargs)
            kernels[kernel.hash] = (capability, kernel)
    pickle.dump([_report(*entry) for entry in kernels.values()], sys.stdout.buffer)


def _report(capability, kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, capability, kernel.metadata.shared, registers, spilled, kernel.asm["ptx"])
