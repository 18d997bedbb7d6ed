"""The variance that a row gains from values which training never showed."""

from typing import NamedTuple

import torch
from torch import Tensor

from aebgpu.kernels.encoding import GAP
from aebgpu.pbp.inputs.categories import UNSEEN
from aebgpu.pbp.inputs.columns import Columns
from aebgpu.pbp.inputs.moments import Moments
from aebgpu.pbp.inputs.scaling import Scaling

_STDS_IN_REACH = 2.5
_LINEAR_OVER_LEAST_REACH = 3.0
_COMMON_GAPS = 0.02  # of the rows, from which the networks learn them without a flag
_FARTHEST = 10.0  # times the reach; the doubt grows no further


class Ignorance(NamedTuple):
    """One float64 for each feature. The variances are in the units of the networks' outputs."""

    of_gap: Tensor
    of_unseen: Tensor
    explained: Tensor
    """The variance of the prediction that comes from the feature."""
    centre: Tensor
    inverse_above: Tensor
    """One over the reach: the distance from the centre to the highest training value. Zero if the input is linear."""
    inverse_below: Tensor

    @classmethod
    def none(cls, features: int) -> "Ignorance":
        return cls(*torch.zeros(len(cls._fields), features, dtype=torch.float64))

    @classmethod
    def of(cls, columns: Columns, scaling: Scaling, explained: Tensor) -> "Ignorance":
        """From the variance that each feature has `explained`.

        A first gap or an unseen category could stand for any value, so it adds all that its column explains. Beyond
        the reach, the mean levels off where the truth may go on at its slope.
        """
        with_gap_flags = scaling.encoding.source[scaling.encoding.level == GAP].cpu()
        seen = scaling.seen
        origins = torch.tensor(columns.origins)
        of_column = origins.bincount(explained)[origins]
        features = torch.arange(len(origins))
        is_own = features < (len(columns.used) or columns.count)
        gap_share = 1 - seen.weight / seen.weight.max()
        knows_gaps = gap_share > torch.where(torch.isin(features, with_gap_flags), 1e-12, _COMMON_GAPS)
        is_category = torch.tensor([UNSEEN in levels for levels in columns.levels])

        of_gap = of_column * (is_own & ~knows_gaps)
        centre, inverse_linear = scaling.linear_range().cpu()
        most = _LINEAR_OVER_LEAST_REACH * inverse_linear
        return cls(of_gap, of_column * is_category, explained, centre, most, most).reaching(seen)

    def reaching(self, seen: Moments) -> "Ignorance":
        """With reaches that span the values `seen` too."""
        low, high = (each.to(self.centre.device) for each in (seen.low, seen.high))
        return self._replace(
            inverse_above=self.inverse_above.minimum(1 / (high - self.centre).clamp(min=1e-300)),
            inverse_below=self.inverse_below.minimum(1 / (self.centre - low).clamp(min=1e-300)),
        )

    def is_new(self, features: Tensor) -> Tensor:
        """(rows,): whether each has a first gap or an unseen category."""
        return torch.where(features.isnan(), self.of_gap, (features == UNSEEN) * self.of_unseen).any(1)

    def variance(self, features: Tensor) -> Tensor:
        """(rows, 1) in float64. At d reaches from the centre, the doubt grows as (d − 1)² / d: gently at first."""
        is_gap = features.isnan()
        offset = torch.where(is_gap, 0, features - self.centre)
        distance = torch.maximum(offset * self.inverse_above, -offset * self.inverse_below).clamp(1, _FARTHEST)
        stds = _STDS_IN_REACH * (distance - 1).square() / distance
        otherwise = torch.addcmul((features == UNSEEN) * self.of_unseen, stds.square(), self.explained)
        return torch.where(is_gap, self.of_gap, otherwise).sum(1, keepdim=True)
