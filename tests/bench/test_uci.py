from argparse import Namespace

import numpy as np
import pytest
import torch

from aebgpu import PBPRegressor, datasets
from bench.accuracy import paper, published, splits


def test_each_split_is_scored_by_its_own_model():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(80, 2))
    data = [datasets.Split(X[:n], sign * X[:n, 0], X[n:], sign * X[n:, 0]) for n, sign in [(60, 1), (70, -1)]]
    result = splits.measure(PBPRegressor.paper, (50,), data, torch.device("cpu"))
    for seed, (X, y, X_test, y_test) in enumerate(data):
        alone = PBPRegressor.paper(device="cpu", random_state=seed).fit(X, y).predict(X_test)
        assert result.rmse[seed] == pytest.approx(np.sqrt(np.mean((alone - y_test) ** 2)), rel=1e-4)


@pytest.mark.parametrize(
    ("rmse", "log_likelihood", "is_level"), [(4.2, -2.85, True), (4.22, -2.8, False), (4, -2.86, False)]
)
def test_level_with_the_c_program_allows_two_percent_on_power(rmse, log_likelihood, is_level):
    assert published.C_RMSE["power"][0] * 1.02 == pytest.approx(4.2085, abs=1e-4)
    result = splits.Result(np.array([rmse]), np.array([log_likelihood]), np.array([0.9]), 1.0)
    assert paper.matches_c_program("power", result) == is_level


def test_the_full_protocol_has_165_fits():
    n_splits = splits.chosen(Namespace(splits=None, quick=False), splits.ALL)
    assert sum(splits.count(name, n_splits) for name in datasets.UCI) == 165
