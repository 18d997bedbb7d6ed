"""The few numbers that make a regression's uncertainty match its errors on the rows that its members left out."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from aebgpu.kernels.constants import MAX_ERROR
from aebgpu.pbp.inputs.arrays import CPU
from aebgpu.pbp.likelihoods.base import HeldOut

NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
"""A quadrature over a standard normal ξ."""
NODE_WEIGHTS /= NODE_WEIGHTS.sum()

# In the order: the log noise's offset, slope and tail, the log factor on the model's own variance, skew and bias.
_START = np.array([0, 1, 0.5, 0, 0, 0])
_BOUNDS = [(-8, 16), (0, 2), (0, 3), (-3, 2), (-3, 3), (-1, 1)]
_MATCHING = 1.0
_LEEWAY = 0.3
_OPTIMISM = 5.0  # in rows: the held-out ones also chose the epochs and the shares, and a scale from few is unsure
_NOISE_HEADROOM = 1.0  # in log noise, above the noisiest held-out row


class Calibration(NamedTuple):
    """One value for each target.

    With σ² = exp(min(offset + slope × log noise, most)) and u = exp(tail × ξ / 2), a member's noise is
    σ (skew × (u − E u) + u ε), for standard normal ξ and ε.
    """

    log_noise_offset: Tensor
    log_noise_slope: Tensor
    most_log_noise: Tensor
    tail: Tensor
    skew: Tensor
    model_std: Tensor
    """The factor on the members' standard deviations and on their distances from their mean."""
    lift: Tensor
    """What is added to the mean, in standard deviations of the noise."""

    @classmethod
    def none(cls, targets: int, device: torch.device = CPU) -> "Calibration":
        values = torch.tensor([0, 1, torch.inf, 0, 0, 1, 0], dtype=torch.float64, device=device)
        return cls(*values[:, None].repeat(1, targets))

    def with_noise_times(self, factor: Tensor) -> "Calibration":
        change = factor.log()
        return self._replace(
            log_noise_offset=self.log_noise_offset + change, most_log_noise=self.most_log_noise + change
        )


class _Errors(NamedTuple):
    """One target's held-out rows, as the members' average would meet them."""

    values: np.ndarray
    var: np.ndarray
    """The model's own."""
    total: float
    """The weighted sum of their squares."""


class NoiseShape(NamedTuple):
    """The Gaussians (nodes, targets) that the noise is a mixture of, in units of σ."""

    shares: Tensor
    """(nodes,)"""
    means: Tensor
    variances: Tensor
    total_var: Tensor
    """(targets,)"""

    @classmethod
    def of(cls, calibration: Calibration, has_tails: bool) -> "NoiseShape":
        nodes, shares = calibration.tail.new_tensor(
            [NODES.tolist(), NODE_WEIGHTS.tolist()] if has_tails else [[0], [1]]
        )
        stds = (nodes[:, None] * calibration.tail / 2).exp()
        means = calibration.skew * (stds - shares @ stds)
        return cls(shares, means, stds.square(), shares @ (means.square() + stds.square()))


def fit_calibration(held_out: HeldOut, mean: Tensor, var: Tensor, log_noise: Tensor) -> Calibration:
    """From the moments (rows, targets) that each row's own member predicts."""
    weight = held_out.weight.numpy()
    columns = held_out.targets, mean, var, log_noise, held_out.others_mean, held_out.others_scatter
    inflation = 2 * np.log1p(_OPTIMISM / weight.sum())
    fitted = []
    for y, own, own_var, own_log_noise, others, scatter in np.stack(
        [each.double().numpy() for each in columns]
    ).transpose(2, 0, 1):
        errors = _errors(y - own, y - others, scatter, own_var, np.exp(own_log_noise), weight, held_out.members)
        offset, slope, tail, log_var, skew, _ = _most_probable(errors, own_log_noise, weight)
        offset += inflation
        log_var += inflation
        most = offset + slope * own_log_noise.max() + _NOISE_HEADROOM
        fitted.append([offset, slope, most, tail, skew, np.exp(log_var / 2), 0])
    return Calibration(*torch.tensor(fitted, dtype=torch.float64).T)


def _errors(
    error: np.ndarray,
    fitted_error: np.ndarray,
    scatter: np.ndarray,
    var: np.ndarray,
    noise: np.ndarray,
    weight: np.ndarray,
    members: int,
) -> _Errors:
    """The members' average errs less than one of them, and their scatter adds to its variance."""
    surprises = error**2 / (noise + var)
    usual = np.quantile(surprises, 0.9, method="inverted_cdf", weights=weight)
    squares = (noise + var) * np.minimum(surprises, MAX_ERROR**2 * max(usual, 1))
    total = weight @ squares + 1e-30
    if members <= 2:
        return _Errors(np.sign(error) * squares**0.5, var, total)
    common, seen = _shares(error, fitted_error, scatter, weight / (noise + var))
    remaining = common + (1 - common) / members
    new_scatter = scatter * (1 - common) / seen
    values = np.sign(error) * (squares * remaining) ** 0.5
    return _Errors(values, var + new_scatter, max(total * remaining, total - weight @ new_scatter))


def _shares(
    error: np.ndarray, fitted_error: np.ndarray, scatter: np.ndarray, weight: np.ndarray
) -> tuple[float, float]:
    """The shares of a member's squared error on a new row that all have in common, and that `scatter` accounts for.

    No row is new to them all, so the first is the harmonic mean of two bounds: what the member's error shares with
    the error of the others, which have fitted the row, and all of it but their scatter on that row.
    """
    squares = weight * error**2
    usual = np.quantile(squares, 0.5, method="inverted_cdf", weights=weight)
    weight = weight / (1 + squares / (20 * usual + 1e-100))  # outliers would settle it alone
    total = weight @ error**2 + 1e-100
    fitted_total = weight @ fitted_error**2 + 1e-100
    least = (weight @ (error * fitted_error)) ** 2 / total / fitted_total
    seen = min(max(weight @ scatter / total, 0.01), 1)
    most = 1 - seen
    return 2 * least * most / (least + most + 1e-100), seen


def _most_probable(errors: _Errors, log_noise: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The parameters θ that minimise, over n rows with errors e and weights w,

        |θ − start|² / n  −  Σ w log E_ξ N(e | σ (bias + skew (u − E u)), exp(c) var + σ² u²) / n  +  mismatch²

    where σ and u are as in `Calibration`. The first term is a weak prior, for when there are few rows. The mismatch
    is the log of the predicted over the observed squares, less a leeway: on a target that is mostly one value, the
    likelihood alone would settle for a variance that is many times too small or too large.
    """
    rows = weight.sum()
    centre = weight @ log_noise / rows
    level = log_noise - centre
    nodes = NODES[:, None]
    node_weights = NODE_WEIGHTS[:, None]

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        offset, slope, tail, log_var, skew, bias = parameters
        sigma = np.exp((centre + offset + slope * level) / 2)
        u = np.exp(tail * nodes / 2)
        centred_u = u - NODE_WEIGHTS @ u
        mean = sigma * (bias + skew * centred_u)
        noise = (sigma * u) ** 2
        own = np.exp(log_var) * errors.var
        var = own + noise
        pull = (errors.values - mean) / var
        logs = np.log(node_weights) - 0.5 * (np.log(var) + pull**2 * var)
        top = logs.max(0)
        densities = np.exp(logs - top)
        density = densities.sum(0)

        predicted = NODE_WEIGHTS @ (var + mean**2) @ weight
        mismatch = np.log(predicted / errors.total)
        mismatch -= np.clip(mismatch, -_LEEWAY, _LEEWAY)
        away = parameters - _START
        value = (away @ away - weight @ (top + np.log(density))) / rows + _MATCHING * mismatch**2

        by_logs = -densities * (weight / density / rows)
        by_squares = 2 * _MATCHING * mismatch / predicted * node_weights * weight
        by_mean = by_logs * pull + 2 * by_squares * mean
        by_var = 0.5 * by_logs * (pull**2 - 1 / var) + by_squares
        by_log_noise = by_var * noise
        by_level = (by_log_noise + 0.5 * by_mean * mean).sum(0)
        by_node_mean = by_mean @ sigma
        u_by_tail = NODES * u[:, 0] / 2
        gradient = [
            by_level.sum(),
            by_level @ level,
            NODES @ by_log_noise.sum(1) + skew * by_node_mean @ (u_by_tail - NODE_WEIGHTS @ u_by_tail),
            (by_var @ own).sum(),
            by_node_mean @ centred_u[:, 0],
            by_node_mean.sum(),
        ]
        return value, 2 * away / rows + gradient

    best = optimize.minimize(loss, _START, jac=True, method="L-BFGS-B", bounds=_BOUNDS, options={"gtol": 1e-3}).x
    best[0] += centre * (1 - best[1])
    return best
