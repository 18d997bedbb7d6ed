"""The many forms in which pandas, torch and scikit-learn users hand things over."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import accuracy_score, r2_score

from aebgpu import PBPClassifier, PBPRegressor, fit_many, load

QUICK = {"n_epochs": 2, "n_estimators": 2, "random_state": 0}


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")], ids=["inference", "device"])
def test_the_modes_of_torch_change_nothing(problem, tmp_path, mode):
    X, y = problem(100)

    def use():
        PBPRegressor(batch_size=16, refine_prior=True, **QUICK).fit(X, y).partial_fit(X, y).save(tmp_path / "model")
        model, (classifier,) = load(tmp_path / "model"), fit_many(PBPClassifier(**QUICK), (X, y > 100))
        d, f = model.predict_distribution(X), model.sample_functions(1, random_state=0)
        values = [d.std, d.log_prob(y), d.quantile(0.2), d.sample(1, random_state=0)[0], f(X)[0]]
        return f, model.to_module(), [*values, classifier.predict_distribution(X).epistemic_entropy]

    with mode():
        f, module, values = use()
    expected_f, expected_module, expected = use()
    np.testing.assert_array_equal(values, expected)
    x = torch.tensor(X, requires_grad=True)
    for found, wanted in [(f(x), expected_f(x)), (module(x).mean, expected_module(x).mean)]:
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, wanted)))


def test_a_model_moves_to_a_device_once_and_pickles_without_the_copy(problem):
    estimator = PBPRegressor(device="cpu", **QUICK).fit(*problem(30))
    elsewhere = torch.device("meta")
    before = pickle.dumps(estimator)
    moved = estimator.model_.to(elsewhere)
    assert moved.scaling.encoding.whitener.device == elsewhere
    assert estimator.model_.to(elsewhere) is moved
    assert len(pickle.dumps(estimator)) == len(before)


def test_bfloat16_and_tensors_with_gradients(problem):
    X, y = (torch.tensor(each).bfloat16().requires_grad_() for each in problem(60))
    weight, labels = torch.arange(60).bfloat16(), (y > 100).bfloat16()
    for model, target, metric in [(PBPRegressor, y, r2_score), (PBPClassifier, labels, accuracy_score)]:
        x, t, w = (each.detach().double().numpy() for each in (X, target, weight))
        expected = metric(t, model(**QUICK).fit(x, t, w).predict(x), sample_weight=w)
        assert model(**QUICK).fit(X, target, weight).score(X, target, weight) == pytest.approx(expected)


@pytest.mark.parametrize(("dtype", "labels"), [("Int64", [2**60, 2**60 + 1]), ("boolean", [False, True])])
def test_nullable_labels_keep_their_type(problem, dtype, labels):
    model = PBPClassifier(**QUICK).fit(problem(20)[0], pd.Series(labels * 10, dtype=dtype))
    np.testing.assert_array_equal(model.classes_, np.array(labels), strict=True)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (pd.Series(["a", "b", None, "a"], dtype="string"), "no label in row 2"),
        (pd.Series([1, None, 0, 1], dtype="Int64"), "no label in row 1"),
        (np.array([0.1, 0.7, 2.5, 3.1], object), "continuous"),
    ],
)
def test_labels_that_are_none(problem, labels, message):
    with pytest.raises(ValueError, match=message):
        PBPClassifier(**QUICK).fit(problem(4)[0], labels)


def test_a_gap_in_a_nullable_column_is_one_in_an_array(problem):
    X, y = problem(30)
    frame = pd.DataFrame(X.copy(), index=range(100, 130)).astype({2: "Float64"})
    frame.iloc[7, 2] = pd.NA
    X[7, 2] = np.nan
    expected = PBPRegressor(**QUICK).fit(X, y).predict(X)
    np.testing.assert_array_equal(PBPRegressor(**QUICK).fit(frame, y).predict(frame), expected)


def test_values_whose_squares_do_not_fit_are_refused(problem):
    X, y = problem(30)
    with pytest.raises(ValueError, match="too small to square"):
        PBPRegressor(**QUICK).fit(X, y * 1e-200)
    model = PBPRegressor(**QUICK).fit(X, y)
    X[3, 2] = np.nan_to_num(np.inf)
    with pytest.raises(ValueError, match=r"too large to use.*row 3, column 2"):
        model.predict(X)


def test_fit_many_of_nothing_is_nothing(problem):
    assert fit_many(PBPRegressor(), []) == fit_many([], problem(5)) == []
    with pytest.raises(ValueError, match="2 estimators and 0 data sets"):
        fit_many([PBPRegressor()] * 2, [])


def test_widths_given_as_a_range_are_saved(problem, tmp_path):
    PBPRegressor(range(5, 3, -1), **QUICK).fit(*problem(10)).save(tmp_path / "model")
    assert load(tmp_path / "model").hidden_layer_sizes == (5, 4)


def test_a_checkpoint_that_cannot_be_written_fails_before_training(problem, tmp_path):
    with pytest.raises(ValueError, match="path of a file"):
        PBPRegressor(checkpoint=True).fit(*problem(10))
    with pytest.raises(FileNotFoundError, match="Cannot write the checkpoint"):
        PBPRegressor(checkpoint=tmp_path / "absent" / "checkpoint").fit(*problem(10))


def test_a_warm_start_does_not_resume_another_models_checkpoint(problem, tmp_path):
    model = PBPRegressor(warm_start=True, **QUICK)
    X, y = problem(50)
    for earlier in (problem(50, seed=1), problem(50, seed=2)):
        resumed = clone(model).fit(*earlier).set_params(checkpoint=tmp_path / "checkpoint").fit(X, y)
        np.testing.assert_array_equal(resumed.predict(X), clone(model).fit(*earlier).fit(X, y).predict(X))
