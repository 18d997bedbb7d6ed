"""Synthetic rows, for timing."""

import numpy as np


def rows(count: int, features: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian float32 features and a target that is a fixed small network of them, plus noise of deviation 0.8."""
    teacher, random = np.random.default_rng(features), np.random.default_rng(seed + 1000)
    first, second = teacher.standard_normal((features, 8), np.float32) / features**0.5, teacher.standard_normal(8) / 3
    x = random.standard_normal((count, features), np.float32)
    return x, (np.tanh(x @ first) @ second + 0.8 * random.standard_normal(count)).astype(np.float32)
