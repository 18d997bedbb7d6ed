"""The Gaussians of a regression's predictive mixture, and how a bounded target censors them.

A bounded target is a Gaussian whose mass beyond a bound lies on it. Each component is moved and widened so that it
has the predicted mean and variance after that, so far from a bound nothing changes.
"""

import functools
import math
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import special
from torch import Tensor

from aebgpu.pbp.likelihoods.calibration import Calibration, NoiseShape

_LOG_RATIOS = -9.0, math.log(6)  # the table's range of a component's distance from the bound, over its width
_TABLE_SIZE = 1024
_MOST_REACH = 0.8  # of the way from the mixture's mean to a bound
_MOST_STEPS = 100
_WIDEST = 8  # times the distance between two bounds, on which nearly all the mass then lies


class Members(NamedTuple):
    """What the members predict. All but the centre are (rows, members, targets), in standard units."""

    centre: Tensor
    """(rows, targets), in the caller's units."""
    deviation: Tensor
    var: Tensor
    noise: Tensor


class Components(NamedTuple):
    """Gaussians (components, rows, targets) in standard units, before any censoring."""

    shares: Tensor
    means: Tensor
    stds: Tensor

    def log_cdf(self, z: Tensor) -> Tensor:
        return (self.shares.log() + torch.special.log_ndtr((z - self.means) / self.stds)).logsumexp(0)

    def cdf(self, z: Tensor) -> Tensor:
        """`z` may have leading dimensions."""
        return (self.shares * _normal_cdf((z.unsqueeze(-3) - self.means) / self.stds)).sum(-3)

    def log_density(self, z: Tensor) -> Tensor:
        logs = (self.shares / self.stds).log() - 0.5 * ((z - self.means) / self.stds).square()
        return logs.logsumexp(0) - 0.5 * math.log(2 * math.pi)

    def variance_within(self, low: Tensor, high: Tensor) -> Tensor:
        """Of the mixture once its mass beyond the bounds lies on them."""
        start, end = (((bound - self.means) / self.stds).clamp(-12, 12) for bound in (low, high))
        at_start, at_end = _normal_cdf(start), _normal_cdf(-end)
        density_start, density_end = _normal_density(start), _normal_density(end)
        first = start * at_start + end * at_end + density_start - density_end
        inside = 1 - at_start - at_end + start * density_start - end * density_end
        second = start.square() * at_start + end.square() * at_end + inside
        means = torch.addcmul(self.means, self.stds, first)
        between = (means - (self.shares * means).sum(0)).square()
        return (self.shares * (between + self.stds.square() * (second - first.square()).clamp(min=0))).sum(0)

    def mirrored(self) -> "Components":
        return self._replace(means=-self.means)

    def quantile(self, level: float) -> Tensor:
        """Newton's method on the logarithm of the distribution function, kept within a bracket."""
        if level > 0.5:  # the lower tail has the precision
            return -self.mirrored().quantile(1 - level)
        each = self.means + float(special.ndtri(level)) * self.stds
        low = each.amin(0)
        high = each.amax(0)
        guess = (self.shares * each).sum(0)
        inverse = math.sqrt(0.5) / self.stds
        heights = self.shares * inverse / math.sqrt(math.pi)
        tolerance = 1e-5 * self.stds.amin(0)  # on the last step; the error after it is about its square

        def goes_on(steps: Tensor, guess: Tensor, change: Tensor, *_bracket: Tensor) -> Tensor:
            return (change.abs() > tolerance).any() & (steps < _MOST_STEPS)

        def step(steps: Tensor, guess: Tensor, _change: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
            z = (self.means - guess) * inverse
            below = 0.5 * (self.shares * z.erfc()).sum(0)
            density = (z * z).neg_().exp_().mul_(heights).sum(0)
            low = torch.where(below < level, guess, low)
            high = torch.where(below < level, high, guess)
            newton = guess - (below / level).log() * below / density
            better = torch.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
            return steps + 1, better, better - guess, low, high

        state: tuple[Tensor, ...] = torch.tensor(0), guess, torch.full_like(guess, math.inf), low, high
        if torch.compiler.is_exporting():
            return torch.while_loop(goes_on, step, state)[1]
        while goes_on(*state):
            state = step(*state)
        return state[1]


class Support(NamedTuple):
    """The units, the bounds and the noise's tails of each target."""

    shift: Tensor
    scale: Tensor
    raw_low: Tensor
    raw_high: Tensor
    low: Tensor
    high: Tensor
    """In standard units."""
    widest_clearance: Tensor
    noise: NoiseShape
    is_bounded: bool
    has_two_bounds: bool
    is_whole: bool

    @classmethod
    def of(
        cls, shift: Tensor, scale: Tensor, low: Tensor, high: Tensor, calibration: Calibration, is_whole: bool
    ) -> Self:
        noise = NoiseShape.of(calibration, has_tails=bool(calibration.tail.any()))
        standard = (low - shift) / scale, (high - shift) / scale
        flags = bool(low.isfinite().any()), bool(high.isfinite().any()), is_whole
        return cls(shift, scale, low, high, *standard, (high - low) / scale / 3, noise, *flags)

    def standard(self, y: Tensor) -> Tensor:
        return (y - self.shift) / self.scale

    def raw(self, z: Tensor) -> Tensor:
        """The value of the target where its uncensored Gaussian has the value `z`."""
        y = torch.addcmul(self.shift, z.double(), self.scale).clamp(self.raw_low, self.raw_high)
        return y.round() if self.is_whole else y

    def variances(self, members: Members) -> tuple[Tensor, Tensor]:
        """(rows, targets) in float64: the epistemic and the aleatoric one.

        Two bounds may not leave room for them, and whole numbers may need more.
        """
        epistemic = torch.addcmul(members.var.double(), members.deviation, members.deviation).mean(1)
        aleatoric = members.noise.double().mean(1) * self.noise.total_var
        if not (self.has_two_bounds or self.is_whole):
            return epistemic, aleatoric
        mixed = self.components(members)
        total = self._variance_as_count(mixed) if self.is_whole else mixed.variance_within(self.low, self.high)
        kept = total / (epistemic + aleatoric)
        return kept * epistemic, kept * aleatoric

    def components(self, members: Members, censored: bool = True) -> Components:
        """One for each member and each node of the noise."""
        centre = self.standard(members.centre)
        deviation, var, noise = (each.transpose(0, 1).double() for each in members[1:])
        node_means, node_variances = (each[:, None, None] for each in (self.noise.means, self.noise.variances))
        shares = (self.noise.shares / var.shape[0])[:, None].expand(-1, var.shape[0]).reshape(-1, 1, 1)
        deviations = torch.addcmul(deviation, noise.sqrt(), node_means).flatten(0, 1)
        variances = torch.addcmul(var, noise, node_variances).flatten(0, 1)
        if not (censored and self.is_bounded):
            return Components(shares, centre + deviations, variances.sqrt())

        # No component's mean may cross a bound, so near one they draw together and widen instead.
        above, below = ((bound - centre).abs().clamp(1e-30, 1e30) for bound in (self.high, self.low))
        reach = torch.maximum(deviations.amax(0) / above, -deviations.amin(0) / below)
        kept = 1 / (reach / _MOST_REACH).clamp(min=1)
        variances = variances + (1 - kept.square()) * deviations.square()
        deviations = kept * deviations
        if self.is_whole:
            means, stds = _before_rounding((below + deviations) * self.scale, variances * self.scale.square())
            return Components(shares, self.standard(means), stds / self.scale)
        shifts, stds = _matched(below + deviations, above - deviations, variances.sqrt(), self.has_two_bounds)
        return Components(shares, centre + deviations + shifts, stds)

    def _variance_as_count(self, mixed: Components) -> Tensor:
        stds = mixed.stds * self.scale
        means, _, squares = _as_count(torch.addcmul(self.shift, mixed.means, self.scale), stds)
        var = (mixed.shares * squares).sum(0) - (mixed.shares * means).sum(0).square()
        return var.maximum(1e-6 * stds.amin(0).square()) / self.scale.square()


def _matched(below: Tensor, above: Tensor, stds: Tensor, has_two_bounds: bool) -> tuple[Tensor, Tensor]:
    """How far to move Gaussians with this room `below` and `above` their means, and their new standard deviations.

    The nearer bound sets both. With two, the mean is then made exact, and the variance is a little short.
    """
    room = torch.minimum(below, above).clamp(min=1e-30)
    log_ratio = (room / stds).log()
    alpha = _alpha(log_ratio)
    matched_stds = room / _rectified_mean(alpha)
    if has_two_bounds:
        matched_stds = matched_stds.minimum(_WIDEST * (below + above))
        width = ((below + above) / matched_stds).clamp(max=40)
        for _ in range(4):
            mean = _rectified_mean(alpha) - _rectified_mean(alpha - width)
            inside = _normal_cdf(alpha) - _normal_cdf(alpha - width)
            alpha = alpha + ((room / matched_stds / mean).log() * mean / inside).nan_to_num(0, 0, 0).clamp(-1, 1)
    is_near = log_ratio < _LOG_RATIOS[1]
    outward = torch.where(is_near, room - alpha * matched_stds, 0)
    return torch.where(below <= above, -outward, outward), torch.where(is_near, matched_stds, stds)


def _before_rounding(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    """The means and standard deviations of Gaussians that have this mean, and about this variance, as counts."""
    var = var.maximum(mean * (1 - mean))  # whole numbers vary no less
    var = (var - _normal_cdf(_alpha((mean * var.rsqrt()).log())) / 12).maximum(var / 2)
    shift, std = _matched(mean, torch.full_like(mean, 1e30), var.sqrt(), has_two_bounds=False)
    centre = mean + shift
    for _ in range(3):  # Newton's method on the logarithm
        rounded, slope, _ = _as_count(centre, std)
        step = (mean / rounded).log() * rounded / slope
        centre = centre + std * step.nan_to_num(0, 0, 0).clamp(-1, 1)
    return centre, std


def _as_count(centre: Tensor, std: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of Gaussians censored at zero and rounded: the mean, its slope by centre / std, and the mean square.

    They are Σ P(k − ½) and Σ (2 k − 1) P(k − ½), where P(t) is the mass above t. From k = 3 on, the sums are integrals
    with the correction of Euler and Maclaurin, which a Gaussian much narrower than one does not need.
    """
    one, two, rest = ((centre - edge) / std for edge in (0.5, 1.5, 2))
    above = _normal_cdf(rest)
    excess = std * _rectified_mean(rest)
    grain = std.square().clamp(max=1 / 12)
    lost = grain * _normal_density(rest) / (2 * std)
    mean = _normal_cdf(one) + _normal_cdf(two) + excess - lost
    slope = _normal_density(one) + _normal_density(two) + std * above
    square = _normal_cdf(one) + 3 * _normal_cdf(two) + (centre + 2) * excess + (std.square() + grain) * above - 4 * lost
    return mean, slope, square


def _alpha(log_ratio: Tensor) -> Tensor:
    """The α at which max(N(α, 1), 0) has this ratio of its mean to its standard deviation."""
    place = (log_ratio.clamp(*_LOG_RATIOS) - _LOG_RATIOS[0]) * ((_TABLE_SIZE - 1) / (_LOG_RATIOS[1] - _LOG_RATIOS[0]))
    before = place.floor().clamp(max=_TABLE_SIZE - 2)
    table = torch.from_numpy(_table()).to(log_ratio)
    start, end = table[before.long()], table[before.long() + 1]
    return start + (place - before) * (end - start)


@functools.cache
def _table() -> np.ndarray:
    alpha = np.linspace(-7, 7, 8 * _TABLE_SIZE)
    mean = alpha * special.ndtr(alpha) + np.exp(-0.5 * alpha**2) / math.sqrt(2 * math.pi)
    var = alpha * mean + special.ndtr(alpha) - mean**2
    return np.interp(np.linspace(*_LOG_RATIOS, _TABLE_SIZE), np.log(mean / np.sqrt(var)), alpha)


def _normal_cdf(z: Tensor) -> Tensor:
    return 0.5 * (-math.sqrt(0.5) * z).erfc()


def _normal_density(z: Tensor) -> Tensor:
    return (-0.5 * z.square()).exp() / math.sqrt(2 * math.pi)


def _rectified_mean(alpha: Tensor) -> Tensor:
    """E max(N(α, 1), 0)"""
    return (alpha * _normal_cdf(alpha) + _normal_density(alpha)).clamp(min=1e-30)
