"""Each row's own gradient g = ∂log Z/∂(weight means) in one layer, reduced in the ways that ADF needs."""

import torch
from torch import Tensor

from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.tape import Entry
from aebgpu.ops.pbp import adf

_CHUNK = 2**24  # elements of per-row gradients held at once


class RowGradients:
    def __init__(self, layer: MomentLayer, entry: Entry) -> None:
        tensors = (*entry.values, *(-gradient for gradient in entry.gradients))
        if entry.values[0].ndim == -layer.channel_dim:  # one row, given without a batch dimension
            tensors = tuple(None if tensor is None else tensor[None] for tensor in tensors)
        self.layer, self.means = layer, [mean.detach() for mean, _ in layer.posteriors()]
        self.mean, self.var, self.out_var, self.d_mean, self.d_var = tensors

    def __len__(self) -> int:
        return len(self.mean)

    def squares(self) -> list[Tensor]:
        """Σ g² over rows, for the weight and the bias."""
        return self._expanded_squares() if self.mean.ndim == 2 else self._explicit_squares()

    def slopes(self, steps: list[Tensor]) -> Tensor:
        """g · step for each row: the deltas times the change of the layer's output."""
        change = self.d_mean * self.layer.transform(self.mean, *steps)
        if self.var is not None:
            change += self.d_var * self.layer.transform(self.var, 2 * self.means[0] * steps[0])
        return change.flatten(1).sum(1)

    def stiffness(self) -> Tensor:
        return adf.stiffness(self.out_var.flatten(1), self.d_mean.flatten(1), self.d_var.flatten(1))

    def _expanded_squares(self) -> list[Tensor]:
        """Where a row meets each weight once, g = δm m + 2 M δv v, and its square expands into three products."""
        squared_deltas = self.d_mean.square()
        total = squared_deltas.T @ self.mean.square()
        if self.var is not None:
            cross = (self.d_mean * self.d_var).T @ (self.mean * self.var)
            total += 4 * self.means[0] * (cross + self.means[0] * (self.d_var.square().T @ self.var.square()))
        return [total, squared_deltas.sum(0)][: len(self.means)]

    def _explicit_squares(self) -> list[Tensor]:
        """Where it meets a weight at many positions, those add up before the square."""

        def linearised(means: list[Tensor], mean: Tensor, d_mean: Tensor, *uncertain: Tensor) -> Tensor:
            total = (d_mean * self.layer.transform(mean, *means)).sum()
            if uncertain:
                var, d_var = uncertain
                total = total + (d_var * self.layer.transform(var, means[0].square())).sum()
            return total

        rows = (self.mean, self.d_mean, *(() if self.var is None else (self.var, self.d_var)))
        per_row = torch.func.vmap(torch.func.grad(linearised), in_dims=(None, *[0] * len(rows)))
        totals, chunk = [torch.zeros_like(mean) for mean in self.means], max(_CHUNK // self.means[0].numel(), 1)
        for first in range(0, len(self), chunk):
            gradients = per_row(self.means, *(tensor[first : first + chunk] for tensor in rows))
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient.square().sum(0)
        return totals
