"""A tiny problem for each operation that has a GPU kernel, on which `ops/selfcheck.py` compares it with its definition.

A trial runs its operation on a device and returns results that are far from zero. Where an operation updates a state,
those are the changes, which a kernel that does nothing gets wholly wrong.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aebgpu.kernels import adf_step as adf_records
from aebgpu.kernels.activation import Activation
from aebgpu.kernels.encoding import GAP, NUMBER, SEGMENTS, Encoding
from aebgpu.kernels.stack import HETEROSCEDASTIC, Rows, Shape, Stack, Visits
from aebgpu.ops import moments
from aebgpu.ops.backend import Backend, Kernels
from aebgpu.ops.layers import activation, adf_step, layer_support, linear
from aebgpu.ops.linalg import eigh, inv_threshold, kron_penalty
from aebgpu.ops.linalg.lowrank import LowRank
from aebgpu.ops.pbp import encode, minibatch, predict, refine, sweep

# Forty units take several warps, and a tile large enough for each generation's own tensor-core instructions.
_SHALLOW = Shape((5, 40, 2), HETEROSCEDASTIC)
_DEEP = Shape((5, 40, 3, 2), HETEROSCEDASTIC)


class Operation(NamedTuple):
    name: str
    kernels: Kernels
    trial: Callable[[torch.device, torch.dtype], list[Tensor]]

    @property
    def gpu_backend(self) -> Backend:
        return next(backend for backend in self.kernels if backend != "numba")


class _Numbers:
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


def _network(shape: Shape, rows: int, seed: int, numbers: _Numbers) -> tuple[Stack, Visits]:
    mean = numbers.normal(1, shape.weights)
    noise = mean.new_full((1, shape.noises, 2), 6, dtype=torch.float64)
    stack = Stack(shape, mean, numbers.positive(1, shape.weights), noise)
    x = numbers.normal(rows, shape.sizes[0])
    return stack, Visits([Rows(x, numbers.normal(rows, shape.targets), None, 0, rows, seed)])


def _changes(state: tuple[Tensor, ...], update: Callable[[], None]) -> list[Tensor]:
    before = [tensor.clone() for tensor in state]
    update()
    return [after - start for after, start in zip(state, before, strict=True)]


def _sweep(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    stack, visits = _network(_DEEP, 3, 1, _Numbers(device, dtype))
    skipped = torch.zeros(1, dtype=torch.int64, device=device)
    return _changes(stack[1:], lambda: sweep.sweep(stack, visits, 0, torch.tensor([3]), skipped))


def _refine(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = _Numbers(device, dtype)
    mean = numbers.normal(1, 3)
    var = numbers.positive(1, 3)
    prior = mean.new_full((1, 2), 6, dtype=torch.float64)
    factors = prior.new_zeros(1, 3, 3)
    return _changes((mean, var, prior), lambda: refine.refine(mean, var, prior, factors))


def _minibatch(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The first step is launched, and the second replayed from a graph."""
    stack, visits = _network(_DEEP, 12, 1, _Numbers(device, dtype))
    return _changes(stack[1:], lambda: minibatch.minibatch(stack, visits, 0, torch.tensor([[0, 5, 12]])))


def _predict(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Each shape has a kernel of its own."""
    numbers = _Numbers(device, dtype)
    return [moment for shape in (_SHALLOW, _DEEP) for moment in predict.predict(*_network(shape, 5, -1, numbers))]


def _encode(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = _Numbers(device, dtype)
    x = numbers.normal(7, 3)
    x[0, 0] = torch.nan
    encoding = Encoding(
        source=torch.tensor([2, 0, 1, 0], device=device),
        level=torch.tensor([NUMBER, NUMBER, NUMBER, GAP], dtype=torch.float64, device=device),
        shift=numbers.normal(4).double(),
        factor=numbers.normal(4).double(),
        whitener=numbers.normal(3, 3).float(),
        segments=numbers.normal(2, 3, SEGMENTS).float(),
        least_rank=numbers.normal(2).float(),
        tents=numbers.normal(4, 9).float(),
        tent_ends=torch.tensor([4, 9], device=device),
        limit=numbers.positive(4).float() + 0.5,
    )
    return [encode.encode(x, encoding)[0]]


def _layers(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = _Numbers(device, dtype)
    inputs = numbers.normal(9, 20), numbers.positive(9, 20)
    weights = numbers.normal(17, 20), numbers.normal(17, 20), numbers.normal(17), numbers.normal(17)
    mean, var, weight, log_var, bias, bias_log_var = leaves = [each.requires_grad_() for each in (*inputs, *weights)]
    hidden_mean, hidden_var = linear.linear(mean, var, weight, log_var, bias, bias_log_var, activation.RELU)
    outputs = activation.activate(hidden_mean / 4, hidden_var / 64, Activation("gelu"))  # narrow and wide
    return [*outputs, *torch.autograd.grad(outputs, leaves, tuple(numbers.normal(2, 9, 17)))]


def _adf_step(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = _Numbers(device, dtype)
    mean = numbers.normal(9, 20)
    var = numbers.positive(9, 20)
    weight, log_var = numbers.normal(2, 17, 20) / 8
    d_mean, d_var = numbers.normal(2, 9, 17) / 8
    by_mean, by_var = moments.linear_weight_backward(mean, var, weight, d_mean, d_var)
    posterior = adf_records.Posterior(weight, log_var, by_mean, by_var * log_var.exp())
    rows = adf_records.Rows(mean, var, numbers.positive(9, 17), d_mean, d_var)
    layer = adf_step.Layer([posterior], rows, torch.nn.functional.linear, adf_step.expanded_squares)
    noise = adf_records.Noise(6 + numbers.positive(1), numbers.normal(1), numbers.positive(1), 9)
    batch = adf_step.Batch([layer], rows, mean.new_full((9,), -1), noise, None, None)
    tally = mean.new_zeros(adf_records.COUNTERS, dtype=torch.int64)
    return _changes((weight, log_var, *noise[:2]), lambda: adf_step.step(batch, tally))


def _kron_penalty(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = _Numbers(device, dtype)
    weights = [numbers.normal(3, 5).requires_grad_(), numbers.normal(2, 7).requires_grad_()]
    rows = [numbers.symmetric(3).double(), numbers.symmetric(2).double()]
    low_rank = LowRank(numbers.positive().double(), numbers.normal(2, 7).double(), numbers.normal(2).double())
    value = kron_penalty.kron_penalty(weights, rows, [numbers.symmetric(5).double(), low_rank])
    return [value, *torch.autograd.grad(value, weights)]


def _eigh(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    stack = _Numbers(device, dtype).symmetric(2, 7)
    [(values, vectors)] = eigh.eigh([stack])
    [inverse] = inv_threshold.inv_threshold([stack.double()], [2.0], (0.5, 3.0))
    return [values, vectors.abs(), inverse]  # an eigenvector's sign is arbitrary


FOR_PREDICTION = (Operation("encode", encode.KERNELS, _encode), Operation("predict", predict.KERNELS, _predict))
FOR_TRAINING = (
    Operation("sweep", sweep.KERNELS, _sweep),
    Operation("refine", refine.KERNELS, _refine),
    *FOR_PREDICTION,
    Operation("minibatch", minibatch.KERNELS, _minibatch),
)
OPERATIONS = (
    *FOR_TRAINING,
    Operation("moment layers", layer_support.KERNELS, _layers),
    Operation("ADF step", adf_step.KERNELS, _adf_step),
    Operation("kron_penalty", kron_penalty.KERNELS, _kron_penalty),
    Operation("eigh", eigh.KERNELS, _eigh),
)


def operation_with(kernels: Kernels) -> Operation:
    """The operation whose table of kernels this is."""
    for operation in OPERATIONS:
        if operation.kernels is kernels:
            return operation
    raise LookupError(f"The operation with the kernels {dict(kernels)} has no trial. Add one to {__name__}.")
