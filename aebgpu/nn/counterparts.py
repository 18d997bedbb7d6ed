"""The layer of `aebgpu.nn` that stands in for each ordinary module."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from aebgpu.nn.activations import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh
from aebgpu.nn.conv import Conv1d, Conv2d
from aebgpu.nn.embedding import Embedding
from aebgpu.nn.fixed import Flatten
from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.linear import Linear
from aebgpu.nn.normalization import LayerNorm, RMSNorm
from aebgpu.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d

_SAME_STATE = (
    *(GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh),
    *(AdaptiveAvgPool2d, AvgPool2d, MaxPool2d, Flatten, LayerNorm, RMSNorm),
)
NAMESAKES: dict[type[Module], type[Module]] = {getattr(torch.nn, kind.__name__): kind for kind in _SAME_STATE}
"""Ours that add no state to the ordinary module, which therefore only changes its class."""

_CONVOLUTION = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
WITH_WEIGHTS: dict[type[Module], tuple[type[MomentLayer], str]] = {
    torch.nn.Linear: (Linear, "in_features out_features"),
    torch.nn.Conv1d: (Conv1d, _CONVOLUTION),
    torch.nn.Conv2d: (Conv2d, _CONVOLUTION),
    torch.nn.Embedding: (Embedding, "num_embeddings embedding_dim padding_idx"),
}
"""Ours whose weights become Gaussians, and the constructor arguments that carry over."""


def moment_layer(like: Any, weight: Tensor, bias: Tensor | None) -> MomentLayer:
    """A layer with the options of `like`, ordinary or ours, and these means. Its variances are unset."""
    kind, names = next(entry for ordinary, entry in WITH_WEIGHTS.items() if isinstance(like, ordinary))
    options = {name: getattr(like, name) for name in names.split()}
    if kind is not Embedding:
        options["bias"] = bias is not None
    layer = kind(**options, device="meta", dtype=weight.dtype).to_empty(device=weight.device)
    for (mean, _), value in zip(layer.posteriors(), (weight, bias), strict=False):
        mean.detach().copy_(value.detach())  # type: ignore[union-attr]
    return layer.requires_grad_(like.weight.requires_grad).train(like.training)
