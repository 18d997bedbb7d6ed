"""An estimator's training parameters, checked."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from aebgpu.pbp.checks import flag, real, whole

MAX_LAYERS = 32
MAX_WIDTH = 16_384


@dataclass(frozen=True)
class Settings:
    """Fits with equal settings can train side by side. None stands for "auto"."""

    hidden_layer_sizes: tuple[int, ...] | None
    n_epochs: int | None
    n_estimators: int | None
    batch_size: int | None
    retention: float
    average: bool
    ramps: bool
    whiten: bool
    same_units: bool
    relevance: bool
    head: bool
    validation_fraction: float
    refine_prior: bool
    prior_var: float
    init_scale: float | None
    input_scale: float

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> "Settings":
        return cls(**{field.name: _CHECKS[field.name](field.name, parameters[field.name]) for field in fields(cls)})


def _or_auto(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    def checked(name: str, value: Any) -> Any:
        return None if isinstance(value, str) and value == "auto" else check(f"{name}, unless it is 'auto',", value)

    return checked


def _sizes(name: str, value: Any) -> tuple[int, ...]:
    sizes = tuple(value) if np.iterable(value) else (value,)
    if not 1 <= len(sizes) <= MAX_LAYERS:
        raise ValueError(f"{name} must give 1 to {MAX_LAYERS} widths, such as (50,), not {len(sizes)}.")
    return tuple(whole(f"Each of {name}", size, MAX_WIDTH) for size in sizes)


_factor = functools.partial(real, least=0.01, most=100)
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "hidden_layer_sizes": _or_auto(_sizes),
    "n_epochs": _or_auto(functools.partial(whole, most=100_000)),
    "n_estimators": _or_auto(functools.partial(whole, most=1024)),
    "batch_size": _or_auto(whole),
    "retention": functools.partial(real, least=0.01, most=1),
    "validation_fraction": functools.partial(real, least=0, most=0.5),
    "prior_var": _factor,
    "init_scale": _or_auto(_factor),
    "input_scale": _factor,
    **dict.fromkeys(("average", "ramps", "whiten", "same_units", "relevance", "head", "refine_prior"), flag),
}
