"""The Kronecker structure of a minibatch step.

The posterior keeps a variance for each weight, but a layer's weights are far from independent: its inputs are
correlated, and so are its units' deltas. As in K-FAC (Martens and Grosse, 2015), the step takes the correlations in
the precision to be C_units ⊗ C_inputs. With slopes G and variances V, the means move by

    ΔM = √V ∘ (C_units⁻¹ (√V ∘ G) C_inputs⁻¹)

Each factor is block-diagonal, and is held as (blocks, BLOCK, BLOCK).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aebgpu.kernels.constants import BLOCK, RIDGE


class Inverses(NamedTuple):
    """Of one layer's factors."""

    units: Tensor
    inputs: Tensor


def second_moments(values: Tensor, repeats: Tensor) -> Tensor:
    """The blocks of Σ repeats × v vᵀ over the rows v of `values`."""
    blocks = _in_blocks(values).permute(1, 2, 0)
    return blocks @ (repeats * blocks.mT)


def learnt_share(var: Tensor, curvature: Tensor, memory: Tensor) -> Tensor:
    """How much of each weight's precision will be due to rows, and not to the prior, halfway through the pass.

    `curvature` is the probe's, and `memory` is a row of `Batches.memory`.
    """
    remembered, new = memory
    by_probe = var * curvature.clamp(min=0)
    return (by_probe * remembered / (1 + by_probe * new)).clamp(max=1)


def inverse_factor(second: Tensor, learnt: Tensor) -> Tensor:
    """The inverse of the correlations in `second`, drawn towards none as far as the prior, which has none, rules."""
    scale = (_in_blocks(learnt) * (1 - RIDGE) / (second.diagonal(dim1=1, dim2=2) + 1e-30)).sqrt()
    factor = scale[:, :, None] * second * scale[:, None, :]
    factor.diagonal(dim1=1, dim2=2).fill_(1)
    return torch.linalg.inv_ex(factor).inverse


def move(var: Tensor, slope: Tensor, inverses: Inverses) -> Tensor:
    """ΔM for one layer."""
    std = var.sqrt()
    along_inputs = _times(std * slope, inverses.inputs)
    return std * _times(along_inputs.T, inverses.units).T


def _times(matrix: Tensor, blocks: Tensor) -> Tensor:
    product = torch.einsum("rbi,bij->rbj", _in_blocks(matrix), blocks)
    return product.flatten(1)[:, : matrix.shape[1]]


def _in_blocks(values: Tensor) -> Tensor:
    return pad(values, (0, -values.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
