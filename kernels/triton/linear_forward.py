"""A moment layer's forward pass: M m and V m² + (V + M²) v, then the activation, in one pass over the input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.activation import Activation, Outline
from aebgpu.kernels.triton import tiles
from aebgpu.kernels.triton.activation import moments
from aebgpu.kernels.triton.tiles import FUSING, add_product, pad, rounded, variance, window

_STAGE_BLOCK = 32
_SLICE = tl.constexpr(1024)  # elements


@triton.jit
def _stage_weights(
    weight: tl.tensor, log_var: tl.tensor, staged: tl.tensor,
    INPUTS: tl.constexpr, UNITS: tl.constexpr, INPUT_STRIDE: tl.constexpr, UNIT_STRIDE: tl.constexpr,
    PLANE: tl.constexpr, UNCERTAIN: tl.constexpr, PRODUCTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write the planes M, V and, for an uncertain input, V + M²."""
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(INPUTS, BLOCK)
    unit = (program // across * BLOCK + tl.arange(0, BLOCK))[:, None]
    feature = (program % across * BLOCK + tl.arange(0, BLOCK))[None, :]
    live = (unit < UNITS) & (feature < INPUTS)
    mean = tl.load(weight + unit * INPUTS + feature, live, 0.0)
    var = tl.where(live, variance(tl.load(log_var + unit * INPUTS + feature, live, 0.0), PRODUCTS), 0.0)

    staged += unit * UNIT_STRIDE + feature * INPUT_STRIDE
    inside = (unit < pad(UNITS)) & (feature < pad(INPUTS))
    tl.store(staged, rounded(mean, PRODUCTS), inside)
    tl.store(staged + PLANE, rounded(var, PRODUCTS), inside)
    if UNCERTAIN:
        tl.store(staged + PLANE + PLANE, rounded(var + mean * mean, PRODUCTS), inside)


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit(do_not_specialize=["rows"])
def _linear_forward(
    mean: tl.tensor, var: tl.tensor, staged: tl.tensor, bias: tl.tensor, bias_log_var: tl.tensor,
    out_mean: tl.tensor, out_var: tl.tensor, before_mean: tl.tensor, before_var: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, UNITS: tl.constexpr, INPUT_STRIDE: tl.constexpr, UNIT_STRIDE: tl.constexpr,
    PLANE: tl.constexpr, ACTIVATION: tl.constexpr, OUTLINE: tl.constexpr, PRODUCTS: tl.constexpr,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    program, across = tl.program_id(0), tl.cdiv(UNITS, RIGHT)
    row, unit = (program // across).to(tl.int64) * LEFT, program % across * RIGHT  # neighbours share rows in L2
    height, width = tl.minimum(rows - row, LEFT).to(tl.int32), pad(UNITS) - unit
    staged += unit.to(tl.int64) * UNIT_STRIDE

    total_mean, total_var = tl.zeros((LEFT, RIGHT), tl.float32), tl.zeros((LEFT, RIGHT), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        at, live = window(LEFT, DEPTH, INPUTS, 1, height, INPUTS - first)
        weights, inside = window(DEPTH, RIGHT, INPUT_STRIDE, UNIT_STRIDE, pad(INPUTS) - first, width)
        corner = staged + tl.cast(first, tl.int64) * INPUT_STRIDE
        m = tl.load(mean + row * INPUTS + first + at, live, 0.0)
        total_mean = add_product(total_mean, m, tl.load(corner + weights, inside, 0.0), PRODUCTS)
        total_var = add_product(total_var, m * m, tl.load(corner + PLANE + weights, inside, 0.0), PRODUCTS)
    if var is not None:  # in the loop above, this product would wait for the other one into the same total
        for first in range(0, INPUTS, DEPTH):
            at, live = window(LEFT, DEPTH, INPUTS, 1, height, INPUTS - first)
            weights, inside = window(DEPTH, RIGHT, INPUT_STRIDE, UNIT_STRIDE, pad(INPUTS) - first, width)
            corner = staged + tl.cast(first, tl.int64) * INPUT_STRIDE + PLANE + PLANE
            v = tl.load(var + row * INPUTS + first + at, live, 0.0)
            total_var = add_product(total_var, v, tl.load(corner + weights, inside, 0.0), PRODUCTS)

    means, variances = _halves(total_mean), _halves(total_var)  # a whole tile at once would spill registers
    for half in tl.static_range(2):
        m_out, v_out, left = means[half], variances[half], unit + half * (RIGHT // 2)
        if bias is not None:
            units = left + tl.arange(0, RIGHT // 2)[None, :]
            m_out += tl.load(bias + units, units < UNITS, 0.0)
            v_out += variance(tl.load(bias_log_var + units, units < UNITS, 0.0), PRODUCTS)
        start = row * UNITS + left
        cells, wanted = window(LEFT, RIGHT // 2, UNITS, 1, height, UNITS - left)
        if before_mean is not None:
            tl.store(before_mean + start + cells, m_out, wanted)
            tl.store(before_var + start + cells, v_out, wanted)
        if ACTIVATION is not None and OUTLINE is None:
            m_out, v_out = moments(m_out, v_out, ACTIVATION, OUTLINE)
        tl.store(out_mean + start + cells, m_out, wanted)
        tl.store(out_var + start + cells, v_out, wanted)

    if OUTLINE is not None:  # quadrature of a whole tile would spill, so it is read back from the cache in slices
        tl.debug_barrier()
        for top in range(0, height, _SLICE // RIGHT):
            spots, alive = window(_SLICE // RIGHT, RIGHT, UNITS, 1, height - top, UNITS - unit)
            spots += (row + top) * UNITS + unit
            m_in = tl.load(out_mean + spots, alive, 0.0)
            v_in = tl.load(out_var + spots, alive, 0.0)
            m_new, v_new = moments(m_in, v_in, ACTIVATION, OUTLINE)
            tl.store(out_mean + spots, m_new, alive)
            tl.store(out_var + spots, v_new, alive)


def forward(
    mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor, bias: Tensor | None, bias_log_var: Tensor | None,
    *, activation: Activation | None, outline: Outline | None, keep: bool, products: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The output's mean and variance and, with `keep`, those before the activation. Operands are contiguous."""
    rows, (units, inputs) = mean.shape[0], weight.shape
    staged = tiles.empty_staged(mean, 2 if var is None else 3, units, inputs, products)
    _, height, width = staged.shape
    # Without tensor cores, neighbouring threads read neighbouring units.
    layout = (inputs, units, *((height, 1) if products == "ieee" else (1, width)), height * width)
    out_mean, out_var = mean.new_empty((rows, units)), mean.new_empty((rows, units))
    before = [mean.new_empty((rows, units) if keep else 0) for _ in range(2)]
    tile = tiles.choose(rows, units, 1, products, tiles.card(mean.device))
    with torch.cuda.device_of(mean):
        _stage_weights[(tiles.count(units, _STAGE_BLOCK) * tiles.count(inputs, _STAGE_BLOCK),)](
            weight, log_var, staged, *layout, var is not None, products, _STAGE_BLOCK, **FUSING
        )
        _linear_forward[(tiles.count(rows, tile.LEFT) * tiles.count(units, tile.RIGHT),)](
            mean, var, staged, bias, bias_log_var, out_mean, out_var, *(before if keep else (None, None)), rows,
            *layout, activation, outline, products, **tile._asdict(), **FUSING,
        )  # fmt: skip
    return out_mean, out_var, *before
