"""Rows of features to a network's float32 inputs, in one pass that also checks them."""

import torch
from torch import Tensor

from aebgpu.kernels.constants import MAX_INPUT, MAX_RAW_VALUE
from aebgpu.kernels.encoding import GAP, NUMBER, SEGMENTS, Encoding
from aebgpu.ops import backend, trials
from aebgpu.ops.operation import Operation
from aebgpu.ops.precision import product

_DTYPES = torch.float32, torch.float64


def encode(x: Tensor, encoding: Encoding, too_large: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`encoded` for contiguous rows, and a flag on their device for a value that is too large to square.

    Calls may share one flag, which none of them clears.
    """
    out = x.new_empty(len(x), encoding.width, dtype=torch.float32)
    too_large = x.new_zeros(1, dtype=torch.int32) if too_large is None else too_large
    backend.implementation(OPERATION, definition, x)(x, encoding, out, too_large)
    return out, too_large


def definition(x: Tensor, encoding: Encoding, out: Tensor, too_large: Tensor) -> None:
    out.copy_(encoded(x, encoding, x.dtype))
    too_large.masked_fill_((x.double().abs() >= MAX_RAW_VALUE).any(), 1)


def encoded(x: Tensor, encoding: Encoding, dtype: torch.dtype = torch.float32) -> Tensor:
    """The inputs (rows, width) for features (rows, features), in which NaN is a gap. It is differentiable."""
    z = standardised(x, encoding).to(dtype)
    plain = soft_clip(z, encoding.limit)
    if whitened := encoding.whitener.shape[0]:
        decorrelated = product(plain[:, :whitened], encoding.whitener.to(dtype))
        plain = torch.cat([soft_clip(decorrelated, encoding.limit[:whitened]), plain[:, whitened:]], 1)
    if not encoding.ranked:
        return plain
    return torch.cat([plain, *_ranks_and_tents(z[:, : encoding.ranked], encoding)], 1)


def standardised(x: Tensor, encoding: Encoding) -> Tensor:
    """(value − shift) × factor in float64, where the value is a feature or a flag. A gap in a feature gives zero."""
    feature = x.double().index_select(1, encoding.source)
    is_gap = feature.isnan()
    flag = torch.where(is_gap, GAP, feature) == encoding.level
    number = torch.where(is_gap, encoding.shift, feature)
    value = torch.where(encoding.level.isnan(), number, flag.double())
    return ((value - encoding.shift) * encoding.factor).clamp(-MAX_INPUT, MAX_INPUT)


def soft_clip(z: Tensor, limit: Tensor) -> Tensor:
    """z within ±limit. Beyond, the excess e counts as e / (1 + |e| / limit)."""
    inside = z.minimum(limit).maximum(-limit)
    excess = z - inside
    return inside + excess / (1 + excess.abs() / limit)


def _ranks_and_tents(z: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """A ramp goes from 0 to 1 along one segment. The ramps' sum is a position, of which each tent is a function."""
    start, inverse_width, rise = encoding.segments.unbind(1)
    ramps = ((z[..., None] - start) * inverse_width).clamp(0, 1)
    ranks = encoding.least_rank + (ramps * rise).sum(-1)

    left, up, right, down = encoding.tents
    owner = (torch.arange(left.shape[0], device=z.device)[:, None] >= encoding.tent_ends).sum(1)
    position = ramps.sum(-1).index_select(1, owner)
    tents = torch.minimum((position - left) * up, (right - position) * down).clamp(min=0)
    return ranks, tents


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = trials.Numbers(device, dtype)
    x = numbers.normal(7, 3)
    x[0, 0] = torch.nan
    encoding = Encoding(
        source=torch.tensor([2, 0, 1, 0], device=device),
        level=torch.tensor([NUMBER, NUMBER, NUMBER, GAP], dtype=torch.float64, device=device),
        shift=numbers.normal(4).double(),
        factor=numbers.normal(4).double(),
        whitener=numbers.normal(3, 3).float(),
        segments=numbers.normal(2, 3, SEGMENTS).float(),
        least_rank=numbers.normal(2).float(),
        tents=numbers.normal(4, 9).float(),
        tent_ends=torch.tensor([4, 9], device=device),
        limit=numbers.positive(4).float() + 0.5,
    )
    return [encode(x, encoding)[0]]


OPERATION = Operation("encode", {"triton": _DTYPES, "numba": _DTYPES}, _trial)
