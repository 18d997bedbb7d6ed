"""Layers that carry a mean and a variance, in place of their `torch.nn` namesakes."""

from aebgpu.nn.conv import Conv2d
from aebgpu.nn.conversion import convert
from aebgpu.nn.fixed import Flatten
from aebgpu.nn.gaussian import Gaussian
from aebgpu.nn.kl import kl_divergence
from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.likelihood import GaussianLikelihood
from aebgpu.nn.linear import Linear, LinearReLU, ReLU
from aebgpu.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d

__all__ = [
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "Conv2d",
    "Flatten",
    "Gaussian",
    "GaussianLikelihood",
    "Linear",
    "LinearReLU",
    "MaxPool2d",
    "MomentLayer",
    "ReLU",
    "convert",
    "kl_divergence",
]
