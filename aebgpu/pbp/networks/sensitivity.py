"""How much each group of inputs moves the outputs."""

import torch
from torch import Tensor

from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.networks.ensemble import Ensemble, in_torch

ROWS = 256


def sensitivity(ensemble: Ensemble, inputs: Tensor, group: Tensor, outputs: int) -> Tensor:
    """(groups,) on the CPU: the mean square of Σ slope × (input − its mean) within each, over the rows of `inputs`.

    The slopes are those of the first `outputs`. For a linear function of independent groups, these are the parts of
    its variance.
    """
    inputs = inputs[:: len(inputs) // (ROWS + 1) + 1]
    generator = torch.Generator().manual_seed(0)
    signs = torch.randn(len(inputs), outputs, generator=generator, dtype=torch.float32).sign().to(inputs.device)
    widest = max(max(view.shape.sizes) for view in ensemble.views)
    slopes = torch.empty_like(inputs)
    with torch.enable_grad():
        for rows in arrays.blocks(len(inputs), ensemble.members * widest, inputs.device):
            at = inputs[rows].clone().requires_grad_()
            parts = ensemble.parts(at, in_torch)
            pooled = parts.mean[..., :outputs].mean(0)
            if parts.head_mean is not None:
                pooled = pooled.lerp(parts.head_mean, ensemble.head_share)
            (slopes[rows],) = torch.autograd.grad((pooled * signs[rows]).sum(), at)  # grad_outputs would import sympy
    effects = (slopes * (inputs - inputs.mean(0))).cpu().double()
    group = group.cpu()
    return effects.new_zeros(len(inputs), int(group.max()) + 1).index_add_(1, group, effects).square().mean(0)


def random_inputs(variance: Tensor) -> Tensor:
    """To stand in for rows. They are independent, as plain inputs nearly are, but ranks and tents are not."""
    normals = torch.randn(ROWS // 2, len(variance), generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return normals.to(variance.device) * variance.sqrt()
