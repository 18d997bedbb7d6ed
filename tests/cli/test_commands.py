import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import aebgpu

QUICK = "--hidden 8 --members 1 --epochs 10"
LABELS = np.array(["=SUM(A1)", "$\\bad$"])


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    a, b, noise = generator.normal(size=(3, 200))
    frame = pd.DataFrame({"a": a, "b": b, "y": 2 * a - b + 0.1 * noise, "z": a + noise, "kind": LABELS[1 * (a > 0)]})
    frame.to_csv("t.csv", index=False)
    return frame


def test_regression_agrees_with_the_python_model(table, run):
    report = run("fit t.csv --target y --drop z kind --out m --train-rows 150")
    assert "50 held-out rows" in report
    run("predict m t.csv --out p.csv --level 0.8")
    distribution = aebgpu.load("m", device="cpu").predict_distribution(table)
    lower, upper = distribution.interval(0.8)
    expected = pd.DataFrame({"mean": distribution.mean, "std": distribution.std, "lower": lower, "upper": upper})
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), expected, check_dtype=False)

    scores = json.loads(run("evaluate m t.csv --json --level 0.8 --plot r.png"))
    assert scores == pytest.approx(
        {
            "rows": 200,
            "level": 0.8,
            "rmse": np.sqrt(np.mean((distribution.mean - table.y) ** 2)),
            "log_likelihood": distribution.log_prob(table.y.to_numpy()).mean(),
            "crps": distribution.crps(table.y.to_numpy()).mean(),
            "coverage": table.y.between(lower, upper).mean(),
        },
        rel=1e-5,
    )
    assert scores["rmse"] < 0.3
    assert Path("r.png").read_bytes().startswith(b"\x89PNG")


def test_several_targets(table, run):
    run("fit t.csv --target y z --drop kind --out m")
    run("predict m t.csv --out p.parquet")
    predictions = pd.read_parquet("p.parquet")
    assert list(predictions)[3:5] == ["upper_y", "mean_z"]
    assert predictions.std_y.mean() < 0.5 * predictions.std_z.mean()
    assert list(json.loads(run("evaluate m t.csv --json --plot r.svg"))["targets"]) == ["y", "z"]


def test_classification_keeps_labels_as_text(table, run):
    run("fit t.csv --target kind --drop y z --out m")
    Path("p.csv").write_text(run("predict m t.csv"))
    predictions = pd.read_csv("p.csv")
    assert set(predictions.label) == {"'=SUM(A1)", "$\\bad$"}
    accuracy = (predictions.label.str.lstrip("'") == table.kind).mean()
    assert accuracy > 0.95
    np.testing.assert_allclose(predictions.filter(like="probability_").sum(axis=1), 1, atol=1e-6)
    assert json.loads(run("evaluate m t.csv --json --plot r.png"))["accuracy"] == accuracy

    table.assign(kind=table.kind.mask(table.index < 100, "new")).to_csv("t.csv", index=False)
    assert json.loads(run("evaluate m t.csv --json"))["accuracy"] <= 0.5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv --target y --out m", "absent.csv: No such file"),
        ("fit t.csv --target y --out m --encoding nonsense", "is not nonsense text"),
        ("fit t.csv --target n_estimators --out m", "no column 'n_estimators'"),
        ("fit t.csv --target kind --out m --train-rows 1", "the target has only one class"),
        ("fit t.csv --target y --out link.csv", "is an input"),
        ("fit t.csv --target y --out absent/m", "folder is missing"),
        ("fit t.csv --target kind --out m --paper", "--paper take only numbers"),
        ("predict m t.csv --out m", "is an input"),
        ("predict m bad.csv --out p.csv", "bad.csv, line 3, column 'b'"),
        ("fit t.csv --target y --out p.csv", "another kind of file"),
        ("fit t.csv --target y --out m --task positive", "in t.csv, line 5, which the model's --task rules out"),
        ("fit t.csv --target y --out m --groups y", "both --target and"),
        ("fit t.csv --target y --drop 2 --out m", "both --target and --drop"),
        ("fit t.csv --target y --drop a b z kind --out m", "no column left"),
        ("fit t.csv --target y --holdout 0.999 --out m", "no row left"),
        ("fit t.csv --target y kind --out m", "take only numbers"),
        ("fit t.csv --target kind --task count --out m", "line 2, column 'kind'"),
        ("fit t.csv --target 5 --out m", "no column '5'"),
        ("fit t.csv --target y --out m --hidden 9000 9000", "--hidden"),
        ("predict m t.csv --out other", "another kind of file"),
        ("export m --out p.csv", "another kind of file"),
        ("export t.csv --out m.onnx", "not a safetensors file"),
        ("predict m t.csv --out p.zip", "in that format"),
        ("predict t.csv m", "t.csv"),
        ("evaluate m bad.csv", "no column 'y'"),
        ("evaluate m t.csv --plot r.xyz", "xyz"),
    ],
)
def test_failure_is_a_message_and_changes_no_file(table, run, command, message):
    run("fit t.csv --target y --drop z kind --out m --paper --epochs 1")
    Path("other").write_bytes(Path("m").read_bytes())
    Path("link.csv").symlink_to("t.csv")
    Path("bad.csv").write_text("a,b\n1,2\n3,four\n")
    Path("p.csv").write_text("earlier predictions")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(command, status=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", ["y", ["y"], ["y", "z"]])
def test_model_from_python_takes_its_columns_by_name(table, run, target):
    X = table[["b", "a"]].copy()
    model = aebgpu.PBPRegressor.paper(n_epochs=1, device="cpu").fit(X, table[target])
    model.save("m")
    X.loc[0, "a"] = np.nan
    expected = model.predict(X).reshape(200, -1)
    table.assign(a=table.a.mask(table.index == 0)).to_csv("t.csv", index=False)
    run("predict m t.csv --out p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").filter(like="mean"), expected, atol=1e-5)

    assert "to --target" in run("evaluate m t.csv", status=1)
    scores = json.loads(run(f"evaluate m t.csv --json --plot r.png --target {' '.join(target)}"))
    rmse = scores.get("targets", {"y": scores})["y"]["rmse"]
    assert rmse == pytest.approx(np.sqrt(np.mean((expected[:, 0] - table.y) ** 2)), rel=1e-4)


def test_model_from_python_without_names_takes_its_columns_by_order(table, run):
    X, y = table[["a", "b"]].to_numpy(), np.where(table.a > 0, 10.0, 2.0)
    model = aebgpu.PBPClassifier(n_epochs=2, device="cpu").fit(X, y)
    model.save("m")
    assert "takes 2 columns by order, and t.csv offers 5" in run("predict m t.csv", status=1)
    run("predict m t.csv --drop y z kind --out p.csv")
    np.testing.assert_array_equal(pd.read_csv("p.csv").label, model.predict(X))
    np.save("t.npy", np.c_[y, X])
    assert json.loads(run("evaluate m t.npy --target 0 --json"))["accuracy"] == model.score(X, y)


def test_model_from_python_keeps_its_kinds_and_labels(table, run, predict):
    days = pd.date_range("2024-01-13", periods=200)
    X = table[["a"]].assign(id=range(200), day=days, clock=(days + pd.to_timedelta(range(200), "min")).time)
    X = X.assign(span=pd.to_timedelta(range(200), "h"), code=pd.Categorical([7, 8] * 100), flag=table.b > 0)
    X[" Region "] = ["NA", "EU", None, "eu"] * 50
    y = np.where(table.a > 0, "NA", "a,b")
    model = aebgpu.PBPClassifier(n_epochs=2, device="cpu")
    with pytest.warns(UserWarning, match="'id'"):
        model.fit(X, y).save("m")
    predictions = predict(X.drop(columns="id").assign(y=y).iloc[:, ::-1])
    np.testing.assert_allclose(predictions[["probability_NA", "probability_a,b"]], model.predict_proba(X), atol=1e-6)
    assert predictions.label.tolist() == model.predict(X).tolist()
    assert json.loads(run("evaluate m new.csv --target y --json"))["accuracy"] == model.score(X, y)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["0", "1.0"], [0, 1]),
        (["false", "TRUE"], [False, True]),
        (["-1", "+1"], [-1, 1]),
        (["$5", "$10"], [5, 10]),
        (["0,5", "1,5"], ["0.5", "1.5"]),
        (["007", "A"], ["007", "A"]),
    ],
)
def test_model_from_the_command_line_gives_its_labels_in_python(table, run, cells, classes):
    codes = 1 * (table.a > 0)
    table[["a"]].assign(y=np.array(cells)[codes]).to_csv("t.csv", index=False)
    run(f"fit t.csv --target y --out m {QUICK}")
    model = aebgpu.load("m")
    assert [*map(repr, model.classes_.tolist())] == [*map(repr, classes)]
    accuracy = model.score(table, np.array(classes)[codes])
    assert json.loads(run("evaluate m t.csv --json"))["accuracy"] == accuracy > 0.9


@pytest.mark.parametrize("name", ["cli-regression", "cli-classes"])
def test_model_of_the_first_release_predicts_as_it_did(run, predict, name):
    folder = Path(__file__).parents[1] / "reference" / "0.1.0"
    Path("m").write_bytes((folder / f"{name}.safetensors").read_bytes())
    text = (folder / "table.csv").read_text()
    for table in (text, text.partition("\n")[2]):
        pd.testing.assert_frame_equal(predict(table), pd.read_csv(folder / f"{name}.csv"), atol=1e-4)
    assert json.loads(run("evaluate m new.csv --json"))["rows"] == text.count("\n") - 1


TABLES = (
    "ames attrition bike california caravan churn college computers credit deliveries gas hitters hotels jobs kegg "
)
TABLES += "kin40k letter magic parkinsons pumadyn spambase texas visits wages"


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("name", TABLES.split())
def test_public_table_predicts_from_text_as_from_pandas(run, predict, public_files, name):
    frame = pd.read_parquet(public_files / "data" / "tables" / f"{name}.parquet")[:400].drop(columns="test")
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("float32"), float))
    frame.to_csv("t.csv", index=False)
    task = ""
    if name == "letter":  # its classes are numbered, and text does not say that they are no numbers
        task = "--task classification"
        frame["target"] = frame.target.astype(int)
    run(f"fit t.csv --target target --out m --hidden 8 --members 1 --epochs 2 {task}")
    y = frame.pop("target")
    make = aebgpu.PBPClassifier if frame.attrs["task"] == "classification" else aebgpu.PBPRegressor
    model = make((8,), n_estimators=1, n_epochs=2, random_state=0, device="cpu").fit(frame, y)
    assert aebgpu.load("m").column_kinds_ == model.column_kinds_
    expected = getattr(model, "predict_proba", model.predict)(frame).reshape(len(frame), -1)
    np.testing.assert_allclose(
        predict("t.csv").filter(regex="^mean|^probability"), expected, atol=1e-4 * expected.std()
    )


class TestNewTable:
    TRAINING = "id,y,x,code,day\n" + "".join(
        f"n{i},{i % 7},{i}.5%,{'A007'[i % 2 :]},{i + 1}/2/2024\n" for i in range(25)
    )
    NEW = "x,code,day\n5%,007,3/2/2024\n"

    @pytest.fixture(autouse=True)
    def model(self, run):
        Path("t.csv").write_text(self.TRAINING)
        run(f"fit t.csv --target y --out m {QUICK}")

    @pytest.mark.parametrize(
        "text",
        [
            NEW,
            "other,DAY, Code ,x\n1,2024-02-03,007,5.0 %\n",
            "eve,9,5%,007,3/2/2024\n",
            "eve,5%,007,3/2/2024\n",
        ],
    )
    def test_columns_are_matched_by_name_or_order_and_read_as_in_training(self, predict, text):
        row = pd.DataFrame({"x": [5], "code": ["007"], "day": pd.to_datetime(["2024-02-03"])})
        assert predict(text)["mean"].tolist() == pytest.approx(aebgpu.load("m").predict(row))

    def test_date_order_of_training_yields_to_a_file_that_shows_another(self, predict):
        assert predict(self.NEW + "5%,007,2/13/2024\n").equals(
            predict("x,code,day\n5%,007,2024-03-02\n5%,007,2024-02-13\n")
        )

    def test_unseen_category_is_noted(self, run, predict):
        assert len(predict(self.NEW.replace("007", "B"))) == 1
        assert "in 'code': 'B'" in run.notes

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("x,code\n1%,A", "no column 'day'"),
            ("x,x,code,day\n1,1,A,", "several columns called 'x'"),
            ("5%,A,3/2/2024", "takes 4 columns by order, and new.csv offers 3"),
            (NEW.replace("5%", "0.05"), "column 'x': '0.05' differs from training, which had %"),
            (NEW.replace("5%", "1e200%"), "new.csv, line 2, column 'x'"),
            (NEW.replace("5%", "high"), "column 'x': 'high'"),
            (NEW.replace("3/2/2024", "45325"), "column 'day': '45325' is not a date"),
        ],
    )
    def test_missing_repeated_or_retyped_column_is_named(self, run, text, message):
        Path("new.csv").write_text(text)
        assert message in run("predict m new.csv", status=1)


def test_one_column_is_not_split_and_its_blank_lines_are_rows(run, predict):
    Path("t.csv").write_text("x;y\n1,5;2\n3;4\n5;6\n")
    run(f"fit t.csv --target y --out m {QUICK}")
    np.testing.assert_array_equal(predict("x\n1,5\n\n2,5\n"), predict("x,z\n1.5,0\n,0\n2.5,0\n"))


def test_file_without_a_header_keeps_its_first_row(run, predict):
    Path("t.csv").write_text("a,c,1\na,d,2\nb,d,3\nb,c,4\n")
    run(f"fit t.csv --target 2 --out m {QUICK}")
    assert [len(predict(text)) for text in ("a,c\n", "a,c\nb,d\n", ",\na,c\n", "a,\nb,d\n")] == [1, 2, 2, 2]


@pytest.mark.parametrize("name", ["p.csv", "p.tsv", "p.csv.gz", "p.TSV.xz", "p.csv.bz2", "p.parquet"])
def test_output_formats_agree(table, run, predict, name):
    run("fit t.csv --target y --out m --paper --epochs 1")
    run(f"predict m t.csv --out {name}")
    separator = "\t" if "tsv" in name.lower() else ","
    written = pd.read_parquet(name) if name == "p.parquet" else pd.read_csv(name, sep=separator)
    pd.testing.assert_frame_equal(written, predict("t.csv"))


def test_failure_while_writing_keeps_the_earlier_file(table, run, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run("fit t.csv --target y --out m --paper --epochs 1")
    Path("p.csv").write_text("earlier")
    monkeypatch.setattr("pyarrow.csv.write_csv", full_disk)
    assert "p.csv: No space left" in run("predict m t.csv --out p.csv", status=1)
    assert sorted(os.listdir()) == ["m", "p.csv", "t.csv"]
    assert Path("p.csv").read_text() == "earlier"


def test_importances_are_printed_and_drawn(table, run):
    report = run("fit t.csv --target y --drop z kind --out m")
    a, b = aebgpu.load("m").feature_importances_
    assert f"Most important: 'a' {a:.0%}, 'b' {b:.0%}" in report
    run("evaluate m t.csv --plot r.svg")
    assert re.search("<!-- a -->.*<!-- b -->.*Most important", Path("r.svg").read_text(), re.DOTALL)


def test_identifiers_are_left_out_with_the_options_that_keep_them(table, run):
    table.assign(id=range(200), name=[f"n{i}" for i in range(200)]).to_csv("t.csv", index=False)
    assert "Left out: 'id', 'name'" in run(f"fit t.csv --target y --out m {QUICK}")
    assert re.search("'id' .*--numbers.*'name' .*--text", run.notes)
    assert "Left out" not in run(f"fit t.csv --target y --out m {QUICK} --numbers id --text name")
    assert "pass --task classification" in run("fit t.csv --target name --out m", status=1)


@pytest.fixture
def fitted_rows(monkeypatch):
    """The arguments of each call to the regressor's `fit`."""
    calls = []
    fit = aebgpu.PBPRegressor.fit

    def spy(model, X, y, groups):
        calls.append((X, groups))
        return fit(model, X, y, groups=groups)

    monkeypatch.setattr(aebgpu.PBPRegressor, "fit", spy)
    return calls


@pytest.mark.parametrize("seed", range(3))
def test_subjects_and_copies_are_held_out_together(table, run, fitted_rows, seed):
    table.assign(a=table.index % 20, patient=[f"p{i % 20}" for i in range(200)]).to_csv("t.csv", index=False)
    assert "50 held-out" in run(f"fit t.csv --target y --out m {QUICK} --holdout 0.25 --seed {seed} --groups patient")
    X, groups = fitted_rows.pop()
    assert "patient" not in X
    assert X.a.nunique() == len(set(groups)) == len(set(zip(X.a, groups, strict=True))) == 15

    pd.concat([table] * 3).to_csv("t.csv", index=False)
    assert "150 held-out" in run(f"fit t.csv --target y --out m {QUICK} --holdout 0.25 --seed {seed}")
    assert set(fitted_rows.pop()[0].a.value_counts()) == {3}


@pytest.mark.parametrize(
    ("groups", "message"), [("a", "--groups has only one"), (["a", "b", None, "c"] * 50, "line 4")]
)
def test_bad_groups(table, run, groups, message):
    table.assign(patient=groups).to_csv("t.csv", index=False)
    assert message in run("fit t.csv --target y --out m --groups patient", status=1)


def test_rows_without_a_target_are_counted_and_do_not_move_the_split(run):
    Path("t.csv").write_text("x,y\n1,\n2,5\n3,?\n4,6\n5,7\n6,8\n")
    report = run(f"fit t.csv --target y --out m {QUICK} --train-rows 5")
    assert "2 rows without a target, first t.csv, line 2" in run.notes
    assert "Trained on 3 rows" in report
    assert "1 held-out row:" in report


@pytest.mark.parametrize("task", ["real", "positive", "count", "share"])
def test_task_names_the_target(table, run, predict, task):
    table.assign(y=1 * (table.y > 0)).to_csv("t.csv", index=False)
    run(f"fit t.csv --target y --out m {QUICK} --task {task}")
    assert aebgpu.load("m").target == task
    assert (predict("t.csv").lower >= 0).all() == (task != "real")


def test_target_outside_the_support_is_unlikely_unless_it_was_ruled_out(table, run):
    table.assign(y=table.y.abs()).to_csv("t.csv", index=False)
    table.assign(y=table.y.abs().mask(table.index == 5, -1e6)).to_csv("test.csv", index=False)
    run(f"fit t.csv --target y --out m {QUICK}")
    scores = json.loads(run("evaluate m test.csv --json --plot r.png"))
    assert np.isfinite([*scores.values()]).all()
    assert scores["log_likelihood"] < -100
    assert scores["crps"] == pytest.approx(1e6 / 200, rel=0.01)
    run(f"fit t.csv --target y --out m {QUICK} --task positive")
    assert "test.csv, line 7" in run("evaluate m test.csv", status=1)
    assert "test.csv, line 7" in run(
        f"fit test.csv --target y --out n {QUICK} --task positive --train-rows 5", status=1
    )
    assert not Path("n").exists()


def test_export_predicts_as_the_model_does(table, run, predict):
    onnxruntime = pytest.importorskip("onnxruntime")
    run(f"fit t.csv --target y --drop z kind --out m {QUICK}")
    run("export m --out m.onnx --level 0.5")
    (upper,) = onnxruntime.InferenceSession("m.onnx").run(["upper"], {name: table[name].to_numpy() for name in "ab"})
    np.testing.assert_allclose(upper.ravel(), predict("t.csv", "--level 0.5").upper, atol=1e-3)


def test_read_only_output_is_kept(table, run, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).is_dir())  # permissions do not bind root
    Path("m").write_text("earlier model")
    assert "m is read-only" in run("fit t.csv --target y --out m", status=1)
    assert Path("m").read_text() == "earlier model"


def test_info_gives_a_backend_and_a_reason(run):
    assert re.search(r"^sweep +numba +the numba kernel serves", run("info"), re.MULTILINE)


def without(libraries, *commands):
    """Run commands in a new process, in which `libraries` are not installed."""
    program = f"""
import sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {libraries!r} else find(name, *rest)
from aebgpu.cli import main

sys.exit(max(main(command.split()) for command in {commands!r}))
"""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    result = without(["numpy", "torch", "pandas", "sklearn"], "fit --help")
    assert (result.returncode, "--target" in result.stdout) == (0, True)


def test_each_command_names_the_extra_that_it_needs():
    export = f"export {Path(__file__).parents[1] / 'reference/0.1.0/default.safetensors'} --out m.onnx"
    result = without(["pandas", "pyarrow", "onnx"], "demo --device cpu", export, "fit t.csv --target y --out m")
    assert "aebgpu[onnx]" in result.stderr
    assert os.listdir() == []
    baseline, rmse = map(float, re.findall(r"RMSE +([\d.]+)", result.stdout))
    assert rmse < baseline
    assert "Backend: numba on cpu" in result.stdout
    assert result.stderr.endswith(
        "aebgpu fit: this command needs pandas. Run `pip install pandas pyarrow matplotlib python-calamine`.\n"
    )
