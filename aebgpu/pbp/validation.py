"""How well members predict the rows that they left out."""

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aebgpu.kernels.stack import Rows, Stack, Visits
from aebgpu.ops.categorical import class_log_probs
from aebgpu.ops.pbp.predict import predict
from aebgpu.pbp.posterior import row_noise
from aebgpu.pbp.threads import serial_torch

_FREEDOM = 4  # of the Student's t that scores a regression, so that no one row decides when to stop
_SHARPNESSES = (0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8)


class Validation:
    """Scores several fits at once, on the device. Each is judged as if it were calibrated, since it will be."""

    def __init__(self, held_out: list[Rows], fits: int) -> None:
        self._visits, self._fits = Visits(held_out), fits
        spans = [(rows, slice(rows.first, rows.first + rows.count)) for rows in held_out]
        self._y = pad_sequence([rows.y[span] for rows, span in spans], batch_first=True)
        weights = [rows.y.new_ones(rows.count) if rows.weight is None else rows.weight[span] for rows, span in spans]
        self._shares = self._by_fit(pad_sequence(weights, batch_first=True)[..., None]).double()
        self._shares /= self._shares.sum(1, keepdim=True).clamp(min=1e-300)

    def loss(self, stack: Stack) -> Tensor:
        """Minus the mean log-likelihood of each fit, up to a constant."""
        return self._loss(stack, *predict(stack, self._visits))

    @serial_torch()
    def _loss(self, stack: Stack, mean: Tensor, var: Tensor) -> Tensor:
        targets = stack.shape.noises
        if not targets:
            labels = self._y.long()
            log_probs = [class_log_probs(mean, var, each).gather(-1, labels) for each in _SHARPNESSES]
            return -self._mean(self._by_fit(torch.cat(log_probs, -1))).amax((1, 2))
        total = self._by_fit(var[..., :targets] + row_noise(stack, mean))
        squares = self._by_fit(self._y - mean[..., :targets]).square() / total
        scale = self._mean(squares.sqrt()).square() + 1e-30
        for _ in range(2):
            scale = scale * self._mean((_FREEDOM + 1) / (_FREEDOM * scale / squares + 1)) + 1e-30
        losses = (total * scale).log() + (_FREEDOM + 1) * (squares / (_FREEDOM * scale)).log1p()
        return 0.5 * self._mean(losses).mean((1, 2)) - math.log(3 / 8)

    def _by_fit(self, values: Tensor) -> Tensor:
        return values.reshape(self._fits, -1, values.shape[-1])

    def _mean(self, values: Tensor) -> Tensor:
        return self._shares.mT @ values.double()
