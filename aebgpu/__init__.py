"""Bayesian neural networks on fused GPU and CPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aebgpu import datasets, linalg, nn, optim
    from aebgpu.aeb import MatrixNormalPrior
    from aebgpu.pbp import PBPClassifier, PBPRegressor, fit_many, load

__all__ = [
    "MatrixNormalPrior",
    "PBPClassifier",
    "PBPRegressor",
    "datasets",
    "fit_many",
    "linalg",
    "load",
    "nn",
    "optim",
]

_HOMES = {"MatrixNormalPrior": "aeb", "PBPClassifier": "pbp", "PBPRegressor": "pbp", "fit_many": "pbp", "load": "pbp"}


def __getattr__(name: str) -> Any:
    """Import on first use, since torch, Numba and scikit-learn take seconds to load."""
    if name in _HOMES:
        return getattr(import_module(f"aebgpu.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"aebgpu.{name}")
    raise AttributeError(f"module 'aebgpu' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
