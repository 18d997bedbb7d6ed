"""Raw rows to a network's float32 inputs, in one pass that also checks them."""

import torch
from torch import Tensor

from aebgpu.kernels.constants import MAX_INPUT, MAX_RAW_VALUE
from aebgpu.ops import backend

_DTYPES = torch.float32, torch.float64
KERNELS: backend.Kernels = {"triton": _DTYPES, "numba": _DTYPES}


def scale(x: Tensor, shift: Tensor, factor: Tensor, whitener: Tensor) -> Tensor | None:
    """`whitened` for contiguous rows, within ±MAX_INPUT; or None if a value is NaN or too large to square."""
    out, bad = x.new_empty(x.shape, dtype=torch.float32), x.new_zeros(1, dtype=torch.int32)
    kernels: backend.Kernels = {"numba": _DTYPES} if len(whitener) else KERNELS  # a GPU is quick in float64 too
    backend.implementation(kernels, definition, "scale", x)(x, shift, factor, whitener, out, bad)
    return None if bad.item() else out


def whitened(x: Tensor, shift: Tensor, factor: Tensor, whitener: Tensor) -> Tensor:
    """((x − shift) × factor) @ whitener in float64, where an empty `whitener` stands for none."""
    z = (x - shift) * factor
    if not len(whitener):
        return z.clamp(-MAX_INPUT, MAX_INPUT)
    return (z.clamp(-MAX_INPUT, MAX_INPUT) @ whitener).clamp(-MAX_INPUT, MAX_INPUT)


def definition(x: Tensor, shift: Tensor, factor: Tensor, whitener: Tensor, out: Tensor, bad: Tensor) -> None:
    out.copy_(whitened(x, shift, factor, whitener))
    bad.copy_(~(torch.stack(x.aminmax()).double().abs() < MAX_RAW_VALUE).all())
