import json
import pickle
import random

import joblib
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from sklearn.base import clone

from aebgpu import PBPClassifier, PBPRegressor, load
from aebgpu.pbp.storage import fields
from aebgpu.pbp.training import cohort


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
    np.testing.assert_array_equal(twin.predict(X[list("bacd")]), model.predict(X))


@pytest.mark.gpu
def test_moves_between_devices(problem, tmp_path):
    X, y = problem(100)
    model = PBPRegressor(n_epochs=3, device="cuda").fit(X, y)
    through_file(model, tmp_path / "gpu").save(tmp_path / "cpu")
    np.testing.assert_allclose(load(tmp_path / "cpu", device="cpu").predict(X), model.predict(X), rtol=1e-4)
    np.testing.assert_array_equal(load(tmp_path / "cpu", device="cuda").predict(X), model.predict(X))


def test_bad_files(problem, tmp_path):
    path = tmp_path / "model"
    with pytest.raises(FileNotFoundError, match="no model file"):
        load(path)
    PBPRegressor(n_epochs=1).fit(*problem(20)).save(path)
    whole = path.read_bytes()
    tensors = safetensors.torch.load(whole)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    wider = json.loads(metadata["model"])
    wider["model"]["views"][0]["sizes"][1] = 5000
    negative = {"model.views.0.var": -tensors["model.views.0.var"]}
    for contents, message in [
        (whole[:-10], "truncated"),
        (b"", "truncated"),
        (pickle.dumps([1]), "not a safetensors file"),
        (safetensors.torch.save({"weight": torch.ones(2)}), "not an aebgpu model"),
        (safetensors.torch.save(tensors, metadata | {"version": "3"}), "version 3.*Upgrade"),
        (safetensors.torch.save(tensors, metadata | {"model": json.dumps(wider)}), "damaged"),
        (safetensors.torch.save(tensors | negative, metadata), "damaged"),
        (safetensors.torch.save({}, metadata), "damaged"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            load(path)


def damaged(whole, header_end, generator):
    """Half of the damage goes to the header, which is a small part of the file."""
    start = generator.randrange(generator.choice([header_end, len(whole)]))
    stop = min(start + generator.choice([1, 1, 8, 4096]), len(whole))
    part = whole[start:stop]
    replacements = [
        bytes([part[0] ^ 1 << generator.randrange(8)]) + part[1:],
        str(generator.randrange(10)).encode() + part[1:],
        bytes(len(part)),
        generator.randbytes(len(part)),
        part[::-1],
        2 * part,
        b"",
    ]
    rest = generator.choices([whole[stop:], b""], weights=[20, 1])[0]
    return whole[:start] + generator.choice(replacements) + rest


def test_any_damage_is_refused_or_changes_nothing(table, tmp_path):
    X, y = table(100)
    path = tmp_path / "model"
    model = PBPRegressor(3, n_epochs=2, n_estimators=2, checkpoint=path, device="cpu").fit(X, y)
    whole = path.read_bytes()
    header_end = 8 + int.from_bytes(whole[:8], "little")
    generator = random.Random(0)
    messages = []
    for _ in range(1000):
        path.write_bytes(damaged(whole, header_end, generator))
        try:
            loaded = load(path, device="cpu")
        except ValueError as error:
            messages.append(str(error))
            continue
        assert loaded.history_ == model.history_
        np.testing.assert_array_equal(loaded.predict(X, return_std=True), model.predict(X, return_std=True))
    assert len(messages) > 800
    assert all(message.startswith(str(path)) for message in messages)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda fields: fields["views"][0].update(sizes=[5, 5000, 2]),
        lambda fields: fields["views"][0].update(mean=fields["views"][0]["mean"].double()),
        lambda fields: fields["views"][0].update(var=-fields["views"][0]["var"]),
        lambda fields: fields["encoding"].update(source=fields["encoding"]["source"] + 1),
        lambda fields: fields["encoding"].update(tent_ends=fields["encoding"]["tent_ends"] + 1),
        lambda fields: fields["encoding"].update(whitener=torch.eye(99)),
        lambda fields: fields["likelihood"]["state"].update(shift=torch.zeros(2, dtype=torch.float64)),
    ],
)
def test_what_the_kernels_trust_is_checked_even_under_a_right_checksum(problem, tmp_path, monkeypatch, spoil):
    model = PBPRegressor(3, n_epochs=1, device="cpu").fit(*problem(20))
    spoil(spoilt := fields.of_model(model.model_))
    monkeypatch.setattr(fields, "of_model", lambda _model: spoilt)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "model")


@pytest.fixture
def interrupted(problem, tmp_path, monkeypatch):
    """A model whose fit stopped in its tenth epoch, and its data."""

    def start(data=None, make=PBPRegressor, **options):
        data = data or problem(400)
        model = make(checkpoint=tmp_path / "checkpoint", checkpoint_every=4, **{"n_epochs": 16} | options)
        end = cohort.Cohort.end

        def stop(self, epoch):
            if epoch == 9:
                raise KeyboardInterrupt
            end(self, epoch)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(cohort.Cohort, "end", stop)
            model.fit(*data)
        return model, *data

    return start


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 64, "refine_prior": True}, {"n_epochs": "auto", "n_estimators": 2}]
)
@pytest.mark.parametrize("kind", ["array", "frame"])
def test_a_resumed_fit_gives_the_same_result(interrupted, table, capsys, options, kind):
    model, X, y = interrupted(table(200) if kind == "frame" else None, random_state=0, **options)
    assert len(load(model.checkpoint).history_) == 8
    expected = clone(model).set_params(checkpoint=None).fit(X, y)
    model.set_params(verbose=True).fit(X, y)
    assert " 0/" not in capsys.readouterr().err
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


@pytest.mark.parametrize(
    ("change", "other"),
    [
        (lambda model, X, y: model.set_params(retention=0.5).fit(X, y), "retention"),
        (lambda model, X, y: model.set_params(n_epochs="auto").fit(X, y), "n_epochs"),
        (lambda model, X, y: model.set_params(random_state=1).fit(X, y), "random_state"),
        (lambda model, X, y: model.fit(X, y, groups=np.arange(len(y)) // 2), "groups"),
        (lambda model, X, y: model.fit(X, y, np.arange(len(y)) + 1), "data"),
        (lambda model, X, y: model.fit(X.astype("category"), y), "kinds of column"),
        (lambda model, X, y: model.fit(X, np.where(y, "yes", "no")), "targets"),
        (lambda model, X, y: PBPRegressor(**model.get_params()).fit(X, y), ".*likelihood"),
    ],
)
def test_a_checkpoint_knows_its_fit(interrupted, change, other):
    X = pd.DataFrame({"level": np.repeat([0, 1, 2], [30, 20, 10])})  # as categories, these keep their numbers
    model, X, y = interrupted((X, np.arange(60) % 7 < X.level.to_numpy()), PBPClassifier, hidden_layer_sizes=3)
    with pytest.raises(ValueError, match=f"unfinished fit with other {other}"):
        change(model, X, y)


def test_a_finished_checkpoint_gives_its_model_again_or_makes_way(problem, tmp_path):
    X, y = problem(50)
    model = PBPClassifier(3, n_epochs=2, checkpoint=tmp_path / "checkpoint")
    expected = model.fit(X, y > 100).predict_proba(X)
    np.testing.assert_array_equal(load(model.checkpoint).predict_proba(X), expected)
    np.testing.assert_array_equal(model.fit(X, y > 100).predict_proba(X), expected)
    assert model.fit(X, np.where(y > 100, "yes", "no")).classes_.tolist() == ["no", "yes"]
