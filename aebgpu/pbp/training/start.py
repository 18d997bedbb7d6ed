"""From the caller's rows to the model at which training starts."""

import dataclasses
import functools
import warnings
from typing import NamedTuple

import numpy as np
import torch

from aebgpu.kernels.stack import Shape
from aebgpu.ops import devices
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import Table
from aebgpu.pbp.inputs.columns import Columns
from aebgpu.pbp.inputs.frames import Frame
from aebgpu.pbp.inputs.ignorance import Ignorance
from aebgpu.pbp.inputs.kinds import LeftOut
from aebgpu.pbp.inputs.scaling import Scaling
from aebgpu.pbp.likelihoods.base import Likelihood
from aebgpu.pbp.model import Mass, Model, Watch
from aebgpu.pbp.networks.ensemble import Ensemble
from aebgpu.pbp.training import recipe
from aebgpu.pbp.training.data import Data, kept_rows
from aebgpu.pbp.training.feed import CHUNK_NUMBERS
from aebgpu.pbp.training.first_view import first_view
from aebgpu.pbp.training.folds import units_of_copies, units_of_dates
from aebgpu.pbp.training.limits import check_limits, check_memory
from aebgpu.pbp.training.ranks import Ranks
from aebgpu.pbp.training.settings import Settings
from aebgpu.pbp.training.statistics import feature_moments, sample_of, target_moments, with_crossed_tallies

_INPUTS_A_FEATURE = 4  # that are not zero, roughly: the device is chosen before the encoding is learnt
SETTLED_ROWS = 20
"""Fewer teach less than the prior knows, and give a scale that may be far out."""


class Given(NamedTuple):
    """The checked arguments of a call that trains."""

    source: Frame | Table
    y: np.ndarray
    """(rows, targets), as the likelihood takes it."""
    weight: np.ndarray | None
    groups: np.ndarray | None
    likelihood: Likelihood
    settings: Settings
    device: str | torch.device
    streaming: bool


def start(given: Given, seed: int, ranks: Ranks) -> tuple[Model, Data]:
    settings = given.settings
    young = given.streaming and sum(ranks.gather(len(given.y))) < recipe.YOUNG_STREAM
    kept = kept_rows(given.weight)
    first_summary = given.likelihood.summaries(given.y[kept])[:, 0].astype(np.float64)
    columns, table, tallied = Columns.learn(given.source, kept, first_summary, given.streaming, ranks.gather_from)
    if left_out := [f"{column.name!r} ({column.reason})" for column in columns.typed if isinstance(column, LeftOut)]:
        warnings.warn(f"Left out {len(left_out):,} of X's columns: {'; '.join(left_out[:10])}.", stacklevel=2)

    data, mass = training_data(given, columns, table, ranks)
    columns = with_crossed_tallies(columns, tallied, data, given.likelihood, mass, ranks)
    designs = recipe.designs(settings, mass.rows, given.likelihood.outputs, young)
    members = recipe.members(settings, mass.effective_rows / max(ranks.gather(data.rows_a_unit)), young)
    check_limits([design.shape(len(columns.levels), given.likelihood) for design in designs], members)
    likely_shapes = [design.shape(_INPUTS_A_FEATURE * len(columns.levels), given.likelihood) for design in designs]
    device = device_for(given, likely_shapes, members, mass.rows, ranks)

    likelihood, _ = given.likelihood.seeing(target_moments(data, ranks)).rescaled()
    seen = feature_moments(data, columns, device, ranks)
    sample, y = sample_of(data, columns, ranks)
    outputs = likelihood.as_outputs(likelihood.targets(y)).double().numpy()[:, :8]
    style = recipe.style(settings, mass.rows, young)
    scaling = Scaling.learn(sample, outputs - outputs.mean(0), seen, mass.rows, columns.levels, style)

    if young:  # it will follow the running moments, so it starts from them
        if style.robust and mass.rows >= SETTLED_ROWS:
            scaling = dataclasses.replace(scaling, seen=feature_moments(data, columns, arrays.CPU, ranks, scaling))
        scaling = scaling.following(mass.rows, style)

    encoding = scaling.encoding
    widths = [encoding.width if design.reads_tents else encoding.plain + encoding.ranked for design in designs]
    shapes = [design.shape(width, likelihood) for design, width in zip(designs, widths, strict=True)]
    check_limits(shapes, members)
    ranks.attempt(
        lambda: check_memory(shapes, members, settings, min(mass.rows * encoding.width, CHUNK_NUMBERS), device)
    )
    random = np.random.default_rng(seed)
    views = [
        first_view(shape, design, members, scaling, settings, random)
        for shape, design in zip(shapes, designs, strict=True)
    ]
    ensemble = Ensemble.even(views, likelihood.span)
    ignorance = Ignorance.none(len(columns.levels))
    return Model(columns, scaling, ensemble, likelihood, seed, 0, mass, Watch(), ignorance).to(device), data


def training_data(given: Given, columns: Columns, table: Table, ranks: Ranks) -> tuple[Data, Mass]:
    """The rows, with those that must share a fold marked, and the mass of those of all ranks."""
    data = Data(table, given.y, given.weight)
    if given.groups is not None:
        data.units = data.kept(given.groups)
        if len(np.unique(np.concatenate(ranks.gather(np.unique(data.units)[:2])))) < 2:
            raise ValueError("groups has only one group, so no group can be held out. Give at least two, or none.")
    elif given.settings.validation_fraction and not given.streaming:
        by_date = units_of_dates(data, columns)
        data.by_date = by_date is not None
        data.units = ranks.attempt(lambda: units_of_copies(data) if by_date is None else by_date)
    return data, functools.reduce(Mass.merge, ranks.gather(data.mass))


def device_for(given: Given, shapes: list[Shape], members: int, rows: int, ranks: Ranks) -> torch.device:
    """Ranks do not go by the work, which their threads and cards might weigh differently."""
    epochs = 1 if given.streaming else recipe.epochs(given.settings, rows)
    work = recipe.work(given.settings, shapes, members, rows, epochs)
    held_on = arrays.device_of(given.source)
    device = ranks.attempt(lambda: devices.resolve_device(given.device, held_on, () if ranks.distributed else work))
    ranks.require_equal({"the kind of device": device.type})
    return device
