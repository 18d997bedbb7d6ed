"""Convolution, on torch's own kernels."""

import torch
from torch import Tensor

from aebgpu.nn.gaussian import Gaussian
from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.pooling import on_images
from aebgpu.ops.layers.products import autocast_dtype, torch_products


class Conv2d(MomentLayer, torch.nn.Conv2d):  # type: ignore[misc]
    """`Linear` at every position. It takes the arguments of `torch.nn.Conv2d`, and `init_var`."""

    channel_dim = -3

    def transform(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return on_images(lambda images: self._conv_forward(images, weight, bias), x)

    def affine(self, mean: Tensor, var: Tensor | None) -> Gaussian:
        second_moment = mean.square() if var is None else mean.square() + var
        with torch_products(mean, autocast_dtype(mean)):
            out_mean = self.transform(mean, self.weight, self.bias).to(mean.dtype)
            out_var = self.transform(second_moment, self.weight_var, self.bias_var).to(mean.dtype)
            if var is not None:
                out_var = out_var + self.transform(var, self.weight.square())
        return Gaussian(out_mean, out_var.clamp(min=0))  # Winograd and FFT convolutions can round below zero
