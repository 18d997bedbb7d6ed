"""Specialise the exact sweep to a network's shape, and launch it."""

import functools
import itertools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aebgpu.kernels import constants
from aebgpu.kernels.cuda import layout, runtime
from aebgpu.kernels.cuda.layout import Home
from aebgpu.kernels.stack import GAUSSIAN, Shape, Stack, Visits, upload

_FILES = ("moments.cuh", "gamma.cuh", "order.cuh", "row.cuh", "likelihoods.cuh", "tiles.cuh", "layers.cuh", "sweep.cu")
_CONSTANTS = ("MAX_ERROR", "MAX_LOG_NOISE", "LOG_NOISE_PULL", "MILLS")


class Plan(NamedTuple):
    kernel: runtime.Kernel
    team: layout.Team
    homes: layout.Homes


def sweep(stack: Stack, visits: Visits, turn: int, stops: Tensor, skipped: Tensor) -> None:
    shape, mean, var, noise = stack
    kernel, team, homes = plan(shape, visits.weighted, runtime.shared_memory_limit(mean.device))
    workspace = torch.empty(len(mean), homes.floats[Home.GLOBAL], dtype=torch.float32, device=mean.device)
    arguments = mean, var, noise, visits.table, turn, upload(stops, mean.device), skipped, workspace
    first_layer = shape.sizes[0], (shape.sizes[0] + 1) ** -0.5
    runtime.launch(
        kernel, len(mean), team.threads, *arguments, *first_layer, shared_bytes=4 * homes.floats[Home.SHARED]
    )


def plan(shape: Shape, weighted: bool, shared_bytes: int) -> Plan:
    """Tables of about one width share a kernel: its room is a multiple of 16 inputs, and of eight sizes an octave."""
    features, *later = shape.sizes
    grain = 1 << max(features.bit_length() - 4, 4)
    room = (features // grain + 1) * grain
    return _plan(shape._replace(sizes=(room - 1, *later)), weighted, shared_bytes)


@functools.cache
def _plan(shape: Shape, weighted: bool, shared_bytes: int) -> Plan:
    team = layout.share_out(shape)
    scratch = layout.lay_out_scratch(shape, team)
    homes = layout.find_homes(team, scratch, shared_bytes)
    splits, units, columns = zip(*team.shares, strict=True)
    all_in_registers = homes.columns[0][Home.REGISTERS] == columns[0]
    definitions = _define(
        **{name: getattr(constants, name) for name in _CONSTANTS},
        **{home.name: home for home in Home},
        SIZES=shape.sizes,
        HIDDEN=len(shape.sizes) - 2,
        NOISES=shape.noises,
        TARGETS=shape.targets,
        WEIGHTS=shape.weights,
        WEIGHTED=weighted,
        PUBLISHED_NOISE_UPDATE=shape.likelihood == GAUSSIAN,
        SCALES=[(size + 1) ** -0.5 for size in shape.sizes[:-1]],
        FLAT_AT=[0, *itertools.accumulate(shape.layer_weights)],
        WORKERS=team.workers,
        THREADS=team.threads,
        THIN_OUTPUT=team.thin_output,
        SPLITS=splits,
        UNITS_EACH=units,
        COLUMNS_EACH=columns,
        HOMES=[next(home for home in Home if counts[home]) for counts in homes.columns],
        COLUMN_COUNTS=[counts[home] for counts in homes.columns for home in Home],
        FIRST_COLUMNS=[sum(list(counts.values())[:home]) for counts in homes.columns for home in Home],
        WEIGHTS_AT=[starts[home] for starts in homes.starts for home in Home],
        KEEP_STEPS=all_in_registers and units[0] * columns[0] <= homes.spare_registers,
        CHUNK=scratch.chunk,
        ROW_SIZE=scratch.row_size,
        TARGETS_AT=scratch.targets_at,
        WEIGHT_AT=scratch.targets_at + shape.targets,
        NOISE_AT=scratch.noise_at,
        OUTPUTS_AT=scratch.outputs_at,
        INPUTS_AT=scratch.inputs_at,
        INPUT_SLOTS=scratch.input_slots,
        SCRATCH_HOME=homes.scratch,
        SCRATCH_SIZE=scratch.size,
        GLOBAL_SIZE=homes.floats[Home.GLOBAL],
    )
    definitions += f"\n#define LIKELIHOOD {_known_likelihood(shape.likelihood.name)}"
    return Plan(runtime.Kernel("sweep", _FILES, definitions, ("--use_fast_math",)), team, homes)


def _known_likelihood(name: str) -> str:
    if name not in re.findall(r"auto (\w+)\(Row\b", runtime.read("likelihoods.cuh")):
        raise NotImplementedError(
            f"The CUDA kernels do not know the likelihood {name!r}. "
            f"Add `auto {name}(Row row)` to kernels/cuda/likelihoods.cuh."
        )
    return name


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
