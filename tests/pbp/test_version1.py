"""What 0.1.0 saved. `tests/reference/0.1.0/README.md` says how each file was made."""

import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from aebgpu import PBPRegressor, load

FOLDER = Path(__file__).parents[1] / "reference" / "0.1.0"
SAVED = dict(np.load(FOLDER / "expected.npz"))
TABLE = pd.read_csv(FOLDER / "table.csv")
TRAINING_ROWS = {
    "default": (SAVED["x"], SAVED["y"]),
    "checkpoint": (SAVED["x"], SAVED["y"]),
    "paper": (SAVED["x"], SAVED["y"][:, 0]),
    "stream": (SAVED["x"], SAVED["y"][:, 0]),
    "classes": (SAVED["x"], SAVED["labels"]),
    "binary": (SAVED["x"], None),
    "cli-classes": (TABLE, TABLE.label),
    "cli-regression": (TABLE, TABLE.y),
}
EACH_FILE = pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.safetensors")))


def predictions(model, X):
    if hasattr(model, "classes_"):
        return model.predict_proba(X)
    d = model.predict_distribution(X)
    return np.array([d.mean, d.std, *d.interval(0.9)])


def assert_predicts_as_it_did(model, name):
    if not name.startswith("cli"):
        found = predictions(model, SAVED["new"])
        np.testing.assert_allclose(found[0] if name == "checkpoint" else found, SAVED[name], rtol=1e-5, atol=1e-6)
        return
    expected = pd.read_csv(FOLDER / f"{name}.csv")
    for table in (TABLE, pl.read_csv(FOLDER / "table.csv"), TABLE.assign(kind=TABLE.kind.str.upper())):
        if name == "cli-classes":
            assert model.predict(table).tolist() == expected.label.tolist()
        found = predictions(model, table)
        found = found.T if name == "cli-regression" else found
        np.testing.assert_allclose(found, expected.select_dtypes("number"), rtol=1e-5, atol=1e-6)


@EACH_FILE
def test_predicts_as_it_did_and_again_once_saved_anew(name, tmp_path):
    model = load(FOLDER / f"{name}.safetensors")
    assert_predicts_as_it_did(model, name)
    assert model.feature_importances_.sum() == pytest.approx(1)
    model.save(tmp_path / "model")
    again = load(tmp_path / "model")
    assert_predicts_as_it_did(again, name)
    assert (again.get_params(), again.history_) == (model.get_params(), model.history_)
    assert again.annotations_ == model.annotations_


@EACH_FILE
@pytest.mark.parametrize("method", ["partial_fit", "fit"])
def test_trains_on(name, method):
    model = load(FOLDER / f"{name}.safetensors").set_params(warm_start=True, n_epochs=3)
    X, y = TRAINING_ROWS[name]
    y = model.predict(X) if y is None else y
    epochs = len(model.history_)
    score = model.score(X, y)
    before = predictions(model, X)
    getattr(model, method)(X, y)
    assert model.history_[-1]["epoch"] == epochs + (3 if method == "fit" else 1)
    assert not np.allclose(predictions(model, X), before)
    assert model.score(X, y) > score - 0.03


def test_the_checkpoint_resumes_as_it_did(tmp_path):
    path = shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path)
    early = load(path).history_
    model = PBPRegressor((9,), n_estimators=3, random_state=0, checkpoint=path)
    with pytest.raises(ValueError, match="unfinished fit with other data"):
        model.fit(SAVED["x"][1:], SAVED["y"][1:])
    model.fit(SAVED["x"], SAVED["y"])
    assert len(model.history_) == 40
    np.testing.assert_allclose(*([entry["noise_std"] for entry in each[:10]] for each in (model.history_, early)))
    expected = load(FOLDER.parent / "resumed-v1.safetensors")  # by 0.1.0, from the same checkpoint
    for key in ("noise_std", "validation_loss"):
        np.testing.assert_allclose(model.history_[-1][key], expected.history_[-1][key], rtol=1e-4)
    mean, std = expected.predict(SAVED["new"], return_std=True)
    assert (np.abs(model.predict(SAVED["new"]) - mean) < 0.1 * std).all()
    np.testing.assert_array_equal(load(path).predict(SAVED["new"]), model.predict(SAVED["new"]))
    assert model.partial_fit(SAVED["x"], SAVED["y"]).score(SAVED["x"], SAVED["y"]) > 0.9


@pytest.mark.parametrize("kind", ["regressor", "classifier"])
def test_files_that_hold_their_own_predictions(kind):
    """Each file's annotations hold some rows, and what the model that was saved predicted for them."""
    model = load(FOLDER.parent / f"{kind}-v1.safetensors", device="cpu")
    rows, expected = model.annotations_["rows"], model.annotations_["expected"]
    got = model.predict(rows, return_std=True) if kind == "regressor" else model.predict_proba(rows)
    np.testing.assert_allclose(got, expected, rtol=1e-4)
    assert len(model.partial_fit(rows, model.predict(rows)).history_) == 15


def test_a_damaged_header_gets_a_clear_error_or_still_loads(tmp_path):
    """Version 1 has no checksum."""
    whole = (FOLDER / "cli-regression.safetensors").read_bytes()
    generator = random.Random(0)
    refused = 0
    for _ in range(300):
        place = generator.randrange(int.from_bytes(whole[:8], "little"))
        (tmp_path / "model").write_bytes(whole[:place] + generator.choice([b"0", b"7", b"x"]) + whole[place + 1 :])
        try:
            load(tmp_path / "model", device="cpu")
        except ValueError as error:
            refused += str(error).startswith(str(tmp_path))
    assert refused > 100
