"""Synthetic rows, for timing."""

import numpy as np
import pandas as pd


def rows(count: int, features: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian float32 features and a target that is a fixed small network of them, plus noise of deviation 0.8."""
    teacher, random = np.random.default_rng(features), np.random.default_rng(seed + 1000)
    first, second = teacher.standard_normal((features, 8), np.float32) / features**0.5, teacher.standard_normal(8) / 3
    x = random.standard_normal((count, features), np.float32)
    return x, (np.tanh(x @ first) @ second + 0.8 * random.standard_normal(count)).astype(np.float32)


def correlated_like(x: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Independent standard columns, mixed to have the correlations of the `real` rows' columns."""
    values, vectors = np.linalg.eigh(np.corrcoef(real.T))
    return x @ (vectors * values.clip(min=0) ** 0.5 @ vectors.T).astype(x.dtype)


def frame(count: int, columns: int, categories: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Every fifth column is text."""
    random = np.random.default_rng(0)
    names = np.array([f"Category {number}" for number in range(categories)], object)
    codes = random.integers(categories, size=(len(range(0, columns, 5)), count))
    table = pd.DataFrame(
        {
            f"column {position}": random.standard_normal(count) if position % 5 else names[codes[position // 5]]
            for position in range(columns)
        }
    )
    return table, np.sin(codes[0]) + table["column 1"].to_numpy() + 0.3 * random.standard_normal(count)
