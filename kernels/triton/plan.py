"""How the PBP kernels lay out a network's weights and what each row leaves behind in it.

Every width is padded to a multiple of 16, so that loads are aligned. A padded weight has neither mean nor variance,
so it passes nothing on and never moves. A layer's inputs have the bias input, and the 1/√n scale, folded in.

A row's *record* holds the first layer's inputs and then four planes for each layer: the means and variances that it
passes on, and the derivatives of log Z by its moments before the ReLU.

The kernels read all sizes from a table on the device, so networks of any width and depth share a few compilations.
Tile sizes, and so the order of every sum, follow from the shape alone.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.constants import BLOCK
from aebgpu.kernels.stack import Shape, Stack
from aebgpu.kernels.triton.tiles import FUSING, count, padded

_TILES = 64, 128
_COLUMNS = 4, 32, 128, 1024
_BLOCKS_TO_SUM = 128  # enough to occupy a large card
MOST_SPLITS = tl.constexpr(16)


class Sizes(NamedTuple):
    """Of a whole network. They start the table."""

    layers: int
    targets: int
    noises: int
    plane: int
    """The number of padded weights."""
    record: int
    tiles: int
    """The most tiles of units in any layer."""
    splits: int
    """The most programs that share the sum of one block of weights over a batch."""
    factors: int
    """The blocks of all Kronecker factors."""


class Layer(NamedTuple):
    """A layer's sizes and places. They follow in the table."""

    units: int
    inputs: int
    """With the bias."""
    depth: int
    """The inputs, padded."""
    height: int
    """The units, padded."""
    width: int
    """What it passes on, padded. A hidden layer's includes the next layer's bias input, and is that layer's depth."""
    weights: int
    """Where its (height, depth) matrix starts in a plane of weights."""
    source: int
    """Where its inputs start in a record."""
    planes: int
    """Where its own four planes start in a record."""
    factors: int
    """Where the blocks of its Kronecker factors start: the inputs', and then the units'."""


class Plan(NamedTuple):
    sizes: Sizes
    layers: tuple[Layer, ...]
    tile: int
    """The units that a program handles at once in a pass over rows. It is compiled in."""
    columns: int
    """Room for the outputs in a likelihood. It is compiled in too."""

    @property
    def table(self) -> Tensor:
        return torch.tensor([*self.sizes, *itertools.chain(*self.layers)], dtype=torch.int32, device="cpu")

    @property
    def options(self) -> dict[str, int]:
        """For the launch of a pass over rows: a warp for 16 units."""
        return FUSING | {"num_warps": self.tile // 16, "num_stages": 3, "maxnreg": 255}

    def weight_blocks(self) -> list[tuple[int, int, int]]:
        """For each BLOCK × BLOCK / 2 of weights: its layer, and its place down and across that."""
        return [
            (index, down, across)
            for index, layer in enumerate(self.layers)
            for down in range(count(layer.units, BLOCK))
            for across in range(count(layer.inputs, BLOCK // 2))
        ]

    def factor_blocks(self) -> list[tuple[int, int, int]]:
        """For each block of a Kronecker factor: its layer, whether it is of the units, and its place among them."""
        return [
            (index, of_units, place)
            for index, layer in enumerate(self.layers)
            for of_units, size in enumerate((layer.inputs, layer.units))
            for place in range(count(size, BLOCK))
        ]


@functools.lru_cache(maxsize=64)
def plan_for(shape: Shape) -> Plan:
    layers = list[Layer]()
    weights = source = factors = blocks = 0
    planes = padded(shape.sizes[0] + 1)
    for features, units in itertools.pairwise(shape.sizes):
        is_last = len(layers) == len(shape.sizes) - 2
        depth = padded(features + 1)
        width = padded(units if is_last else units + 1)
        layers.append(Layer(units, features + 1, depth, padded(units), width, weights, source, planes, factors))
        weights += padded(units) * depth
        source = planes
        planes += 4 * width
        factors += count(depth, BLOCK) + count(units, BLOCK)
        blocks += count(depth, BLOCK) * count(units, BLOCK)

    widest = max(shape.sizes[1:])
    outputs = shape.sizes[-1]
    tile = _TILES[widest > _TILES[0]]
    splits = min(count(_BLOCKS_TO_SUM, blocks), MOST_SPLITS.value)
    sizes = Sizes(len(layers), shape.targets, shape.noises, weights, planes, count(widest, tile), splits, factors)
    columns = next((size for size in _COLUMNS if outputs <= size), triton.next_power_of_2(outputs))
    return Plan(sizes, tuple(layers), tile, columns)


def matrices(plan: Plan, stack: Stack, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each matrix of means or variances in `stack`, and its place in padded `weights` (networks, planes, plane)."""
    for plane, flat in enumerate((stack.mean, stack.var)):
        for layer, matrix in zip(plan.layers, stack.shape.layers(flat), strict=True):
            place = weights[:, plane].narrow(1, layer.weights, layer.height * layer.depth)
            yield matrix, place.unflatten(1, (layer.height, layer.depth))[:, : layer.units, : layer.inputs]


_SIZES = tl.constexpr(len(Sizes._fields))
_LAYER = tl.constexpr(len(Layer._fields))


@triton.jit
def _load_padded(at: tl.tensor) -> tl.tensor:
    """The compiler sees that the result is a multiple of 16, and so that loads are aligned."""
    return tl.load(at) // 16 * 16


@triton.jit
def read_sizes(table: tl.tensor) -> Sizes:
    return Sizes(
        tl.load(table), tl.load(table + 1), tl.load(table + 2), _load_padded(table + 3), _load_padded(table + 4),
        tl.load(table + 5), tl.load(table + 6), tl.load(table + 7),
    )  # fmt: skip


@triton.jit
def read_layer(table: tl.tensor, index: tl.tensor) -> Layer:
    at = table + _SIZES + index * _LAYER
    return Layer(
        tl.load(at), tl.load(at + 1), _load_padded(at + 2), _load_padded(at + 3), _load_padded(at + 4),
        _load_padded(at + 5), _load_padded(at + 6), _load_padded(at + 7), tl.load(at + 8),
    )  # fmt: skip
