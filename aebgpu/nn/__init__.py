"""Layers that carry a mean and a variance, in place of their `torch.nn` namesakes."""

from aebgpu.nn.activations import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh
from aebgpu.nn.categorical import CategoricalLikelihood, ClassPrediction
from aebgpu.nn.conv import Conv1d, Conv2d
from aebgpu.nn.conversion import convert
from aebgpu.nn.embedding import Embedding
from aebgpu.nn.fixed import Flatten
from aebgpu.nn.gaussian import Gaussian
from aebgpu.nn.kl import kl_divergence
from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.likelihood import GaussianLikelihood
from aebgpu.nn.linear import Linear, LinearReLU
from aebgpu.nn.normalization import LayerNorm, RMSNorm
from aebgpu.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from aebgpu.nn.reductions import Mean, Sum

__all__ = [
    "GELU",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "CategoricalLikelihood",
    "ClassPrediction",
    "Conv1d",
    "Conv2d",
    "Embedding",
    "Flatten",
    "Gaussian",
    "GaussianLikelihood",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LinearReLU",
    "MaxPool2d",
    "Mean",
    "MomentLayer",
    "RMSNorm",
    "ReLU",
    "SiLU",
    "Sigmoid",
    "Sum",
    "Tanh",
    "convert",
    "kl_divergence",
]
