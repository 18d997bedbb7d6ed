"""Groups of rows, and targets that are out of place."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import torch
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from aebgpu import PBPClassifier, PBPRegressor, fit_many, load
from aebgpu.pbp.training import feed

TINY = {"hidden_layer_sizes": 5, "n_epochs": 2, "n_estimators": 4, "random_state": 0}
GROUPS = np.arange(120) % 30


@pytest.fixture
def folds(monkeypatch):
    """For each fit so far, the rows of each fold."""
    made = []
    make = feed.folds
    monkeypatch.setattr(feed, "folds", lambda *arguments: made.append(make(*arguments)) or made[-1])
    return made


def assert_whole(folds, groups):
    assert len(folds) > 1
    for fold in folds:
        assert len(fold)
        assert np.isin(groups, groups[fold]).sum() == len(fold)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        torch.tensor,
        lambda groups: groups[:, None] / 2,
        lambda groups: groups.astype("datetime64[D]"),
        lambda groups: pd.Series(groups.astype(str), index=groups[::-1], dtype="category"),
        lambda groups: pd.DataFrame({"subject": groups}),
        lambda groups: pl.Series(groups.astype(str)),
    ],
)
def test_a_group_shares_a_fold(problem, folds, form):
    X, y = problem(120)
    PBPRegressor(**TINY).fit(X, y, groups=form(GROUPS))
    PBPClassifier(**TINY).fit(X, y > 100, groups=GROUPS)
    assert_whole(folds[0], GROUPS)
    np.testing.assert_equal(*folds)


def test_groups_beside_weights_of_zero_and_in_fit_many(problem, folds):
    weight = np.arange(120) % 7
    fit_many(PBPRegressor(**TINY), (*problem(120), weight, GROUPS))
    assert_whole(folds[0], GROUPS[weight > 0])


def test_two_groups_are_enough(problem, folds):
    X, y = problem(120)
    assert np.isfinite(PBPRegressor(**TINY).fit(X, y, groups=GROUPS % 2).predict(X, return_std=True)).all()
    assert_whole(folds[0], GROUPS % 2)


def test_copies_of_a_row_share_a_fold_by_themselves(table, folds):
    X, y = table(30)
    PBPRegressor(**TINY).fit(X.iloc[GROUPS], y[GROUPS])
    assert_whole(folds[0], GROUPS)


def test_groups_pass_through_metadata_routing(problem, folds):
    X, y = problem(120)
    splits = GroupKFold(2)
    parts = [GROUPS[train] for train, _ in splits.split(X, y, GROUPS)]
    with sklearn.config_context(enable_metadata_routing=True):
        model = PBPRegressor(**TINY).set_fit_request(groups=True)
        pipeline = make_pipeline(FunctionTransformer(), model)
        GridSearchCV(pipeline, {}, cv=splits, error_score="raise").fit(X, y, groups=GROUPS)
        classifier = PBPClassifier(**TINY).set_fit_request(groups=True)
        cross_validate(classifier, X, y > 100, cv=splits, params={"groups": GROUPS}, error_score="raise")
        assert model.fit(X, y, groups=GROUPS).get_metadata_routing().fit.requests["groups"]
    for made, groups in zip(folds, [*parts, GROUPS, *parts, GROUPS], strict=True):
        assert_whole(made, groups)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": GROUPS[1:]}, r"groups has shape \(119,\), but X has 120 rows"),
        ({"groups": np.c_[GROUPS, GROUPS]}, r"groups has shape \(120, 2\)"),
        ({"groups": "subject"}, r"groups has shape \(\)"),
        ({"groups": np.ones(120)}, "only one group"),
        ({"groups": GROUPS, "sample_weight": GROUPS == 3}, "only one group"),
        ({"groups": np.where(GROUPS == 5, np.nan, GROUPS)}, "gap in row 5"),
        ({"groups": ["a", "b", None] * 40}, "gap in row 2"),
        ({"groups": pd.Series(["a", pd.NA, "b"] * 40, dtype="string")}, "gap in row 1"),
    ],
)
def test_bad_groups(problem, arguments, message):
    with pytest.raises(ValueError, match=message):
        PBPRegressor(**TINY).fit(*problem(120), **arguments)


@pytest.mark.parametrize(
    ("target", "value"), [("positive", -0.5), ("count", -1), ("count", 0.5), ("share", 1.5), ("share", -0.1)]
)
def test_a_target_outside_the_named_support_gets_its_row(problem, target, value):
    X, _ = problem(30)
    y = np.arange(30) % 2.0
    model = PBPRegressor(target=target, **TINY).fit(X, y)
    d = model.predict_distribution(X)
    y[7] = value
    for call in (lambda: model.fit(X, y), lambda: model.partial_fit(X, y), lambda: d.log_prob(y)):
        with pytest.raises(ValueError, match=f"y is {value} in row 7 .*another target"):
            call()
    np.testing.assert_array_equal(model.predict(X), d.mean)


@pytest.mark.parametrize("value", [-0.5, 1.5])
def test_a_target_that_auto_did_not_expect_is_unlikely_and_then_widens_the_support(problem, value):
    X, y = problem(200)
    model = PBPRegressor(**TINY).fit(X, (y - y.min()) / np.ptp(y))
    d = model.predict_distribution(X)
    lower, upper = d.quantile([1e-9, 1 - 1e-9])
    assert 0 <= lower.min() < upper.max() <= 1
    surprise = np.full(len(X), value)
    assert (-np.inf < d.log_prob(surprise)).all()
    assert (d.log_prob(surprise) < d.log_prob(d.mean) - 3).all()
    np.testing.assert_array_equal(d.cdf(surprise), float(value > 0))
    assert (d.crps(surprise) >= 0.5).all()
    for _ in range(5):
        model.partial_fit(X, surprise)
    assert np.median(np.abs(model.predict(X) - 0.5)) > 0.5


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "requires y"),
        ("price", "inconsistent numbers of samples: 30 and one str"),
        (np.zeros((30, 2, 2)), "dim"),
        (np.zeros((30, 0)), "0 feature"),
        (["cheap", "dear"] * 15, "holds strings.*PBPClassifier"),
        (pl.Series(["cheap", "dear"] * 15), "holds strings.*PBPClassifier"),
        (pd.Series([1, 2, None] * 10, dtype="Int64"), "NaN in row 2"),
        (pl.Series([1, None, 3] * 10), "NaN in row 1"),
        (np.r_[np.zeros(29), np.inf], "infinity in row 29"),
        (np.arange(30) * 1j, "omplex"),
        (pd.Series(pd.date_range("2020", periods=30)), "not numbers"),
        (np.zeros((30, 600)), "1,200 outputs, but the limit is 1,024"),
    ],
)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_bad_targets(problem, y, message, method):
    with pytest.raises(ValueError, match=message):
        getattr(PBPRegressor(**TINY), method)(problem(30)[0], y)


@pytest.mark.parametrize("target", ["counts", None, 1])
def test_an_unknown_kind_of_target(problem, target):
    with pytest.raises(ValueError, match=r"target must be one of .*'count'"):
        PBPRegressor(target=target).fit(*problem(10))


@pytest.mark.parametrize(
    ("changes", "columns", "message"),
    [({}, 2, "number of targets 1"), ({"target": "real"}, 1, "target auto"), ({"heteroscedastic": False}, 1, "hetero")],
)
def test_a_model_goes_on_only_with_its_kind_of_target(problem, changes, columns, message):
    X, y = problem(30)
    model = PBPRegressor(**TINY).fit(X, y).set_params(**changes)
    with pytest.raises(ValueError, match=f"fitted with {message}"):
        model.partial_fit(X, np.tile(y[:, None], columns))


def test_a_stream_skips_a_call_that_has_only_a_placeholder(problem):
    X, y = problem(100)
    model = PBPRegressor(**TINY).partial_fit(X, y)
    expected = model.predict(X, return_std=True)
    with pytest.warns(UserWarning, match="-9999 is a placeholder"):
        model.partial_fit(X[:1], [-9999])
    np.testing.assert_array_equal(model.predict(X, return_std=True), expected)


@pytest.mark.parametrize(
    "labels",
    [
        pl.Series(["b", "a"] * 15),
        pl.Series(["b", "a"] * 15, dtype=pl.Categorical),
        pd.Series(["b", "a"] * 15, dtype="string"),
        np.array(["b", "a"] * 15, np.dtypes.StringDType()),
    ],
    ids=["polars", "polars categories", "pandas", "numpy"],
)
def test_labels_of_any_library_are_saved(problem, tmp_path, labels):
    PBPClassifier(**TINY).fit(problem(30)[0], labels).save(tmp_path / "model")
    assert load(tmp_path / "model").classes_.tolist() == ["a", "b"]


@pytest.mark.parametrize("labels", [["a", None, "b"], [1, None, 2], [True, None, False], [1.0, np.nan, 2.0]])
def test_a_gap_among_polars_labels_gets_its_row(problem, labels):
    with pytest.raises(ValueError, match="no label in row 1"):
        PBPClassifier(**TINY).fit(problem(30)[0], pl.Series(labels * 10))
