"""What "auto" means: the inputs, views, members and epochs that follow from a table's shape alone."""

import math
from typing import NamedTuple

from aebgpu.kernels.stack import Shape
from aebgpu.pbp.inputs.scaling import Style
from aebgpu.pbp.likelihoods.base import Likelihood
from aebgpu.pbp.training.settings import Settings

YOUNG_STREAM = 1000
"""A stream that starts with fewer rows cannot know its quantiles, correlations or categories."""
_MOST_TENTS = 512
_FEW_ROWS = 1500


class Design(NamedTuple):
    """Of one view."""

    hidden: tuple[int, ...]
    reads_tents: bool
    power: float
    """Of the inputs' relevance, in their prior variance."""

    def shape(self, inputs: int, likelihood: Likelihood) -> Shape:
        return Shape((inputs, *self.hidden, likelihood.outputs), likelihood.kind)


def style(settings: Settings, young: bool) -> Style:
    robust = settings.ramps and not settings.same_units
    return Style(
        robust=robust,
        most_tents=_MOST_TENTS if robust and not young else 0,
        expects_gaps=robust and young,
        whiten=settings.whiten and not settings.same_units and not young,
        same_units=settings.same_units,
        scale=settings.input_scale,
    )


def designs(settings: Settings, rows: int, outputs: int, young: bool) -> list[Design]:
    """Widths of 16 k − 1 fill the CPU's vectors, with the bias."""
    width = 127 if outputs > 256 else 63 if outputs > 32 or rows > 20_000 else 47
    views = [Design((width,) * 2, True, 0.8), Design((width,) * 3, False, 0.6), Design((width,), True, 0.6)]
    if settings.hidden_layer_sizes or young:
        views = [views[0]._replace(hidden=settings.hidden_layer_sizes or views[0].hidden)]
    if settings.refine_prior or not settings.relevance:
        views = [view._replace(power=0.0) for view in views]
    return views


def members(settings: Settings, effective_rows: float, young: bool) -> int:
    """With few rows, every one is needed as a held-out row. With one view, the members are all the variety there is."""
    needs_more = (effective_rows < _FEW_ROWS and not young) or settings.hidden_layer_sizes
    return settings.n_estimators or (8 if needs_more else 4)


def epochs(settings: Settings, rows: int) -> int:
    """At most: see `stopping`."""
    return settings.n_epochs or min(max(round(4500 / math.sqrt(rows)), 8), 60)
