"""The precisions of one weight, as buffers."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from aebgpu.aeb.weights import Weight
from aebgpu.ops.linalg.lowrank import LowRank, Precision, from_parts, parts


class Precisions(nn.Module):
    """Ω_r and Ω_c, both starting at `start` · I. They stay float64 whatever the module is cast to."""

    def __init__(self, weight: Weight, start: float) -> None:
        super().__init__()
        self.weight_shape = weight.mean.shape
        shape = self.weight_shape[0], self.weight_shape[1:].numel()
        one = torch.ones((), dtype=torch.float64, device=weight.mean.device)
        self._names: list[list[str]] = []
        for side, size in zip(("rows", "columns"), shape, strict=True):
            # Posterior variances add a diagonal to the scatter matrix, which then has full rank.
            rank = min(shape) if weight.var is None else size
            if rank < size:
                names = [f"{side}_{field}" for field in LowRank._fields]
                tensors = [start * one, one.new_zeros(rank, size), one.new_zeros(rank)]
            else:
                names, tensors = [side], [(start * one).expand(size).diag()]
            self._names.append(names)
            for name, tensor in zip(names, tensors, strict=True):
                self.register_buffer(name, tensor)

    def read(self, device: torch.device) -> tuple[Precision, Precision]:
        """The two precisions, moved first if their weight has gone to another device."""
        rows, columns = ([self._buffers[name] for name in names] for names in self._names)
        if rows[0].device != device:  # type: ignore[union-attr]
            with torch.inference_mode(False):
                return self.to(device).read(device)
        return from_parts(rows), from_parts(columns)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keeping_dtype, recurse)


def overwrite(old: list[Precision], new: list[Precision]) -> None:
    """In place, since the penalty's kernel and any captured CUDA graph hold the addresses."""
    targets, sources = ([part for matrix in matrices for part in parts(matrix)] for matrices in (old, new))
    torch._foreach_copy_(targets, sources)
