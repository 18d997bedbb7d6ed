"""Learning the prior variance of each input's weights between epochs.

This is approximate empirical Bayes's column covariance, kept diagonal and shared within each group of inputs.
"""

import torch
from torch import Tensor

from aebgpu.kernels.stack import Stack
from aebgpu.pbp.inputs.scaling import Scaling

FIRST_EPOCH = 2
"""Before, the weights are mostly their random start."""
_RANGE = 0.01, 30.0


class Relevance:
    """For the networks of one view, in several fits."""

    def __init__(self, scalings: list[Scaling], members: int, inputs: int, power: float) -> None:
        def by_network(values: list[Tensor]) -> Tensor:
            return torch.stack([each[:inputs] for each in values]).repeat_interleave(members, 0)

        self._power = power
        variance = by_network([scaling.variance for scaling in scalings])
        self._is_live = (variance > 0).float()
        self._gain = by_network([scaling.gain(inputs).expand(inputs) for scaling in scalings])

        # In the order of the groups, each one's sum is a difference of running sums, whose order is fixed on a GPU too.
        groups = by_network([scaling.group for scaling in scalings])
        ordered, self._order = groups.sort(stable=True)
        self._starts = torch.searchsorted(ordered, groups)
        self._ends = torch.searchsorted(ordered, groups, right=True)
        self._sizes = self._group_sums(self._is_live)

    def update(self, stack: Stack, column_var: Tensor, precision: Tensor, prior_var: float) -> None:
        """Set `column_var` to gain × (the group's mean square weight / that of all)^power, and follow it in place.

        The weights keep the precision that they have learnt, so a narrower prior pulls their means in.
        """
        mean, var, old = (stack.shape.layers(flat)[0][..., :-1] for flat in (stack.mean, stack.var, precision))
        squares = torch.linalg.vector_norm(mean, dim=1).square_() * self._is_live
        overall = squares.sum(1, keepdim=True) / self._is_live.sum(1, keepdim=True).clamp(min=1)
        relative = (self._group_sums(squares) / (self._sizes * overall)).nan_to_num_(1.0)
        torch.mul(relative.pow_(self._power).clamp_(*_RANGE), self._gain, out=column_var)

        new = 1 / (prior_var * column_var[:, None])
        learnt = var.reciprocal().sub_(old[:, :1]).clamp_(min=0)
        before = learnt + old[:, :1]
        torch.reciprocal(learnt.add_(new), out=var)
        mean *= before.mul_(var).clamp_(max=1)
        old.copy_(new)

    def _group_sums(self, values: Tensor) -> Tensor:
        running = torch.nn.functional.pad(values.gather(1, self._order).double().cumsum(1), (1, 0))
        return (running.gather(1, self._ends) - running.gather(1, self._starts)).float()
