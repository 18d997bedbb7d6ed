"""An estimator's training parameters, checked."""

import math
import numbers
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from aebgpu.kernels.stack import Shape

MAX_LAYERS = 32
MAX_WIDTH = 16_384
MAX_OUTPUTS = 1024
MAX_WEIGHTS = 2**26
MAX_TOTAL_WEIGHTS = 2**29


@dataclass(frozen=True)
class Settings:
    """Fits with equal settings can train side by side."""

    hidden_layer_sizes: tuple[int, ...]
    n_epochs: int
    n_estimators: int
    batch_size: int | str
    retention: float
    average: bool
    whiten: bool
    same_units: bool
    validation_fraction: float
    refine_prior: bool
    prior_var: float
    init_scale: float
    input_scale: float

    @classmethod
    def of(cls, estimator: Any) -> "Settings":
        return cls(
            **{field.name: _CHECKS[field.name](field.name, getattr(estimator, field.name)) for field in fields(cls)}
        )

    def for_one_pass(self) -> "Settings":
        """For rows that come once: nothing is forgotten, averaged, left out or refined."""
        return replace(self, n_epochs=1, retention=1.0, average=False, validation_fraction=0.0, refine_prior=False)

    def check_size(self, shape: Shape) -> None:
        for what, size, limit, cure in (
            ("outputs", shape.sizes[-1], MAX_OUTPUTS, "Fit fewer targets or classes at a time"),
            ("weights in a network", shape.weights, MAX_WEIGHTS, "Use fewer features or smaller hidden_layer_sizes"),
            ("weights in all", shape.weights * self.n_estimators, MAX_TOTAL_WEIGHTS, "Lower n_estimators"),
        ):
            if size > limit:
                raise ValueError(f"This model would have {size:,} {what}, but the limit is {limit:,}. {cure}.")


def whole(name: str, value: Any, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= most:
        wanted = "a positive integer" if most == math.inf else f"an integer from 1 to {most:,}"
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _real(name: str, value: Any, least: float, most: float) -> float:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)


def _sizes(name: str, value: Any) -> tuple[int, ...]:
    sizes = tuple(value) if np.iterable(value) else (value,)
    if not 1 <= len(sizes) <= MAX_LAYERS:
        raise ValueError(f"{name} must give 1 to {MAX_LAYERS} widths, such as (50,), not {len(sizes)}.")
    return tuple(whole(f"Each of {name}", size, MAX_WIDTH) for size in sizes)


_CHECKS: dict[str, Any] = {
    "hidden_layer_sizes": _sizes,
    "n_epochs": lambda name, value: whole(name, value, 100_000),
    "n_estimators": lambda name, value: whole(name, value, 1024),
    "batch_size": lambda name, value: value if value == "auto" else whole(f"{name}, unless it is 'auto',", value),
    "retention": lambda name, value: _real(name, value, 0.01, 1),
    "validation_fraction": lambda name, value: _real(name, value, 0, 0.5),
    **dict.fromkeys(("average", "whiten", "same_units", "refine_prior"), flag),
    **dict.fromkeys(("prior_var", "init_scale", "input_scale"), lambda name, value: _real(name, value, 0.01, 100)),
}
