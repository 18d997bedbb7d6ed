"""From the caller's rows to the model at which training starts."""

import dataclasses
import functools
import warnings
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from aebgpu.kernels.constants import MAX_RAW_VALUE
from aebgpu.kernels.stack import Shape
from aebgpu.ops import backend, cost
from aebgpu.ops.pbp.encode import encode
from aebgpu.ops.pbp.order import scramble
from aebgpu.pbp.inputs import arrays, categories
from aebgpu.pbp.inputs.arrays import Table
from aebgpu.pbp.inputs.categories import Category
from aebgpu.pbp.inputs.columns import Columns
from aebgpu.pbp.inputs.frames import Frame
from aebgpu.pbp.inputs.ignorance import Ignorance
from aebgpu.pbp.inputs.kinds import LeftOut
from aebgpu.pbp.inputs.moments import Moments
from aebgpu.pbp.inputs.scaling import Scaling
from aebgpu.pbp.likelihoods.base import Likelihood
from aebgpu.pbp.model import Mass, Model, Watch, first_unusable
from aebgpu.pbp.networks.ensemble import Ensemble
from aebgpu.pbp.networks.view import GAMMA_START, View, log_noise_weights, start_noise
from aebgpu.pbp.training import recipe
from aebgpu.pbp.training.data import Data, kept_rows
from aebgpu.pbp.training.feed import CHUNK_NUMBERS, free_bytes
from aebgpu.pbp.training.folds import units_of_copies, units_of_dates
from aebgpu.pbp.training.ranks import Ranks
from aebgpu.pbp.training.recipe import Design
from aebgpu.pbp.training.settings import Settings

SETTLED_ROWS = 20
"""Fewer teach less than the prior knows, and give a scale that may be far out."""
MAX_OUTPUTS = 1024
MAX_WEIGHTS = 2**26
MAX_TOTAL_WEIGHTS = 2**29
_BYTES_A_WEIGHT = 56
_BYTES_A_REFINED_WEIGHT = 120
_SAMPLE_NUMBERS = 2**21
_SAMPLE_ROWS = 64, 16_384
_MOST_WILD = 5  # on each side; more extreme targets than that are a tail
_FIRST_STD = 0.4
_HIDDEN_STD = 1.35  # keeps the signal's size from layer to layer
_LAST_STD = 1.2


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
    _check_limits([design.shape(len(columns.levels), given.likelihood) for design in designs], members)
    likely_shapes = [design.shape(2 * len(columns.levels), given.likelihood) for design in designs]
    device = device_for(given, likely_shapes, members, mass.rows, ranks)

    likelihood, _ = given.likelihood.seeing(target_moments(data, ranks)).rescaled()
    seen = feature_moments(data, columns, device, ranks)
    sample, y = _sample(data, columns, ranks)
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
    _check_limits(shapes, members)
    ranks.attempt(
        lambda: _check_memory(shapes, members, settings, min(mass.rows * encoding.width, CHUNK_NUMBERS), device)
    )
    inputs, _ = encode(sample[:: len(sample) // 2048 + 1].contiguous(), encoding)
    random = np.random.default_rng(seed)
    views = [
        _view(shape, design, members, scaling, settings, inputs, random)
        for shape, design in zip(shapes, designs, strict=True)
    ]
    ensemble = Ensemble(tuple(views), (1 / len(views),) * len(views))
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
    work = [cost.Work(shape, members, rows, epochs, given.settings.batch_size or "auto") for shape in shapes]
    held_on = arrays.device_of(given.source)
    device = ranks.attempt(lambda: backend.resolve_device(given.device, held_on, () if ranks.distributed else work))
    ranks.require_equal({"the kind of device": device.type})
    return device


def tallies_of(
    columns: Columns, places: list[int], data: Data, likelihood: Likelihood, mass: Mass, ranks: Ranks
) -> dict[int, Tensor]:
    """For each of the categories at these `places`, by the rows' `tally_folds` if they have any."""
    if not places:
        return {}
    weight = (np.ones(len(data)) if data.weight is None else data.weight) / mass.unit
    terms = weight[:, None] * np.c_[np.ones(len(data)), likelihood.summaries(data.y)]
    folds = np.zeros(len(data), int) if data.tally_folds is None else data.tally_folds
    fold_count = 1 if data.tally_folds is None else categories.FOLDS
    tallies = {}
    for place in places:
        column = columns.used[place]
        assert isinstance(column, Category)
        own = column.tally(data.kept(data.table[:, place]), terms, folds, fold_count)
        tallies[place] = torch.stack(ranks.gather(own)).sum(0)
    return tallies


def with_crossed_tallies(
    columns: Columns, places: list[int], data: Data, likelihood: Likelihood, mass: Mass, ranks: Ranks
) -> Columns:
    """It also gives each row of `data` the fold whose tallies it must not see."""
    if places:
        keys = np.arange(len(data)) if data.units is None else data.units
        data.tally_folds = (scramble(scramble(keys)) % categories.FOLDS).astype(np.int8)
    return columns.with_tallies(tallies_of(columns, places, data, likelihood, mass, ranks))


def target_moments(data: Data, ranks: Ranks) -> Moments:
    """The mean and the scatter are within a fence, so that a wild value does not set the scale of all the others."""
    fence = _fence(arrays.take(data.y, slice(0, len(data), len(data) // 100_000 + 1)).double())

    def own(rows: slice) -> Moments:
        y = arrays.take(data.y, rows).double()
        weight = None if data.weight is None else arrays.take(data.weight, rows)
        if fence is None:
            return Moments.of(y, weight)
        return dataclasses.replace(Moments.of(y.clamp(*fence), weight), low=y.amin(0), high=y.amax(0))

    moments = functools.reduce(Moments.merge, map(own, arrays.blocks(*data.y.shape)))
    return functools.reduce(Moments.merge, ranks.gather(moments))


def _fence(y: Tensor) -> Tensor | None:
    trimmed = min((len(y) + 80) // 100, _MOST_WILD)
    if not trimmed:
        return None
    low, high = y.sort(0).values[[trimmed, -1 - trimmed]]
    reach = torch.where(high > low, 2 * (high - low), torch.inf)
    return torch.stack([low - reach, high + reach])


def feature_moments(
    data: Data, columns: Columns, device: torch.device, ranks: Ranks, tamed_by: Scaling | None = None
) -> Moments:
    """This is also where every value is checked."""

    def own() -> Moments:
        parts = []
        for block in data.blocks(device):
            features = columns.features(block.own, block.tally_folds)
            if tamed_by is not None and not (features.double().abs() >= MAX_RAW_VALUE).any():
                features = tamed_by.tamed(features)
            parts.append(Moments.of(features, block.weight))
        moments = functools.reduce(Moments.merge, parts)
        if (
            (moments.low <= -MAX_RAW_VALUE).any()
            or (moments.high >= MAX_RAW_VALUE).any()
            or moments.scatter.isinf().any()
        ):
            raise first_unusable(data.table, columns)
        return moments

    return functools.reduce(Moments.merge, ranks.gather_from(own))


def _sample(data: Data, columns: Columns, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """The features and `y` of all the rows, or of a sample that does not depend on the seed."""
    most = int(np.clip(_SAMPLE_NUMBERS // len(columns.levels), *_SAMPLE_ROWS)) // ranks.count
    rows = np.sort(np.random.default_rng(0).choice(len(data), most, replace=False)) if len(data) > most else slice(None)
    block = data.read(rows)
    features, y = zip(*ranks.gather((columns.features(block.own, block.tally_folds).double(), block.y)), strict=True)
    return torch.cat(features), torch.cat(y)


def _view(
    shape: Shape,
    design: Design,
    members: int,
    scaling: Scaling,
    settings: Settings,
    inputs: Tensor,
    random: np.random.Generator,
) -> View:
    """`init_scale` starts it as published. "auto" starts it so that any depth can learn, from sparse inputs too."""
    width = shape.sizes[0]
    is_automatic = settings.init_scale is None
    gain = scaling.gain(width).item() if is_automatic and not settings.refine_prior else 1.0
    means = torch.from_numpy(random.standard_normal((members, shape.weights), np.float32))
    first, *hidden, last = layers = shape.layers(means)
    if settings.init_scale is not None:
        for layer in layers:
            layer *= settings.init_scale / layer.shape[-1] ** 0.5
    else:
        first *= _FIRST_STD * gain**0.5
        last *= _LAST_STD
        for layer in hidden:
            layer *= _HIDDEN_STD
    is_unset_flag = ~scaling.encoding.level.isnan() & (scaling.variance[: scaling.encoding.plain] == 0)
    first[..., is_unset_flag.nonzero()[:, 0]] = 0
    log_noise_weights(shape, means).zero_()

    factors = torch.zeros(members, 3, shape.weights if settings.refine_prior else 0, dtype=torch.float64)
    factors[:, 0] = 1 / settings.prior_var
    prior = torch.tensor([GAMMA_START, (GAMMA_START - 1) * settings.prior_var], dtype=torch.float64)
    view = View(
        shape=shape,
        mean=means,
        var=means,
        noise=start_noise(shape, members),
        column_var=means.new_full((members, width), gain),
        later_var=1 / len(design.hidden) if is_automatic else 1.0,
        prior=prior.repeat(members, 1),
        factors=factors,
        power=design.power,
        coupling=_coupling(inputs[:, :width]),
        absorbed=0,
    )
    return dataclasses.replace(view, var=(1 / view.prior_precision(settings.prior_var)).float())


def _coupling(inputs: Tensor) -> float:
    """By the power method."""
    inputs = inputs - inputs.mean(0)
    direction = inputs.new_ones(inputs.shape[1])
    for _ in range(8):
        direction = torch.nn.functional.normalize(inputs.T @ (inputs @ direction), dim=0)
    largest = (inputs @ direction).square().sum()
    return max(round((largest / inputs.square().sum(0).mean()).nan_to_num(1).item(), 1), 1.0)


def _check_limits(shapes: list[Shape], members: int) -> None:
    largest = max(shape.weights for shape in shapes)
    total = members * sum(shape.weights for shape in shapes)
    for what, size, limit, cure in (
        ("outputs", shapes[0].sizes[-1], MAX_OUTPUTS, "Fit fewer targets or classes at a time"),
        ("weights in a network", largest, MAX_WEIGHTS, "Use fewer features or smaller hidden_layer_sizes"),
        ("weights in all", total, MAX_TOTAL_WEIGHTS, "Lower n_estimators"),
    ):
        if size > limit:
            raise ValueError(f"This model would have {size:,} {what}, but the limit is {limit:,}. {cure}.")


def _check_memory(
    shapes: list[Shape], members: int, settings: Settings, chunk_numbers: int, device: torch.device
) -> None:
    weights = members * sum(shape.weights for shape in shapes)
    needed = (_BYTES_A_REFINED_WEIGHT if settings.refine_prior else _BYTES_A_WEIGHT) * weights + 4 * chunk_numbers
    if needed < 2**26:  # too little to be worth asking
        return
    free = free_bytes(device) if device.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(
            f"Training {weights:,} weights needs about {needed / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB "
            "free. Lower n_estimators or hidden_layer_sizes, or use fewer columns."
        )
