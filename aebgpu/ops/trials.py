"""The makings of a trial: the tiny problem on which `ops/selfcheck.py` compares a GPU kernel with its definition.

A trial runs its operation on a device and returns results that are far from zero. Where an operation updates a state,
those are the changes, which a kernel that does nothing gets wholly wrong.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from aebgpu.kernels.stack import HETEROSCEDASTIC, Rows, Shape, Stack, Visits

# Forty units take several warps, and the very kernels that the default regressor needs.
SHALLOW = Shape((5, 40, 2), HETEROSCEDASTIC)
DEEP = Shape((5, 40, 3, 2), HETEROSCEDASTIC)


class Numbers:
    """The same float32 numbers on any device and in any dtype. The global generator is left alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._device = device
        self._dtype = dtype

    def normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, dtype=torch.float32).to(self._device, self._dtype)

    def positive(self, *size: int) -> Tensor:
        return self.normal(*size).abs() / 4 + 0.125

    def symmetric(self, *size: int) -> Tensor:
        square = self.normal(*size, size[-1])
        return square + square.mT


def network(shape: Shape, rows: int, seed: int, numbers: Numbers) -> tuple[Stack, Visits]:
    mean = numbers.normal(1, shape.weights)
    noise = mean.new_full((1, shape.noises, 2), 6, dtype=torch.float64)
    stack = Stack(shape, mean, numbers.positive(1, shape.weights), noise)
    x = numbers.normal(rows, shape.sizes[0])
    return stack, Visits([Rows(x, numbers.normal(rows, shape.targets), None, 0, rows, seed)])


def changes(state: tuple[Tensor, ...], update: Callable[[], None]) -> list[Tensor]:
    before = [tensor.clone() for tensor in state]
    update()
    return [after - start for after, start in zip(state, before, strict=True)]
