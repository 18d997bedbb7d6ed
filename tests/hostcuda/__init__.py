"""Check CUDA kernels without a GPU: run their source on the host, and compile it with NVRTC."""

import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from aebgpu.kernels.cuda.runtime import as_scalar

ARCHITECTURES = (80, 90)
SHARED_MEMORY_LIMIT = 227 * 1024  # an H100's
_HEADER = Path(__file__).with_name("cuda_on_host.h")
_CUPY_OPTIONS = "-ftz=true", "--device-as-default-execution-space"
_launches = itertools.count()


def launch(kernel, blocks, threads, *arguments, shared_bytes=0):
    """Stands in for `runtime.launch`, on CPU tensors."""
    assert blocks > 0
    assert 0 < threads <= 1024
    assert shared_bytes <= SHARED_MEMORY_LIMIT
    scalars = [as_scalar(argument) for argument in arguments]
    kinds = "".join(scalar.dtype.kind for scalar in scalars).encode()
    packed = b"".join(scalar.tobytes() for scalar in scalars)
    error = _build(kernel).run(blocks, threads, shared_bytes, kinds, packed, next(_launches) % 2)
    assert error is None, error.decode()


@functools.cache
def _build(kernel):
    if not shutil.which("g++"):
        pytest.skip("running CUDA source on the host needs g++")
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kernel.so"
        source = f"{kernel.source}\nEXPORT_KERNEL({kernel.name})"
        command = ["g++", *flags, "-include", _HEADER, "-x", "c++", "-", "-o", path]
        built = subprocess.run(command, input=source, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        library = ctypes.CDLL(path)
    library.run.restype = ctypes.c_char_p
    return library


def compile_for_gpu(kernel, architecture):
    """Compile as CuPy would, and return the registers, stack bytes and spilled bytes of a thread."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="compiling CUDA source needs NVRTC")
    options = [f"-arch=sm_{architecture}", "--std=c++17", *_CUPY_OPTIONS, "--ptxas-options=-v", *kernel.options]
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    report = log.decode().partition(f"Function properties for {kernel.name}\n")[2]
    patterns = {"registers": r"(\d+) registers", "stack": r"(\d+) bytes stack", "spills": r"(\d+) bytes spill stores"}
    return {name: int(re.search(pattern, report)[1]) for name, pattern in patterns.items()}
