"""Running statistics of the columns of a table."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """For each column, over the rows that are not NaN in it. All are float64 and on the CPU."""

    weight: Tensor
    mean: Tensor
    scatter: Tensor
    """The weighted sum of squares about the mean. It is exactly zero for a constant column."""
    low: Tensor
    high: Tensor

    @classmethod
    def none(cls, columns: int) -> "Moments":
        zeros = torch.zeros(columns, dtype=torch.float64)
        return cls(zeros, zeros, zeros, zeros + torch.inf, zeros - torch.inf)

    @classmethod
    def of(cls, values: Tensor, weight: Tensor | None = None) -> "Moments":
        """For `values` (rows, columns) and the rows' weights."""
        weight = values.new_ones(len(values), dtype=torch.float64) if weight is None else weight.double()
        low = values.amin(0)
        high = values.amax(0)
        total = weight.sum().expand(values.shape[1])
        is_gap = None
        if low.isnan().any():
            is_gap = values.isnan()
            low, high = _range(values, is_gap)
            total = weight @ is_gap.logical_not().double()

        def weighted_sum(terms: Tensor) -> Tensor:
            return weight @ (terms if is_gap is None else terms.masked_fill(is_gap, 0))

        origin = low.double().nan_to_num(posinf=0)
        deviations = values - origin
        mean = weighted_sum(deviations) / total.clamp(min=1e-300)
        scatter = weighted_sum(deviations.sub_(mean).square_())
        return cls(*torch.stack([total, origin + mean, scatter, low.double(), high.double()]).cpu())

    def spanning(self, values: Tensor) -> "Moments":
        """With the range of `values`, of which these are the moments once they were drawn in."""
        low, high = torch.stack(_range(values, values.isnan())).double().cpu()
        return Moments(self.weight, self.mean, self.scatter, low, high)

    @property
    def std(self) -> Tensor:
        return (self.scatter / self.weight.clamp(min=1e-300)).sqrt()

    def merge(self, other: "Moments") -> "Moments":
        weight = self.weight + other.weight
        share = other.weight / weight.clamp(min=1e-300)
        gap = other.mean - self.mean
        return Moments(
            weight=weight,
            mean=self.mean + share * gap,
            scatter=self.scatter + other.scatter + self.weight * share * gap.square(),
            low=self.low.minimum(other.low),
            high=self.high.maximum(other.high),
        )


def _range(values: Tensor, is_gap: Tensor) -> tuple[Tensor, Tensor]:
    return values.masked_fill(is_gap, torch.inf).amin(0), values.masked_fill(is_gap, -torch.inf).amax(0)
