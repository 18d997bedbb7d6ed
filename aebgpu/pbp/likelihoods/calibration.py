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

# In the order: the log noise's offset, slope and tail, the log factor on the model's own variance, skew, bias, and
# the log of `outlier_var`.
_START = np.array([0, 1, 0.5, 0, 0, 0, 0])
_BOUNDS = [(-16, 16), (0, 4), (0.1, 3), (-3, 2), (-3, 3), (-1, 1), (0, 12)]
_LEEWAY = 1.25  # between the predicted and the observed squared errors
_OPTIMISM = 2.7  # the held-out rows also chose the epochs and the shares, and a scale from few is unsure
_LEAST_COMMON = 0.25  # a lower estimate comes from a member that is wild on a few rows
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
    outlier_var: Tensor
    """The factor on the variance at the last node of ξ, which holds a hundredth of the rows."""
    model_std: Tensor
    """The factor on the members' standard deviations and on their distances from their mean."""
    lift: Tensor
    """What is added to the mean, in standard deviations of the noise."""

    @classmethod
    def none(cls, targets: int, device: torch.device = CPU) -> "Calibration":
        values = torch.tensor([0, 1, torch.inf, 0, 0, 1, 1, 0], dtype=torch.float64, device=device)
        return cls(*values[:, None].repeat(1, targets))

    def with_noise_times(self, factor: Tensor) -> "Calibration":
        change = factor.log()
        return self._replace(
            log_noise_offset=self.log_noise_offset + change, most_log_noise=self.most_log_noise + change
        )

    def in_units(self, ratio: Tensor) -> "Calibration":
        """For targets, and networks, that are multiplied by `ratio`."""
        change = 2 * ratio.log()
        offset = self.log_noise_offset + (1 - self.log_noise_slope) * change
        return self._replace(log_noise_offset=offset, most_log_noise=self.most_log_noise + change)

    def with_total_var(self, least: Tensor, most: Tensor) -> "Calibration":
        """With the noise's variance between these multiples of σ², as far as the rarest errors alone can bring it.

        The most likely shape gets the intervals right, but can be many times out in the variance.
        """
        shape = NoiseShape.of(self, has_tails=True)
        change = (shape.total_var.clamp(least, most) - shape.total_var) / shape.shares[-1]
        last = (shape.variances[-1] + change).maximum(shape.variances[-2])
        return self._replace(outlier_var=self.outlier_var * last / shape.variances[-1])


class _Rows(NamedTuple):
    """One target's held-out rows, with what `HeldOut` says of them."""

    y: np.ndarray
    mean: np.ndarray
    var: np.ndarray
    doubt: np.ndarray
    log_noise: np.ndarray
    others_mean: np.ndarray
    others_scatter: np.ndarray
    weight: np.ndarray


class _Errors(NamedTuple):
    """One target's held-out rows, as the members' average would meet them."""

    values: np.ndarray
    var: np.ndarray
    """The model's own."""
    doubt: np.ndarray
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
        variances = torch.cat([stds[:-1].square(), stds[-1:].square() * calibration.outlier_var])
        return cls(shares, means, variances, shares @ (means.square() + variances))


def fit_calibration(held_out: HeldOut, mean: Tensor, var: Tensor, log_noise: Tensor) -> Calibration:
    """From the moments (rows, targets) that each row's own member predicts."""
    doubt = held_out.own.doubt.expand_as(mean)
    columns = held_out.targets, mean, var, doubt, log_noise, held_out.others_mean, held_out.others_scatter
    weight = held_out.weight[:, None].expand_as(mean)
    by_target = np.stack([each.double().numpy() for each in (*columns, weight)]).transpose(2, 0, 1)
    fitted = [_calibrate(_Rows(*rows), held_out.members) for rows in by_target]
    return Calibration(*map(torch.cat, zip(*fitted, strict=True)))


def _calibrate(rows: _Rows, members: int) -> Calibration:
    errors = _errors(rows, members)
    offset, slope, tail, log_var, skew, _, log_outlier_var = _most_probable(errors, rows.log_noise, rows.weight)
    unexplained = errors.total - np.exp(log_var) * rows.weight @ errors.var
    total_var = torch.tensor(unexplained / (rows.weight @ np.exp(offset + slope * rows.log_noise)))

    inflation = 2 * np.log1p(_OPTIMISM / rows.weight.sum() ** 0.7)
    values = Calibration(
        log_noise_offset=offset + inflation,
        log_noise_slope=slope,
        most_log_noise=offset + inflation + slope * rows.log_noise.max() + _NOISE_HEADROOM,
        tail=tail,
        skew=skew,
        outlier_var=np.exp(log_outlier_var),
        model_std=np.exp((log_var + inflation) / 2),
        lift=np.float64(0),  # type: ignore[arg-type]
    )
    calibration = Calibration(*torch.tensor(values, dtype=torch.float64)[:, None])
    return calibration.with_total_var(total_var / _LEEWAY, total_var * _LEEWAY)


def _errors(rows: _Rows, members: int) -> _Errors:
    """The members' average errs less than one of them, and their scatter adds to its variance."""
    error = rows.y - rows.mean
    weight = rows.weight
    predicted = np.exp(rows.log_noise) + rows.var
    usual = np.quantile(error**2 / predicted, 0.9, method="inverted_cdf", weights=weight)
    reach = MAX_ERROR * np.sqrt(predicted * max(usual, 1))
    values = error.clip(-reach, reach)
    total = weight @ values**2 + 1e-30
    if members <= 2:
        return _Errors(values, rows.var, rows.doubt, total)
    steadied = weight / (predicted + np.median(predicted))
    common, seen = _shares(error, rows.y - rows.others_mean, rows.others_scatter, steadied)
    remaining = common + (1 - common) / members
    scatter = rows.others_scatter * (1 - common) / seen
    return _Errors(
        values * remaining**0.5, rows.var + scatter, rows.doubt, max(total * remaining, total - weight @ scatter)
    )


def _shares(
    error: np.ndarray, fitted_error: np.ndarray, scatter: np.ndarray, weight: np.ndarray
) -> tuple[float, float]:
    """The shares of a member's squared error on a new row that all have in common, and that `scatter` accounts for.

    No row is new to them all, so the first is the geometric mean of two bounds: what the member's error shares with
    the error of the others, which have fitted the row, and all of it but their scatter on that row.
    """
    squares = weight * (error**2 + scatter)
    usual = np.quantile(squares, 0.5, method="inverted_cdf", weights=weight)
    weight = weight / (1 + squares / (20 * usual + 1e-100))  # outliers would settle it alone
    total = weight @ error**2 + 1e-100
    fitted_total = weight @ fitted_error**2 + 1e-100
    least = (weight @ (error * fitted_error)) ** 2 / total / fitted_total
    seen = min(max(weight @ scatter / total, 0.01), 1)
    most = 1 - seen
    return max((least * most) ** 0.5, _LEAST_COMMON), seen


def _most_probable(errors: _Errors, log_noise: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The parameters θ that minimise, for errors e with weights w,

        |θ − start|² − Σ w log E_ξ N(e | σ (bias + skew (u − E u)), exp(c) var + doubt + σ² u²)

    where σ and u are as in `Calibration`. The first term is a weak prior, for when there are few rows.
    """
    rows = weight.sum()
    centre = weight @ log_noise / rows
    level = log_noise - centre
    typical = np.quantile(errors.values**2 / np.exp(log_noise), 0.6, method="inverted_cdf", weights=weight)
    start = _START + np.eye(len(_START))[0] * np.log(typical + 1e-30).clip(*_BOUNDS[0]) * rows / (rows + 20)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        offset, slope, tail, log_var, skew, bias, log_outlier_var = parameters
        sigma = np.exp((centre + offset + slope * level) / 2)
        u = np.exp(tail * NODES / 2)
        centred_u = u - NODE_WEIGHTS @ u
        mean = np.outer(bias + skew * centred_u, sigma)
        noise = np.outer(u, sigma) ** 2
        noise[-1] *= np.exp(log_outlier_var)
        own = np.exp(log_var) * errors.var
        var = own + errors.doubt + noise
        pull = (errors.values - mean) / var
        logs = np.log(NODE_WEIGHTS)[:, None] - 0.5 * (np.log(var) + pull**2 * var)
        top = logs.max(0)
        densities = np.exp(logs - top)
        density = densities.sum(0)
        away = parameters - start

        by_logs = -densities * (weight / density)
        by_mean = by_logs * pull
        by_var = 0.5 * by_logs * (pull**2 - 1 / var)
        by_log_noise = by_var * noise
        by_level = (by_log_noise + 0.5 * by_mean * mean).sum(0)
        by_node_mean = by_mean @ sigma
        u_by_tail = NODES * u / 2
        gradient = [
            by_level.sum(),
            by_level @ level,
            NODES @ by_log_noise.sum(1) + skew * by_node_mean @ (u_by_tail - NODE_WEIGHTS @ u_by_tail),
            (by_var @ own).sum(),
            by_node_mean @ centred_u,
            by_node_mean.sum(),
            by_log_noise[-1].sum(),
        ]
        return (away @ away - weight @ (top + np.log(density))) / rows, (2 * away + gradient) / rows

    best = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=_BOUNDS, options={"gtol": 1e-3}).x
    best[0] += centre * (1 - best[1])
    return best
