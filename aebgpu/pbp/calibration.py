"""Fit the few numbers that make a model's uncertainty match its errors on rows that its members left out."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from aebgpu.kernels.constants import MAX_ERROR
from aebgpu.kernels.stack import Rows, Visits
from aebgpu.ops.categorical import class_log_probs
from aebgpu.ops.pbp.predict import predict
from aebgpu.pbp import arrays
from aebgpu.pbp.mixture import NODE_WEIGHTS, NODES
from aebgpu.pbp.posterior import Posterior, base_noise, log_noise_weights, row_noise
from aebgpu.pbp.threads import serial_blas

# The noise's log scale, the slope and the tail of its logarithm, and the log scale of the model's own variance.
_START = np.array([0, 1, 0.5, 0])
_BOUNDS = [(-8, 16), (0, 2), (0, 3), (-3, 2)]
_MATCHING, _LEEWAY = 1.0, 0.3
"""The pull towards a predicted variance that is the mean squared error. On a target that is mostly one value, the
likelihood alone would settle for one that is many times too small or too large."""
_NODES, _LOG_NODE_WEIGHTS = NODES[:, None], np.log(NODE_WEIGHTS)[:, None]


@serial_blas()
def calibrate(posterior: Posterior, held_out: list[Rows]) -> Posterior:
    table = held_out[0]
    if not len(table.x):
        return posterior
    weight = np.ones(len(table.x)) if table.weight is None else table.weight.cpu().double().numpy()
    weight /= weight.mean()
    targets, members = posterior.shape.noises, len(held_out)
    if not targets:
        mean, var = torch.cat([outputs[:, owner, row] for outputs, owner, row in _outputs(posterior, held_out)], 1)
        sharpness = _sharpness(mean.cpu(), var.cpu(), table.y.cpu().long(), weight)
        return dataclasses.replace(posterior, spread=posterior.spread.new_tensor([sharpness]))

    y = table.y.cpu().double().numpy()
    views = np.concatenate([_views(posterior, *block) for block in _outputs(posterior, held_out)], 1)
    fitted = [_fit_noise(y[:, k], views[..., k], members, weight) for k in range(targets)]
    offset, slope, tail, log_var = posterior.tail.new_tensor(np.array(fitted)).T

    # The noise's scale and slope go into the posterior itself, where later rows can correct them.
    weights, gamma = posterior.mean.clone(), posterior.noise.clone()
    log_noise_weights(posterior.shape, weights).unflatten(-1, (targets, -1)).mul_(slope[:, None])
    gamma[..., 1] *= offset.exp() * base_noise(gamma) ** (slope - 1)
    return dataclasses.replace(posterior, mean=weights, noise=gamma, spread=(log_var / 2).exp(), tail=tail.clone())


def _outputs(posterior: Posterior, held_out: list[Rows]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """All members' outputs, a block of rows at a time, and indices that pick the member that left each row out."""
    table, members, device = held_out[0], len(held_out), posterior.mean.device
    owner = torch.empty(len(table.x), dtype=torch.int64)
    for member, rows in enumerate(held_out):
        owner[rows.first : rows.first + rows.count] = member
    for block in arrays.blocks(len(owner), members * posterior.shape.sizes[-1], device):
        rows = table._replace(first=block.start, count=block.stop - block.start)
        yield predict(posterior.stack, Visits([rows] * members)), owner[block], torch.arange(rows.count)


def _views(posterior: Posterior, outputs: Tensor, owner: Tensor, row: Tensor) -> np.ndarray:
    """(5, rows, targets): the owner's mean, variance and noise, then the mean and the scatter of the others' means."""
    (mean, var), members, targets = outputs, len(posterior.mean), posterior.shape.noises
    noise = row_noise(posterior.stack, mean).expand(-1, len(row), -1)
    parts = mean, mean[owner, row], var[owner, row], noise[owner, row]
    means, own, own_var, own_noise = (part[..., :targets].cpu().double().numpy() for part in parts)
    others = (means.sum(0) - own) / max(members - 1, 1)
    scatter = np.maximum(((means - others) ** 2).sum(0) - (own - others) ** 2, 0) / max(members - 2, 1)
    return np.stack([own, own_var, own_noise, others, scatter])


def _sharpness(mean: Tensor, var: Tensor, labels: Tensor, weight: np.ndarray) -> float:
    """The factor on the logits. One imagined row with a random label keeps it finite if no real row is wrong."""

    def loss(log_sharpness: float) -> float:
        log_probs = class_log_probs(mean, var, np.exp(log_sharpness)).double()
        return -weight @ log_probs.gather(-1, labels)[:, 0].numpy() - log_probs.mean().item() + log_sharpness**2

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-3, 3), options={"xatol": 0.01}).x))


def _fit_noise(y: np.ndarray, views: np.ndarray, members: int, weight: np.ndarray) -> np.ndarray:
    """For one target, the most probable log noise = offset + slope × log `noise`, tail and scale of `var`."""
    own, var, noise, others, scatter = views
    squares = (y - own) ** 2 / (noise + var)
    squares = (noise + var) * np.minimum(squares, MAX_ERROR**2 * max(np.quantile(squares, 0.9, method="lower"), 1))
    observed = weight @ squares + 1e-30
    if members > 2:  # the members' average errs less than one of them, and their scatter adds to its variance
        common, seen = _shares(y - own, y - others, scatter, weight / (noise + var))
        share, scatter = common + (1 - common) / members, scatter * (1 - common) / seen
        squares, var, observed = squares * share, var + scatter, max(observed * share, observed - weight @ scatter)
    centre = np.log(noise).mean()
    level = np.log(noise) - centre

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        offset, slope, tail, log_var = parameters
        noises, own = np.exp(centre + offset + slope * level) * np.exp(tail * _NODES), np.exp(log_var) * var
        total = own + noises
        logs = _LOG_NODE_WEIGHTS - 0.5 * (np.log(total) + squares / total)
        top = logs.max(0)
        shares = np.exp(logs - top)
        sums = shares.sum(0)
        predicted = NODE_WEIGHTS @ total @ weight
        mismatch = np.log(predicted / observed)
        mismatch -= np.clip(mismatch, -_LEEWAY, _LEEWAY)
        by_total = shares * (0.5 / sums) * (squares / total - 1) / total
        by_total = weight * (by_total - 2 * _MATCHING * mismatch * len(y) / predicted * NODE_WEIGHTS[:, None])
        by_noise = by_total * noises
        gradient = by_noise.sum(), (by_noise @ level).sum(), (by_noise * _NODES).sum(), (by_total @ own).sum()
        away = parameters - _START  # a weak prior, for when there are few rows
        value = (away @ away - weight @ (top + np.log(sums))) / len(y) + _MATCHING * mismatch**2
        return value, (2 * away - gradient) / len(y)

    best = optimize.minimize(loss, _START, jac=True, method="L-BFGS-B", bounds=_BOUNDS, options={"gtol": 1e-3}).x
    best[0] += centre * (1 - best[1])
    return best


def _shares(
    error: np.ndarray, fitted_error: np.ndarray, scatter: np.ndarray, weight: np.ndarray
) -> tuple[float, float]:
    """The shares of a member's squared error on a new row that all have in common, and that `scatter` accounts for.

    No row is new to them all, so the first is the harmonic mean of two bounds: what the member's error shares with
    the error of the others, which have fitted the row, and all of it but their scatter on that row.
    """
    squares = weight * error**2
    weight = weight / (1 + squares / (20 * np.median(squares) + 1e-100))  # outliers would settle it alone
    total, fitted_total = weight @ error**2 + 1e-100, weight @ fitted_error**2 + 1e-100
    least = (weight @ (error * fitted_error)) ** 2 / total / fitted_total
    seen = min(max(weight @ scatter / total, 0.01), 1)
    return 2 * least * (1 - seen) / (least + 1 - seen + 1e-100), seen
