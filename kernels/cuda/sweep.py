"""Specialise the exact sweep to a network's shape, and launch it."""

import enum
import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aebgpu.kernels import constants
from aebgpu.kernels.cuda import runtime
from aebgpu.kernels.stack import (
    KINDS,
    Shape,
    Stack,
    Visits,
    upload,
)

_FILES = ("moments.cuh", "gamma.cuh", "order.cuh", "likelihoods.cuh", "layers.cuh", "sweep.cu")
_FULL_WORKERS = 224  # with the noise's warp, the most threads that may each have 255 registers
_MOST_WORKERS = 480
_STAGING_FLOATS = 7000


class Home(enum.IntEnum):
    REGISTERS = 0
    SHARED = 1
    GLOBAL = 2


class Plan(NamedTuple):
    kernel: runtime.Kernel
    threads: int
    homes: tuple[Home, ...]
    """Where each layer's weights stay during a sweep."""
    shared_floats: int
    global_floats: int


@functools.cache
def plan(shape: Shape, weighted: bool, shared_bytes: int) -> Plan:
    """Share the units among the threads, and give each layer the fastest memory that still has room."""
    features, *hidden, outputs = shape.sizes
    split, widest = 1, max(hidden) + 1
    while split < min(max(shape.sizes[:-2]) / 8, 32) and 2 * split * widest <= _FULL_WORKERS:
        split *= 2
    workers = min(_round_up(split * widest, 32), _MOST_WORKERS)
    threads = workers + 32 * (shape.noises > 0)
    units = [-(-(width + 1) * split // workers) for width in (*hidden, hidden[-1])]
    columns = [_round_up(features + 1, 4 * split) // split, *(width // split + 1 for width in hidden[:-1]), outputs]

    # Scratch: staged rows, two mailboxes each for noises and outputs, then each later hidden layer's inputs and deltas.
    targets_at = columns[0] * split
    row_size = _round_up(targets_at + shape.targets + 1, 4)
    chunk = 1 << min(max(_STAGING_FLOATS // (2 * row_size), 1), 32).bit_length() - 1
    slots = [max(feeders * workers // split, each * split) for feeders, each in zip(units, columns[1:-1], strict=False)]
    warps = workers // 32
    pieces = [2 * chunk * row_size, 2 * shape.noises, 4 * outputs * warps, *(2 * (warps + 1) * each for each in slots)]
    noise_at, outputs_at, *inputs_at, scratch_size = itertools.accumulate(_round_up(piece, 4) for piece in pieces)

    scratch_home = Home.SHARED if 4 * scratch_size <= shared_bytes else Home.GLOBAL
    used = dict.fromkeys(Home, 0) | {scratch_home: scratch_size}
    busy = 32 + 3 * sum(units[:-1]) + 4 * min(outputs, 32)  # a few spills cost less than a layer in slower memory
    room = {Home.REGISTERS: min(512 // -(-threads // 128), 255) - busy, Home.SHARED: shared_bytes // 4}
    homes, weights_at = [Home.GLOBAL] * len(units), [0] * len(units)
    for layer in (-1, *range(len(hidden))):  # the output layer is on the critical path, and small
        each = 2 * units[layer] * columns[layer]
        needs = {Home.REGISTERS: each, Home.SHARED: each * workers, Home.GLOBAL: each * workers}
        home = next((home for home in room if used[home] + needs[home] <= room[home]), Home.GLOBAL)
        homes[layer], weights_at[layer] = home, used[home]
        used[home] += needs[home]
    spare_registers = room[Home.REGISTERS] - used[Home.REGISTERS]

    definitions = _define(
        **{name: getattr(constants, name) for name in ("MAX_ERROR", "MAX_LOG_NOISE", "LOG_NOISE_PULL", "MILLS")},
        **{member.name: member for member in Home},
        **{kind.name.upper(): index for index, kind in enumerate(KINDS)},
        LIKELIHOOD=KINDS.index(shape.likelihood),
        SIZES=shape.sizes,
        HIDDEN=len(hidden),
        NOISES=shape.noises,
        TARGETS=shape.targets,
        WEIGHTS=shape.weights,
        WEIGHTED=weighted,
        SCALES=[(size + 1) ** -0.5 for size in shape.sizes[:-1]],
        FLAT_AT=[0, *itertools.accumulate(shape.layer_weights)],
        SPLIT=split,
        WORKERS=workers,
        THREADS=threads,
        UNITS_EACH=units,
        COLUMNS_EACH=columns,
        HOMES=homes,
        WEIGHTS_AT=weights_at,
        KEEP_STEPS=homes[0] == Home.REGISTERS and units[0] * columns[0] <= spare_registers,
        CHUNK=chunk,
        ROW_SIZE=row_size,
        TARGETS_AT=targets_at,
        WEIGHT_AT=targets_at + shape.targets,
        NOISE_AT=noise_at,
        OUTPUTS_AT=outputs_at,
        INPUTS_AT=[0, *inputs_at],
        INPUT_SLOTS=[0, *slots],
        SCRATCH_HOME=scratch_home,
        SCRATCH_SIZE=scratch_size,
        GLOBAL_SIZE=used[Home.GLOBAL],
    )
    kernel = runtime.Kernel("sweep", _FILES, definitions, ("--use_fast_math",))
    return Plan(kernel, threads, tuple(homes), used[Home.SHARED], used[Home.GLOBAL])


def sweep(stack: Stack, visits: Visits, turn: int, stops: Tensor, skipped: Tensor) -> None:
    shape, mean, var, noise = stack
    chosen = plan(shape, visits.weighted, runtime.shared_memory_limit(mean.device))
    workspace = torch.empty(len(mean), chosen.global_floats, dtype=torch.float32, device=mean.device)
    arguments = mean, var, noise, visits.table, turn, upload(stops, mean.device), skipped, workspace
    runtime.launch(chosen.kernel, len(mean), chosen.threads, *arguments, shared_bytes=4 * chosen.shared_floats)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _define(**values: Any) -> str:
    lines = []
    for name, value in values.items():
        is_list = isinstance(value, tuple | list)
        items = value if is_list else [value]
        kind = type(items[0]) if isinstance(items[0], float) else int
        text = ", ".join(str(kind(item)) for item in items)
        declaration = f"{name}[] = {{{text}}}" if is_list else f"{name} = {text}"
        lines.append(f"{'__device__ ' if is_list else ''}constexpr {kind.__name__} {declaration};")
    return "\n".join(lines)
