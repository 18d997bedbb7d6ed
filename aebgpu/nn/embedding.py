"""A table of Gaussian vectors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aebgpu.nn.gaussian import Gaussian, moved, rule_for, split
from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.whereabouts import refusal


class Embedding(MomentLayer, torch.nn.Embedding):  # type: ignore[misc]
    """Looks up the means and the variances of a vector for each integer: from (...) to (..., embedding_dim).

    It counts as a `Linear` with one input, so its variances start at 0.6. `MomentLayer` lists the attributes.

    Parameters
    ----------
    num_embeddings, embedding_dim, padding_idx, device, dtype
        As in `torch.nn.Embedding`. The vector at `padding_idx` is certain, and is not trained. `max_norm`,
        `scale_grad_by_freq` and `sparse` are not supported.
    init_var : float, optional
        The variance at which every weight starts.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> nn.Embedding(100, 2, padding_idx=0)(torch.tensor([7, 0])).var.detach()
    tensor([[0.6000, 0.6000],
            [0.0000, 0.0000]])
    """

    bias = None
    channel_dim = -1  # of its output

    def __init__(self, *args: Any, init_var: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, init_var=init_var, **kwargs)
        if has_unsupported_options(self):
            raise ValueError("an Embedding of Gaussians takes no max_norm, scale_grad_by_freq or sparse")

    @property
    def _fan_in(self) -> int:
        return 2

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._fill_padding_idx_with_zero()

    def transform(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.embedding(x, weight, self.padding_idx)

    def affine(self, mean: Tensor, var: Tensor | None) -> Gaussian:
        out_var = self.transform(mean, self.weight_log_var).exp()
        return Gaussian(self.transform(mean, self.weight), self.without_padding(mean, out_var))

    def without_padding(self, indices: Tensor, vectors: Tensor) -> Tensor:
        """`vectors`, with zeros where `indices` is the padding's."""
        return vectors if self.padding_idx is None else vectors * (indices != self.padding_idx)[..., None]

    def _checked(self, x: Tensor | Gaussian) -> tuple[Tensor, Tensor | None]:
        indices, var = split(x)
        if var is not None or indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"an Embedding takes a tensor of int32 or int64, not a {type(x).__name__} of {x.dtype}")
        return indices, None


def has_unsupported_options(embedding: torch.nn.Embedding) -> bool:
    return embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse


@rule_for(functional.embedding)
def _embedding(input: Tensor, weight: Gaussian, padding_idx: int | None = None, **options: Any) -> Gaussian:
    if isinstance(input, Gaussian) or options.get("max_norm") is not None:
        raise TypeError(refusal("embedding takes a Gaussian only as its weight, and then no max_norm"))
    return moved(weight, lambda table: functional.embedding(input, table, padding_idx, **options))
