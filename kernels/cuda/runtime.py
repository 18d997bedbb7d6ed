"""Compile a `.cu` file for one shape and launch it on torch's current stream."""

import functools
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import torch

from aebgpu.kernels.compiling import announced

Argument = torch.Tensor | int | float | None
"""Passed as a pointer, a `long long`, a `double` and a null pointer."""


class Kernel(NamedTuple):
    name: str
    files: tuple[str, ...]
    definitions: str = ""
    """C++ put ahead of the files: the types and constants that specialise them."""
    options: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        # Joined rather than included, since CuPy's disk cache would not notice a changed header.
        return "\n".join((self.definitions, *map(read, ("intrinsics.cuh", *self.files))))


def read(file: str) -> str:
    return (resources.files(__package__) / file).read_text(encoding="utf-8")


def launch(kernel: Kernel, blocks: int, threads: int, *arguments: Argument, shared_bytes: int = 0) -> None:
    """Queue `kernel` on the device of its first tensor, without waiting for it."""
    import cupy

    device = next(argument.device for argument in arguments if isinstance(argument, torch.Tensor))
    # CuPy's own guard would switch back to GPU 0 on the way out, and so open a context there.
    with torch.cuda.device(device), cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)):
        function = _compile(kernel, device.index)
        if shared_bytes > function.max_dynamic_shared_size_bytes:
            function.max_dynamic_shared_size_bytes = shared_bytes
        function((blocks,), (threads,), tuple(map(as_scalar, arguments)), shared_mem=shared_bytes)


def shared_memory_limit(device: torch.device) -> int:
    """The most bytes of shared memory that one block may ask for."""
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def as_scalar(argument: Argument) -> np.generic:
    if argument is None or isinstance(argument, torch.Tensor):
        return np.uint64(0 if argument is None else argument.data_ptr())
    return np.float64(argument) if isinstance(argument, float) else np.int64(argument)


@functools.cache
def _compile(kernel: Kernel, _device_index: int) -> Any:
    import cupy

    function = cupy.RawKernel(kernel.source, kernel.name, options=("--std=c++17", *kernel.options))
    with announced():
        function.compile()
    return function
