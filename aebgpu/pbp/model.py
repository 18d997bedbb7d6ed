"""All that a fitted model knows, in three parts: inputs, networks and likelihood. Data pass through them in order."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.kernels.constants import MAX_RAW_VALUE
from aebgpu.ops import cost
from aebgpu.ops.pbp.encode import encode, encoded
from aebgpu.ops.pbp.predict import predict_all
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import Table
from aebgpu.pbp.inputs.columns import Columns
from aebgpu.pbp.inputs.frames import Frame
from aebgpu.pbp.inputs.ignorance import Ignorance
from aebgpu.pbp.inputs.scaling import Scaling
from aebgpu.pbp.likelihoods.base import Likelihood
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.networks.ensemble import Ensemble, Outputs, Run, in_torch
from aebgpu.pbp.networks.sensitivity import random_inputs, sensitivity
from aebgpu.pbp.records import map_tensors
from aebgpu.pbp.threads import on_all_cores

_FRAME_CELLS = 2**22  # read at once: every read takes time for each column


class Mass(NamedTuple):
    """How many rows there have been, and what they weighed."""

    rows: int
    weight: float
    unit: float
    """Σ w² / Σ w. A row of this weight counts once."""

    @property
    def effective_rows(self) -> float:
        return self.weight / self.unit

    def merge(self, other: "Mass") -> "Mass":
        weight = self.weight + other.weight
        return Mass(self.rows + other.rows, weight, self.unit + (other.unit - self.unit) * (other.weight / weight))


class Watch(NamedTuple):
    """What a stream remembers of the errors that the model made on rows before it learnt them."""

    rows: float = 0.0
    """Since the last change of the data's rule."""
    usual_loss: float = 0.0
    alarm: float = 0.0
    """By how much the latest losses have exceeded the usual one, in all."""
    dispute: float = 0.0
    """The squared differences between the head and the views, on which the head's share rests."""
    tuned_at: float = 0.0
    """How many rows the head had when its prior was last tuned."""


@dataclass(frozen=True, eq=False)
class Model:
    """Nothing changes it in place, so a fit that fails leaves the last one whole."""

    columns: Columns
    scaling: Scaling
    ensemble: Ensemble
    likelihood: Likelihood
    seed: int
    turns: int
    """Passes through rows so far. With the seed, it keys the next one's order."""
    mass: Mass
    watch: Watch
    ignorance: Ignorance

    @property
    def device(self) -> torch.device:
        return self.scaling.variance.device

    def to(self, device: torch.device) -> "Model":
        """Each device gets one copy, which is kept for the next call."""
        if self.device == device:
            return self
        if device not in self._copies:
            with ordinary_tensors():
                self._copies[device] = map_tensors(self, lambda tensor: tensor.to(device))
        return self._copies[device]

    def with_ensemble(self, **changes: Any) -> "Model":
        return dataclasses.replace(self, ensemble=dataclasses.replace(self.ensemble, **changes))

    def inputs(self, own: Tensor) -> Tensor:
        """The networks' inputs, in plain torch, for the own numbers (rows, used columns) of the caller's columns."""
        return encoded(self.columns.features(own), self.scaling.encoding, self.scaling.variance.dtype)

    def __call__(self, own: Tensor) -> Outputs:
        """The forward pass in plain torch, which can be differentiated and exported."""
        features = self.columns.features(own)
        return self.outputs(features, encoded(features, self.scaling.encoding, self.scaling.variance.dtype), in_torch)

    def outputs(self, features: Tensor, inputs: Tensor, run: Run) -> Outputs:
        return self.ensemble(inputs, run).doubting(self.ignorance.variance(features))

    def knowing_its_ignorance(self, inputs: Tensor | None = None) -> "Model":
        """With the `inputs` of some typical rows, if there are any at hand."""
        ignorance = Ignorance.of(self.columns, self.scaling, self._explained(inputs))
        return dataclasses.replace(self, ignorance=map_tensors(ignorance, lambda tensor: tensor.to(self.device)))

    def for_each_block(
        self, source: Frame | Table, consume: Callable[[slice, tuple[Tensor, Tensor]], None], size: int = 0
    ) -> None:
        """Hand each block's features and inputs to `consume`, which needs `size` numbers a row besides the pass's."""
        rows, columns = source.shape
        step = max(_FRAME_CELLS // columns, 1) if isinstance(source, Frame) else rows
        too_large = torch.zeros(1, dtype=torch.int32, device=self.device)  # one for each block would fragment the heap
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            table = self.columns.read(source.rows(slice(start, stop)) if isinstance(source, Frame) else source)

            def run(block: slice, start: int = start, table: Table = table) -> None:
                features = self.columns.features(arrays.take(table, block, self.device))
                inputs, _ = encode(features, self.scaling.encoding, too_large)
                consume(slice(start + block.start, start + block.stop), (features, inputs))

            blocks = arrays.blocks(stop - start, self._numbers_a_row(size), self.device)
            on_all_cores([functools.partial(_halving, run, block) for block in blocks], self.device)
            if too_large.item():
                raise first_unusable(table, self.columns, start)

    def predict(self, source: Frame | Table, consume: Callable[[slice, Outputs], None]) -> None:
        """The forward pass on the kernels, a block of rows at a time."""
        self.for_each_block(source, lambda rows, block: consume(rows, self.outputs(*block, predict_all)))

    def prediction_work(self, rows: int) -> list[cost.Work]:
        return [cost.Work(view.shape, self.ensemble.members, rows) for view, _ in self.ensemble.voting]

    @cached_property
    @ordinary_tensors()
    def importances(self) -> np.ndarray:
        """One for each of the caller's columns, summing to one."""
        by_column = np.bincount(self.columns.origins, self._explained(None).numpy() + 1e-300, self.columns.count)
        return by_column / by_column.sum()

    def _explained(self, inputs: Tensor | None) -> Tensor:
        """(features,) on the CPU: the variance of an output that comes from each. With ramps, only rows can tell."""
        if not self.scaling.encoding.ranked:
            inputs = random_inputs(self.scaling.variance)
        if inputs is None:
            return self.ignorance.explained.cpu()
        located = self.likelihood.located
        return sensitivity(self.ensemble, inputs, self.scaling.feature, located) / located

    def _numbers_a_row(self, more: int) -> int:
        """On a CPU, blocks a few times the cache's size make up for the overhead of torch's calls."""
        head = 0 if self.ensemble.head is None else 3 * len(self.ensemble.head.matrix)
        inputs = 2 * self.scaling.encoding.width + 6 * len(self.columns.levels)
        numbers = inputs + head + 16 * self.ensemble.members * self.likelihood.outputs + more
        return max(numbers // (2 if self.device.type == "cuda" else 6), 1)

    @cached_property
    def _copies(self) -> dict[torch.device, "Model"]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds CPU tensors, so that it opens on any machine, and nothing that is cached."""
        plain = map_tensors(self, Tensor.cpu)
        return {field.name: getattr(plain, field.name) for field in dataclasses.fields(self)}


def _halving(run: Callable[[slice], None], block: slice) -> None:
    """Run the block, or if the GPU's memory does not hold it, each of its halves."""
    with contextlib.suppress(*[torch.OutOfMemoryError] * (block.stop - block.start > 1)):
        return run(block)
    middle = (block.start + block.stop) // 2
    _halving(run, slice(block.start, middle))
    return _halving(run, slice(middle, block.stop))


def first_unusable(table: Table, columns: Columns, first_row: int = 0) -> ValueError:
    """The error for the first value of `table` that is infinite or too large to square."""
    for block in arrays.blocks(table.shape[0], table.shape[1]):
        own = arrays.take(table, block).double()
        for row, place in (own.abs() >= MAX_RAW_VALUE).nonzero()[:1].tolist():
            where = f"row {first_row + block.start + row}, {columns.name_of(place)}"
            return arrays.unusable(own[row, place].item(), where, "X")
    return ValueError("X or y has values too large to square in float64. Divide them by a power of ten.")
