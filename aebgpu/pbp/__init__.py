"""Probabilistic backpropagation as scikit-learn estimators."""

from aebgpu.pbp.classifier import PBPClassifier
from aebgpu.pbp.loading import load
from aebgpu.pbp.many import fit_many
from aebgpu.pbp.regressor import PBPRegressor

__all__ = ["PBPClassifier", "PBPRegressor", "fit_many", "load"]
