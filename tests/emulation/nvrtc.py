"""Compile a CUDA kernel as CuPy would, without a GPU."""

import re
from typing import NamedTuple

import pytest

_CUPY_OPTIONS = "-ftz=true", "--device-as-default-execution-space"


class Usage(NamedTuple):
    """Of one thread. The stack and the spills are in bytes."""

    registers: int
    stack: int
    spills: int


def ptx(kernel, architecture):
    return _compile(kernel, "PTX", f"-arch=compute_{architecture}")


def usage(kernel, architecture):
    log = _compile(kernel, "ProgramLog", f"-arch=sm_{architecture}", "--ptxas-options=-v")
    report = log.partition(f"Function properties for {kernel.name}\n")[2]
    patterns = r"(\d+) registers", r"(\d+) bytes stack", r"(\d+) bytes spill stores"
    return Usage(*(int(re.search(pattern, report)[1]) for pattern in patterns))


def _compile(kernel, product, *options):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="compiling CUDA source needs NVRTC")

    def read(what):
        text = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.decode().rstrip("\0")

    options = [option.encode() for option in (*options, "--std=c++17", *_CUPY_OPTIONS, *kernel.options)]
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, read("ProgramLog")
        return read(product)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
