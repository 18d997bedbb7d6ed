"""The piecewise-linear inputs of a numeric feature: its rank, and tents between its quantiles.

The tents halve their span from level to level, at heights that make independent weights on them a Brownian bridge
(Lévy's construction). A row lies under one tent a level, so most of them are zero, which the CPU kernels skip, and
they are nearly uncorrelated, which suits weights that are independent in the posterior.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from aebgpu.kernels.encoding import SEGMENTS

_INNER = SEGMENTS - 2
_MOST_EXTREME_RANK = 0.002
_TENT_HEIGHT = 2.0  # of one that spans four segments
_OVERSHOOT = 1 + 2**-20  # so that a ramp is exactly one at its end, where the tents' feet are exactly zero


class Ramps(NamedTuple):
    segments: np.ndarray
    """(3, SEGMENTS), as in `Encoding`."""
    least_rank: float
    tents: list[tuple[float, ...]]


def ramps_for(values: np.ndarray, scale: float) -> Ramps:
    """For sorted float32 `values`, standardised and without gaps. The rank is a normal score of that `scale`."""
    knots, counts = np.unique(values, return_counts=True)
    if len(knots) > _INNER + 1:
        ends = counts.clip(max=len(values) / _INNER).cumsum()  # so that one common value does not take every knot
        knots = np.unique(knots[ends.searchsorted(np.linspace(0, ends[-1], _INNER + 1))])
    shares = (values.searchsorted(knots, "left") + values.searchsorted(knots, "right")) / (2 * len(values))
    scores = ndtri(shares.clip(_MOST_EXTREME_RANK, 1 - _MOST_EXTREME_RANK))
    ranks = np.interp(values, knots, scores)
    scores = (scores - ranks.mean()) * scale / max(ranks.std(), 1e-3)
    widest_first = sorted(_tents(1, len(knots), _TENT_HEIGHT * scale), key=lambda tent: tent[0] - tent[2])

    knots = _extended(knots)
    scores = _extended(scores)
    segments = np.zeros((3, SEGMENTS), np.float32)
    segments[:, : len(knots) - 1] = knots[:-1], _OVERSHOOT / np.diff(knots).clip(min=1e-30), np.diff(scores)
    return Ramps(segments, scores[0], widest_first)


def _extended(points: np.ndarray) -> np.ndarray:
    """The tents are zero at both ends, so a rank that goes on along its chord carries a straight line on."""
    reach = (points[-1] - points[0]) / 2
    return np.r_[points[0] - reach, points, points[-1] + reach].astype(points.dtype)


def _tents(left: int, right: int, scale: float) -> Iterator[tuple[float, ...]]:
    if right - left < 2:
        return
    peak = (left + right) // 2
    height = scale * ((peak - left) * (right - peak) / (right - left)) ** 0.5
    yield left, height / (peak - left), right, height / (right - peak)
    yield from _tents(left, peak, scale)
    yield from _tents(peak, right, scale)


def bend(values: np.ndarray, targets: np.ndarray) -> float:
    """How much of the targets' variance the means of quantile bins of `values` explain, beyond a straight line."""
    order = values.argsort(kind="stable")
    edges = np.unique(values[order].searchsorted(values[order[:: max(len(order) // SEGMENTS, 1)]]))
    sums = np.add.reduceat(targets[order], edges)
    by_bins = (sums**2 / np.diff(edges, append=len(order))[:, None]).sum()
    return by_bins - 0.9 * explained_by_line(values, targets)  # among straight columns, the stronger have more to gain


def explained_by_line(values: np.ndarray, targets: np.ndarray) -> float:
    """The centred targets' sum of squares that a straight line in `values` accounts for."""
    centred = values - values.mean()
    return ((centred @ targets) ** 2).sum() / max(centred @ centred, 1e-30)
