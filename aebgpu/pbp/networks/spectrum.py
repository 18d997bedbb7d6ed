"""Choosing a head's frequencies and prior: by the evidence of an exact Gaussian process, or blind for a stream."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special
from scipy.linalg import lapack

EXACT_ROWS = 256
"""The most rows on which the exact process is fitted."""
_MIXED = 96  # frequencies in random directions
_MIXED_BANDS = 4
_ALIGNED = 64  # frequencies along one input each, which find the gaps in its values
_MOST_ALONG_ONE = 16
_ALIGNED_SHARE = 0.1
_FREEDOM = 5  # twice the smoothness of the Matérn kernel
_TAIL_POWER = 1.5  # high frequencies are drawn more often than they occur, and weighted down
_EVALUATIONS = 30


class Spectrum(NamedTuple):
    frequencies: np.ndarray
    """(inputs, frequencies)"""
    prior: np.ndarray
    """The variances of the constant, the linear features, the cosines and the sines."""
    band: np.ndarray
    noise: float


def fitted(z: np.ndarray, y: np.ndarray, weight: np.ndarray, random: np.random.Generator) -> Spectrum:
    """For distinct rows `z` with outputs `y`."""
    centred = y - weight @ y / weight.sum()
    scale = max((weight @ centred**2).mean() / weight.sum(), 1e-6)
    logs = _most_probable(z, centred / scale**0.5, weight)
    logs[:3] += np.log(scale)
    return _spectrum(logs, (y**2).mean() + scale, random)


def blind(inputs: int, random: np.random.Generator) -> Spectrum:
    """For standardised inputs of which nothing else is known."""
    return _spectrum(np.r_[-1.5, -0.3, -1.5, _prior_logs(inputs)[3:] - 0.5], 1.0, random)


def _prior_logs(inputs: int) -> np.ndarray:
    return np.r_[0, -2, -3, np.full(inputs, -0.5 * np.log(inputs) - 0.3)]


def _spectrum(logs: np.ndarray, constant: float, random: np.random.Generator) -> Spectrum:
    """Of the kernel constant + linear + Matérn 5/2 + one along each input. `logs` is as from `_most_probable`."""
    amplitude, linear, noise = np.exp(logs[:3])
    inputs = len(logs) - 3
    share = (np.arange(_MIXED) + 0.5) / _MIXED
    radii = np.sqrt(inputs * special.fdtri(inputs, _FREEDOM, 1 - (1 - share) ** _TAIL_POWER))
    mixed = np.exp(logs[3:, None]) * _directions(inputs, _MIXED, random) * radii
    mixed_prior = amplitude * _TAIL_POWER * (1 - share) ** (_TAIL_POWER - 1) / _MIXED

    harmonics = np.arange(1.0, min(_ALIGNED // inputs, _MOST_ALONG_ONE) + 1)
    aligned = np.kron(np.eye(inputs), 0.9 * harmonics)
    square_slopes = (mixed**2 @ mixed_prior).clip(1e-6, 1)
    aligned_prior = _ALIGNED_SHARE * np.kron(square_slopes, harmonics**-2 / (harmonics**-2).sum())

    waves = np.r_[mixed_prior, aligned_prior]
    bands = 2 + np.r_[(share * _MIXED_BANDS).astype(int), _MIXED_BANDS + np.arange(inputs).repeat(len(harmonics))]
    prior = np.r_[constant, np.full(inputs, linear / inputs), waves, waves]
    return Spectrum(np.c_[mixed, aligned], prior, np.r_[0, np.ones(inputs, int), bands, bands], noise)


def _directions(inputs: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Unit vectors in columns, in orthogonal sets."""
    rotations = np.linalg.qr(random.standard_normal((count // inputs + 1, inputs, inputs)))[0]
    return np.concatenate(rotations, 1)[:, :count]


def _most_probable(z: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The logs of the Matérn, linear and noise variances and of the inverse lengths, under weak Gaussian priors."""
    rows, inputs = z.shape
    start = _prior_logs(inputs)
    latitude = np.r_[2, 3, 4, np.full(inputs, 1.2)]
    products = z @ z.T / inputs
    surplus = (weight.sum() - rows) / 2  # a row's likelihood to the power of its weight has this much more log noise

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        """(yᵀK⁻¹y + log |K|) / 2, whose derivative by the covariance K is (K⁻¹ − K⁻¹y yᵀK⁻¹) / 2."""
        amplitude, linear, noise = np.exp(logs[:3])
        scaled = z * np.exp(logs[3:])
        norms = (scaled**2).sum(1)
        distance = np.sqrt(_FREEDOM * (norms[:, None] + norms - 2 * scaled @ scaled.T).clip(min=0))
        decay = amplitude * np.exp(-distance)
        slope = (1 + distance) * decay
        matern = slope + distance**2 / 3 * decay
        lower, _ = lapack.dpotrf(matern + linear * products + 1 + np.diag(noise / weight), lower=True)
        inverse, _ = lapack.dpotri(lower, lower=True)
        inverse += np.tril(inverse, -1).T
        solved = inverse @ y
        by_covariance = 0.5 * (inverse - solved @ solved.T / y.shape[1])

        pull = _FREEDOM / 3 * by_covariance * slope
        by_lengths = 2 * (scaled * (pull @ scaled)).sum(0) - 2 * pull.sum(1) @ scaled**2
        by_variances = [
            np.vdot(by_covariance, matern),
            linear * np.vdot(by_covariance, products),
            noise * (by_covariance.diagonal() / weight).sum() + surplus,
        ]
        away = (logs - start) / latitude
        misfit = 0.5 * np.vdot(solved, y) / y.shape[1]
        value = misfit + np.log(lower.diagonal() * weight**0.5).sum() + surplus * logs[2] + 0.5 * away @ away
        return value / rows, (np.r_[by_variances, by_lengths] + away / latitude) / rows

    bounds = [(-8, 8), (-10, 5), (-14, 2), *[(-7, 3)] * inputs]
    options = {"maxfun": _EVALUATIONS, "maxiter": _EVALUATIONS, "ftol": 1e-4}
    return optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
