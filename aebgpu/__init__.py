"""Bayesian neural networks on fused GPU and CPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aebgpu import datasets, linalg, nn, optim
    from aebgpu.aeb import MatrixNormalPrior
    from aebgpu.pbp import Categorical, Functions, Mixture, PBPClassifier, PBPRegressor, fit_many, load

__all__ = [
    "Categorical",
    "Functions",
    "MatrixNormalPrior",
    "Mixture",
    "PBPClassifier",
    "PBPRegressor",
    "datasets",
    "fit_many",
    "linalg",
    "load",
    "nn",
    "optim",
]

_SUBMODULES = "datasets", "linalg", "nn", "optim"
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """Import on first use, since torch, Numba and scikit-learn take seconds to load."""
    if name in _SUBMODULES:
        return import_module(f"aebgpu.{name}")
    if name in __all__:
        return getattr(import_module("aebgpu.aeb" if name == "MatrixNormalPrior" else "aebgpu.pbp"), name)
    raise AttributeError(f"module 'aebgpu' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
