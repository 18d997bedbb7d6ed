"""Layers that carry a mean and a variance."""

from aebgpu.nn.gaussian import Gaussian
from aebgpu.nn.layer import MomentLayer

__all__ = ["Gaussian", "MomentLayer"]
