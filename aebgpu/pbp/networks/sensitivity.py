"""How much each input moves the outputs."""

import torch
from torch import Tensor

from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.networks.ensemble import Ensemble, in_torch

_ROWS = 128


def sensitivity(ensemble: Ensemble, variance: Tensor, outputs: int) -> Tensor:
    """(inputs,): each input's `variance` times the mean square of the first `outputs`' derivatives by it.

    The mean is over random inputs with those variances, so it needs no rows. For a linear function of independent
    inputs, these are the shares of its variance.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(_ROWS, len(variance), generator=generator, dtype=torch.float32).to(variance.device)
    signs = torch.randn(_ROWS, outputs, generator=generator, dtype=torch.float32).sign().to(variance.device)
    widest = max(max(view.shape.sizes) for view in ensemble.views)
    total = torch.zeros_like(variance)
    with torch.enable_grad():
        for rows in arrays.blocks(_ROWS, ensemble.members * widest, variance.device):
            at = (inputs[rows] * variance.sqrt()).requires_grad_()
            parts = ensemble.parts(at, in_torch)
            pooled = parts.mean[..., :outputs].mean(0)
            if parts.head_mean is not None:
                pooled = pooled.lerp(parts.head_mean, ensemble.head_share)
            (slopes,) = torch.autograd.grad((pooled * signs[rows]).sum(), at)  # grad_outputs would import sympy
            total += slopes.square().sum(0)
    return total * variance / _ROWS
