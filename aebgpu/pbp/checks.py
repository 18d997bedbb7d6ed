"""Checking the values that callers give to parameters."""

import math
import numbers
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state


def whole(name: str, value: Any, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral) or not 1 <= int(value) <= most:
        wanted = "a positive integer" if most == math.inf else f"an integer from 1 to {most:,}"
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def real(name: str, value: Any, least: float, most: float) -> float:
    if not isinstance(value, float | numbers.Real) or not least <= float(value) <= most:
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)


def seed_from(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31))


def seeded_generator(random_state: Any) -> torch.Generator:
    """On the CPU, so that a seed gives the same draws on every device."""
    return torch.Generator().manual_seed(seed_from(random_state))
