"""How the PBP kernels lay out a network's weights and what each row leaves behind in it.

Every width is padded to a multiple of 16, so that loads are aligned. A padded weight has neither mean nor variance,
so it passes nothing on and never moves. A layer's inputs have the bias input, and the 1/√n scale, folded in.

A row's *record* holds the first layer's inputs and then four planes for each layer: the means and variances that it
passes on, and the derivatives of log Z by its moments before the ReLU.

Tile sizes, and so the order of every sum, follow from the shape alone.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from aebgpu.kernels.stack import KINDS, Shape, Stack
from aebgpu.kernels.triton.tiles import count, padded

_MOST_UNITS = 128  # in a tile of a pass over rows
_MOST_THIN_OUTPUTS = 4
_PROGRAMS_TO_SUM = 256  # enough to occupy a large card
_MOST_SPLITS = 16


@dataclass(frozen=True)
class Layer:
    inputs: int
    units: int
    depth: int
    """The inputs and the bias, padded."""
    width: int
    """The units, padded. A hidden layer's is the next layer's depth."""
    weights: int
    """Where its (width, depth) matrix starts in a plane of weights."""
    source: int
    """Where its inputs start in a record."""
    planes: int
    """Where its own four planes start in a record."""
    is_first: bool
    is_last: bool
    is_thin: bool
    """A few outputs of one tile of hidden units. They go one by one, as tensor cores would multiply mostly padding."""
    span: int
    """The depth, rounded up to a power of two."""
    tile: int
    """The units that a program handles at once in a pass over rows."""
    block_units: int
    block_inputs: int
    """A block is the weights that one program sums over rows."""
    first_block: int
    blocks: int


@dataclass(frozen=True)
class Plan:
    """A compile-time constant of the kernels."""

    layers: tuple[Layer, ...]
    likelihood: int
    noises: int
    targets: int
    columns: int
    """The outputs, rounded up to a power of two."""
    plane: int
    """The number of padded weights."""
    record: int
    tiles: int
    """The most tiles of units in any layer."""
    blocks: int
    splits: int
    """The most programs that share the sum of one block."""
    precision: str

    @property
    def options(self) -> dict[str, int]:
        """For the launch of a pass over rows: a warp for 16 units, and few enough registers for two programs."""
        warps = max(4, *(layer.tile // 16 for layer in self.layers))
        return {"num_warps": warps, "num_stages": 3, "maxnreg": min(1024 // warps, 255)}


@triton.constexpr_function
def layer_at(plan: Plan, index: int) -> Layer:
    """`plan.layers[index]`, as a constant that a kernel can pass to a device function."""
    return plan.layers[index]


def plan_for(shape: Shape) -> Plan:
    return _lay_out(shape, "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3")


@functools.lru_cache(maxsize=64)
def _lay_out(shape: Shape, precision: str) -> Plan:
    layers, weights, source, planes, blocks = list[Layer](), 0, 0, padded(shape.sizes[0] + 1), 0
    for index, (inputs, units) in enumerate(itertools.pairwise(shape.sizes)):
        is_first, is_last = index == 0, index == len(shape.sizes) - 2
        depth, width = padded(inputs + 1), padded(units if is_last else units + 1)
        is_thin = is_last and not is_first and units <= _MOST_THIN_OUTPUTS and depth <= _MOST_UNITS
        span, tile = triton.next_power_of_2(depth), min(triton.next_power_of_2(width), _MOST_UNITS)
        block = 1 if is_thin else min(tile, 64), min(span, 32)
        own_blocks = count(units if is_thin else width, block[0]) * count(depth, block[1])
        sizes, places = (inputs, units, depth, width), (weights, source, planes)
        layers.append(Layer(*sizes, *places, is_first, is_last, is_thin, span, tile, *block, blocks, own_blocks))
        weights, source, planes, blocks = weights + width * depth, planes, planes + 4 * width, blocks + own_blocks
    return Plan(
        layers=tuple(layers),
        likelihood=KINDS.index(shape.likelihood),
        noises=shape.noises,
        targets=shape.targets,
        columns=triton.next_power_of_2(shape.sizes[-1]),
        plane=weights,
        record=planes,
        tiles=max(count(layer.width, layer.tile) for layer in layers),
        blocks=blocks,
        splits=min(count(_PROGRAMS_TO_SUM, blocks), _MOST_SPLITS),
        precision=precision,
    )


def matrices(plan: Plan, stack: Stack, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each matrix of means or variances in `stack`, and its place in padded `weights` (networks, planes, plane)."""
    for plane, flat in enumerate((stack.mean, stack.var)):
        for layer, matrix in zip(plan.layers, stack.shape.layers(flat), strict=True):
            place = weights[:, plane].narrow(1, layer.weights, layer.width * layer.depth)
            yield matrix, place.unflatten(1, (layer.width, layer.depth))[:, : layer.units, : layer.inputs + 1]
