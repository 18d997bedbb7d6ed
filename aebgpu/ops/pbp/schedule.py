"""How the rows of a pass are split into minibatches. It follows from counts alone, and never from a timing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from aebgpu.kernels.stack import Batches, Shape

MAX_BATCH = 16_384
PROBE_ROWS = 256
_AUTOMATIC_BATCH = {"cuda": 4096, "cpu": 1024}  # a CPU's stays near the size of a core's cache
_SMALLEST_BATCH = 16  # and the unit of all, since it fills a CPU's vectors
_MAX_ACTIVATIONS = 2**24  # in one batch
_FINENESS_TIMES_EPOCHS = 1440
_FINENESS_RANGE = 24, 96


class Schedule(NamedTuple):
    """A batch must be small beside the rows that a network remembers, or its step has to be damped."""

    fineness: float
    """The rows remembered for each row of a batch."""
    largest: int
    probe: int

    @classmethod
    def of(cls, shape: Shape, batch_size: int | None, epochs: int, device_type: str) -> "Schedule":
        """A GPU's time is its number of steps, so a fit of few epochs can afford more in each."""
        least, most = _FINENESS_RANGE
        room = max(_MAX_ACTIVATIONS // sum(shape.sizes), 1)
        largest = min(batch_size or _AUTOMATIC_BATCH[device_type], MAX_BATCH, room)
        return cls(min(max(_FINENESS_TIMES_EPOCHS / epochs, least), most), largest, min(PROBE_ROWS, room))

    def bounds(self, remembered: int, count: int) -> np.ndarray:
        """The positions, from 0 to `count`, at which the steps start and end."""
        bounds = [0]
        while bounds[-1] < count:
            units = round((remembered + bounds[-1]) / self.fineness / _SMALLEST_BATCH)
            batch = max(units, 1) * _SMALLEST_BATCH
            if batch >= self.largest:
                return np.r_[bounds, bounds[-1] + self.largest : count : self.largest, count].astype(np.int64)
            bounds.append(min(bounds[-1] + batch, count))
        return np.array(bounds)

    def steps(self, rows: int, epochs: int, retention: float) -> int:
        """In all the epochs of a new fit, each of which keeps `retention` of what was remembered before it."""
        steps = remembered = 0
        for epoch in range(epochs):
            own = len(self.bounds(remembered, rows)) - 1
            following = round((remembered + rows) * retention)
            if following == remembered or own == math.ceil(rows / self.largest):  # all later epochs are alike
                return steps + own * (epochs - epoch)
            steps += own
            remembered = following
        return steps


class Pass(NamedTuple):
    """One fit's, through one chunk of the rows of all ranks."""

    bounds: np.ndarray
    counts: np.ndarray
    """(members,): the rows that each learns from."""
    remembered: int
    known: int
    """All the distinct rows that the fit or the stream has had."""

    @property
    def steps(self) -> int:
        return len(self.bounds) - 1


def batches(passes: Sequence[Pass], own_counts: Sequence[int], probe: int) -> Batches:
    """For the members of several fits. This rank has `own_counts` of their rows, and takes that share of every step.

    A stream's few new rows say little about the correlations among all that it remembers. The rows that its probe
    lacks therefore count as uncorrelated, and so one row alone takes nearly the step of the exact sweep.
    """
    counts = np.stack([each.counts for each in passes])
    positions = np.empty((*counts.shape, 1 + max(len(each.bounds) for each in passes)), np.int64)
    memory = np.empty((*counts.shape, 2), np.float32)
    for fit, (bounds, count, remembered, known) in enumerate(passes):
        positions[fit] = np.r_[probe, bounds, np.full(positions.shape[-1] - 1 - len(bounds), bounds[-1])]
        memory[fit] = np.c_[remembered + count / 2, count / 2] / min(known, probe)
    totals = counts.reshape(-1, 1)
    own = np.minimum(positions.reshape(len(totals), -1), totals) * np.array(own_counts)[:, None] // totals.clip(min=1)
    return Batches(*(torch.from_numpy(each.copy()) for each in (own[:, 1:], own[:, 0], memory.reshape(-1, 2))))
