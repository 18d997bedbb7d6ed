"""Encode rows without ever storing them in float64: one launch each for the plain inputs, whitening and the ramps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels import constants
from aebgpu.kernels.encoding import SEGMENTS, Encoding
from aebgpu.kernels.triton.tiles import FUSING, count

_ROWS = tl.constexpr(32)
_COLUMNS = tl.constexpr(32)
_SEGMENTS = tl.constexpr(SEGMENTS)
_MAX_INPUT = tl.constexpr(constants.MAX_INPUT)
_MAX_RAW_VALUE = tl.constexpr(constants.MAX_RAW_VALUE)
# Tables of any size share a compilation.
_SIZES = "rows", "features", "width", "plain", "kept", "whitened", "ranked", "all_tents"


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
    number = tl.where(is_gap, shift, feature)
    value = tl.where(level != level, number, flag.to(tl.float64))
    z = ((value - shift) * factor).to(tl.float32)
    return tl.clamp(z, -_MAX_INPUT, _MAX_INPUT)


@triton.jit
def _soft_clip(z: tl.tensor, limit: tl.tensor) -> tl.tensor:
    inside = tl.clamp(z, -limit, limit)
    excess = z - inside
    return inside + excess / (1 + tl.abs(excess) / limit)


@triton.jit(do_not_specialize=_SIZES)
def _plain(
    x: tl.tensor, source: tl.tensor, level: tl.tensor, shift: tl.tensor, factor: tl.tensor, limit: tl.tensor,
    out: tl.tensor, leading: tl.tensor, too_large: tl.tensor, rows: tl.int64, features: tl.int64, width: tl.int64,
    plain: tl.int64, kept: tl.int64,
) -> None:  # fmt: skip
    """The first `kept` inputs also go to `leading`, before their clipping, for the other two launches."""
    row, first = _tile(plain, _COLUMNS)
    column = first + tl.arange(0, _COLUMNS)[None, :]
    is_input = column < plain
    is_real = (row < rows) & is_input
    own_source = tl.load(source + column, is_input, 0)
    feature = tl.load(x + row * features + own_source, is_real, 0.0).to(tl.float64)
    z = _standardised(
        feature,
        tl.load(level + column, is_input, 0.0),
        tl.load(shift + column, is_input, 0.0),
        tl.load(factor + column, is_input, 0.0),
    )
    tl.store(out + row * width + column, _soft_clip(z, tl.load(limit + column, is_input, 1.0)), is_real)
    tl.store(leading + row * kept + column, z, is_real & (column < kept))
    is_large = tl.abs(feature) >= tl.full((), _MAX_RAW_VALUE, tl.float64)
    tl.store(too_large, 1, tl.max(is_large.to(tl.int32)) == 1)


@triton.jit(do_not_specialize=_SIZES)
def _whiten(
    leading: tl.tensor, whitener: tl.tensor, limit: tl.tensor, out: tl.tensor, rows: tl.int64, kept: tl.int64,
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
        clipped = _soft_clip(z, tl.load(limit + inner[None, :], inner[None, :] < whitened, 1.0))
        total = tl.dot(clipped, matrix, total, input_precision="ieee")
    clipped = _soft_clip(total, tl.load(limit + column, column < whitened, 1.0))
    tl.store(out + row * width + column, clipped, (row < rows) & (column < whitened))


@triton.jit(do_not_specialize=_SIZES)
def _ramps(
    leading: tl.tensor, segments: tl.tensor, least_rank: tl.tensor, tents: tl.tensor, tent_ends: tl.tensor,
    out: tl.tensor, rows: tl.int64, kept: tl.int64, width: tl.int64, plain: tl.int64, ranked: tl.int64,
    all_tents: tl.int64,
) -> None:  # fmt: skip
    """One ranked input a program, with its segments and then its tents along the lanes."""
    row, column = _tile(ranked, 1)
    is_row = row < rows
    lane = tl.arange(0, _SEGMENTS)[None, :]
    own = segments + column * 3 * _SEGMENTS + lane
    start = tl.load(own)
    inverse_width = tl.load(own + _SEGMENTS)
    rise = tl.load(own + 2 * _SEGMENTS)
    z = tl.load(leading + row * kept + column, is_row, 0.0)
    ramps = tl.clamp((z - start) * inverse_width, 0.0, 1.0)
    rank = tl.load(least_rank + column) + tl.sum(ramps * rise, 1, keep_dims=True)
    ranks_out = out + row * width + plain
    tl.store(ranks_out + column, rank, is_row)

    position = tl.sum(ramps, 1, keep_dims=True)
    tent = tl.load(tent_ends + column - 1, column > 0, 0) + lane
    is_own = tent < tl.load(tent_ends + column)
    left = tl.load(tents + tent, is_own, 0.0)
    up = tl.load(tents + all_tents + tent, is_own, 0.0)
    right = tl.load(tents + 2 * all_tents + tent, is_own, 0.0)
    down = tl.load(tents + 3 * all_tents + tent, is_own, 0.0)
    height = tl.minimum((position - left) * up, (right - position) * down)
    tl.store(ranks_out + ranked + tent, tl.maximum(height, 0.0), is_row & is_own)


def encode(x: Tensor, encoding: Encoding, out: Tensor, too_large: Tensor) -> None:
    rows, width = out.shape
    plain = encoding.plain
    ranked = encoding.ranked
    whitened = len(encoding.whitener)
    kept = max(whitened, ranked)
    leading = out.new_empty(rows, kept)
    tiles = count(rows, _ROWS.value)
    with torch.cuda.device_of(x):
        of_plain = encoding.source, encoding.level, encoding.shift, encoding.factor, encoding.limit
        launch = _plain[(tiles * count(plain, _COLUMNS.value),)]
        launch(x, *of_plain, out, leading, too_large, rows, x.shape[1], width, plain, kept, **FUSING)
        if whitened:
            launch = _whiten[(tiles * count(whitened, _COLUMNS.value),)]
            launch(leading, encoding.whitener, encoding.limit, out, rows, kept, width, whitened, **FUSING)
        if ranked:
            of_ramps = encoding.segments, encoding.least_rank, encoding.tents, encoding.tent_ends
            launch = _ramps[(tiles * ranked,)]
            launch(leading, *of_ramps, out, rows, kept, width, plain, ranked, encoding.tents.shape[1], **FUSING)
