"""A log Z whose derivatives are those that the estimators train with, and go on ADF's tape."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.ops.layers import tape
from aebgpu.ops.layers.layer_support import refuse_double_backward


def steered(log_z: Tensor, key: int, values: list[Tensor | None], leaves: list[Tensor], slopes: list[Tensor]) -> Tensor:
    """`log_z`, one value a row, such that each row's derivative by each of `leaves` is in that leaf's `slopes`.

    A slope has the rows on dimension 0, and is summed to the shape of its leaf. The tape gets `values`, and the loss's
    derivatives by `log_z` and by each leaf.
    """
    return _Steered.apply(log_z, key, values, slopes, *leaves)


class _Steered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_z: Tensor, key: int, values: list, slopes: list[Tensor], *leaves: Tensor) -> Tensor:
        ctx.noted = key, values, slopes, [leaf.shape for leaf in leaves]
        return log_z.clone()

    @staticmethod
    def backward(ctx: Any, d_log_z: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        key, values, slopes, shapes = ctx.noted
        by_row = d_log_z.view(-1, *[1] * (slopes[0].ndim - 1))
        gradients = [(by_row * slope).sum_to_size(shape) for slope, shape in zip(slopes, shapes, strict=True)]
        _, *rest = tape.write(key, values, [d_log_z, *gradients])
        return None, None, None, None, *rest
