"""What became of ADF's steps. They are counted on the device, and the host catches up when that costs little."""

import warnings

import torch
from torch import Tensor

from aebgpu.kernels.adf_step import COUNTERS, NOT_FINITE, NOT_SUMMED, NOT_THE_ROWS
from aebgpu.ops.layers.layer_support import can_wait

_STEPS_BETWEEN_WAITS = 100


class Tally:
    def __init__(self, device: torch.device) -> None:
        self.counts = torch.zeros(COUNTERS, dtype=torch.int64, device=device)
        self._reported = [0] * COUNTERS
        self._is_due = False
        self._follow_ups = 0

    def for_step(self, device: torch.device) -> Tensor:
        """The counts, for a step to add to."""
        if self.counts.device != device:
            self.counts = self.counts.to(device)
        self._is_due = True
        return self.counts

    def follow_up(self) -> None:
        """Report on the last step, unless that would break a graph, or make the host wait for a GPU too often."""
        if can_wait(self.counts) and self._is_due:
            self._is_due = False
            self._follow_ups += 1
            if self.counts.is_cpu or self._follow_ups % _STEPS_BETWEEN_WAITS == 1:
                self.report()

    def report(self) -> list[int]:
        """The counts, once any steps refused since the last report have been told of. It waits for the device."""
        before = self._reported
        counts = self._reported = self.counts.tolist()
        if counts[NOT_FINITE] > before[NOT_FINITE]:
            message = "ADF skipped a step whose gradients are not finite; the weights and the noise are unchanged"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        if counts[NOT_SUMMED] > before[NOT_SUMMED]:
            raise RuntimeError("ADF needs the loss -log_z.sum(), not a mean, a weighted sum or a scaled one")
        if counts[NOT_THE_ROWS] > before[NOT_THE_ROWS]:
            raise RuntimeError(
                "the gradients are not the sum of the rows' own, so ADF changed nothing. Call zero_grad() before each "
                "backward(), do not clip or scale gradients, and use no weight outside its layer, as a KL term does."
            )
        return counts
