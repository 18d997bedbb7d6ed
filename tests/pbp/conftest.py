import numpy as np
import pandas as pd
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


@pytest.fixture
def table():
    """`table(rows)` draws a pandas frame with every kind of column, and a target with noise of 0.3."""

    def draw(rows, seed=0):
        random = np.random.default_rng(seed)
        size = random.standard_normal(rows)
        city = random.integers(4, size=rows)
        shop = random.integers(50, size=rows)
        seconds = random.integers(2 * 365 * 86_400, size=rows)
        sold = pd.Series(pd.to_datetime(seconds + 1_600_000_000, unit="s"))
        X = pd.DataFrame(
            {
                "size": size,
                "rooms": random.integers(1, 6, size=rows),
                "city": np.array(["Oslo", "Lima", "Pune", "Köln"])[city],
                "shop": [f"shop {each}" for each in shop],
                "grade": pd.Categorical(random.choice(["low", "high"], rows)),
                "new": random.random(rows) < 0.5,
                "sold": sold,
                "opened": sold.sample(frac=1, random_state=0, ignore_index=True).dt.time,
                "waited": pd.to_timedelta(random.integers(10_000, size=rows), unit="s"),
            }
        )
        y = size + city + np.sin(shop) + X.new + 0.3 * random.standard_normal(rows)
        for name in ("size", "city", "sold", "waited"):
            X[name] = X[name].mask(random.random(rows) < 0.03)
        return X, y.to_numpy()

    return draw
