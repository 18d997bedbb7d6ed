"""How each kind of column is read, and which columns are refused."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aebgpu import PBPClassifier, PBPRegressor
from aebgpu.pbp.inputs import arrays, categories
from aebgpu.pbp.inputs.columns import Columns, training_source

ROWS = 60
TINY = {"hidden_layer_sizes": 3, "n_epochs": 1, "n_estimators": 1, "head": False, "random_state": 0}
SMALL = {"hidden_layer_sizes": 30, "n_epochs": 15, "n_estimators": 2, "random_state": 0}
NOISE = np.random.default_rng(0).standard_normal(ROWS)
DAYS = pd.date_range("2020-01-01", periods=ROWS, freq="7D")


def learnt(X, target=None):
    """The columns, and their own numbers."""
    target = np.zeros(len(X)) if target is None else target
    columns, table, _ = Columns.learn(training_source(X), slice(None), target, False, lambda call: [call()])
    return columns, arrays.take(table, slice(None)).numpy()


def own_numbers(columns, X):
    return arrays.take(columns.read(columns.source(X)), slice(None)).numpy()


def beside_a_number(values, name="it"):
    return pd.DataFrame({name: values, "x": np.resize(NOISE, len(values))})


def cycled(*values):
    return list(values) * (ROWS // len(values))


NOON = datetime.datetime(1970, 1, 2, 12)
DAY = datetime.date(1970, 1, 3)
HOURS = datetime.timedelta(hours=2)
KINDS = {  # the first value of each, which is followed by a gap, is read as the number
    "float": (1.5, "number", 1.5, ["float32", "Float64", "float64[pyarrow]", object, pd.SparseDtype()]),
    "integer": (3, "number", 3, ["Int8", "UInt64", "int32[pyarrow]", object, pl.Int128]),
    "Boolean": (True, "number", 1, ["boolean", "bool[pyarrow]", object]),
    "decimal": (decimal.Decimal("2.25"), "number", 2.25, [object, pd.ArrowDtype(pa.decimal128(5, 2))]),
    "text": ("a", "category", 0, [object, "string", "string[pyarrow]", pd.ArrowDtype(pa.string()), "category"]),
    "declared text": ("a", "category", 0, [pl.Categorical, pl.Enum(["b", "a"])]),
    "declared integer": (7, "category", 0, ["category", pd.ArrowDtype(pa.dictionary(pa.int8(), pa.int64()))]),
    "declared interval": (pd.Interval(0, 1), "category", 0, ["category"]),
    "date": (DAY, "date", 2, [object, "datetime64[s]", "date32[pyarrow]", "category"]),
    "datetime": (NOON, "date", 1.5, [object, "datetime64[ns]", "timestamp[ms][pyarrow]", "category"]),
    "zoned": (pd.Timestamp("1970-01-02 21:00", tz="Asia/Tokyo"), "date", 1.5, [object, None]),
    "ISO date": (" 1970-01-03", "date", 2, [object, "category"]),
    "ISO datetime": ("1970-01-02T14:00:00+02:00", "date", 1.5, [object]),
    "time": (datetime.time(6), "time of day", 0.25, [object, pd.ArrowDtype(pa.time64("us"))]),
    "written time": ("6:00", "time of day", 0.25, [object]),
    "duration": (HOURS, "duration", 7200, [object, "timedelta64[s]", "duration[ms][pyarrow]", "category"]),
}


def frames_of(value, dtypes):
    values = cycled(value, None)
    for dtype in dtypes:
        if "polars" in repr(type(dtype)) or "polars" in getattr(dtype, "__module__", ""):
            yield pl.DataFrame({"it": pl.Series(values, dtype=dtype)})
        else:
            yield pd.DataFrame({"it": pd.Series(values, dtype=dtype, index=range(ROWS, 0, -1))})


@pytest.mark.parametrize("name", KINDS)
def test_every_type_of_every_library_is_read_alike_in_bulk_and_row_by_row(name):
    value, kind, number, dtypes = KINDS[name]
    frames = list(frames_of(value, dtypes))
    if not name.startswith("declared"):
        frames += [pl.DataFrame({"it": cycled(value, None)}), pa.table({"it": cycled(value, None)})]
    expected = np.array(cycled(number, np.nan))[:, None]
    for frame in frames:
        columns, own = learnt(frame)
        assert columns.typed[0].kind == kind
        np.testing.assert_array_equal(own, expected)
        for other in frames:
            np.testing.assert_array_equal(own_numbers(columns, other), expected)
            np.testing.assert_array_equal(own_numbers(columns, other[:2]), expected[:2])


@pytest.mark.parametrize("empty", [None, np.nan, pd.NA, pd.NaT, " "], ids=repr)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_column_of_gaps_suits_every_kind(table, empty, rows):
    X, _ = table(100)
    gaps = pd.DataFrame({name: [empty] * rows for name in X})
    assert np.isnan(own_numbers(learnt(X)[0], gaps)).all()


@given(st.lists(st.one_of(st.none(), st.text("aAß é\u0301\xa0.0", max_size=4)), min_size=17, max_size=40))
def test_text_is_read_alike_by_every_route(texts):
    X = beside_a_number(pd.Series(["a", *texts], dtype="category"))
    columns, own = learnt(X)
    for other in (X.astype({"it": object}), pl.from_pandas(X), X.to_numpy()):
        np.testing.assert_array_equal(own_numbers(columns, other), own)
        np.testing.assert_array_equal(own_numbers(columns, other[:9]), own[:9])


def test_a_gap_is_information():
    random = np.random.default_rng(0)
    x, z = random.standard_normal((2, 1200))
    is_gone = random.random(1200) < 0.3
    X = np.c_[np.where(is_gone, np.nan, x), z]
    y = np.where(is_gone, 5, x)
    for make in (PBPRegressor, PBPRegressor.paper):
        model = make(**SMALL).fit(X[:600], y[:600])
        assert np.std(model.predict(X[600:]) - y[600:]) < 0.2


def test_an_integer_declared_a_category_is_one():
    X = beside_a_number(cycled(10, 20, 30, 10)).astype({"it": "category"})
    columns, _ = learnt(X)
    assert columns.typed[0].names == ("10", "20", "30")
    for values in ([30, 15], [30.0, 15.0], ["30", "15"]):
        assert own_numbers(columns, beside_a_number(values))[:, 0].tolist() == [2, categories.UNSEEN]


def test_letter_case_and_spaces_make_no_category_unless_the_targets_differ():
    X = beside_a_number(cycled("Köln", " KÖLN ", "Ko\u0308ln\xa0", "mg", "Mg", "MG"))
    assert learnt(X, NOISE)[0].typed[0].names == ("köln", "mg")
    columns, _ = learnt(X, 0.1 * NOISE + (X.it == "Mg").to_numpy() - (X.it == "MG").to_numpy())
    assert {"mg", "Mg", "MG"} <= set(columns.typed[0].names)


@pytest.mark.parametrize("count", [4, 300])
@pytest.mark.parametrize("seed", range(3))
def test_an_unseen_category_predicts_with_more_uncertainty(count, seed):
    random = np.random.default_rng(seed)
    codes = random.integers(count, size=3000)
    X = pd.DataFrame({"it": [f"c{code}" for code in codes], "x": random.standard_normal(3000)})
    y = X.x + np.linspace(-1, 1, count)[codes] + 0.2 * random.standard_normal(3000)
    model = PBPRegressor(n_epochs=10, n_estimators=2, random_state=seed).fit(X, y)
    seen, unseen = (model.predict_distribution(rows) for rows in (X[:200], X[:200].assign(it="new")))
    assert np.abs(unseen.mean - X.x[:200]).mean() < 1
    assert np.median(unseen.epistemic_var) > 2 * np.median(seen.epistemic_var)
    assert np.median(unseen.std) > np.median(seen.std)


@pytest.mark.parametrize("make", [PBPRegressor, PBPClassifier])
def test_rare_categories_keep_what_they_say_in_few_inputs_and_give_no_target_away(make):
    random = np.random.default_rng(0)
    codes = random.integers(1000, size=(2, 8000))
    X = pd.DataFrame({"telling": codes[0].astype(str), "idle": codes[1].astype(str)})
    y = random.standard_normal(1000)[codes[0]] + 0.3 * random.standard_normal(8000)
    y = y if make is PBPRegressor else y > 0
    model = make(**SMALL | {"n_epochs": 6}).fit(X[:6000], y[:6000])
    assert model.model_.scaling.encoding.width < 400
    assert model.score(X[6000:], y[6000:]) > 0.8
    assert model.feature_importances_[0] > 0.8


def test_the_rarest_categories_beyond_the_limit_count_as_unseen(monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORIES", 2)
    columns, own = learnt(beside_a_number(cycled("b", "b", "a", "a", "c")))
    assert columns.typed[0].names == ("a", "b")
    assert own[:5, 0].tolist() == [1, 1, 0, 0, categories.UNSEEN]


def test_a_date_gives_its_trend_and_its_cycles():
    random = np.random.default_rng(0)
    when = pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(3 * 365 * 24, size=4000), unit="h")
    parts = [(when - when.min()).days / 500, when.dayofweek >= 5, np.sin(when.hour / 4), np.cos(when.dayofyear / 58)]
    y = np.sum(parts, 0) + 0.1 * random.standard_normal(4000)
    X = pd.DataFrame({"when": when})
    is_new = when.day > 24
    model = PBPRegressor(**SMALL).fit(X[~is_new], y[~is_new])
    assert model.column_kinds_ == {"when": "date"}
    assert np.std(model.predict(X[is_new]) - y[is_new]) < 0.15


@pytest.mark.parametrize(
    ("step", "cycles"),
    [("1min", ()), ("1h", ("day",)), ("1D", ("week",)), ("7D", ("week", "year")), ("200h", ("day", "week", "year"))],
)
def test_only_cycles_that_the_rows_went_through_are_derived(step, cycles):
    when = pd.date_range("1969-12-20", periods=ROWS, freq=step)
    columns, own = learnt(pd.DataFrame({"when": when}))
    assert columns.typed[0].cycles == cycles
    features = columns.features(torch.from_numpy(own))
    assert features.shape[1] == len(columns.levels) == len(columns.origins)
    if "week" in cycles:
        assert features[:, columns.levels.index(range(7))].tolist() == when.dayofweek.tolist()


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("n", np.arange(ROWS), "an identifier"),
        ("Unnamed: 0", np.random.default_rng(0).permutation(ROWS) + 500, "an identifier"),
        ("customerID", np.arange(ROWS) ** 3, "an identifier"),
        ("patient_id", np.arange(ROWS, dtype=np.uint64) * 2**57, "an identifier"),
        ("name", [f"person {row}" for row in range(ROWS)], "an identifier"),
        ("note", [None] * ROWS, "it is empty"),
    ],
)
def test_identifiers_are_left_out_and_reported(name, values, reason):
    X = beside_a_number(values, name)
    with pytest.warns(UserWarning, match=f"Left out 1 of X's columns: '{name}' .{reason}"):
        model = PBPRegressor(**TINY).fit(X, NOISE)
    assert model.column_kinds_[name].startswith(f"left out: {reason}")
    assert model.feature_importances_.tolist() == [0, 1]
    expected = PBPRegressor(**TINY).fit(X[["x"]], NOISE).predict(X[["x"]])
    for rows in (X, X[["x"]], X.to_numpy(), X.to_numpy().tolist()):
        np.testing.assert_array_equal(model.predict(rows), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("year", np.arange(1960, 1960 + ROWS)),
        ("n", np.arange(ROWS, dtype=float)),
        ("price", np.arange(ROWS) ** 3),
        ("paid", np.arange(ROWS) ** 3),
        ("shop_id", np.arange(ROWS) // 3),
        ("name", pd.Categorical([f"person {row}" for row in range(ROWS)])),
        ("sauna", [*"aabbc", *[None] * (ROWS - 5)]),
        ("day", DAYS.strftime("%Y-%m-%d")),
        ("version", cycled("1.1", "1.10", "2.5")),
    ],
)
def test_what_only_looks_like_an_identifier_is_kept(name, values):
    assert not PBPRegressor(**TINY).fit(beside_a_number(values, name), NOISE).column_kinds_[name].startswith("left")


def test_columns_are_matched_by_name(table):
    X, y = table(100)
    model = PBPRegressor(**TINY).fit(X, y)
    assert model.feature_names_in_.tolist() == list(X)
    moved = X[X.columns[::-1]].rename(columns={"size": " SIZE", "city": "City"})
    moved.insert(0, 0, [[1]] * len(X))
    moved = pd.concat([moved, moved[[0]]], axis=1)
    for rows in (slice(None), slice(1)):
        np.testing.assert_array_equal(model.predict(moved[rows]), model.predict(X[rows]))


def test_names_that_differ_only_in_letter_case_stay_apart():
    X = pd.DataFrame({"a": NOISE, "A": NOISE[::-1]})
    model = PBPRegressor(**TINY).fit(X, NOISE)
    np.testing.assert_array_equal(model.predict(X[["A", "a"]]), model.predict(X))
    with pytest.raises(ValueError, match=r"lacks the columns \['a'\]"):
        model.predict(X[["A"]])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (cycled([1], [2, 3]), "holds lists"),
        (cycled({"a": 1}), "holds lists"),
        (cycled(np.zeros(2)), "holds lists"),
        (cycled((1, 2)), r"holds objects of the types \['tuple'\]"),
        (cycled(1, "a"), r"holds objects of the types \['int', 'str'\]"),
        (cycled(DAY, 2.5), "holds objects of the types"),
        (cycled(b"a"), "holds objects of the types"),
        (NOISE * 1j, r"holds objects of the types \['complex'\]"),
        (DAYS.to_period("M"), r"holds objects of the types \['Period'\]"),
        (DAYS.strftime("%d/%m/%Y"), "holds dates as text.*to_datetime"),
        (DAYS.strftime("%d-%b-%y"), "holds dates as text"),
        (DAYS.strftime("%B %d, %Y"), "holds dates as text"),
        ([*DAYS[1:].strftime("%Y-%m-%d"), "unknown"], "is read as a date, but holds 'unknown'"),
        ([*DAYS[1:].strftime("%Y-%m-%d"), "2020-13-45"], "is read as a date, but holds '2020-13-45'"),
        ([*NOISE[1:].astype(str), "?"], "holds numbers as text.*to_numeric"),
        ([f"${1000 + 50 * each:,.2f}" for each in NOISE], "holds numbers as text"),
        (np.r_[NOISE[1:], np.inf], r"\(counting from 0\)"),
    ],
)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_column_that_cannot_be_read_is_named(values, message, method):
    with pytest.raises(ValueError, match=f"olumn 'it' {message}"):
        getattr(PBPRegressor(**TINY), method)(beside_a_number(values), NOISE)


@pytest.mark.parametrize("dtype", [pl.List(pl.Int64), pl.Array(pl.Int64, 2), pl.Struct({"a": pl.Int64, "b": pl.Int64})])
def test_a_nested_column_is_named_in_every_library(dtype):
    nested = pl.DataFrame({"it": pl.Series(cycled([1, 2], [3, 4]), dtype=dtype), "x": NOISE})
    model = PBPRegressor(**TINY).fit(beside_a_number(NOISE), NOISE)
    for X in (nested, nested.to_arrow(), nested.to_pandas(use_pyarrow_extension_array=True)):
        with pytest.raises(ValueError, match="Column 'it' holds lists"):
            PBPRegressor(**TINY).fit(X, NOISE)
        with pytest.raises(ValueError, match="Column 'it' is read as a number"):
            model.predict(X[:1])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", "large"),
        ("size", "1.5"),
        ("size", NOON),
        ("size", HOURS),
        ("city", 3),
        ("city", NOON),
        ("city", ["Oslo"]),
        ("sold", 2020),
        ("sold", "soon"),
        ("sold", HOURS),
        ("opened", 0.5),
        ("opened", NOON),
        ("waited", 5),
        ("waited", NOON),
    ],
)
def test_a_retyped_column_is_named(table, name, value):
    X, y = table(40)
    model = PBPRegressor(**TINY).fit(X, y)
    expected = model.predict(X)
    retyped = X.assign(**{name: [value] * len(X)})
    for rows in (retyped, retyped[:1], pl.from_pandas(retyped), pl.from_pandas(retyped)[:1]):
        with pytest.raises(ValueError, match=f"Column '{name}' (is read as a|holds lists)"):
            model.predict(rows)
        with pytest.raises(ValueError, match=f"Column '{name}' (is read as a|holds lists)"):
            model.partial_fit(rows, y[: len(rows)])
    np.testing.assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.drop(columns=["city", "new"]), r"lacks the columns \['city', 'new'\]"),
        (lambda X: pd.concat([X, X.city], axis=1), "more than one column called 'city'"),
        (lambda X: X.rename(columns={"city": "City"}).assign(CITY=X.city), "more than one column called 'city'"),
        (lambda X: pl.from_pandas(X).lazy(), r"X\.collect\(\)"),
        (lambda X: X[:0], r"shape \(0, 9\)"),
        (lambda X: X.iloc[0], "needs 2 dimensions"),
        (lambda X: X.to_numpy()[:, 1:], "has 8 features"),
        (lambda X: torch.zeros(len(X), 9), "Pass a DataFrame"),
    ],
)
@pytest.mark.parametrize("rows", [2, 40])
def test_a_frame_that_does_not_match(table, change, message, rows):
    X, y = table(40)
    model = PBPRegressor(**TINY).fit(X, y)
    with pytest.raises(ValueError, match=message):
        model.predict(change(X[:rows]))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (beside_a_number(NOISE).set_axis(["a", "a"], axis=1), "more than one column called 'a'"),
        (pd.DataFrame({"name": [f"person {row}" for row in range(ROWS)]}), "no column to predict from. 'name'"),
        (pd.DataFrame(index=range(ROWS)), r"shape \(60, 0\)"),
        (beside_a_number(cycled("a", "b")).to_numpy(), "holds strings.*Pass a DataFrame"),
    ],
)
def test_a_frame_that_cannot_be_fitted(X, message):
    with pytest.raises(ValueError, match=message):
        PBPRegressor(**TINY).fit(X, NOISE)
