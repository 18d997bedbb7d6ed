"""Optimizers for the layers of `aebgpu.nn`."""

from aebgpu.optim.adf import ADF

__all__ = ["ADF"]
