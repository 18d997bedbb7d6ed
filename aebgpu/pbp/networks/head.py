"""A Bayesian linear model on random Fourier features: a Gaussian process that keeps no rows.

Independent weights cannot say that a region is empty. This head has a full covariance, so its variance grows between
and beyond the training rows, it can pass through a few noiseless ones, and it learns all that it can in one pass.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.ops.precision import product
from aebgpu.pbp.networks.view import Affine
from aebgpu.pbp.records import ON_HOST

_ROWS_AT_ONCE = 64  # in an update, which is cubic in them
_EXCESS_FACTOR = 3.0
_BAND_INERTIA = 3.0  # the weights, and below the rows, that a round of tuning counts the last one as
_NOISE_INERTIA = 10.0
_LEAST_NOISE = 1e-7  # of the outputs' mean square
_PRIOR_RANGE = 1e-7, 1e3  # of a band's variance, likewise


class Evidence(NamedTuple):
    """All that rows with features Φ and outputs Y say to a linear model, in float64."""

    gram: Tensor
    """ΦᵀΦ"""
    moment: Tensor
    """ΦᵀY"""
    square: Tensor
    """The diagonal of YᵀY."""
    rows: float

    @classmethod
    def of(cls, features: Tensor, y: Tensor, weight: Tensor) -> "Evidence":
        root = weight.double().sqrt()[:, None]
        features = features * root
        y = y * root
        return cls(features.T @ features, features.T @ y, y.square().sum(0), weight.sum().item())

    @classmethod
    def total(cls, parts: Iterable["Evidence"]) -> "Evidence":
        return functools.reduce(lambda total, part: cls(*map(operator.add, total, part)), parts)

    def times(self, factor: float) -> "Evidence":
        return Evidence(factor * self.gram, factor * self.moment, factor * self.square, factor * self.rows)

    def converted(self, outputs: Affine) -> "Evidence":
        """For the outputs in new units. The first feature is the constant one."""
        ratio, offset = (each.cpu() for each in outputs)
        moment = self.moment * ratio + self.gram[:, :1] * offset
        square = self.square * ratio**2 + 2 * ratio * offset * self.moment[0] + offset**2 * self.gram[0, 0]
        return Evidence(self.gram, moment, square, self.rows)


@dataclass(frozen=True)
class Posterior:
    """N(mean, root rootᵀ) on the weights of each output, in float64."""

    prior: Tensor
    """(features,): the weights' prior variances."""
    band: Tensor
    """(features,) int64: those with one number are tuned together."""
    noise: float
    mean: Tensor
    """(features, outputs)"""
    root: Tensor
    square: Tensor
    rows: float

    @classmethod
    def given(cls, evidence: Evidence, prior: Tensor, band: Tensor, noise: float) -> "Posterior":
        precision = evidence.gram / noise + torch.diag(1 / prior)
        identity = torch.eye(len(prior), dtype=torch.float64)
        root = torch.linalg.solve_triangular(torch.linalg.cholesky(precision).T, identity, upper=True).contiguous()
        mean = root @ (root.T @ evidence.moment) / noise
        return cls(prior, band, noise, mean, root, evidence.square, evidence.rows)

    @property
    def evidence(self) -> Evidence:
        inverse_root = torch.linalg.inv(self.root)
        precision = inverse_root.T @ inverse_root
        gram = (precision - torch.diag(1 / self.prior)) * self.noise
        return Evidence(gram, precision @ self.mean * self.noise, self.square, self.rows)

    def tuned(self, evidence: Evidence, rounds: int) -> "Posterior":
        """The posterior given `evidence`, after some rounds of MacKay's updates of the bands' variances and the noise.

        With γ = 1 − posterior variance / prior variance for each weight w, a band's variances are multiplied by
        Σ w² / prior over Σ γ, and the noise becomes the sum of squared residuals over rows − Σ γ.
        """
        gram, moment, square, rows = evidence
        level = max(square.mean().item(), 1.0) / max(rows, 1.0)
        posterior = Posterior.given(evidence, self.prior, self.band, self.noise)
        for _ in range(rounds):
            prior = posterior.prior
            mean = posterior.mean
            determined = 1 - posterior.root.square().sum(1) / prior
            ratio = (self.band.bincount(mean.square().mean(1) / prior) + _BAND_INERTIA) / (
                self.band.bincount(determined) + _BAND_INERTIA
            )
            total = self.band.bincount(prior)
            ratio = (ratio * total).clamp(*(level * bound for bound in _PRIOR_RANGE)) / total
            residual = (square - (mean * (2 * moment - gram @ mean)).sum(0)).mean().item()
            noise = (max(residual, 0) + _NOISE_INERTIA * posterior.noise) / (
                max(rows - determined.sum().item(), 0) + _NOISE_INERTIA
            )
            posterior = Posterior.given(evidence, prior * ratio[self.band], self.band, max(noise, _LEAST_NOISE * level))
        return posterior

    def left_out(self, evidence: Evidence, features: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The means and variances for some of the rows behind `evidence`, had those not been among them."""
        if len(y) < len(self.prior):  # in the space of the rows, where H is their block of the hat matrix
            root = (weight / self.noise).sqrt()[:, None]
            whitened = root * features @ self.root
            inflation = torch.linalg.inv(torch.eye(len(y), dtype=torch.float64) - whitened @ whitened.T)  # (1 − H)⁻¹
            errors = inflation @ (root * (y - features @ self.mean)) / root
            return y - errors, (inflation.diagonal() - 1).clamp(min=0) / root[:, 0].square()
        rest = Evidence.total([evidence, Evidence.of(features, y, weight).times(-1)])
        posterior = Posterior.given(rest, self.prior, self.band, self.noise)
        return features @ posterior.mean, (features @ posterior.root).square().sum(1)

    def updated(self, features: Tensor, y: Tensor, weight: Tensor) -> "Posterior":
        """After more rows, by Andrews' square-root form of the Kalman filter."""
        mean = self.mean
        root = self.root
        for start in range(0, len(y), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            scale = (weight[some, None] / self.noise).sqrt()
            seen = features[some] * scale
            whitened = seen @ root
            identity = torch.eye(len(seen), dtype=torch.float64)
            lower = torch.linalg.cholesky(torch.addmm(identity, whitened, whitened.T))
            gain = torch.linalg.solve_triangular(lower, whitened @ root.T, upper=False).T
            errors = torch.linalg.solve_triangular(lower, y[some] * scale - seen @ mean, upper=False)
            mean = torch.addmm(mean, gain, errors)
            root = torch.addmm(
                root, gain, torch.linalg.solve_triangular(lower + identity, whitened, upper=False), alpha=-1
            )
        square = self.square + weight @ y.square()
        return dataclasses.replace(self, mean=mean, root=root, square=square, rows=self.rows + weight.sum().item())


def _steady_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """In float64, since in float32 a row's rounding would depend on how many rows come with it."""
    return (rows.double() @ matrix.double()).to(rows.dtype)


@dataclass(frozen=True)
class Features:
    """φ = (1, z, cos zΩ, sin zΩ), where z = plain inputs @ basis + offset."""

    basis: Tensor
    offset: Tensor
    frequencies: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        z = _steady_product(inputs[:, : self.basis.shape[0]], self.basis) + self.offset
        angles = _steady_product(z, self.frequencies)
        return torch.cat([torch.ones_like(z[:, :1]), z, angles.cos(), angles.sin()], 1)

    def converted(self, inputs: Affine) -> Self:
        """The same features of inputs in new units."""
        basis = self.basis / inputs.ratio[:, None]
        return dataclasses.replace(self, basis=basis.float(), offset=(self.offset - inputs.offset @ basis).float())


@dataclass(frozen=True)
class Head:
    features: Features
    matrix: Tensor
    """(features, outputs + features) float32: the posterior's mean and root, side by side."""
    familiar: float
    """A variance that few of the training rows would exceed if they were new."""
    posterior: Posterior = field(metadata=ON_HOST)

    @classmethod
    def of(cls, features: Features, posterior: Posterior, familiar: float) -> "Head":
        matrix = torch.cat([posterior.mean, posterior.root], 1).to(features.basis.device, torch.float32)
        return cls(features, matrix, familiar, posterior)

    @cached_property
    def outputs(self) -> int:
        return self.posterior.mean.shape[1]

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (rows, outputs), and a factor (rows, features) of the covariance between the rows."""
        features = self.features(inputs)
        mean = _steady_product(features, self.matrix[:, : self.outputs])
        return mean, product(features, self.matrix[:, self.outputs :])

    def doubts(self, var: Tensor, difference: Tensor) -> tuple[Tensor, Tensor]:
        """For rows that are new to it: a variance of its own, and its signed disagreement with the views.

        With the excess e of `var` over the familiar variance, they are 3 e, and the `difference` of the means times
        e / (e + familiar + noise). The 3 makes up for the variance that finitely many features lack.
        """
        excess = (var - self.familiar).clamp(min=0)
        novelty = excess / (excess + (self.familiar + self.posterior.noise))
        return _EXCESS_FACTOR * excess, difference * novelty
