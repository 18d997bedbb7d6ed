"""Running statistics of the rows, and the standardisation and whitening that follow from them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from aebgpu.ops.pbp.scale import scale, whitened
from aebgpu.pbp import arrays
from aebgpu.pbp.data import Data
from aebgpu.pbp.settings import Settings

MAX_WHITENED = 2048
"""Whitening takes time cubic in the number of features. Wider data are only standardised."""
_MOST_WILD = 5  # on each side; more extreme targets than that are a tail, not mistakes


@dataclass(frozen=True)
class Statistics:
    """Weighted means and centred sums of squares, in float64 on the CPU. Wide data keep only a diagonal."""

    rows: int
    weight: float
    x_mean: Tensor
    x_scatter: Tensor
    y_mean: Tensor
    y_scatter: Tensor

    @classmethod
    def of(cls, data: Data, device: torch.device) -> "Statistics":
        fence = _fence(data.sample_targets(100_000)).to(device)
        parts = (
            cls(
                len(x),
                len(x) if weight is None else weight.sum().item(),
                *_centred(x, weight, x.shape[1] <= MAX_WHITENED),
                *_centred(y.clamp(*fence), weight, False),
            )
            for _, (x, y, weight) in data.blocks(device)
        )
        return functools.reduce(cls.merge, parts)

    def merge(self, other: "Statistics") -> "Statistics":
        weight = self.weight + other.weight
        share = other.weight / weight

        def merged(mean: Tensor, scatter: Tensor, other_mean: Tensor, other_scatter: Tensor) -> tuple[Tensor, Tensor]:
            gap = other_mean - mean
            between = gap.outer(gap) if scatter.ndim == 2 else gap.square()
            return mean + share * gap, scatter + other_scatter + self.weight * share * between

        return Statistics(
            self.rows + other.rows,
            weight,
            *merged(self.x_mean, self.x_scatter, other.x_mean, other.x_scatter),
            *merged(self.y_mean, self.y_scatter, other.y_mean, other.y_scatter),
        )


def _centred(values: Tensor, weight: Tensor | None, covariance: bool) -> tuple[Tensor, Tensor]:
    """The mean and the scatter of `values`, which it overwrites. A constant column's scatter is exactly zero."""
    origin = values[0].clone()
    values -= origin
    mean = values.mean(0) if weight is None else weight @ values / weight.sum()
    values -= mean
    if weight is not None:
        values *= weight.sqrt()[:, None]
    return (origin + mean).cpu(), (values.T @ values if covariance else values.square_().sum(0)).cpu()


def _fence(y: Tensor) -> Tensor:
    """Bounds far outside the bulk of each target, so that a wild value does not set the scale of all the others."""
    trimmed = min((len(y) + 80) // 100, _MOST_WILD)
    low, high = y.sort(0).values[[trimmed, -1 - trimmed]]
    reach = torch.where((high > low) & (trimmed > 0), 2 * (high - low), torch.inf)
    return torch.stack([low - reach, high + reach])


@dataclass(frozen=True)
class Scaling:
    """The network sees ((x − x_shift) × x_factor) @ whitener, and (y − y_shift) / y_scale. All float64."""

    rows: int
    """How many rows the statistics had."""
    x_shift: Tensor
    x_factor: Tensor
    """Zero for a constant column."""
    whitener: Tensor
    """Symmetric; empty if there is no whitening."""
    y_shift: Tensor
    y_scale: Tensor
    coupling: float
    """The largest eigenvalue of the inputs' correlations, after any whitening: how many of them move as one."""

    @classmethod
    def of(cls, seen: Statistics, settings: Settings, scale_targets: bool) -> "Scaling":
        correlated = seen.x_scatter.ndim == 2
        x_std = ((seen.x_scatter.diagonal() if correlated else seen.x_scatter) / seen.weight).sqrt()
        y_std = (seen.y_scatter / seen.weight).sqrt()
        if not (x_std.isfinite().all() and y_std.isfinite().all()):
            raise ValueError("X or y has values too large to square in float64. Divide them by a power of ten.")
        inverse = torch.where(x_std > 0, 1 / (x_std.square().mean().sqrt() if settings.same_units else x_std), 0)
        whitener, coupling = x_std.new_empty(0, 0), len(x_std) ** 0.5  # a guess, for data too wide to look
        if correlated:
            values, vectors = torch.linalg.eigh(seen.x_scatter / seen.weight * inverse * inverse[:, None])
            if settings.whiten:
                stretch = _stretch(values, seen.rows)
                whitener, values = (vectors * stretch) @ vectors.T, values * stretch.square()
            coupling = max(round(values.max().item(), 1), 1.0)
        # A constant target has no scale of its own. The more rows agree, the smaller the one it gets.
        y_scale = torch.where(y_std > 0, y_std, torch.where(seen.y_mean == 0, 1, seen.y_mean.abs()) / seen.rows**2)
        if (y_scale < 1e-150).any():
            raise ValueError("y has values too small to square in float64. Multiply them by a power of ten.")
        targets = (seen.y_mean, y_scale) if scale_targets else (torch.zeros_like(y_std), torch.ones_like(y_std))
        return cls(seen.rows, seen.x_mean, settings.input_scale * inverse, whitener, *targets, coupling)

    def inputs(self, x: Tensor) -> Tensor:
        return whitened(x, self.x_shift, self.x_factor, self.whitener)

    def read_inputs(self, array: arrays.Table, index: arrays.Index, device: torch.device) -> Tensor:
        """`inputs` of some of the caller's rows, in float32 and checked."""
        x = arrays.take(array, index, device)
        scaled = scale(x, self.x_shift, self.x_factor, self.whitener)
        if scaled is None:
            raise arrays.unusable(x, index, "X")
        return scaled

    def targets(self, y: Tensor) -> Tensor:
        return (y - self.y_shift) / self.y_scale

    def conversion(self, other: "Scaling") -> Tensor:
        """The matrix, or its diagonal, that turns a difference of our inputs into one of `other`'s."""
        ratio = torch.where(self.x_factor > 0, other.x_factor / self.x_factor, 0)
        if not (len(self.whitener) or len(other.whitener)):
            return ratio
        matrix = ratio.diag() @ other.whitener if len(other.whitener) else ratio.diag()
        return torch.linalg.solve(self.whitener, matrix) if len(self.whitener) else matrix


def _stretch(values: Tensor, rows: int) -> Tensor:
    """Whitening along each eigenvector, shrunk towards none when there are too few rows to trust the eigenvalues.

    A direction in which the rows do not vary at all, such as the sum of one-hot columns, is not stretched.
    """
    ridge = 1e-4 + 10 * (len(values) / rows) ** 2
    return torch.where(values > 1e-9, ((1 + ridge) / (values + ridge)).sqrt(), 1)
