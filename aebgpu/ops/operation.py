"""What the choice of a backend knows of an operation."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Backend = Literal["cuda", "triton", "numba", "torch"]


class Operation(NamedTuple):
    name: str
    kernels: Mapping[Backend, tuple[torch.dtype, ...]]
    """Best first, each with the dtypes that it serves."""
    trial: Callable[[torch.device, torch.dtype], list[Tensor]] | None = None
    """A tiny problem, which a GPU kernel needs for its self-check. `ops/trials.py` says how to write one."""

    @property
    def gpu_backend(self) -> Backend:
        return next(backend for backend in self.kernels if backend != "numba")
