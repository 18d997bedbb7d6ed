import json
import os
import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from sklearn.base import clone

from aebgpu import PBPRegressor, load
from aebgpu.pbp import training


def through_file(model, path):
    model.save(path)
    return load(path, device="cpu")


def through_joblib(model, path):
    joblib.dump(model, path)
    return joblib.load(path)


@pytest.mark.parametrize("make", [PBPRegressor, PBPRegressor.paper], ids=["default", "paper"])
@pytest.mark.parametrize("copy", [through_file, through_joblib, lambda model, _: pickle.loads(pickle.dumps(model))])
def test_a_copy_goes_on_exactly(make, copy, problem, tmp_path):
    X, y = problem(300)
    X = pd.DataFrame(X, columns=list("abcd"))
    model = make(hidden_layer_sizes=(np.int64(8), 5), n_epochs=3, warm_start=True, random_state=3, device="cpu")
    model.fit(X[:100], y[:100]).annotations_["note"] = ["é", 1]
    twin = copy(model, tmp_path / "model")
    assert (twin.get_params(), twin.history_, twin.annotations_) == (
        model.get_params(),
        model.history_,
        {"note": ["é", 1]},
    )
    for each in (model, twin):
        each.partial_fit(X[100:], y[100:]).fit(X, y)
    np.testing.assert_array_equal(twin.predict(X, return_std=True), model.predict(X, return_std=True))
    with pytest.raises(ValueError, match="feature names"):
        twin.predict(X[list("bacd")])


@pytest.mark.parametrize("kind", ["regressor", "classifier"])
def test_files_of_format_version_1_still_load(kind):
    """Each file's annotations hold some rows, and what the model that was saved predicted for them."""
    model = load(Path(__file__).parents[1] / "reference" / f"{kind}-v1.safetensors", device="cpu")
    rows, expected = model.annotations_["rows"], model.annotations_["expected"]
    got = model.predict(rows, return_std=True) if kind == "regressor" else model.predict_proba(rows)
    np.testing.assert_allclose(got, expected, rtol=1e-4)
    assert len(model.partial_fit(rows, model.predict(rows)).history_) == 15


@pytest.mark.gpu
def test_moves_between_devices(problem, tmp_path):
    X, y = problem(100)
    model = PBPRegressor(n_epochs=3, device="cuda").fit(X, y)
    through_file(model, tmp_path / "gpu").save(tmp_path / "cpu")
    np.testing.assert_allclose(load(tmp_path / "cpu", device="cpu").predict(X), model.predict(X), rtol=1e-4)
    np.testing.assert_array_equal(load(tmp_path / "cpu", device="cuda").predict(X), model.predict(X))


def test_a_failed_save_leaves_the_file(problem, tmp_path, monkeypatch):
    path, model = tmp_path / "model", PBPRegressor(n_epochs=1).fit(*problem(20))
    model.save(path)
    before = path.read_bytes()

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        model.fit(*problem(30)).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_bad_files(problem, tmp_path):
    path = tmp_path / "model"
    with pytest.raises(FileNotFoundError, match="no model file"):
        load(path)
    PBPRegressor(n_epochs=1).fit(*problem(20)).save(path)
    whole = path.read_bytes()
    tensors = safetensors.torch.load(whole)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    wider = json.dumps(json.loads(metadata["model"]) | {"sizes": [4, 5000, 2]})
    for contents, message in [
        (whole[:-10], "truncated"),
        (b"", "truncated"),
        (pickle.dumps([1]), "not a safetensors file"),
        (safetensors.torch.save({"weight": torch.ones(2)}), "not an aebgpu model"),
        (safetensors.torch.save(tensors, metadata | {"version": "2"}), "version 2.*Upgrade"),
        (safetensors.torch.save(tensors, metadata | {"model": wider}), "damaged"),
        (safetensors.torch.save(tensors | {"posterior.var": -tensors["posterior.var"]}, metadata), "damaged"),
        (safetensors.torch.save({}, metadata), "damaged"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            load(path)


@pytest.fixture
def interrupted(problem, tmp_path, monkeypatch):
    """A model whose fit stopped in its tenth epoch, and its data."""

    def start(**options):
        model = PBPRegressor(n_epochs=16, checkpoint=tmp_path / "checkpoint", checkpoint_every=4, **options)
        minibatch = training.minibatch

        def stop(stack, visits, turn, *rest):
            if turn == 9:
                raise KeyboardInterrupt
            minibatch(stack, visits, turn, *rest)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(training, "minibatch", stop)
            model.fit(*problem(400))
        return model, *problem(400)

    return start


@pytest.mark.parametrize("options", [{}, {"batch_size": 64, "refine_prior": True}])
def test_a_resumed_fit_gives_the_same_result(interrupted, capsys, options):
    model, X, y = interrupted(random_state=0, **options)
    assert len(load(model.checkpoint).history_) == 8
    expected = clone(model).set_params(checkpoint=None).fit(X, y)
    model.set_params(verbose=True).fit(X, y)
    assert " 0/16" not in capsys.readouterr().err
    assert model.history_ == expected.history_
    np.testing.assert_array_equal(model.predict(X, return_std=True), expected.predict(X, return_std=True))


def test_an_unfinished_checkpoint_is_never_lost(interrupted):
    model, X, y = interrupted()
    before, early = model.checkpoint.read_bytes(), load(model.checkpoint).history_
    with pytest.raises(ValueError, match="NaN in row 399"):
        model.fit(X, np.r_[y[1:], np.nan])
    with pytest.raises(ValueError, match="unfinished fit with other data"):
        model.fit(X[::-1], y[::-1])
    assert model.checkpoint.read_bytes() == before
    assert model.fit(X, y).history_[:8] == early

    model.fit(X[:50], y[:50]).save(model.checkpoint)
    with pytest.raises(ValueError, match="saved model, not a checkpoint"):
        model.fit(X, y)
