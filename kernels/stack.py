"""What every PBP kernel works on: a stack of networks of one shape, and the rows that each of them visits."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.caching import cached_property

Combine = Callable[[Tensor], object] | None
"""Adds to a tensor, in place, those of the processes that hold the other rows."""


class LikelihoodKind(NamedTuple):
    """All that the kernels know of a likelihood."""

    name: str
    """That of its function in the definitions and in each kernel language."""
    outputs_per_noise: int = 0
    """If zero, there is no noise and one target. Otherwise each target has a noise, and this many outputs."""


GAUSSIAN = LikelihoodKind("gaussian", outputs_per_noise=1)
"""One output a target."""
HETEROSCEDASTIC = LikelihoodKind("heteroscedastic", outputs_per_noise=2)
"""The targets' means, then the logarithms of their noise variances relative to the base noise."""
PROBIT = LikelihoodKind("probit")
"""One output; the target is 0 or 1."""
SOFTMAX = LikelihoodKind("softmax")
"""One output a class; the target is the class's index."""
KINDS = GAUSSIAN, HETEROSCEDASTIC, PROBIT, SOFTMAX


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    """Inputs, the units of each hidden layer, outputs."""
    likelihood: LikelihoodKind

    @property
    def layer_weights(self) -> list[int]:
        return [(inputs + 1) * units for inputs, units in itertools.pairwise(self.sizes)]

    @property
    def weights(self) -> int:
        return sum(self.layer_weights)

    @property
    def noises(self) -> int:
        """How many noise posteriors a network has."""
        outputs_per_noise = self.likelihood.outputs_per_noise
        return self.sizes[-1] // outputs_per_noise if outputs_per_noise else 0

    @property
    def targets(self) -> int:
        return max(self.noises, 1)

    def layers(self, flat: Tensor) -> list[Tensor]:
        """Views (..., units, inputs + 1), bias last, of flat weights (..., weights)."""
        parts = flat.split(self.layer_weights, dim=-1)
        return [part.unflatten(-1, (units, -1)) for part, units in zip(parts, self.sizes[1:], strict=True)]


class Stack(NamedTuple):
    """Posteriors of networks of one shape. Kernels update the tensors, which are contiguous, in place."""

    shape: Shape
    mean: Tensor
    """(networks, weights)"""
    var: Tensor
    """(networks, weights)"""
    noise: Tensor
    """(networks, noises, 2) in float64: the Gamma posteriors (a, b) of the noise precisions."""


class Rows(NamedTuple):
    """One network's rows: `count` of them from `first` on, going round past the end of contiguous tensors."""

    x: Tensor
    y: Tensor
    weight: Tensor | None
    first: int
    count: int  # type: ignore[assignment]
    seed: int
    """Keys the order of each turn through the rows. A negative seed leaves them in order."""


class Visits:
    """The rows of each network of a stack, and the same as a table of addresses that one launch can read."""

    def __init__(self, rows: Sequence[Rows]) -> None:
        self.rows = rows
        self.distinct = rows[:1] if len(set(map(id, rows))) == 1 else rows
        """One, if every network has the same."""
        self.weighted = any(each.weight is not None for each in self.distinct)

    @cached_property
    def table(self) -> Tensor:
        """int64 (networks, 7): the addresses of x, y and weight (or 0); len(x), first, count and seed."""
        table = [
            [x.data_ptr(), y.data_ptr(), 0 if weight is None else weight.data_ptr(), x.shape[0], *rest]
            for x, y, weight, *rest in self.distinct
        ]
        repeated = np.array(table, np.int64).repeat(len(self.rows) // len(table), 0)
        return upload(torch.from_numpy(repeated), self.rows[0].x.device)


class Batches(NamedTuple):
    """The minibatch steps of one pass, on the CPU. Positions are in each network's order of its rows."""

    bounds: Tensor
    """(networks, steps + 1) int64: step s absorbs positions `bounds[n, s]` up to `bounds[n, s + 1]`, or none."""
    probed: Tensor
    """(networks,) int64: the *probe*, from which the Kronecker factors are estimated, is the positions before this."""
    memory: Tensor
    """(networks, 2) float32, in probes: the rows that a network remembers halfway through, and those that are new."""

    def of(self, networks: slice) -> "Batches":
        return Batches(*(each[networks] for each in self))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small CPU tensor to `device` without waiting for the work that is queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
