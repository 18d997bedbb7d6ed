"""How much each group of inputs moves the outputs."""

import dataclasses

import torch
from torch import Tensor

from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.networks.ensemble import Ensemble, in_torch

_ROWS = 128
_STEPS = 8
_MEMBERS = 2


def sensitivity(ensemble: Ensemble, inputs: Tensor, group: Tensor, outputs: int) -> Tensor:
    """(groups,) on the CPU: the part of the variance of the first `outputs` that comes from each group of `inputs`.

    The gradient, integrated along the line from one row to another, splits the change in the outputs among the inputs.
    A group's part is half the mean square of its changes. That is exact for a sum of independent effects.
    """
    few = slice(_MEMBERS)
    views = tuple(dataclasses.replace(view, mean=view.mean[few], var=view.var[few]) for view in ensemble.views)
    ensemble = dataclasses.replace(ensemble, views=views)
    generator = torch.Generator().manual_seed(0)
    starts, ends = inputs[torch.randint(len(inputs), (2, _ROWS), generator=generator).to(inputs.device)]
    signs = torch.randn(_ROWS, outputs, generator=generator, dtype=torch.float32).sign().to(inputs.device)
    along = (torch.arange(_STEPS).to(inputs)[:, None, None] + 0.5) / _STEPS

    slopes = torch.empty_like(starts)
    widest = max(max(view.shape.sizes) for view in views)
    with torch.enable_grad():
        for rows in arrays.blocks(_ROWS, _STEPS * _MEMBERS * widest, inputs.device):
            at = starts[rows].lerp(ends[rows], along).requires_grad_()
            parts = ensemble.parts(at.flatten(0, 1), in_torch)
            pooled = parts.mean[..., :outputs].mean(0)
            if parts.head_mean is not None:
                pooled = pooled.lerp(parts.head_mean, ensemble.head_share)
            total = (pooled.unflatten(0, at.shape[:2]) * signs[rows]).sum()  # grad_outputs would import sympy
            slopes[rows] = torch.autograd.grad(total, at)[0].mean(0)
    changes = (slopes * (ends - starts)).cpu().double()
    group = group.cpu()
    return changes.new_zeros(_ROWS, int(group.max()) + 1).index_add_(1, group, changes).square().mean(0) / 2


def random_inputs(variance: Tensor) -> Tensor:
    """To stand in for rows. They are independent, as plain inputs nearly are, but ranks and tents are not."""
    normals = torch.randn(2 * _ROWS, len(variance), generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return normals.to(variance.device) * variance.sqrt()
