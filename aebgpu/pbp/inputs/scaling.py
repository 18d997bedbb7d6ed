"""Learning how features become the networks' inputs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from aebgpu.kernels.constants import MAX_INPUT
from aebgpu.kernels.encoding import GAP, NUMBER, SEGMENTS, Encoding
from aebgpu.ops.pbp.encode import encode
from aebgpu.pbp.inputs.moments import Moments
from aebgpu.pbp.inputs.ramps import bend, explained_by_line, ramps_for
from aebgpu.pbp.records import ON_HOST

MAX_WHITENED = 2048
"""Whitening takes time cubic in the number of features. Wider data are only standardised."""
# In standard deviations of the bulk.
_LIGHT_TAIL = 4.5
_HEAVY_REACH = 2.5
_LONG_REACH = 8.0
_FLAG_HEIGHT = 2.5
_MOST_GAIN = 16.0
_TENTS_A_RANK = 4  # of the budget
_COARSE_TENTS = 3
_MOST_DRIFT = 0.25


class Style(NamedTuple):
    """The choices of an estimator that bear on its inputs."""

    robust: bool
    """Scale by the bulk of a feature and level off beyond it, instead of by its mean and standard deviation."""
    most_tents: int
    """If zero, there are no ranks either."""
    expects_gaps: bool
    """Give every feature a flag for them, as a stream must, and not only those that have some."""
    whiten: bool
    same_units: bool
    scale: float


class _Plain(NamedTuple):
    """One plain input, as in `Encoding`."""

    source: int
    level: float
    shift: float
    factor: float
    reach: float = _LIGHT_TAIL
    """In standard deviations: how far it is linear."""


@dataclass(frozen=True)
class Scaling:
    encoding: Encoding
    variance: Tensor
    """(width,) float32: of each input over the training rows."""
    group: Tensor
    """(width,) int64: inputs with one number share a prior variance."""
    scale: float
    """The standard deviation that it gives to a number."""
    rows: int
    """How many rows it was learnt from."""
    seen: Moments = field(metadata=ON_HOST)
    """Of the features, over all rows so far."""

    @classmethod
    def learn(
        cls, sample: Tensor, targets: np.ndarray, seen: Moments, rows: int, levels: Sequence[range], style: Style
    ) -> "Scaling":
        """From a `sample` (rows, features) with its centred `targets`. A category has `levels`, and a number none."""
        features = sample.double().numpy().T
        smooth, flags = _plain_inputs(features, targets, seen, levels, style)
        if len(smooth) * (SEGMENTS - 1) > style.most_tents > 0:
            smooth.sort(key=lambda plain: -bend(_standardised(features, plain, gap=0.0), targets))
        encoding = _encoding_of([*smooth, *flags], style)
        if style.whiten and 0 < (whitened := len(smooth) if style.robust else encoding.plain) <= MAX_WHITENED:
            inputs = encode(sample, encoding)[0][:, :whitened].double() / style.scale
            encoding = encoding._replace(whitener=_whitener(inputs, rows))
        if style.most_tents and smooth:
            encoding = _with_ramps(encoding, features, smooth[: style.most_tents // _TENTS_A_RANK], style)
        variance = encode(sample, encoding)[0].var(0, correction=0)
        return cls(encoding, variance, _groups(encoding, variance), style.scale, rows, seen)

    @property
    def plain_origin(self) -> Tensor:
        return _origins(self.encoding)

    @property
    def feature(self) -> Tensor:
        """(width,): the feature behind each input. Whitening leaves an input nearest to its own."""
        return self.encoding.source[_origins(self.encoding)]

    def gain(self, inputs: int) -> Tensor:
        """The factor on the weights' variance that makes up for the flags and tents among the first `inputs`."""
        return (self.scale**2 / self.variance[:inputs].mean()).clamp(1, _MOST_GAIN)

    def tamed(self, x: Tensor) -> Tensor:
        """Features within the range over which their inputs change, so that a wild one cannot spoil `seen`."""
        centre, inverse_reach = self.linear_range()
        reach = 2 / inverse_reach
        return x.double().clamp(centre - reach, centre + reach)

    def linear_range(self) -> Tensor:
        """(2, features): the centre of each, and one over the distance at which its input starts to level off."""
        encoding = self.encoding
        ranges = torch.stack([encoding.shift, encoding.factor / encoding.limit]) * encoding.level.isnan()
        return ranges.new_zeros(2, len(self.seen.mean)).index_add_(1, encoding.source, ranges)

    def suits(self, sample: Tensor) -> bool:
        """Whether the bulk of each ranked feature in `sample` lies about where it did when its ramps were laid."""
        source, _, shift, factor = (each[: self.encoding.ranked].cpu() for each in self.encoding[:4])
        leeway = _MOST_DRIFT + 3 / len(sample) ** 0.5
        for z in ((sample[:, source] - shift) * factor / self.scale).numpy().T:
            values = np.sort(z[np.isfinite(z)])
            if len(np.unique(values)) > SEGMENTS:  # the bulk of a few values may jump by chance
                centre, std = _bulk(values)
                if max(abs(centre), np.log(std)) > leeway:
                    return False
        return True

    def following(self, rows: int, style: Style) -> "Scaling":
        """Rescaled to `seen`: every number if they are only standardised, and otherwise those that were constant."""
        source, level, shift, factor = self.encoding[:4]
        std = _steadied(self.seen.std, rows) if style.robust else _pooled(self.seen.std, style)
        std = std.to(shift.device)[source]
        is_loose = level.isnan()
        if self.encoding.ranked or len(self.encoding.whitener):
            is_loose &= factor == 0
        encoding = self.encoding._replace(
            shift=torch.where(is_loose, self.seen.mean.to(shift.device)[source], shift),
            factor=torch.where(is_loose, torch.where(std > 0, style.scale / std, 0), factor),
        )
        variance = self.variance.clone()
        variance[: encoding.plain].masked_fill_(is_loose & (std > 0), style.scale**2)
        return dataclasses.replace(self, encoding=encoding, variance=variance, rows=rows)


def _plain_inputs(
    features: np.ndarray, targets: np.ndarray, seen: Moments, levels: Sequence[range], style: Style
) -> tuple[list[_Plain], list[_Plain]]:
    """The inputs for features with many values, and those for two values, categories and gaps."""
    smooth = list[_Plain]()
    flags = list[_Plain]()
    has_gaps = (seen.weight < seen.weight.max() * (1 - 1e-12)).tolist()
    statistics = zip(seen.mean.tolist(), _pooled(seen.std, style).tolist(), (seen.high - seen.low).tolist())  # noqa: B905
    height = _FLAG_HEIGHT * style.scale
    for source, (mean, std, span) in enumerate(statistics):
        values = np.sort(features[source][~np.isnan(features[source])])
        if levels[source]:
            flags += [_Plain(source, level, 0, height) for level in levels[source]]
        elif not style.robust:
            smooth.append(_Plain(source, NUMBER, mean, style.scale / std if std else 0))
        elif np.count_nonzero(np.diff(values)) < 2:
            usual = values[len(values) // 2] if len(values) else mean
            flags.append(_Plain(source, NUMBER, usual, height / span if span > 0 else 0))
        else:
            centre, bulk_std = _bulk(values)
            reach = _reach(np.nan_to_num(features[source] - centre) / bulk_std, targets)
            smooth.append(_Plain(source, NUMBER, centre, style.scale / bulk_std, reach))
        if has_gaps[source] or len(values) < features.shape[1] or style.expects_gaps:
            flags.append(_Plain(source, GAP, 0, height))
    return smooth, flags


def _pooled(std: Tensor, style: Style) -> Tensor:
    return std.square().mean().sqrt() * (std > 0) if style.same_units else std


def _steadied(std: Tensor, rows: int) -> Tensor:
    """Standard deviations from a few rows, drawn together as far as chance explains their differences."""
    logs = std[std > 0].log()
    if len(logs) < 3:
        return std
    by_chance = special.polygamma(1, max(rows - 1, 1) / 2).item() / 4
    kept = (1 - 1.5 * by_chance / logs.var()).clamp(min=0)
    common = std[std > 0].square().mean().log() / 2
    return torch.where(std > 0, torch.lerp(common, std.log(), kept).exp(), 0)


def _bulk(values: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation of sorted `values`, once those far from the bulk have been drawn in to it."""
    low, lower, median, upper, high = values[
        (np.array([0.05, 0.25, 0.5, 0.75, 0.95]) * (len(values) - 0.5)).astype(int)
    ]
    distances = np.abs(values - median)
    widths = high - low, 8 * (upper - lower), 20 * np.median(distances[distances > 0])
    reach = min(width for width in widths if width > 0)
    drawn_in = (values - median).clip(-reach, reach) / reach
    return median + reach * drawn_in.mean(), reach * drawn_in.std()


def _reach(z: np.ndarray, targets: np.ndarray) -> float:
    """A light tail stays linear. A heavy one levels off soon, unless the targets go on following it."""
    furthest = np.abs(z).max()
    if furthest < _LIGHT_TAIL:
        return max(1.4 * furthest, _HEAVY_REACH)
    return max(_HEAVY_REACH, _LONG_REACH, key=lambda reach: explained_by_line(z.clip(-reach, reach), targets))


def _standardised(features: np.ndarray, plain: _Plain, gap: float = np.nan) -> np.ndarray:
    z = ((features[plain.source] - plain.shift) * plain.factor).clip(-MAX_INPUT, MAX_INPUT)
    return np.nan_to_num(z, nan=gap).astype(np.float32)


def _encoding_of(plain: list[_Plain], style: Style) -> Encoding:
    """One without whitening or ramps."""
    source, level, shift, factor, reach = torch.tensor(plain, dtype=torch.float64).T.contiguous()
    limit = reach * style.scale if style.robust else torch.full_like(reach, MAX_INPUT)
    return Encoding(
        source.long(),
        level,
        shift,
        factor,
        whitener=torch.empty(0, 0, dtype=torch.float32),
        segments=torch.empty(0, 3, SEGMENTS, dtype=torch.float32),
        least_rank=torch.empty(0, dtype=torch.float32),
        tents=torch.empty(4, 0, dtype=torch.float32),
        tent_ends=torch.empty(0, dtype=torch.int64),
        limit=limit.float(),
    )


def _whitener(inputs: Tensor, rows: int) -> Tensor:
    """ZCA, shrunk towards none when there are too few rows to trust the eigenvalues.

    A direction in which the rows do not vary at all, such as the sum of one-hot columns, is not stretched.
    """
    values, vectors = torch.linalg.eigh(inputs.T @ inputs / len(inputs))
    ridge = 1e-4 + 10 * (len(values) / min(rows, len(inputs))) ** 2
    stretch = torch.where(values > 1e-9, ((1 + ridge) / (values + ridge)).sqrt(), 1)
    return ((vectors * stretch) @ vectors.T).float().contiguous()


def _with_ramps(encoding: Encoding, features: np.ndarray, ranked: list[_Plain], style: Style) -> Encoding:
    """Each `ranked` input gets a rank and its widest tents, and then in turn the rest while the budget lasts."""
    columns = (np.sort(_standardised(features, plain)) for plain in ranked)
    ramps = [ramps_for(values[~np.isnan(values)], style.scale) for values in columns]
    wanted = np.array([len(each.tents) for each in ramps])
    coarse = wanted.clip(max=_COARSE_TENTS)
    ends = coarse.cumsum() + (wanted - coarse).cumsum().clip(max=max(style.most_tents - coarse.sum(), 0))
    tents = [tent for each, count in zip(ramps, np.diff(ends, prepend=0), strict=True) for tent in each.tents[:count]]
    return encoding._replace(
        segments=torch.from_numpy(np.stack([each.segments for each in ramps])),
        least_rank=torch.tensor([each.least_rank for each in ramps], dtype=torch.float32),
        tents=torch.tensor(tents, dtype=torch.float32).reshape(-1, 4).T.contiguous(),
        tent_ends=torch.from_numpy(ends),
    )


def _origins(encoding: Encoding) -> Tensor:
    """(width,): the plain input that each input is, or is a function of."""
    plain = torch.arange(encoding.plain, device=encoding.source.device)
    tents = encoding.tent_ends.diff(prepend=plain.new_zeros(1))
    return torch.cat([plain, plain[: encoding.ranked], plain[: encoding.ranked].repeat_interleave(tents)])


def _groups(encoding: Encoding, variance: Tensor) -> Tensor:
    """A feature's number, its flags, its rank and its tents each form a group. A flag never set joins the number."""
    origins = _origins(encoding)
    is_flag = ~encoding.level[origins].isnan()
    has_number = torch.isin(encoding.source[origins], encoding.source[encoding.level.isnan()])
    role = (is_flag & ((variance > 0) | ~has_number)).long()
    role[encoding.plain :] = 2
    role[encoding.plain + encoding.ranked :] = 3
    return (4 * encoding.source[origins] + role).unique(return_inverse=True)[1]
