"""What training must know of all ranks' rows before it starts: tallies, moments and a sample."""

import functools

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.constants import MAX_RAW_VALUE
from aebgpu.ops.pbp.order import scramble
from aebgpu.pbp.inputs import arrays, categories
from aebgpu.pbp.inputs.categories import Category
from aebgpu.pbp.inputs.columns import Columns
from aebgpu.pbp.inputs.moments import Moments
from aebgpu.pbp.inputs.scaling import Scaling
from aebgpu.pbp.likelihoods.base import Likelihood
from aebgpu.pbp.model import Mass, first_unusable
from aebgpu.pbp.training.data import Block, Data
from aebgpu.pbp.training.ranks import Ranks

_SAMPLE_NUMBERS = 2**21
_SAMPLE_ROWS = 64, 16_384
_MOST_WILD = 5  # on each side; more extreme targets than that are a tail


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
        return Moments.of(y, weight) if fence is None else Moments.of(y.clamp(*fence), weight).spanning(y)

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

    def of_block(block: Block) -> Moments:
        features = columns.features(block.own, block.tally_folds)
        if tamed_by is None:
            return Moments.of(features, block.weight)
        return Moments.of(tamed_by.tamed(features), block.weight).spanning(features)

    def own() -> Moments:
        moments = functools.reduce(Moments.merge, map(of_block, data.blocks(device)))  # a list would fragment the heap
        if (
            (moments.low <= -MAX_RAW_VALUE).any()
            or (moments.high >= MAX_RAW_VALUE).any()
            or moments.scatter.isinf().any()
        ):
            raise first_unusable(data.table, columns)
        return moments

    return functools.reduce(Moments.merge, ranks.gather_from(own))


def sample_of(data: Data, columns: Columns, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """The features and `y` of all the rows, or of a sample that does not depend on the seed."""
    most = int(np.clip(_SAMPLE_NUMBERS // len(columns.levels), *_SAMPLE_ROWS)) // ranks.count
    rows = np.sort(np.random.default_rng(0).choice(len(data), most, replace=False)) if len(data) > most else slice(None)
    block = data.read(rows)
    features, y = zip(*ranks.gather((columns.features(block.own, block.tally_folds).double(), block.y)), strict=True)
    return torch.cat(features), torch.cat(y)
