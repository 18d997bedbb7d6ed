"""What the encoding kernels take: the tables that turn a row of features into a network's inputs."""

import math
from typing import NamedTuple

from torch import Tensor

SEGMENTS = 16
"""The most stretches between knots that one feature has."""
NUMBER = math.nan
"""The level of an input that is its feature's value."""
GAP = math.inf
"""The level of an input that is one where its feature is missing."""


class Encoding(NamedTuple):
    """The inputs are the plain ones, then a rank for each of the first few of those, then the ranks' tents.

    `ops/pbp/encode.py` has the formulas. Every tensor is contiguous.
    """

    source: Tensor
    """(plain,) int64: the feature behind each plain input."""
    level: Tensor
    """(plain,) float64: NUMBER, GAP, or the value that the feature must have for the input to be one."""
    shift: Tensor
    """(plain,) float64"""
    factor: Tensor
    """(plain,) float64"""
    whitener: Tensor
    """(k, k) float32, for the first k plain inputs."""
    segments: Tensor
    """(ranked, 3, SEGMENTS) float32: where each starts, its inverse width, and how far the rank rises along it."""
    least_rank: Tensor
    """(ranked,) float32"""
    tents: Tensor
    """(4, tents) float32: the left foot, the slope up, the right foot and the slope down, counted in segments."""
    tent_ends: Tensor
    """(ranked,) int64: how many tents belong to each rank or to those before it."""
    limit: Tensor
    """(plain,) float32: an input is linear up to here, and levels off towards twice this."""

    @property
    def plain(self) -> int:
        return self.source.shape[0]

    @property
    def ranked(self) -> int:
        return self.segments.shape[0]

    @property
    def width(self) -> int:
        return self.plain + self.ranked + self.tents.shape[1]
