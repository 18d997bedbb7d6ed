"""Frames, memory maps and sparse matrices, through every call."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from aebgpu import PBPClassifier, PBPRegressor, fit_many, load

QUICK = {"n_epochs": 2, "n_estimators": 2, "random_state": 0}
SMALL = {"hidden_layer_sizes": 30, "n_epochs": 10, "n_estimators": 2, "random_state": 0}


def streamed(model, X, y, sizes=(1, 1, 8, 30)):
    classes = {"classes": np.unique(y)} if isinstance(model, PBPClassifier) else {}
    ends = [*np.cumsum(sizes), len(y)]
    for start, stop in zip([0, *ends], ends, strict=False):
        model.partial_fit(X[start:stop], y[start:stop], **classes)
    return model


def through_a_file(model, path):
    model.save(path)
    assert b"pickle" not in path.read_bytes()
    return load(path)


ROUTES = {
    "fit": lambda model, X, y, _: model.fit(X, y),
    "weights and groups": lambda model, X, y, _: model.fit(X, y, np.arange(len(y)) % 3, np.arange(len(y)) // 4),
    "partial_fit": lambda model, X, y, _: streamed(model, X, y),
    "fit, then partial_fit": lambda model, X, y, _: streamed(model.fit(X[:100], y[:100]), X[100:], y[100:]),
    "warm_start": lambda model, X, y, _: model.set_params(warm_start=True).fit(X[:120], y[:120]).fit(X, y),
    "fit_many": lambda model, X, y, _: fit_many(model, [(X[:150], y[:150]), (X, y)])[1],
    "checkpoint": lambda model, X, y, path: load(model.set_params(checkpoint=path).fit(X, y).checkpoint),
    "save": lambda model, X, y, path: streamed(through_a_file(model.fit(X, y), path), X, y),
}


def results(model, X):
    d = model.predict_distribution(X)
    own = [d.probs, d.epistemic_entropy] if isinstance(model, PBPClassifier) else [d.mean, d.std]
    return [*own, model.sample_functions(3, random_state=0)(X), model.feature_importances_]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", [PBPRegressor, PBPClassifier])
def test_pandas_and_polars_give_the_same_model(table, tmp_path, route, make):
    X, y = table(200)
    y = y if make is PBPRegressor else np.digitize(y, [1, 3])
    new, _ = table(30, seed=1)
    new.loc[::3, "shop"] = "a new shop"
    of_pandas = ROUTES[route](make(**QUICK), X, y, tmp_path / "pandas")
    of_polars = ROUTES[route](make(**QUICK), pl.from_pandas(X), y, tmp_path / "polars")
    assert of_pandas.column_kinds_ == of_polars.column_kinds_
    expected = results(of_pandas, new)
    assert all(np.isfinite(each).all() for each in expected)
    np.testing.assert_equal(results(of_polars, pl.from_pandas(new)), expected)
    np.testing.assert_equal(results(through_a_file(of_polars, tmp_path / "again"), new), expected)


@pytest.mark.parametrize("route", ["fit", "partial_fit", "warm_start"])
def test_every_kind_of_column_is_learnt_from(table, tmp_path, route):
    X, y = table(1500)
    if route == "partial_fit":
        model = streamed(PBPRegressor(random_state=0), X, y, [1, 1, 8, *[20] * 74])
    else:
        model = ROUTES[route](PBPRegressor(**SMALL), X, y, tmp_path)
    assert model.score(*table(1000, seed=1)) > 0.8
    leading = X.columns[model.feature_importances_.argsort()[-4:]]
    assert set(leading) == {"size", "city", "shop", "new"}


def test_fit_many_equals_fit_on_frames(table):
    datasets = [table(rows, seed=rows) for rows in (150, 150, 60)]
    for (X, y), model in zip(datasets, fit_many(PBPRegressor(**QUICK), datasets), strict=True):
        np.testing.assert_equal(results(model, X), results(PBPRegressor(**QUICK).fit(X, y), X))


def test_a_row_is_predicted_alike_alone_and_in_any_block(table, monkeypatch):
    X, y = table(100)
    model = PBPRegressor(**QUICK).fit(X, y)
    expected = model.predict(X)
    np.testing.assert_allclose([model.predict(X[row : row + 1])[0] for row in range(20)], expected[:20], rtol=1e-6)
    monkeypatch.setattr("aebgpu.pbp.model._FRAME_CELLS", 30 * X.shape[1])
    X.index = X.index[::-1] / 2
    for frame in (X, pl.from_pandas(X)):
        np.testing.assert_allclose(model.predict(frame), expected, rtol=1e-6)
    X.iloc[77, 0] = np.inf
    with pytest.raises(ValueError, match="infinity in row 77, column 'size'"):
        model.predict(X)


def test_the_callers_frame_is_not_changed(table):
    X, y = table(100)
    before = X.copy()
    streamed(PBPRegressor(**QUICK).fit(X, y), X, y).predict(X)
    pd.testing.assert_frame_equal(X, before)


@pytest.mark.parametrize("first", [10, 300])
def test_a_warm_start_keeps_to_its_columns(table, first):
    X, y = table(400)
    model = PBPRegressor(warm_start=True, **QUICK).fit(X[:first], y[:first])
    model.fit(X[X.columns[::-1]].assign(answer=y), y)
    assert list(model.column_kinds_) == model.feature_names_in_.tolist() == list(X)


@pytest.mark.parametrize("method", ["partial_fit", "fit"])
def test_a_category_that_comes_late_is_learnt(table, method):
    X, y = table(1500)
    X.loc[0, "shop"] = "rare"  # for which the model keeps each category's mean, as it always does in a stream
    late = X[1200:].assign(shop="late")
    model = getattr(PBPRegressor(warm_start=True, **SMALL), method)(X[:1200], y[:1200])
    before = model.predict(late).mean()
    is_late = (X.index >= 1200) & (X.index % 2 == 0)
    X.loc[is_late, "shop"] = "late"
    y = y + 2 * is_late
    if method == "fit":
        model.fit(X, y)
    else:
        streamed(model, X[1200:], y[1200:], [10] * 29)
    assert model.column_kinds_["shop"] == "category of 52 values"
    assert model.predict(late).mean() - before > 1.5
    assert model.predict(late).mean() > model.predict(late.assign(shop="later")).mean() + 0.5


def test_a_stream_whose_first_row_has_a_gap_without_a_type():
    def row(value):
        return pd.DataFrame({"it": [value], "x": [1.0]}), [2.0]

    assert PBPRegressor().partial_fit(*row(None)).partial_fit(*row("a")).column_kinds_["it"].startswith("category of 1")
    assert PBPRegressor().partial_fit(*row(np.nan)).partial_fit(*row(1.5)).column_kinds_["it"] == "number"
    with pytest.raises(ValueError, match=r"Column 'it' had no value and no type.*astype\(float\)"):
        PBPRegressor().partial_fit(*row(None)).partial_fit(*row(1.5))


def test_frames_pass_through_scikit_learn(table):
    X, y = table(300)
    assert cross_val_score(PBPRegressor(**SMALL), pl.from_pandas(X), pl.Series(y), cv=2).min() > 0.5
    encoder = make_column_transformer((OneHotEncoder(), ["city", "shop"]), ("passthrough", ["size"]))
    assert sparse.issparse(encoder.fit_transform(X))
    assert make_pipeline(encoder, PBPRegressor(**SMALL)).fit(X, y).score(X, y) > 0.7


def memory_mapped(X, folder):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", mmap_mode="r")


@pytest.mark.parametrize("route", ["fit", "weights and groups", "partial_fit", "warm_start", "fit_many", "checkpoint"])
def test_memory_maps_and_sparse_matrices_give_the_model_of_their_array(problem, tmp_path, monkeypatch, route):
    monkeypatch.setattr("aebgpu.pbp.training.feed.CHUNK_NUMBERS", 4000)
    monkeypatch.setattr("aebgpu.pbp.training.feed._RUN_NUMBERS", 32)
    X, y = problem(200)
    X = np.c_[X * (np.median(X, 0) < X), np.eye(3)[np.arange(200) % 3]]
    X[::7, 1] = np.nan
    model = PBPRegressor(5, **QUICK)
    expected = results(ROUTES[route](clone(model), X, y, tmp_path / "dense"), X)
    for index, rows in enumerate([memory_mapped(X, tmp_path), sparse.csr_matrix(X), sparse.csc_array(X)]):
        np.testing.assert_equal(results(ROUTES[route](clone(model), rows, y, tmp_path / str(index)), rows), expected)


def test_a_frame_trains_a_chunk_at_a_time(table, small_chunks):
    X, y = table(3000)
    order = y.argsort()
    assert PBPRegressor(**SMALL | {"n_epochs": 5}).fit(X.iloc[order], y[order]).score(*table(1000, seed=1)) > 0.85


def test_every_public_table_fits_as_it_is_with_the_same_predictions(public_files, tmp_path):
    paths = sorted(Path(public_files, "data", "tables").rglob("*.parquet"))
    assert paths
    for path in paths:
        table = pd.read_parquet(path)
        make = PBPRegressor if table.attrs["task"] == "regression" else PBPClassifier
        is_test = table.test.to_numpy()
        y = table.target[~is_test][:10_000]
        of_pandas = table.drop(columns=["target", "test"])
        of_polars = pl.read_parquet(path).select(of_pandas.columns.tolist())
        found = []
        for X, new in [
            (of_pandas[~is_test], of_pandas[is_test]),
            (of_polars.filter(~is_test), of_polars.filter(is_test)),
        ]:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                model = make(15, **QUICK).fit(X[: len(y)], y)
            model = through_a_file(model, tmp_path / "model")
            found.append([model.column_kinds_, *results(model, new[:500]), *results(model, new[:3])])
        np.testing.assert_equal(*found, err_msg=path.name)
        assert all(np.isfinite(each).all() for each in found[0][1:]), path.name
