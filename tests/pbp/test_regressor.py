import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from aebgpu import PBPClassifier, PBPRegressor, fit_many

BOTH = pytest.mark.parametrize("make", [PBPRegressor, PBPRegressor.paper], ids=["default", "paper"])
REPEATS = "Repeating a row changes the order of the rows and the folds, so the fits agree only statistically."


@parametrize_with_checks(
    [PBPRegressor(), PBPRegressor.paper(), PBPClassifier()],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": REPEATS for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_default_beats_the_paper_and_is_calibrated(problem, scores):
    X, y = problem(1000)
    default, paper = PBPRegressor(random_state=0).fit(X, y), PBPRegressor.paper(random_state=0).fit(X, y)
    assert scores(default)[0] < min(3.4, scores(paper)[0])
    assert scores(default)[1] > scores(paper)[1]
    X, y = problem(4000, seed=1)
    lower, upper = default.predict_distribution(X).interval(0.9)
    assert 0.87 < np.mean((lower < y) & (y < upper)) < 0.93


def test_noise_follows_the_inputs_for_each_target():
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (3000, 2))
    noise = np.c_[np.exp(X[:, 0]), np.full(len(X), 50.0)]
    y = X * [3, 400] + noise * random.standard_normal(X.shape)
    d = PBPRegressor(random_state=0).fit(X, y).predict_distribution(X)
    assert np.abs(np.log(np.sqrt(d.aleatoric_var) / noise)).mean(0).max() < 0.1


def test_uncertainty_grows_away_from_the_data():
    random = np.random.default_rng(0)
    x = random.uniform(-4, 4, (20, 1))
    model = PBPRegressor(hidden_layer_sizes=(100,), random_state=0).fit(
        x, x[:, 0] ** 3 + 3 * random.standard_normal(20)
    )
    d = model.predict_distribution([[0.0], [-8], [8], [1e6], [-1e30]])
    assert (d.epistemic_var[1:] > 9 * d.epistemic_var[0]).all()
    assert np.isfinite([d.mean, d.std, *d.interval()]).all()


def test_keeps_the_best_epoch(problem):
    X, y = problem(120)
    X = np.c_[X, np.random.default_rng(1).standard_normal((120, 60))]
    model = PBPRegressor(50, n_epochs=40, ramps=False, relevance=False, random_state=0).fit(X, y)  # it overfits
    losses = {entry["epoch"]: entry["validation_loss"] for entry in model.history_ if entry["validation_loss"]}
    assert model.best_epoch_ == min(losses, key=losses.get) < 40
    np.testing.assert_array_equal(clone(model).set_params(n_epochs=44).fit(X, y).predict(X), model.predict(X))


@BOTH
def test_a_seed_fixes_the_result(make, problem):
    X, y = problem(200)
    first, again, other = (make(random_state=seed, n_epochs=4).fit(X, y).predict(X) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other, rtol=1e-4)


def test_threads_do_not_change_the_result(problem):
    X, y = problem(3000)
    model = PBPRegressor(random_state=0, n_epochs=3, batch_size=64)
    expected = clone(model).fit(X, y).predict(X), clone(model).set_params(batch_size=1).fit(X, y).predict(X)
    torch.set_num_threads(3)
    try:
        got = clone(model).fit(X, y).predict(X), clone(model).set_params(batch_size=1).fit(X, y).predict(X)
    finally:
        torch.set_num_threads(1)
    np.testing.assert_allclose(got, expected, rtol=1e-5)


@BOTH
@pytest.mark.parametrize("backend", ["cuda", "torch"])
def test_backends_agree(make, backend, problem, use_backend):
    X, y = problem(40)
    model = make(hidden_layer_sizes=(9,), n_epochs=3, n_estimators=3, random_state=0, device="cpu")
    expected = clone(model).fit(X, y).predict(X, return_std=True)
    model.set_params(device=use_backend(backend))
    np.testing.assert_allclose(model.fit(X, y).predict(X, return_std=True), expected, rtol=1e-3)


def test_history_counts_skipped_updates(problem, capsys):
    X, y = problem(300)
    y[::100] += 500
    model = PBPRegressor.paper(n_epochs=5, verbose=True, random_state=0).fit(X, y)
    assert [entry["epoch"] for entry in model.history_] == [1, 2, 3, 4, 5]
    assert sum(entry["skipped_updates"] for entry in model.history_) > 0
    assert "5/5" in capsys.readouterr().err


@BOTH
def test_zero_weight_is_absence(make, problem):
    X, y = problem(200)
    weight = np.random.default_rng(0).integers(0, 3, len(y))
    model = make(n_epochs=4, random_state=0)
    expected = clone(model).fit(X[weight > 0], y[weight > 0], weight[weight > 0]).predict(X)
    np.testing.assert_array_equal(model.fit(X, np.where(weight, y, 1e6), weight).predict(X), expected)


@BOTH
@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_weights_count_by_their_ratios(make, batch_size, unit):
    random = np.random.default_rng(0)
    X, high = random.standard_normal((2000, 1)), random.random(2000) < 0.5
    y = high + random.standard_normal(2000)
    model = make(batch_size=batch_size, random_state=0).fit(X, y, unit * np.where(high, 4.0, 1.0))
    mean, std = model.predict(X, return_std=True)
    assert mean.mean() == pytest.approx(0.8, abs=0.1)
    assert std.mean() == pytest.approx(1.16**0.5, rel=0.07)


@BOTH
def test_very_uneven_weights_do_not_inflate_the_variances(make, problem, scores):
    X, y = problem(3000)
    model = make(relevance=False, random_state=0).fit(X, y, np.random.default_rng(0).lognormal(0, 1.5, len(y)))
    for view in model.model_.ensemble.views:
        assert (view.var * view.prior_precision(model.prior_var)).max() < 10 / model.prior_var
    assert scores(model)[0] < 3.7


def test_kinds_of_input_agree(problem):
    X, y = problem(100)
    model = PBPRegressor(n_epochs=3, random_state=0, device="cpu")
    expected = clone(model).fit(X, y).predict(X)
    frozen = np.asfortranarray(np.repeat(X, 2, axis=0))[::-2][::-1]
    frozen.flags.writeable = False
    for kind in (frozen, X.tolist(), X.astype(">f8"), pd.DataFrame(X, columns=list("abcd"))):
        np.testing.assert_allclose(clone(model).fit(kind, pd.Series(y)).predict(kind), expected, rtol=1e-6)

    tensor = torch.tensor(X, requires_grad=True)
    got = clone(model).fit(tensor, torch.tensor(y)).predict(tensor)
    torch.testing.assert_close(got, torch.tensor(expected))
    np.testing.assert_array_equal(tensor.detach(), X)
    assert model.fit(X, y[:, None]).predict(tensor.float()).dtype == torch.float32
    assert model.predict(X).shape == (100, 1)


def test_torch_settings_do_not_change_the_result(problem):
    X, y = problem(100)
    model = PBPRegressor(n_epochs=3, random_state=0)
    expected = clone(model).fit(X, y).predict(X)
    with torch.autocast("cpu"), torch.inference_mode():
        np.testing.assert_array_equal(model.fit(X, y).predict(X), expected)
    model.partial_fit(X, y)
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_array_equal(model.fit(X, y).predict(X), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.gpu
def test_device_arrays_stay_on_the_device(problem):
    import cupy

    X, y = problem(300)
    expected = PBPRegressor.paper(n_epochs=3, random_state=0, device="cpu").fit(X, y).predict(X)
    for convert in (cupy.asarray, lambda array: torch.tensor(array, device="cuda")):
        model = PBPRegressor.paper(n_epochs=3, random_state=0).fit(convert(X), convert(y))
        got = model.predict(convert(X))
        assert model.device_.type == "cuda"
        assert type(got) is type(convert(X))
        np.testing.assert_allclose(got.tolist(), expected, rtol=1e-3)


def test_model_selection(problem):
    X, y = problem(300)
    pipeline = make_pipeline(StandardScaler(), PBPRegressor.paper(n_epochs=5, random_state=0))
    search = GridSearchCV(pipeline, {"pbpregressor__hidden_layer_sizes": [(1,), (30,)]}, cv=3).fit(X, y)
    assert search.best_params_ == {"pbpregressor__hidden_layer_sizes": (30,)}
    assert cross_val_score(PBPRegressor(random_state=0), X, y, cv=3).min() > 0.85
    assert cross_val_score(make_pipeline(PBPClassifier(random_state=0)), X, y > 100, cv=3).min() > 0.8


@pytest.mark.parametrize("options", [{}, {"batch_size": 32}, {"refine_prior": True, "validation_fraction": 0}])
def test_fit_many_equals_fit(problem, options):
    datasets = [problem(rows, seed=rows) for rows in (1, 50, 333, 90)]
    datasets[1] += (np.linspace(0, 2, 50),)
    datasets[3] = datasets[3][0][:, :2], datasets[3][1]
    estimators = [PBPRegressor(n_epochs=6, random_state=seed, **options) for seed in range(4)]
    for estimator, dataset, model in zip(estimators, datasets, fit_many(estimators, datasets), strict=True):
        assert not hasattr(estimator, "model_")
        alone = estimator.fit(*dataset)
        assert model.best_epoch_ == alone.best_epoch_
        np.testing.assert_array_equal(model.predict(dataset[0], True), alone.predict(dataset[0], True))


def test_fit_many_repeats_one_of_either(problem):
    X, y = problem(30)
    model = PBPRegressor(n_epochs=1)
    for datasets in ((X, y), [(X, y)], (X.tolist(), y.tolist()), (X[:2].tolist(), y[:2].tolist())):
        assert len(fit_many([model] * 3, datasets)) == 3
    assert len(fit_many(model, ((X, y), (X, y)))) == len(fit_many(model, [[X.tolist(), y]] * 2)) == 2
    with pytest.raises(ValueError, match="3 estimators and 2 data sets"):
        fit_many([model] * 3, [(X, y)] * 2)
    with pytest.raises(ValueError, match="Fit 1: y contains NaN"):
        fit_many(model, [(X, y), (X, y * np.nan)])
