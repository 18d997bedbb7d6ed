"""Standardise rows in float64 without ever storing them so."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels import constants
from aebgpu.kernels.triton.tiles import count

_BLOCK = tl.constexpr(2048)
_MAX_INPUT, _MAX_RAW_VALUE = tl.constexpr(constants.MAX_INPUT), tl.constexpr(constants.MAX_RAW_VALUE)


@triton.jit
def _scale(
    x: tl.tensor, shift: tl.tensor, factor: tl.tensor, out: tl.tensor, bad: tl.tensor, size: tl.int64,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * _BLOCK
    at, column = start + tl.arange(0, _BLOCK), ((start % FEATURES).to(tl.int32) + tl.arange(0, _BLOCK)) % FEATURES
    raw = tl.load(x + at, at < size, 0.0).to(tl.float64)
    z = ((raw - tl.load(shift + column)) * tl.load(factor + column)).to(tl.float32)
    tl.store(out + at, tl.clamp(z, -_MAX_INPUT, _MAX_INPUT), at < size)
    good = tl.abs(raw) < tl.full((), _MAX_RAW_VALUE, tl.float64)
    tl.store(bad, 1, tl.min(good.to(tl.int32)) == 0)


def scale(x: Tensor, shift: Tensor, factor: Tensor, _no_whitener: Tensor, out: Tensor, bad: Tensor) -> None:
    with torch.cuda.device_of(x):
        _scale[(count(x.numel(), _BLOCK.value),)](x, shift, factor, out, bad, x.numel(), x.shape[1])
