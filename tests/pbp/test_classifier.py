import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import log_loss

from aebgpu import PBPClassifier, load


def blobs(rows, classes, seed=0):
    """Overlapping Gaussians on a circle, with each row's true class probabilities."""
    random = np.random.default_rng(seed)
    angles = 2 * np.pi * np.arange(classes) / classes
    centres = 1.5 * np.c_[np.cos(angles), np.sin(angles)]
    y = random.integers(classes, size=rows)
    X = centres[y] + random.standard_normal((rows, 2))
    return X, y, softmax(X @ centres.T, axis=1)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("how", ["fit", "batches", "stream"])
def test_probabilities_are_nearly_the_true_ones(classes, how):
    X, y, _ = blobs(2000, classes)
    model = PBPClassifier(batch_size=128 if how == "batches" else "auto", random_state=0)
    if how == "stream":
        for rows in np.split(np.arange(2000), [5, *range(20, 2000, 20)]):
            model.partial_fit(X[rows], y[rows], classes=np.arange(classes))
    else:
        model.fit(X, y)
    X, y, truth = blobs(5000, classes, seed=1)
    assert log_loss(y, model.predict_proba(X)) < log_loss(y, truth) + (0.04 if how == "stream" else 0.02)  # one pass


@pytest.mark.parametrize("classes", [2, 3])
def test_uncertainty_splits_into_the_models_and_the_datas(classes):
    centre = [[0.0, 0.0]]
    few, many = (PBPClassifier(random_state=0).fit(*blobs(rows, classes)[:2]) for rows in (30, 3000))
    d = many.predict_distribution(centre)
    assert d.aleatoric_entropy[0] == pytest.approx(np.log(classes), abs=0.03)
    assert 0 < 3 * d.epistemic_entropy[0] < few.predict_distribution(centre).epistemic_entropy[0]
    np.testing.assert_allclose(d.aleatoric_entropy + d.epistemic_entropy, d.entropy)
    X = blobs(20, classes, seed=2)[0]
    np.testing.assert_allclose(many.sample_functions(2000, random_state=0)(X).mean(0), many.predict_proba(X), atol=0.02)
    assert many.to_module()(torch.tensor(X)).mean.shape == (20, 1 if classes == 2 else 3)


@pytest.mark.parametrize(
    "names",
    [
        np.array(["=a", "é", "c"]),
        np.array(["x", "y", "z"], object),
        np.array([b"x", b"\xff", b"z"]),
        np.array([-5, 2**62, 2**62 + 1]),
        np.array([0.0, 2.0, 7.0]),
        np.array([True, False]),
        np.array(["2020-01-01", "2021-05-05"], "datetime64[ns]"),
    ],
    ids=lambda names: str(names.dtype),
)
def test_labels_of_any_type_survive_saving(names, tmp_path):
    X, y, truth = blobs(300, len(names))
    model = PBPClassifier(n_epochs=5, random_state=0).fit(X, names[y])
    model.save(tmp_path / "model")
    predicted = load(tmp_path / "model").predict(X)
    assert predicted.dtype == names.dtype
    assert np.mean(predicted == names[truth.argmax(1)]) > 0.9


def test_tensors_and_categoricals():
    X, y, _ = blobs(100, 3)
    model = PBPClassifier(n_epochs=2, random_state=0, device="cpu")
    expected = model.fit(X, pd.Series(y, dtype="category")).predict(X)
    got = model.fit(torch.tensor(X), torch.tensor(y)).predict(torch.tensor(X))
    torch.testing.assert_close(got, torch.tensor(expected))


def test_same_units_keeps_faint_columns_faint():
    X, y, _ = blobs(200, 2)
    X = np.c_[X, 1e-3 * np.random.default_rng(1).standard_normal((200, 100))]
    shared, own = (
        PBPClassifier(same_units=each, relevance=False, random_state=0).fit(X[:100], y[:100]) for each in (True, False)
    )
    assert log_loss(y[100:], shared.predict_proba(X[100:])) < 0.7 * log_loss(y[100:], own.predict_proba(X[100:]))


def test_weights_shift_the_odds():
    random = np.random.default_rng(0)
    X, y = random.standard_normal((2000, 2)), random.integers(2, size=2000)
    model = PBPClassifier(random_state=0).fit(X, y, sample_weight=1 + 2 * y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.75, abs=0.03)


def test_a_class_with_one_row_and_separable_classes():
    X = np.r_[np.linspace(-2, -1, 50), np.linspace(1, 2, 50), 9][:, None]
    y = np.r_[np.zeros(50), np.ones(50), 2]
    probs = PBPClassifier(n_epochs=300, random_state=0).fit(X, y).predict_proba(np.r_[X, [[1e20]]])
    assert np.isfinite(probs).all()
    assert (probs[np.arange(100), y[:100].astype(int)] > 0.9).all()


def test_bad_labels():
    X, y, _ = blobs(30, 2)
    with pytest.raises(ValueError, match="only one class"):
        PBPClassifier().fit(X, np.zeros(30))
    with pytest.raises(ValueError, match="classes must be passed"):
        PBPClassifier().partial_fit(X, y)
    with pytest.raises(ValueError, match="no label in row 1"):
        PBPClassifier().fit(X, np.array(["a", None] * 15))
    with pytest.raises(ValueError, match="cannot be sorted"):
        PBPClassifier().fit(X, np.array(["a", 1] * 15, object))
    model = PBPClassifier().partial_fit(X, y, classes=[0, 1, 2])
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match=r"labels \[3\], which are not among"):
        model.partial_fit(X, y * 3)
    with pytest.raises(ValueError, match="not the same as on the first call"):
        model.partial_fit(X, y, classes=[0, 1])
    np.testing.assert_array_equal(model.predict_proba(X), expected)


def test_late_classes_are_learnt_as_well_as_early_ones():
    random, y = np.random.default_rng(0), np.arange(6000) % 100
    X = random.standard_normal((100, 12))[y] + 0.7 * random.standard_normal((6000, 12))
    model = PBPClassifier(n_epochs=10, n_estimators=2, random_state=0).fit(X[:4000], y[:4000])
    right = model.predict(X[4000:]) == y[4000:]
    assert right[y[4000:] > 40].mean() > 0.75
    assert right[y[4000:] <= 40].mean() > 0.75
