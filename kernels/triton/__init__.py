"""Tiled Triton kernels."""
