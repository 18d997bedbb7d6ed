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
_FARTHEST = 10.0  # times the reach; the doubt grows no further


class Ignorance(NamedTuple):
    """One float64 for each feature. The variances are in the units of the networks' outputs."""

    of_gap: Tensor
    of_unseen: Tensor
    explained: Tensor
    """The variance of the prediction that comes from the feature."""
    centre: Tensor
    inverse_reach: Tensor
    """The reach spans the training rows, and all the values that an input follows before it levels off."""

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
        knows_gaps = torch.isin(features, with_gap_flags) & (seen.weight < seen.weight.max() * (1 - 1e-12))
        is_category = torch.tensor([UNSEEN in levels for levels in columns.levels])

        of_gap = of_column * (is_own & ~knows_gaps)
        centre, inverse_linear = scaling.linear_range().cpu()
        return cls(of_gap, of_column * is_category, explained, centre, inverse_linear).reaching(seen)

    def reaching(self, seen: Moments) -> "Ignorance":
        """With a reach that spans the values `seen` too."""
        low, high = (each.to(self.centre.device) for each in (seen.low, seen.high))
        furthest = torch.maximum(high - self.centre, self.centre - low).clamp(min=0)
        return self._replace(inverse_reach=self.inverse_reach.minimum(1 / furthest))

    def variance(self, features: Tensor) -> Tensor:
        """(rows, 1) in float64."""
        distance = ((features - self.centre).nan_to_num(0) * self.inverse_reach).abs()
        excess = _STDS_IN_REACH * (distance.clamp(1, _FARTHEST) - 1)
        otherwise = torch.addcmul(
            (features == UNSEEN) * self.of_unseen, excess.square(), self.explained)
        return torch.where(features.isnan(), self.of_gap, otherwise).sum(1, keepdim=True)
