"""Encode rows without ever storing them in float64: one launch each for the plain inputs, whitening and the ramps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels import constants
from aebgpu.kernels.encoding import SEGMENTS, Encoding
from aebgpu.kernels.triton.plan import FUSING
from aebgpu.kernels.triton.tiles import count

_ROWS = tl.constexpr(32)
_COLUMNS = tl.constexpr(32)
_SEGMENTS = tl.constexpr(SEGMENTS)
_MAX_INPUT = tl.constexpr(constants.MAX_INPUT)
_MAX_RAW_VALUE = tl.constexpr(constants.MAX_RAW_VALUE)
_SIZES = (
    "rows",
    "features",
    "width",
    "plain",
    "kept",
    "whitened",
    "ranked",
    "all_tents",
)  # so tables share a compilation


@triton.jit
def _tile(columns: tl.int64, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows (ROWS, 1) and its first column. Neighbouring programs share rows."""
    across = tl.cdiv(columns, STEP)
    row = (tl.program_id(0) // across).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    return row, tl.program_id(0) % across * STEP


@triton.jit
def _standardised(feature: tl.tensor, level: tl.tensor, shift: tl.tensor, factor: tl.tensor) -> tl.tensor:
    is_gap = feature != feature
    flag = tl.where(is_gap, float("inf"), feature) == level
    value = tl.where(level != level, tl.where(is_gap, shift, feature), flag.to(tl.float64))
    return tl.clamp(((value - shift) * factor).to(tl.float32), -_MAX_INPUT, _MAX_INPUT)


@triton.jit
def _soft_clip(z: tl.tensor, limit: tl.tensor) -> tl.tensor:
    inside = tl.clamp(z, -limit, limit)
    return inside + (z - inside) / (1 + tl.abs(z - inside) / limit)


@triton.jit(do_not_specialize=_SIZES)
def _plain(
    x: tl.tensor, source: tl.tensor, level: tl.tensor, shift: tl.tensor, factor: tl.tensor, limit: tl.float32,
    out: tl.tensor, leading: tl.tensor, too_large: tl.tensor, rows: tl.int64, features: tl.int64, width: tl.int64,
    plain: tl.int64, kept: tl.int64,
) -> None:  # fmt: skip
    """The first `kept` inputs also go to `leading`, before their clipping, for the other two launches."""
    row, first = _tile(plain, _COLUMNS)
    column = first + tl.arange(0, _COLUMNS)[None, :]
    is_input = column < plain
    is_real = (row < rows) & is_input
    feature = tl.load(x + row * features + tl.load(source + column, is_input, 0), is_real, 0.0).to(tl.float64)
    z = _standardised(
        feature,
        tl.load(level + column, is_input, 0.0),
        tl.load(shift + column, is_input, 0.0),
        tl.load(factor + column, is_input, 0.0),
    )
    tl.store(out + row * width + column, _soft_clip(z, limit), is_real)
    tl.store(leading + row * kept + column, z, is_real & (column < kept))
    is_large = tl.abs(feature) >= tl.full((), _MAX_RAW_VALUE, tl.float64)
    tl.store(too_large, 1, tl.max(is_large.to(tl.int32)) == 1)


@triton.jit(do_not_specialize=_SIZES)
def _whiten(
    leading: tl.tensor, whitener: tl.tensor, limit: tl.float32, out: tl.tensor, rows: tl.int64, kept: tl.int64,
    width: tl.int64, whitened: tl.int64,
) -> None:  # fmt: skip
    row, first = _tile(whitened, _COLUMNS)
    column = first + tl.arange(0, _COLUMNS)[None, :]
    total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for start in range(0, whitened, _COLUMNS):
        inner = start + tl.arange(0, _COLUMNS)
        z = tl.load(leading + row * kept + inner[None, :], (row < rows) & (inner[None, :] < whitened), 0.0)
        in_matrix = (inner[:, None] < whitened) & (column < whitened)
        matrix = tl.load(whitener + inner[:, None] * whitened + column, in_matrix, 0.0)
        total = tl.dot(_soft_clip(z, limit), matrix, total, input_precision="ieee")
    tl.store(out + row * width + column, _soft_clip(total, limit), (row < rows) & (column < whitened))


@triton.jit(do_not_specialize=_SIZES)
def _ramps(
    leading: tl.tensor, segments: tl.tensor, least_rank: tl.tensor, tents: tl.tensor, tent_ends: tl.tensor,
    out: tl.tensor, rows: tl.int64, kept: tl.int64, width: tl.int64, plain: tl.int64, ranked: tl.int64,
    all_tents: tl.int64,
) -> None:  # fmt: skip
    row, column = _tile(ranked, 1)
    lane = tl.arange(0, _SEGMENTS)[None, :]
    own = segments + column * 3 * _SEGMENTS + lane
    z = tl.load(leading + row * kept + column, row < rows, 0.0)
    ramps = tl.clamp((z - tl.load(own)) * tl.load(own + _SEGMENTS), 0.0, 1.0)
    rank = tl.load(least_rank + column) + tl.sum(ramps * tl.load(own + 2 * _SEGMENTS), 1, keep_dims=True)
    tl.store(out + row * width + plain + column, rank, row < rows)

    position = tl.sum(ramps, 1, keep_dims=True)
    tent = tl.load(tent_ends + column - 1, column > 0, 0) + lane
    is_own = tent < tl.load(tent_ends + column)
    up = (position - tl.load(tents + tent, is_own, 0.0)) * tl.load(tents + all_tents + tent, is_own, 0.0)
    down = (tl.load(tents + 2 * all_tents + tent, is_own, 0.0) - position) * tl.load(
        tents + 3 * all_tents + tent, is_own, 0.0
    )
    tl.store(out + row * width + plain + ranked + tent, tl.maximum(tl.minimum(up, down), 0.0), (row < rows) & is_own)


def encode(x: Tensor, encoding: Encoding, out: Tensor, too_large: Tensor) -> None:
    rows, width = out.shape
    whitened = len(encoding.whitener)
    kept = max(whitened, encoding.ranked)
    leading = out.new_empty(rows, kept)
    tiles = count(rows, _ROWS.value)
    with torch.cuda.device_of(x):
        _plain[(tiles * count(encoding.plain, _COLUMNS.value),)](
            x,
            *encoding[:4],
            encoding.limit,
            out,
            leading,
            too_large,
            rows,
            x.shape[1],
            width,
            encoding.plain,
            kept,
            **FUSING,
        )
        if whitened:
            _whiten[(tiles * count(whitened, _COLUMNS.value),)](
                leading, encoding.whitener, encoding.limit, out, rows, kept, width, whitened, **FUSING
            )
        if encoding.ranked:
            sizes = rows, kept, width, encoding.plain, encoding.ranked, encoding.tents.shape[1]
            tables = encoding.segments, encoding.least_rank, encoding.tents, encoding.tent_ends
            _ramps[(tiles * encoding.ranked,)](leading, *tables, out, *sizes, **FUSING)
