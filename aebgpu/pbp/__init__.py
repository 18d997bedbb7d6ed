"""Probabilistic backpropagation as scikit-learn estimators."""

from aebgpu.pbp.estimators.classifier import PBPClassifier
from aebgpu.pbp.estimators.functions import Functions
from aebgpu.pbp.estimators.loading import load
from aebgpu.pbp.estimators.many import fit_many
from aebgpu.pbp.estimators.regressor import PBPRegressor
from aebgpu.pbp.likelihoods.categorical import Categorical
from aebgpu.pbp.likelihoods.mixture import Mixture

__all__ = ["Categorical", "Functions", "Mixture", "PBPClassifier", "PBPRegressor", "fit_many", "load"]
