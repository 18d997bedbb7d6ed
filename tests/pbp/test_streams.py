import dataclasses

import numpy as np
import pytest
import torch

from aebgpu import PBPRegressor
from aebgpu.pbp.inputs.moments import Moments
from aebgpu.pbp.training.continuing import rescaled
from aebgpu.pbp.training.settings import Settings
from tests.marks import exhaustive

BOTH = pytest.mark.parametrize("make", [PBPRegressor, PBPRegressor.paper], ids=["default", "paper"])


def stream(model, X, y, first):
    model.partial_fit(X[:first], y[:first])
    for rows in np.split(np.arange(len(X)), [*range(first, 300), *range(300, len(X), 10)])[1:]:  # singly at first
        model.partial_fit(X[rows], y[rows])
    return model


@BOTH
@pytest.mark.exhaustive
def test_a_stream_outgrows_its_first_rows(make, problem, scores):
    expected = scores(stream(make(random_state=0), *problem(1200), 200))
    for first, spread in [(5, 1), (1, 1), (5, 1e-4), (5, 0)]:
        X, y = problem(1200)
        X[:5] = X[0] + spread * (X[:5] - X[0])
        y[:5] = y[0] + spread * (y[:5] - y[0])
        rmse, log_likelihood = scores(stream(make(random_state=0), X, y, first))
        assert rmse < 1.1 * expected[0], (first, spread)
        assert log_likelihood > expected[1] - 0.1, (first, spread)
        assert rmse < 6


@BOTH
def test_new_scaling_keeps_the_function(make, problem):
    X, y = problem(500)
    model = make(random_state=0).fit(X, y)
    before = model.predict_distribution(X)
    fitted = model.model_
    features = Moments.of(torch.tensor(X * [1.3, 1, 1, 0.9] + [0.5, 0, 0, 0]))
    targets = Moments.of(torch.tensor(1.2 * y[:, None]))
    moved = dataclasses.replace(
        fitted,
        scaling=dataclasses.replace(fitted.scaling, seen=features),
        likelihood=fitted.likelihood.unseeing().seeing(targets),
    )
    model.model_ = rescaled(moved, Settings.of(vars(model)))
    assert model.model_.likelihood.scale.item() == pytest.approx(1.2 * fitted.likelihood.scale.item())
    after = model.predict_distribution(X)
    assert np.abs(after.mean - before.mean).mean() < 0.1
    assert np.median(after.std / before.std) == pytest.approx(1, abs=0.03)


def test_a_column_that_wakes_late_is_learnt(problem):
    X, y = problem(3000)
    extra = np.r_[np.zeros(300), np.random.default_rng(5).standard_normal(2700)]
    X, y = np.c_[X, 1e-6 * extra], y + 10 * extra
    model = PBPRegressor(random_state=0)
    for rows in np.split(np.arange(2500), 100):
        model.partial_fit(X[rows], y[rows])
    assert np.std(model.predict(X[2500:]) - y[2500:]) < 6


@BOTH
def test_warm_start_goes_on(make, problem, scores):
    X, y = problem(600)
    model = make(n_epochs=2, head=False, warm_start=True, random_state=0).fit(X, y)
    first = scores(model)
    for _ in range(4):
        model.fit(X, y)
    assert [entry["epoch"] for entry in model.history_] == list(range(1, 11))
    assert scores(model)[1] > first[1] + 0.1


@pytest.mark.parametrize("how", ["partial_fit", *exhaustive("warm_start")])
def test_active_learning_from_five_rows(problem, scores, how):
    X, y = problem(1000)
    chosen = list(range(5))
    model = PBPRegressor(50, n_epochs=10, n_estimators=4, warm_start=True, random_state=0).fit(X[:5], y[:5])
    first = scores(model)
    for _ in range(120):
        doubt = model.predict_distribution(X).epistemic_var
        doubt[chosen] = 0
        chosen.append(doubt.argmax())
        rows = chosen if how == "warm_start" else chosen[-1:]
        getattr(model, "fit" if how == "warm_start" else how)(X[rows], y[rows])
    rmse, log_likelihood = scores(model)
    assert rmse < first[0]
    assert log_likelihood > first[1]
    if how == "warm_start":  # many passes, unlike one, find the curvature in so few rows
        assert rmse < 5
