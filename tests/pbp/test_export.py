import json
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aebgpu import PBPClassifier, PBPRegressor
from bench.speed import serving

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
tracing = pytest.importorskip("aebgpu.pbp.estimators.tracing")

pytestmark = pytest.mark.filterwarnings("ignore:Left out")

SMALL = {"hidden_layer_sizes": (8,), "n_epochs": 3, "n_estimators": 2, "device": "cpu", "random_state": 0}
LEVEL = 0.95


def every_kind(rows, seed):
    """The targets are a share that is often on a bound, and a real number in tiny units."""
    random = np.random.default_rng(seed)
    seconds = pd.to_timedelta(random.integers(0, 900 * 86_400, rows), "s")
    X = pd.DataFrame(
        {
            "id": np.arange(rows),
            "size": random.normal(size=rows),
            "stamp": 1.7e12 + random.normal(size=rows),
            "huge": 1e60 * random.normal(size=rows),
            "open": random.random(rows) < 0.5,
            "town": random.choice(["Straße", "New York", "Köln", "7"], rows),
            "shop": random.choice([f"Shop {number}" for number in range(200)], rows),
            "day": pd.Timestamp("2020-01-01") + seconds,
            "date": (pd.Timestamp("1965-01-01") + seconds).normalize(),
            "wait": seconds / 1000,
            "time": (pd.Timestamp(0) + seconds[::-1]).time,
        }
    )
    signal = X["size"] + (X.stamp - 1.7e12) + (X.town == "Köln") + X.shop.str.len() - 8 + (X.day.dt.dayofweek > 4)
    noise = random.normal(size=(2, rows))
    y = np.c_[(0.3 * signal + 0.1 * noise[0]).clip(0, 1), 1e-12 * (signal + 0.3 * noise[1])]
    gappy = ["size", "town", "shop", "day", "wait", "time"]
    X[gappy] = X[gappy].mask(random.random((rows, len(gappy))) < 0.05)
    return X, y


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    model = PBPRegressor(device="cpu", random_state=0).fit(*every_kind(800, seed=0))
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    model.export(path, LEVEL)
    return model, path


@pytest.fixture
def reader(monkeypatch, tmp_path):
    """Exports with a forward pass that returns its input, which takes no tracing, and gives the session."""

    def identity(model, level):
        width = len(model.columns.used) or model.columns.count
        text = f"forward (double[rows, {width}] own) => (double[rows, {width}] mean) {{ mean = Identity(own) }}"
        return onnx.parser.parse_graph(text)

    def session(model):
        model.export(tmp_path / "reader.onnx")
        return runtime.InferenceSession(tmp_path / "reader.onnx")

    monkeypatch.setattr("aebgpu.pbp.estimators.export.traced", identity)
    return session


def metadata(session):
    return {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


def test_a_regressor_agrees_with_python_on_every_kind_of_column(regressor):
    model, path = regressor
    X, _ = every_kind(700, seed=1)
    X.loc[:5, "town"] = ["STRASSE", " new\u00a0 york ", "Ko\u0308ln", "7.0", "Paris", " "]
    X.loc[6:8, "shop"] = ["SHOP 3", "Shop 1000", "shop  17"]
    X.loc[9:11, "stamp"] = [np.nan, 0, 1e100]
    outputs, _ = serving.served(path, serving.feed_for(model, X))
    assert {name: values.shape for name, values in outputs.items()} == dict.fromkeys(
        ["mean", "std", "lower", "upper"], (700, 2)
    )
    assert serving.difference(model, X, outputs, LEVEL) < 1e-3
    assert outputs["lower"][:, 0].min() == 0
    assert outputs["upper"][:, 0].max() == 1


def test_any_number_of_rows_gives_the_same_results(regressor):
    model, path = regressor
    session = runtime.InferenceSession(path)
    feed = serving.feed_for(model, every_kind(1025, seed=2)[0])
    whole = np.stack(session.run(None, feed))
    for rows in (0, 1, 2, 255, 256, 257, 512):
        part = np.stack(session.run(None, {name: values[:rows] for name, values in feed.items()}))
        np.testing.assert_allclose(part / whole[1, :rows], whole[:, :rows] / whole[1, :rows], atol=1e-4)


def test_a_row_that_python_refuses_gives_nan_and_spoils_no_other(regressor):
    model, path = regressor
    X, _ = every_kind(4, seed=3)
    X.loc[1:2, "size"] = [-np.inf, 1e200]
    with pytest.raises(ValueError, match="infinity"):
        model.predict(X)
    for values in runtime.InferenceSession(path).run(None, serving.feed_for(model, X)):
        assert np.isnan(values).tolist() == [[False] * 2, [True] * 2, [True] * 2, [False] * 2]


def test_the_file_describes_its_columns_and_nothing_of_this_machine(regressor):
    _, path = regressor
    session = runtime.InferenceSession(path)
    facts = metadata(session)
    columns = {column["name"]: column for column in facts["columns"]}
    assert facts["level"] == LEVEL
    assert [each.name for each in session.get_inputs()] == list(every_kind(1, 0)[0].columns[1:])
    assert columns["id"]["kind"] == "left out"
    assert columns["day"] == {"name": "day", "kind": "date", "input": "day", "unit": "days since 1970-01-01 UTC"}
    assert sorted(columns["town"]["categories"]) == ["7", "köln", "new york", "strasse"]
    assert [each.domain for each in onnx.load(path).opset_import] == [""]
    assert str(Path(tracing.__file__).parent.parent).encode() not in path.read_bytes()


def test_a_classifier_on_an_array_takes_one_matrix(problem, tmp_path, capfd):
    labels = [3, 5, 8]
    X, y = problem(600)
    y = np.array(labels)[y.argsort().argsort() * len(labels) // len(y)]
    model = PBPClassifier(**SMALL).fit(X[:300], y[:300])
    before = model.predict_proba(X)
    model.export(tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")
    np.testing.assert_array_equal(model.predict_proba(X), before)

    X[::7, 1] = np.nan
    X[::11] *= 100
    outputs, _ = serving.served(tmp_path / "model.onnx", {"X": X})
    assert serving.difference(model, X, outputs) < 1e-5
    assert metadata(runtime.InferenceSession(tmp_path / "model.onnx"))["labels"] == labels


def test_a_stream_with_a_column_that_is_still_empty(tmp_path, caplog):
    X = pd.DataFrame({"size": np.linspace(-1, 1, 40), "town": ["a", "b"] * 20, "note": None})
    model = PBPClassifier(**SMALL).partial_fit(X, np.where(X["size"] > 0, "yes", "no"), classes=["no", "yes"])
    model.export(tmp_path / "model.onnx")
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []

    X.loc[:3, ["town", "note"]] = "new"
    outputs, _ = serving.served(tmp_path / "model.onnx", serving.feed_for(model, X))
    assert serving.difference(model, X, outputs) < 1e-5


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_erfc_keeps_its_digits_in_the_tail():
    class Erfc(torch.nn.Module):
        def forward(self, x):
            return x.erfc()

    x = torch.from_numpy(np.r_[-np.inf, -9:9:181j, np.inf])
    table = {torch.ops.aten.erfc.default: tracing._erfc}
    program = torch.onnx.export(Erfc().eval(), (x,), custom_translation_table=table, optimize=False, verbose=False)
    torch.testing.assert_close(program(x)[0], x.erfc(), rtol=2e-6, atol=0)


def assert_reads_as_python(model, session, texts):
    (found,) = session.run(None, {"text": np.array(texts, object)})
    np.testing.assert_array_equal(found[:, 0], model.model_.columns.used[0].read(np.array(texts, object)))
    return found[:, 0]


def fitted_on_text(names, by_name=False):
    X = pd.DataFrame({"text": pd.Categorical(list(names) * (40 if by_name else 2))})
    y = X.text.cat.codes if by_name else np.arange(len(X)) // len(names)
    return PBPRegressor(head=False, **SMALL).fit(X, y)


def respellings(text):
    cases = text, text.upper(), text.lower(), text.title(), text.casefold()
    forms = [unicodedata.normalize(form, case) for case in cases for form in ("NFC", "NFD")]
    return [*forms, f"\t{text}\u3000\n", text.replace(" ", "\u00a0 "), text + ".0", text + "x", text[:-1], text * 2]


def test_text_is_matched_as_python_matches_it(reader):
    names = ["Maßstab", "oﬃce", "İzmir", "Diyarbakır", "ΟΔΟΣ", "Việt Nam", "서울 특별시", "Å", "東京", "🙂", "Москва"]
    names += ["-3", "3.5", "a.b", "a|b", "[^x]", "(", "\\d+", "$5", "a  b c", "None", "s" * 40]
    model = fitted_on_text(names)
    session = reader(model)
    texts = [each for name in names for each in respellings(name)]
    places = assert_reads_as_python(model, session, [*texts, "", " \t", "\u212b", "aXb", "a", "ab c", "3.5.0", "-3.00"])
    assert len(set(places[places >= 0])) == len(names)
    assert_reads_as_python(model, session, [np.nan, pd.NA, "a.b"])


def test_letter_case_is_kept_where_python_keeps_it(reader):
    model = fitted_on_text(["m", "M", "É"], by_name=True)
    places = assert_reads_as_python(model, reader(model), ["m", " M", "E\u0301", "é", None])
    assert sorted(places[:4]) == [-1, 0, 1, 2]


@given(st.lists(st.text("asSßtfiﬁIİıéÉΣς가각 \u00a0.0-\\]^", max_size=6).filter(str.strip), min_size=2, unique=True))
def test_any_names_are_matched_as_python_matches_them(reader, names):
    model = fitted_on_text(names)
    assert_reads_as_python(model, reader(model), [each for name in names for each in respellings(name)])


def test_more_names_than_one_pattern_holds(reader):
    names = [f"Customer's site {number:x}" for number in range(3000)]
    model = fitted_on_text(names)
    places = assert_reads_as_python(model, reader(model), [*names, "Customer's site fff"])
    assert sorted(places) == list(range(-1, 3000))


def test_a_column_named_like_an_output_gets_another_input(reader):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 4)), columns=["mean", "mean_", "", "own"])
    session = reader(PBPRegressor(**SMALL).fit(X, X.own))
    inputs = [column["input"] for column in metadata(session)["columns"]]
    assert inputs == ["mean__", "mean_", "_", "own"]
    np.testing.assert_array_equal(session.run(None, dict(zip(inputs, X.to_numpy().T, strict=True)))[0], X)


def test_unnamed_columns_are_a_matrix_unless_some_are_text(reader):
    X = pd.DataFrame({0: [None] * 30, 1: np.arange(30.0), 2: ["a", "b"] * 15})
    assert [each.name for each in reader(PBPRegressor(**SMALL).fit(X, X[1])).get_inputs()] == ["x1", "x2"]
    session = reader(PBPRegressor(**SMALL).fit(X[[0, 1]], X[1]))
    assert session.run(None, {"X": np.array([[1.0, 2.0]])})[0].tolist() == [[2.0]]


def test_a_failed_export_leaves_the_file_as_it_was(regressor, tmp_path, monkeypatch):
    model, _ = regressor
    path = tmp_path / "model.onnx"
    path.write_text("earlier")

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("aebgpu.pbp.estimators.export.traced", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.export(path)
    for level in (0, 1, 90, np.nan, "0.9", None):
        with pytest.raises(ValueError, match="strictly between 0 and 1"):
            model.export(path, level)
    with pytest.raises(FileNotFoundError, match="no folder"):
        model.export(tmp_path / "nowhere" / "model.onnx")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


@pytest.mark.parametrize("missing", ["onnx", "onnxscript"])
def test_without_the_extra_it_names_the_extra(missing, regressor, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    for module in ("export", "tracing"):
        monkeypatch.delitem(sys.modules, f"aebgpu.pbp.estimators.{module}")
    with pytest.raises(ImportError, match=r"pip install 'aebgpu\[onnx\]'"):
        regressor[0].export(tmp_path / "model.onnx")


def test_a_certain_row_gets_no_nan(tmp_path):
    X = np.random.default_rng(0).standard_normal((200, 2))
    model = PBPClassifier(**SMALL, ramps=False, head=False).fit(X, X[:, 0] > 0)
    (view,) = model.model_.ensemble.views
    view.var.mul_(1e-6)
    model.export(tmp_path / "model.onnx")
    rows = np.c_[np.linspace(-100, 100, 401), np.zeros(401)]
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": rows})
    assert model.predict_proba(rows).min() < 1e-100
    np.testing.assert_allclose(found, model.predict_proba(rows), atol=1e-5)
