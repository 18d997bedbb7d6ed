"""Tables that are easy to misread, from the file to the result."""

import json

import numpy as np
import pandas as pd
import pytest

import aebgpu

QUICK = "--hidden 8 --members 1 --epochs 10"


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def x(random):
    return random.normal(size=400).round(2)


@pytest.fixture
def amount(random):
    return random.uniform(1000, 9000, 400)


@pytest.fixture
def fit(run):
    def fit(columns, arguments="", status=0, **options):
        pd.DataFrame(columns).to_csv("t.csv", index=False, **options)
        return run(f"fit t.csv --target y --out m {arguments}", status)

    return fit


@pytest.fixture
def evaluate(run):
    def evaluate(columns):
        pd.DataFrame(columns).to_csv("test.csv", index=False)
        return json.loads(run("evaluate m test.csv --json"))

    return evaluate


def test_other_days_are_predicted_as_well_as_without_the_date(random, fit, evaluate):
    def daily(values):
        return values.repeat(12)

    day = daily(pd.date_range("2031-01-01", periods=200))
    hour = np.tile(np.arange(12), 200)
    shut = daily(random.random(200) < 0.06)
    warmth = daily(random.normal(15, 6, 200)) + random.normal(0, 2, 2400)
    visits = 200 + 12 * warmth + 15 * hour + daily(random.normal(0, 25, 200)) + random.normal(0, 25, 2400)
    table = pd.DataFrame({"day": day.strftime("%d/%m/%Y"), "hour": hour, "warmth": warmth, "shut": shut})
    table["y"] = np.where(shut, 0, visits)

    assert "Date: 'day'" in fit(table[day.day <= 20])
    scores = evaluate(table[day.day > 20])
    fit(table[day.day <= 20], "--drop day")
    assert scores["rmse"] < 1.1 * evaluate(table[day.day > 20])["rmse"]
    assert scores["coverage"] > 0.8


def test_trend_is_learnt_and_the_dates_may_be_respelt(random, fit, evaluate):
    y = np.arange(730) / 100 + np.sin(np.arange(730) / 58) + random.normal(0, 0.2, 730)
    table = pd.DataFrame({"date": pd.date_range("2031-01-01", periods=730), "x": random.normal(size=730), "y": y})
    fit(table.drop(index=table.index[::5]))
    assert evaluate(table.assign(date=table.date.dt.strftime("%d %b %Y"))[::5])["rmse"] < 0.3


@pytest.mark.parametrize("form", ["{:.2f}%", "${:.0f}"])
def test_amounts_in_a_target_are_a_regression(x, fit, evaluate, form):
    table = {"x": x, "y": [form.format(value) for value in 100 + 20 * x]}
    assert "Target (regression)" in fit(table, QUICK)
    assert evaluate(table)["rmse"] < 5


def test_zero_or_one_is_a_classification(random, x, fit, predict):
    table = pd.DataFrame({"x": x, "y": (2 * x + random.logistic(size=400) > 3).astype(int)})
    fit(table, QUICK)
    assert list(predict(table)) == ["label", "probability_0", "probability_1"]
    assert aebgpu.load("m").classes_.tolist() == [0, 1]
    fit(table, f"{QUICK} --task regression")
    assert predict(table)["mean"].between(0, 1).all()


def test_currency_is_a_number(amount, fit):
    assert "Number: 'amount'" in fit({"amount": [f"${value:,.2f} " for value in amount], "y": amount / 1000}, QUICK)


def test_stray_cells_are_refused_with_an_option_that_makes_them_missing(amount, fit, run, predict):
    cells = [f"{value:.0f}" if row % 50 else f"{value:.0f} - {value + 90:.0f}" for row, value in enumerate(amount)]
    message = fit({"amount": cells, "y": amount}, status=1)
    assert f"line 2, column 'amount': '{cells[0]}'" in message
    assert "--missing stray" in message
    fit({"amount": cells, "y": amount}, f"{QUICK} --missing stray")
    assert "'amount' (8)" in run.notes
    assert len(predict("t.csv")) == 400


def test_dots_that_may_be_thousands_are_asked_about(amount, fit, evaluate):
    table = {"area": [f"{value:,.0f}".replace(",", ".") for value in amount / 3], "y": amount.round()}
    assert "may have decimals or thousands" in fit(table, status=1)
    fit(table, "--decimal ,")
    assert evaluate(table)["rmse"] < 0.03 * amount.std()
    assert evaluate({"area": ["1.200"], "y": [3600.5]})["rmse"] < 100


def test_decimal_comma_is_remembered(amount, fit, predict):
    german = [f"{value:,.1f}".translate(str.maketrans(",.", ".,")) for value in amount / 3]
    fit({"area": german, "y": amount.round().astype(int)}, sep="\t")
    np.testing.assert_allclose(predict("area\tnote\n1.200\ta\n2.500\tb\n")["mean"], [3600, 7500], rtol=0.03)
    np.testing.assert_allclose(predict("area\n1200.5\n2500.0\n")["mean"], [3600, 7500], rtol=0.03)


def test_row_counter_is_left_out(random, fit, evaluate):
    ill = np.arange(300) < 180
    table = pd.DataFrame({"id": range(300), "marker": 3 * ill + random.normal(size=300), "y": np.where(ill, "i", "w")})
    assert "Left out: 'id'" in fit(table, QUICK)
    scores = evaluate(table.assign(id=table.id + 300))
    assert evaluate(table.drop(columns="id")) == scores
    fit(table, f"{QUICK} --drop id")
    assert evaluate(table) == scores


def test_header_of_numbers_is_remembered(random, fit, predict):
    spectra = pd.DataFrame(random.normal(size=(200, 4)), columns=[400, 410, 420, 430])
    fit(spectra.assign(y=2 * spectra[400]), QUICK)
    assert len(predict(spectra[:5])) == 5
    assert predict(spectra[:5].to_csv(index=False, header=False)).equals(predict(spectra[:5]))


def test_empty_row_gets_a_prediction(x, fit, predict):
    fit({"x": x, "z": x * x, "y": x}, QUICK)
    predictions = predict("x,z\n1.0,1.0\n,\n2.0,4.0\n")
    assert len(predictions) == 3
    np.testing.assert_allclose(predictions.iloc[::2], predict("x,z\n1,1\n\n2,4\n\n"), atol=1e-5)


def test_class_called_na_is_asked_about(random, fit, evaluate):
    region = random.choice(["NA", "EU", "APAC"], 300)
    table = {"x": 3 * (region == "NA") + random.normal(size=300), "y": region}
    assert "--not-missing NA or --missing NA" in fit(table, status=1)
    assert "3 classes" in fit(table, f"{QUICK} --not-missing NA")
    assert evaluate(table)["rows"] == 300
    assert "2 classes" in fit(table, f"{QUICK} --missing NA")
    assert evaluate(table)["rows"] == (region != "NA").sum()


@pytest.fixture
def cities(random, x):
    return pd.DataFrame({"city": random.choice(["Oslo", "Lima"], 400), "x": x, "y": np.where(x > 0, "p", "q")})


def test_letter_case_makes_no_category(cities, fit, evaluate):
    table = cities.assign(city=cities.city.mask(cities.x > 1.5, cities.city.str.upper()))
    assert "'city' (2 values)" in fit(table, QUICK)
    assert evaluate(table.assign(y=table.y.str.upper())) == evaluate(cities)


def test_second_header_is_refused(cities, fit):
    text = cities[["city", "y"]]
    joined = pd.concat([text, pd.DataFrame([{name: name for name in text}]), text])
    assert "line 402 repeats the header" in fit(joined, status=1)


def test_unknown_labels_are_refused_with_the_known_ones(cities, fit, run):
    fit(cities, QUICK)
    cities.assign(y=cities.y + ".").to_csv("test.csv", index=False)
    assert "the model's classes, 'p', 'q'" in run("evaluate m test.csv", status=1)


def test_rare_text_is_a_category(x, fit):
    assert "Category: 'sauna' (3 values)" in fit({"x": x, "sauna": [*"aabbc", *[None] * 395], "y": x}, QUICK)


def test_gaps_tell(random, x, fit, evaluate):
    gone = random.random(400) < 0.3
    table = {"x": np.where(gone, np.nan, x), "z": random.normal(size=400), "y": np.where(gone, 5, x)}
    fit(table)
    assert evaluate(table)["rmse"] < 0.2


def test_wild_input_harms_no_other_row(random, x, fit, evaluate):
    clean = pd.DataFrame({"x": x, "y": np.sin(2 * x) + random.normal(0, 0.3, 400)})
    fit(clean.assign(x=clean.x.mask(clean.index == 0, -9999)))
    assert evaluate(clean[1:])["rmse"] < 0.35


@pytest.mark.parametrize("count", [1, 6, 60])
def test_placeholder_targets_are_neither_learnt_nor_scored(random, x, fit, run, evaluate, count):
    y = x + random.normal(0, 0.3, 400)
    y[3 : 3 + count] = -9999
    fit({"x": x, "y": y}, QUICK)
    assert "the first being t.csv, line 5, whose target -9999" in run.notes
    scores = evaluate({"x": x, "y": y})
    assert scores["rows"] == 400 - count
    assert scores["rmse"] < 0.4


def test_doubtful_placeholder_is_asked_about_in_options(x, fit):
    table = {"x": x, "y": np.where(np.arange(400) < 30, -200, x)}
    message = fit(table, status=1)
    assert "the target is -200" in message
    assert "pass it to --missing" in message
    assert "--task real" in message
    assert "on 370 rows" in fit(table, f"{QUICK} --missing -200")
    assert "on 400 rows" in fit(table, f"{QUICK} --task real")
