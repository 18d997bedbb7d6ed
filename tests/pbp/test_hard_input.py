import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from aebgpu import PBPRegressor
from aebgpu.ops import backend, cost
from aebgpu.pbp.training import cohort

BOTH = pytest.mark.parametrize("make", [PBPRegressor, PBPRegressor.paper], ids=["default", "paper"])


def assert_sane(model, X):
    mean, std = model.predict(X, return_std=True)
    assert np.isfinite([mean, std]).all()
    assert (std > 0).all()
    return mean, std


@BOTH
def test_offsets_units_and_constant_columns_change_nothing(make, problem):
    X, y = problem(300)
    X = np.c_[X, np.zeros(len(X))]
    expected, _ = assert_sane(make(random_state=0, n_epochs=5).fit(X, y), X)
    X = X * [1, 1e-30, 1e30, 1, 1] + [1e9, 0, 0, 0, 0.1]
    mean, _ = assert_sane(make(random_state=0, n_epochs=5).fit(X, y + 1e9), X)
    np.testing.assert_allclose(mean - 1e9, expected, atol=0.01)


@BOTH
@pytest.mark.parametrize("value", [0.0, 0.1, -3e-9, 7e12])
def test_constant_target(make, problem, value):
    X, _ = problem(200)
    mean, _ = assert_sane(make(random_state=0).fit(X, np.full(len(X), value)), X)
    np.testing.assert_allclose(mean, value, rtol=1e-5, atol=0 if value else 1e-5)


@BOTH
@pytest.mark.parametrize("rows", [1, 2, 3, 9])
def test_very_few_rows(make, problem, rows):
    X, y = problem(rows)
    model = make(random_state=0).fit(X, y)
    mean, std = assert_sane(model, X)
    assert (np.abs(mean - y) < 3 * std).all()
    assert_sane(model, problem(50, seed=1)[0])


@BOTH
def test_more_columns_than_rows(make):
    random = np.random.default_rng(0)
    y = random.standard_normal(140)
    X = y[:, None] + random.standard_normal((140, 3000))
    mean, _ = assert_sane(make(hidden_layer_sizes=10, n_epochs=10, random_state=0).fit(X[:40], y[:40]), X[40:])
    assert np.std(mean - y[40:]) < 0.4


@BOTH
@pytest.mark.parametrize("rows", [300, 3000])
def test_one_wild_target(make, problem, scores, rows):
    X, y = problem(rows)
    clean = scores(make(random_state=0).fit(X, y))
    y[17] += 1000 * y.std()
    with pytest.warns(UserWarning, match="Left out 1 of .* row 17"):
        rmse, log_likelihood = scores(make(random_state=0).fit(X, y))
    assert rmse < 1.3 * clean[0]
    assert log_likelihood > clean[1] - 0.5


@BOTH
@pytest.mark.parametrize("target", ["30% claims", "1% claims", "counts", "log-normal"])
def test_a_skewed_target_keeps_its_mean_and_variance(make, target):
    random = np.random.default_rng(0)
    X = random.standard_normal((8000, 3))
    level, sizes = np.exp(0.5 * X[:, 0]), random.lognormal(0, 0.5, len(X))
    y = {
        "30% claims": sizes * (random.random(len(X)) < 0.3 * level),
        "1% claims": sizes * (random.random(len(X)) < 0.01 * level),
        "counts": random.poisson(0.1 * level),
        "log-normal": level * sizes**2,
    }[target]
    d = make(random_state=0).fit(X[:4000], y[:4000]).predict_distribution(X[4000:])
    assert d.mean.mean() == pytest.approx(y[:4000].mean(), rel=0.12)
    assert np.sqrt(np.mean(d.std**2)) == pytest.approx(np.std(d.mean - y[4000:]), rel=0.35)
    assert d.log_prob(y[4000:]).mean() > norm(y.mean(), y.std()).logpdf(y[4000:]).mean() - 0.1


@pytest.mark.parametrize("batch_size", [1, 64])
def test_no_noise_and_heavy_tails(problem, batch_size):
    X, _ = problem(1000)
    model = PBPRegressor(hidden_layer_sizes=8, n_epochs=300, n_estimators=2, batch_size=batch_size, random_state=0)
    mean, _ = assert_sane(model.fit(X, X[:, 0]), X)
    assert np.std(mean - X[:, 0]) < 0.01
    assert_sane(model.fit(X, np.ones(len(X))), X)
    mean, _ = assert_sane(model.fit(X, 5 * X[:, 0] + np.random.default_rng(0).standard_cauchy(len(X))), X)
    assert np.median(np.abs(mean - 5 * X[:, 0])) < 1


def test_an_unseen_category_predicts_like_the_others(problem):
    X, y = problem(1500)
    X = np.c_[X, np.eye(3)[np.arange(len(X)) % 3]]
    model = PBPRegressor(random_state=0).fit(X, y)
    X[:, 4:] = 0
    assert np.std(model.predict(X) - y) < 4


@given(
    rows=st.integers(1, 40),
    columns=st.integers(1, 6),
    dtype=st.sampled_from([np.int8, np.uint64, np.float16, np.float32, bool]),
    batch_size=st.sampled_from([1, 2, 1000, "auto"]),
    paper=st.booleans(),
    members=st.integers(1, 10),
)
def test_any_small_table(rows, columns, dtype, batch_size, paper, members):
    table = np.random.default_rng(rows).poisson(1, (rows, columns + 1)).astype(dtype)
    make = PBPRegressor.paper if paper else PBPRegressor
    model = make(hidden_layer_sizes=(7, 3), batch_size=batch_size, n_estimators=members, random_state=0)
    assert_sane(model.fit(table[:, 1:], table[:, 0]), table[:, 1:] + 1.0)


def spoiled(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: (spoiled(X, (7, 2), np.inf), y), "X contains infinity in row 7, column 2"),
        (lambda X, y: (torch.tensor(spoiled(X, (3, 0), -np.inf)), y), "X contains infinity in row 3, column 0"),
        (lambda X, y: (X, spoiled(y, 29, np.nan)), "y contains NaN in row 29"),
        (lambda X, y: (X * 1e200, y), "too large"),
        (lambda X, y: (np.ma.masked_less(X, 0), y), "masked"),
        (lambda X, y: (X[:0], y[:0]), "0 sample"),
        (lambda X, y: (torch.empty(0, 4), y[:0]), r"shape \(0, 4\)"),
        (lambda X, y: (X[:, 0], y), "Reshape your data"),
        (lambda X, y: (X, y[1:]), "30 and 29"),
        (lambda X, y: (X.astype(str), y), "strings"),
        (lambda X, y: (X, y, -np.ones(30)), "cannot be negative"),
        (lambda X, y: (X, y, np.zeros(30)), "positive weight"),
        (lambda X, y: (X, y, np.ones(3)), "one weight a row"),
    ],
)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_bad_data_leave_the_model(problem, change, message, method):
    X, y = problem(30)
    model = PBPRegressor(n_epochs=2).fit(X, y)
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(*change(X, y))
    assert all(vars(model)[name] is value for name, value in before.items())


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_an_interruption_leaves_the_model(problem, monkeypatch, method):
    X, y = problem(30)
    model = PBPRegressor(n_epochs=2, warm_start=True).fit(X, y)
    expected = model.predict(X, return_std=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cohort.Cohort, "end", interrupt)  # after the rows have changed the weights
    with pytest.raises(KeyboardInterrupt):
        getattr(model, method)(X * 2, y)
    np.testing.assert_array_equal(model.predict(X, return_std=True), expected)
    assert len(model.history_) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_layer_sizes": ()}, "1 to 32 widths"),
        ({"hidden_layer_sizes": (10**9,)}, "1 to 16,384"),
        ({"hidden_layer_sizes": (16_000, 16_000)}, "limit is 67,108,864"),
        ({"n_epochs": 0}, "n_epochs"),
        ({"batch_size": "big"}, "unless it is 'auto'"),
        ({"retention": float("nan")}, "retention"),
        ({"whiten": "no"}, "True or False"),
        ({"device": "tpu"}, "'auto', 'cpu', 'cuda'"),
    ],
)
def test_bad_parameters(problem, options, message):
    with pytest.raises(ValueError, match=message):
        PBPRegressor(**options).fit(*problem(10))


def test_unfitted_and_mismatched(problem, tmp_path):
    X, y = problem(10)
    model = PBPRegressor(n_epochs=1)
    for call in (lambda: model.predict(X), model.sample_functions, model.to_module, lambda: model.save(tmp_path / "m")):
        with pytest.raises(NotFittedError, match="Call fit"):
            call()
    with pytest.raises(ValueError, match="has 3 features"):
        model.fit(X, y).predict(X[:, 1:])
    with pytest.raises(ValueError, match="n_estimators 8, and cannot go on with 2"):
        model.set_params(n_estimators=2).partial_fit(X, y)


def test_cuda_that_cannot_run(problem, monkeypatch):
    model = PBPRegressor(device="cuda", n_epochs=1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(RuntimeError, match=r"sees 0 CUDA GPUs.*device='cpu'"):
        model.fit(*problem(10))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cost, "gpu_is_quicker", lambda _work: True)
    monkeypatch.setattr(backend, "_LIBRARIES", {"cuda": "absent_cupy"})
    monkeypatch.setattr(backend, "missing_library", backend.missing_library.__wrapped__)
    with pytest.raises(RuntimeError, match="pip install cupy-cuda"):
        model.fit(*problem(10))
    with pytest.warns(RuntimeWarning, match="pip install cupy-cuda"):
        assert clone(model).set_params(device="auto").fit(*problem(10)).device_.type == "cpu"
