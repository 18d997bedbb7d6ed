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
from aebgpu.cli import main

LABELS = np.array(["=SUM(A1)", "$\\bad$"])


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    a, b, noise = generator.normal(size=(3, 200))
    frame = pd.DataFrame({"a": a, "b": b, "y": 2 * a - b + 0.1 * noise, "z": a + noise, "kind": LABELS[1 * (a > 0)]})
    frame.to_csv("t.csv", index=False)
    return frame


@pytest.fixture
def run(capsys):
    """The standard output of a command that succeeds, or the message of one that fails."""

    def run(command, status=0):
        assert main([*command.split(), "--device", "cpu"]) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        return err if status else out

    return run


def test_regression_agrees_with_the_python_model(table, run):
    report = run("fit t.csv --target y --drop z kind --out m --train-rows 150 --quiet")
    assert "50 held-out rows" in report
    run("predict m t.csv --out p.csv --level 0.8")
    distribution = aebgpu.load("m", device="cpu").predict_distribution(table[["a", "b"]].to_numpy())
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
        ("fit t.csv --target y --out link.csv", "is an input"),
        ("fit t.csv --target y --out absent/m", "folder is missing"),
        ("fit t.csv --target kind --out m --paper", "regression only"),
        ("predict m t.csv --out m", "is an input"),
        ("predict m bad.csv --out p.csv", "bad.csv, line 3, column 'b'"),
        ("predict m t.csv --drop a", "knows its columns"),
        ("predict m t.csv --out p.csv.zst", "in that format"),
        ("predict t.csv m", "t.csv"),
        ("evaluate m bad.csv", "no column 'y'"),
        ("evaluate m t.csv --plot r.xyz", "xyz"),
    ],
)
def test_failure_is_a_message_and_changes_no_file(table, run, command, message):
    run("fit t.csv --target y --drop z kind --out m --paper --epochs 1")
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
    X.loc[0, "a"] = table.a.mean()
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


def test_only_the_table_commands_need_the_extra():
    result = without(["pandas", "pyarrow", "matplotlib"], "demo --device cpu", "fit t.csv --target y --out m")
    baseline, rmse = map(float, re.findall(r"RMSE +([\d.]+)", result.stdout))
    assert rmse < baseline
    assert "Backend: numba on cpu" in result.stdout
    assert result.stderr.endswith(
        "aebgpu fit: this command needs pandas. Run `pip install pandas pyarrow matplotlib`.\n"
    )
