"""A fitted model as a torch module of moment layers."""

import torch
from torch import Tensor

from aebgpu import nn
from aebgpu.ops.pbp.scale import whitened
from aebgpu.pbp.posterior import Posterior


class Ensemble(torch.nn.Module):
    """Maps raw rows to a `Gaussian` (..., outputs): a regression's noiseless targets, or a classifier's logits."""

    x_shift: Tensor
    x_factor: Tensor
    whitener: Tensor
    y_shift: Tensor
    y_scale: Tensor
    spread: Tensor

    def __init__(self, posterior: Posterior) -> None:
        super().__init__()
        scaling, regression = posterior.scaling, posterior.shape.noises > 0
        buffers = {name: value for name, value in vars(scaling).items() if isinstance(value, Tensor)}
        buffers |= (
            {"spread": posterior.spread} if regression else {"spread": scaling.y_scale, "y_scale": posterior.spread}
        )
        for name, value in buffers.items():
            self.register_buffer(name, value.clone())
        self.members = torch.nn.ModuleList(_member(posterior, index) for index in range(len(posterior.mean)))

    def forward(self, x: Tensor) -> nn.Gaussian:
        weight = next(self.parameters())
        inputs = whitened(x, self.x_shift, self.x_factor, self.whitener).to(weight.dtype)
        means, variances = (
            torch.stack(each) for each in zip(*(member(inputs) for member in self.members), strict=True)
        )
        mean = means.mean(0)
        var = ((means - mean).square() + variances).mean(0) * self.spread.square()
        raw = nn.Gaussian(mean.to(var), var) * self.y_scale + self.y_shift
        dtype = torch.promote_types(x.dtype, weight.dtype)
        return nn.Gaussian(raw.mean.to(dtype), raw.var.to(dtype))


@torch.no_grad()
def _member(posterior: Posterior, index: int) -> torch.nn.Sequential:
    shape, member = posterior.shape, torch.nn.Sequential()
    for mean, var in zip(shape.layers(posterior.mean[index]), shape.layers(posterior.var[index]), strict=True):
        last, inputs = len(member) == len(shape.sizes) - 2, mean.shape[1]
        units = (shape.noises or len(mean)) if last else len(mean)
        mean, var = mean[:units] / inputs**0.5, var[:units] / inputs
        layer = torch.nn.utils.skip_init(
            nn.Linear if last else nn.LinearReLU, inputs - 1, units, device=mean.device, dtype=mean.dtype
        )
        layer.weight.copy_(mean[:, :-1])
        layer.bias.copy_(mean[:, -1])
        layer.set_variances(var[:, :-1], var[:, -1])
        member.append(layer)
    return member
