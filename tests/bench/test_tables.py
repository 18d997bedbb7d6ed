import functools
from argparse import Namespace

import numpy as np
import pandas as pd
import pytest
import torch

pytest.importorskip("catboost")
pytest.importorskip("lightgbm")

from bench import problems
from bench.accuracy import peers, recipe, tables


@pytest.fixture
def options(tmp_path):
    """A folder with a regression, whose noise is 1, and a subfolder with a classification."""
    random = np.random.default_rng(0)
    rows = 400
    table = pd.DataFrame(
        {
            "size, m²": random.uniform(0, 5, rows),
            "kind": random.choice(np.array(["a", "b", None]), rows),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(900, size=rows), "D"),
            "test": np.arange(rows) >= 200,
        }
    )
    y = 10 + table["size, m²"] + 3 * table.kind.isna() + random.normal(size=rows)
    (tmp_path / "more").mkdir()
    for name, task, target in ("price", "regression", y), ("more/dear", "classification", np.where(y > 13, "y", "n")):
        table["target"] = target
        table.attrs = {"task": task, "source": "Made up"}
        table.to_parquet(tmp_path / f"{name}.parquet")
    only = ["price", "more/dear"]
    return Namespace(folder=tmp_path, figures=tmp_path, only=only, seeds=1, quick=False, device=torch.device("cpu"))


def test_a_folder_is_scored_by_group_and_drawn(options, monkeypatch):
    monkeypatch.setattr(peers, "_catboost", functools.partial(peers._catboost, iterations=60, learning_rate=0.1))
    summary, regression, classification, positive = tables.run(
        Namespace(**vars(options), peers=["LightGBM"], real=True)
    )
    (row,) = regression.rows
    assert row["CatBoost's RMSE"] == pytest.approx(1, abs=0.25)
    assert [row["Ratio, aebgpu"], row["Ratio, LightGBM"], row["CRPS ratio"]] == pytest.approx([1, 1, 1], abs=0.3)
    assert row["Source"] == "Made up"
    assert classification.title == "Classification, more"
    assert classification.rows[0]["CatBoost's log-loss"] < 0.5
    assert positive.rows[0]["Least lower bound"] > 5
    assert summary.rows[0]["Error"] == pytest.approx(row["Ratio, aebgpu"])
    assert (options.figures / summary.figure).read_bytes().startswith(b"\x89PNG")


def test_an_ablation_is_a_ratio_to_the_default(options, monkeypatch):
    monkeypatch.setattr(recipe, "CHANGES", [{"heteroscedastic": True}, {"ramps": True}])
    regression, classification = recipe.run(options)
    assert [row["Error"] for row in regression.rows] == ["1.000", "1.000"]
    assert [row["Change"] for row in classification.rows] == ["`ramps=True`"]


def test_an_unknown_table_or_a_file_of_another_form_is_named(options):
    with pytest.raises(SystemExit, match="no table prize"):
        problems.chosen(Namespace(folder=options.folder, only=["prize"]))
    pd.DataFrame({"x": [1]}).to_parquet(options.folder / "other.parquet")
    with pytest.raises(SystemExit, match=r"other\.parquet needs the columns"):
        problems.chosen(options)
