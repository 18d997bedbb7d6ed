"""A fitted model as a torch module."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.pbp.model import Model
from aebgpu.pbp.records import map_tensors


class ModelModule(torch.nn.Module):
    """It holds a copy of the model's tensors, with the networks' means as its parameters, and is on the CPU."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        if not model.columns.all_numbers:
            raise ValueError("A module takes tensors, but this model has columns that are not numbers. Use export.")
        self._template = model.to(torch.device("cpu"))
        self._names: list[str] = []
        map_tensors(self._template, self._register)

    def forward(self, x: Tensor) -> Any:
        from aebgpu import nn

        model = self.model
        own: Any = model.columns.read(x.reshape(-1, x.shape[-1]))
        moments = model.likelihood.moments(model(own.to(model.device)))
        dtype = torch.promote_types(x.dtype, torch.float32)
        return nn.Gaussian(*(each.to(x.device, dtype).reshape(*x.shape[:-1], -1) for each in moments))

    @property
    def model(self) -> Model:
        """From the module's tensors, wherever they are now, in the precision that each needs."""
        names = iter(self._names)
        return map_tensors(self._template, lambda original: getattr(self, next(names)).to(original.dtype))

    def _register(self, tensor: Tensor) -> Tensor:
        name = f"tensor_{len(self._names)}"
        self._names.append(name)
        if any(tensor is view.mean for view in self._template.ensemble.views):
            self.register_parameter(name, torch.nn.Parameter(tensor.clone()))
        else:
            self.register_buffer(name, tensor.clone())
        return tensor
