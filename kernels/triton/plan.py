"""How the PBP kernels lay out a network's weights and what each row leaves behind in it.

Every width is padded to a multiple of 16, so that loads are aligned. A padded weight has neither mean nor variance,
so it passes nothing on and never moves. A layer's inputs have the bias input, and the 1/√n scale, folded in.

A row's *record* holds the first layer's inputs and then four planes for each layer: the means and variances that it
passes on, and the derivatives of log Z by its moments before the ReLU.

The first and the last layer have code of their own. Those between share theirs and run in a loop, so that depth adds
nothing to the time to compile. Tile sizes, and so the order of every sum, follow from the shape alone.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.stack import Shape, Stack
from aebgpu.kernels.triton.tiles import count, padded

_MOST_UNITS = 128  # in a tile of a pass over rows
_MOST_THIN_OUTPUTS = 4
_PROGRAMS_TO_SUM = 256  # enough to occupy a large card
_MOST_SPLITS = 16
FUSING: dict[str, int] = {"enable_fp_fusion": True}
"""For every launch: Triton 3.9 warns that its successors will not fuse multiplications and additions unless asked."""


class Layer(NamedTuple):
    """A layer's sizes and places. In a kernel they may be known only at run time."""

    units: int
    depth: int
    """The inputs and the bias, padded."""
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
    scale: float
    """The 1/√n of what it passes on."""


@dataclass(frozen=True)
class Group:
    """Consecutive layers that share their code."""

    first: int
    stop: int
    is_first: bool
    is_last: bool
    tile: int
    """The units that a program handles at once in a pass over rows."""
    thin_inputs: int
    """If not zero, the layer has a few outputs of one tile of this many hidden units. They go one by one, as tensor
    cores would multiply mostly padding."""
    bias_is_apart: bool
    """The hidden units of a thin layer fill their tile, which leaves no place in it for the bias input."""
    block_units: int
    block_inputs: int
    """A block is the weights that one program sums over rows."""


@dataclass(frozen=True)
class Plan:
    """A compile-time constant of the kernels."""

    features: int
    layers: tuple[Layer, ...]
    groups: tuple[Group, ...]
    """The first layer, those between if there are any, and the last."""
    groups_below: tuple[Group, ...]
    """The layers that feed each group but the first."""
    first_blocks: tuple[int, ...]
    """Where each layer's blocks start among those of all layers, and their number."""
    noises: int
    targets: int
    columns: int
    """The outputs, rounded up to a power of two."""
    plane: int
    """The number of padded weights."""
    record: int
    tiles: int
    """The most tiles of units in any layer."""
    splits: int
    """The most programs that share the sum of one block."""
    precision: str

    @property
    def options(self) -> dict[str, int]:
        """For the launch of a pass over rows: a warp for 16 units, and few enough registers for two programs."""
        warps = max(4, *(group.tile // 16 for group in self.groups))
        return FUSING | {"num_warps": warps, "num_stages": 3, "maxnreg": min(1024 // warps, 255)}


def plan_for(shape: Shape) -> Plan:
    return _lay_out(shape, "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3")


def matrices(plan: Plan, stack: Stack, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each matrix of means or variances in `stack`, and its place in padded `weights` (networks, planes, plane)."""
    for plane, flat in enumerate((stack.mean, stack.var)):
        for layer, matrix in zip(plan.layers, stack.shape.layers(flat), strict=True):
            place = weights[:, plane].narrow(1, layer.weights, layer.height * layer.depth)
            yield matrix, place.unflatten(1, (layer.height, layer.depth))[:, : layer.units, : matrix.shape[-1]]


@functools.lru_cache(maxsize=64)
def _lay_out(shape: Shape, precision: str) -> Plan:
    layers = _layers(shape.sizes)
    last = layers[-1]
    edges = sorted({0, 1, len(layers) - 1, len(layers)})
    groups = tuple(_group(layers, first, stop) for first, stop in itertools.pairwise(edges))
    blocks = [_blocks(layer, group) for group in groups for layer in layers[group.first : group.stop]]
    return Plan(
        features=shape.sizes[0],
        layers=layers,
        groups=groups,
        groups_below=tuple(_group(layers, group.first - 1, group.stop - 1) for group in groups[1:]),
        first_blocks=(0, *itertools.accumulate(blocks)),
        noises=shape.noises,
        targets=shape.targets,
        columns=triton.next_power_of_2(last.units),
        plane=last.weights + last.height * last.depth,
        record=last.planes + 4 * last.width,
        tiles=max(count(layer.height, _MOST_UNITS) for layer in layers),
        splits=min(count(_PROGRAMS_TO_SUM, sum(blocks)), _MOST_SPLITS),
        precision=precision,
    )


def _layers(sizes: tuple[int, ...]) -> tuple[Layer, ...]:
    layers = list[Layer]()
    weights = source = 0
    planes = padded(sizes[0] + 1)
    for inputs, units in itertools.pairwise(sizes):
        is_last = len(layers) == len(sizes) - 2
        depth = padded(inputs + 1)
        width = padded(units if is_last else units + 1)
        layers.append(Layer(units, depth, padded(units), width, weights, source, planes, (units + 1) ** -0.5))
        weights += padded(units) * depth
        source = planes
        planes += 4 * width
    return tuple(layers)


def _group(layers: tuple[Layer, ...], first: int, stop: int) -> Group:
    own = layers[first:stop]
    below = layers[first - 1]
    is_last = stop == len(layers)
    is_thin = is_last and first > 0 and own[0].units <= _MOST_THIN_OUTPUTS and below.height <= _MOST_UNITS
    tile = min(triton.next_power_of_2(max(layer.height for layer in own)), _MOST_UNITS)
    thin_inputs = triton.next_power_of_2(below.height) if is_thin else 0
    return Group(
        first=first,
        stop=stop,
        is_first=first == 0,
        is_last=is_last,
        tile=tile,
        thin_inputs=thin_inputs,
        bias_is_apart=thin_inputs == below.units,
        block_units=1 if is_thin else min(tile, 64),
        block_inputs=min(max(layer.depth for layer in own), 32),
    )


def _blocks(layer: Layer, group: Group) -> int:
    return count(layer.units, group.block_units) * count(layer.depth, group.block_inputs)


@triton.constexpr_function
def group_at(plan: Plan, index: int, below: bool = False) -> Group:
    """One of the groups, or the layers that feed it, as a constant that a kernel can pass to a device function."""
    return plan.groups_below[index - 1] if below else plan.groups[index]


@triton.constexpr_function
def _number(plan: Plan, layer: int, field: int) -> float:
    return plan.layers[layer][field]


@triton.jit
def _known_layer(AT: tl.constexpr, PLAN: tl.constexpr) -> Layer:
    return Layer(
        _number(PLAN, AT, 0), _number(PLAN, AT, 1), _number(PLAN, AT, 2), _number(PLAN, AT, 3),
        _number(PLAN, AT, 4), _number(PLAN, AT, 5), _number(PLAN, AT, 6), _number(PLAN, AT, 7),
    )  # fmt: skip


@triton.jit
def _either(chosen: tl.tensor, a: Layer, b: Layer) -> Layer:
    return Layer(
        tl.where(chosen, a[0], b[0]), tl.where(chosen, a[1], b[1]), tl.where(chosen, a[2], b[2]),
        tl.where(chosen, a[3], b[3]), tl.where(chosen, a[4], b[4]), tl.where(chosen, a[5], b[5]),
        tl.where(chosen, a[6], b[6]), tl.where(chosen, a[7], b[7]),
    )  # fmt: skip


@triton.jit
def layer_at(index: tl.tensor, GROUP: tl.constexpr, PLAN: tl.constexpr) -> Layer:
    """One of a group's layers. Choosing among constants, unlike a load, shows the compiler that all are aligned."""
    layer = _known_layer(GROUP.first, PLAN)
    for other in tl.static_range(tl.constexpr(GROUP.first + 1), tl.constexpr(GROUP.stop)):
        layer = _either(index == other, _known_layer(other, PLAN), layer)
    return layer
