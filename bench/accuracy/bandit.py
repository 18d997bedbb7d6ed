"""A contextual bandit on handwritten digits, played by Thompson sampling."""

import warnings

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from aebgpu import PBPRegressor
from bench.accuracy.surrogates import GP, PBP, RANDOM

BATCH = 10
LINEAR = "Linear"
_ROUNDS_IN_TURN = 3  # in which every arm is pulled once
_LINEAR_NOISE = 0.25  # a standard deviation


class Arm:
    """It draws rewards at random. A subclass draws them from what it has learnt."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.x = np.empty((0, 16))
        self.rewards = np.empty(0)

    def learn(self, x: np.ndarray, rewards: np.ndarray) -> None:
        self.x = np.r_[self.x, x]
        self.rewards = np.r_[self.rewards, rewards]

    def draw(self, x: np.ndarray) -> np.ndarray:
        return self.random.random(len(x))


class _PBPArm(Arm):
    def __init__(self, random: np.random.Generator) -> None:
        super().__init__(random)
        self._model = PBPRegressor(random_state=_seed(random))

    def learn(self, x: np.ndarray, rewards: np.ndarray) -> None:
        self._model.partial_fit(x, rewards)

    def draw(self, x: np.ndarray) -> np.ndarray:
        return self._model.sample_functions(1, _seed(self.random))(x)[0]


class _LinearArm(Arm):
    """Bayesian ridge regression with an intercept, whose prior counts as one row."""

    def draw(self, x: np.ndarray) -> np.ndarray:
        seen = _with_intercept(self.x)
        inverse = np.linalg.inv(seen.T @ seen + np.eye(seen.shape[1]))
        weights = self.random.multivariate_normal(inverse @ seen.T @ self.rewards, _LINEAR_NOISE**2 * inverse)
        return _with_intercept(x) @ weights


class _GaussianProcessArm(Arm):
    """Exact, with an RBF kernel that is tuned whenever the rows have doubled."""

    def __init__(self, random: np.random.Generator) -> None:
        super().__init__(random)
        signal = kernels.ConstantKernel(0.1, (0.05, 1)) * kernels.RBF(4, (2, 20))  # rewards of zero must leave some
        self._kernel = signal + kernels.WhiteKernel(0.05, (1e-3, 0.25))
        self._tuned_at = BATCH

    def learn(self, x: np.ndarray, rewards: np.ndarray) -> None:
        super().learn(x, rewards)
        if len(self.x) >= 2 * self._tuned_at:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                self._kernel = GaussianProcessRegressor(self._kernel).fit(self.x, self.rewards).kernel_
            self._tuned_at = len(self.x)

    def draw(self, x: np.ndarray) -> np.ndarray:
        noiseless = GaussianProcessRegressor(self._kernel.k1, alpha=self._kernel.k2.noise_level, optimizer=None)
        return noiseless.fit(self.x, self.rewards).sample_y(x, random_state=_seed(self.random))[:, 0]


ARMS: dict[str, type[Arm]] = {PBP: _PBPArm, GP: _GaussianProcessArm, LINEAR: _LinearArm, RANDOM: Arm}


def rewards(kind: type[Arm], rounds: int, seed: int) -> np.ndarray:
    """How many of each round's images were given the right digit."""
    pixels, labels = load_digits(return_X_y=True)
    x = PCA(16, whiten=True, random_state=0).fit_transform(pixels)
    random = np.random.default_rng(seed)
    batches = random.permutation(len(x))[: rounds * BATCH].reshape(rounds, BATCH)
    arms = [kind(random) for _ in np.unique(labels)]
    earned = []
    for index, rows in enumerate(batches):
        chosen = np.arange(BATCH) if index < _ROUNDS_IN_TURN else np.argmax([arm.draw(x[rows]) for arm in arms], 0)
        paid = (chosen == labels[rows]).astype(float)
        earned.append(paid.sum())
        for arm in np.unique(chosen):
            arms[arm].learn(x[rows[chosen == arm]], paid[chosen == arm])
    return np.array(earned)


def _with_intercept(x: np.ndarray) -> np.ndarray:
    return np.c_[x, np.ones(len(x))]


def _seed(random: np.random.Generator) -> int:
    return int(random.integers(2**31))
