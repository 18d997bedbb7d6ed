"""Approximate empirical Bayes: a prior on weight matrices that learns its own covariances."""

from aebgpu.aeb.prior import MatrixNormalPrior

__all__ = ["MatrixNormalPrior"]
