import numpy as np
import pytest


@pytest.fixture
def problem():
    """`problem(rows)` draws correlated inputs in odd units, and a smooth target with noise of standard deviation 3."""

    def draw(rows, seed=0):
        random = np.random.default_rng(seed)
        z = random.standard_normal((rows, 4))
        y = 100 + 10 * (np.sin(1.5 * z[:, 0]) + z[:, 1] + 0.5 * z[:, 2] * z[:, 0] + 0.3 * random.standard_normal(rows))
        z[:, 3] += z[:, 1]
        return z * [1, 200, 0.01, 5] + [0, 5000, 1, -20], y

    return draw


@pytest.fixture
def scores(problem):
    """The RMSE and the mean log-likelihood of a model on new rows."""
    X, y = problem(2000, seed=99)

    def score(model):
        d = model.predict_distribution(X)
        return np.sqrt(np.mean((d.mean - y) ** 2)), d.log_prob(y).mean()

    return score
