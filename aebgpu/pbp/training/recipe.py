"""What "auto" means: the inputs, views, members and epochs that follow from a table's shape alone."""

import math
from typing import NamedTuple

from aebgpu.kernels.stack import Shape
from aebgpu.ops import cost
from aebgpu.ops.pbp import adf
from aebgpu.pbp.inputs.scaling import Style
from aebgpu.pbp.likelihoods.base import Likelihood
from aebgpu.pbp.training.settings import Settings

YOUNG_STREAM = 1000
"""A stream that starts with fewer rows cannot know its quantiles, correlations or categories."""
_MOST_TENTS = 512
_FEW_ROWS = 1500
_MANY_ROWS = 12_000
_VERY_MANY_ROWS = 100_000


class Design(NamedTuple):
    """Of one view."""

    hidden: tuple[int, ...]
    reads_tents: bool
    power: float
    """Of the inputs' relevance, in their prior variance."""

    def shape(self, inputs: int, likelihood: Likelihood) -> Shape:
        return Shape((inputs, *self.hidden, likelihood.outputs), likelihood.kind)


def style(settings: Settings, rows: int, young: bool) -> Style:
    most_tents = _MOST_TENTS if rows < _VERY_MANY_ROWS else _MOST_TENTS // 4
    robust = settings.ramps and not settings.same_units
    return Style(
        robust=robust,
        most_tents=most_tents if robust and not young else 0,
        expects_gaps=robust and young,
        whiten=settings.whiten and not settings.same_units and not young,
        same_units=settings.same_units,
        scale=settings.input_scale,
    )


def designs(settings: Settings, rows: int, outputs: int, young: bool) -> list[Design]:
    """Widths of 16 k − 1 fill the CPU's vectors, with the bias."""
    by_outputs = 127 if outputs > 256 else 63 if outputs > 32 else 47
    by_rows = 95 if rows > 20 * _VERY_MANY_ROWS else 63 if rows > _VERY_MANY_ROWS else 47
    width = max(by_outputs, by_rows)
    views = [Design((width,) * 2, True, 0.8), Design((width,) * 3, False, 0.6), Design((width,), True, 0.6)]
    if settings.hidden_layer_sizes or young:
        views = [views[0]._replace(hidden=settings.hidden_layer_sizes or views[0].hidden)]
    if settings.refine_prior or not settings.relevance:
        views = [view._replace(power=0.0) for view in views]
    return views


def members(settings: Settings, effective_rows: float, young: bool) -> int:
    """With few rows, every one is needed as a held-out row. With many, an epoch gains more than a member does."""
    if settings.n_estimators or settings.hidden_layer_sizes:
        return settings.n_estimators or 8
    return 4 if young else 8 if effective_rows < _FEW_ROWS else 4 if effective_rows < _MANY_ROWS else 2


def epochs(settings: Settings, rows: int) -> int:
    """At most: see `stopping`."""
    return settings.n_epochs or min(max(round(5800 / math.sqrt(rows)), 6), 60)


def work(settings: Settings, shapes: list[Shape], networks: int, rows: int, epochs: int) -> list[cost.Work]:
    """What the choice of device weighs."""
    retention = adf.weight_retention(settings.retention, rows)
    return [cost.Work(shape, networks, rows, epochs, settings.batch_size, retention) for shape in shapes]
