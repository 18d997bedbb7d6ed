"""What the manual promises of the defaults, on small tables whose right answer is known, each on several seeds."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_diabetes

from aebgpu import PBPClassifier, PBPRegressor
from tests.marks import exhaustive


@pytest.fixture(params=[11, *exhaustive(12)])
def random(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def make(random):
    return lambda *sizes: PBPRegressor(*sizes, random_state=int(random.integers(1000)))


@pytest.fixture
def curved(random):
    """The best R² is 0.875."""

    def draw(rows):
        X = random.standard_normal((rows, 8))
        return X, X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] / 2 + random.normal(0, 0.5, rows)

    return draw


def coverage(model, X, y):
    lower, upper = model.predict_distribution(X).interval(0.9)
    return np.mean((lower <= y) & (y <= upper))


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def streamed(model, X, y):
    for start in range(0, len(y), 10):
        model.partial_fit(X[start : start + 10], y[start : start + 10])
    return model


def test_one_wild_input_changes_little(make, curved):
    X, y = curved(1000)
    clean = make().fit(X, y)
    X[0, 0] = -9999
    spoilt = make().fit(X, y)
    new_X, new_y = curved(2000)
    assert spoilt.score(new_X, new_y) > clean.score(new_X, new_y) - 0.03
    stds = [np.median(model.predict(new_X, return_std=True)[1]) for model in (spoilt, clean)]
    assert stds[0] == pytest.approx(stds[1], rel=0.1)


@pytest.mark.parametrize("count", [1, 6, 150])
def test_placeholder_targets_are_left_out_and_reported(make, curved, count):
    X, y = curved(1000)
    y[:count] = -9999
    with pytest.warns(UserWarning, match=f"Left out {count} of 1,000 rows.*-9999"):
        model = make().fit(X, y)
    assert model.score(*curved(2000)) > 0.75


def test_twin_columns_that_disagree_get_a_believable_mean_and_more_doubt(make, random):
    X = random.standard_normal((2500, 5))
    X[:, 1] = X[:, 0] + 0.01 * X[:, 1]
    y = X[:, 0] + random.normal(0, 0.5, len(X))
    model = make().fit(X[:1500], y[:1500])
    X[::20, 1] = 0
    assert model.score(X[1500:], y[1500:]) > 0.75
    agreeing, disagreeing = model.predict_distribution([[2, 2, 0, 0, 0], [2, -2, 0, 0, 0]]).epistemic_var
    assert disagreeing > 10 * agreeing


def test_three_columns_among_500_are_found(make, random):
    X = random.standard_normal((800, 500))
    y = X[:, :3].sum(1) + random.normal(0, 0.3, len(X))
    model = make().fit(X[:300], y[:300])
    assert rmse(model, X[300:], y[300:]) < 0.6
    assert model.feature_importances_[:3].sum() > 0.8


def test_three_periods_of_a_sine(make, random):
    X = random.uniform(0, 20, (3000, 1))
    y = np.sin(X[:, 0]) + random.normal(0, 0.1, len(X))
    assert rmse(make().fit(X[:2000], y[:2000]), X[2000:], y[2000:]) < 0.12


@pytest.mark.parametrize("depth", [8, 16])
def test_deep_networks_learn(make, curved, depth):
    assert make((30,) * depth).fit(*curved(500)).score(*curved(2000)) > 0.6


def test_a_straight_line_goes_on_beyond_the_rows(make, random):
    X = random.uniform(0, 10, (500, 1))
    model = make().fit(X, 3 * X[:, 0] - 5 + random.normal(0, 0.3, len(X)))
    np.testing.assert_allclose(model.predict([[-2], [12]]), [-11, 31], atol=1)


def test_the_doubt_takes_over_where_the_mean_levels_off(make, random):
    X = random.uniform(-1, 1, (500, 2))
    model = make().fit(X, 2 * X[:, 0] + random.normal(0, 0.1, len(X)))
    far = np.array([-7, -3, -2, 2, 3, 5, 10])
    assert coverage(model, np.c_[far, 0 * far], 2 * far) == 1
    assert model.predict([[0, 10]], return_std=True)[1] < 1  # a column that does not matter adds little


def test_a_far_row_gets_a_believable_mean_more_doubt_and_no_more_noise(make, curved):
    X, y = curved(500)
    model = make().fit(X, y)
    near = model.predict_distribution(X)
    far = model.predict_distribution(1e6 * X[:50])
    assert np.abs(far.mean).max() < 10 * np.abs(y).max()
    assert far.epistemic_var.min() > 3 * np.median(near.epistemic_var)
    assert far.aleatoric_var.max() < 5 * near.aleatoric_var.max()


@pytest.mark.parametrize("kind", ["ten events", "claims"])
def test_rare_and_skewed_targets_keep_their_total(make, random, kind):
    X = random.standard_normal((6000, 6))
    risk = np.exp(X[:, 0])
    if kind == "claims":
        y = (random.random(len(X)) < 0.05 * risk**0.5) * random.lognormal(7, 2, len(X))
    else:
        y = np.zeros(len(X))
        y[random.choice(len(X), 10, replace=False, p=risk / risk.sum())] = 1
    assert make().fit(X, y).predict(X).sum() == pytest.approx(y.sum(), rel=0.03)


def test_intervals_stay_within_the_bounds_of_counts_and_shares(make, random):
    X = random.standard_normal((1000, 4))
    y = np.c_[random.poisson(np.exp(X[:, 0] - 1)), expit(3 * X[:, 0] + random.standard_normal(len(X)))]
    lower, upper = make().fit(X, y).predict_distribution(2 * X).interval(0.99)
    assert lower.min() >= 0
    assert upper[:, 1].max() <= 1 < upper[:, 0].max()


def test_copies_of_rows_do_not_narrow_the_intervals(make):
    X, y = load_diabetes(return_X_y=True)
    assert coverage(make().fit(X[:300].repeat(5, 0), y[:300].repeat(5)), X[300:], y[300:]) > 0.85


def test_groups_give_intervals_for_new_subjects(make, random):
    def visits(subjects, times):
        subject = np.arange(subjects).repeat(times)
        X = np.c_[random.standard_normal((subjects, 6))[subject], random.standard_normal((len(subject), 2))]
        return X, X[:, 0] + X[:, 6] + random.normal(0, 0.7, subjects)[subject] + random.normal(0, 0.3, len(X)), subject

    shares = []
    for _ in range(3):  # a hundred subjects leave the scale of their noise unsure
        X, y, subject = visits(100, 10)
        shares.append(coverage(make().fit(X, y, groups=subject), *visits(1000, 3)[:2]))
    assert np.mean(shares) > 0.85


def test_tiny_weights_calibrate_as_absent_rows_do(make, curved):
    weight = np.where(np.arange(1000) < 900, 1e-6, 1)
    assert np.mean([coverage(make().fit(*curved(1000), weight), *curved(1000)) for _ in range(3)]) > 0.85


@pytest.mark.parametrize("rows", [6, 12])
def test_a_handful_of_rows_is_calibrated_on_average(make, random, rows):
    shares = []
    for X in random.standard_normal((12, 200, 2)):
        y = X[:, 0] + random.standard_normal(len(X))
        shares.append(coverage(make().fit(X[:rows], y[:rows]), X[rows:], y[rows:]))
    assert np.mean(shares) > 0.86


def test_intervals_cover_between_and_beyond_two_clusters(make, random):
    def wave(x):
        return x[:, None], np.sin(2 * x) + random.normal(0, 0.1, len(x))

    model = make().fit(*wave(random.uniform(1.5, 3, 400) * random.choice([-1, 1], 400)))
    assert coverage(model, *wave(np.linspace(-1.2, 1.2, 200))) > 0.8
    assert coverage(model, *wave(np.linspace(3.2, 4.5, 200))) > 0.8


def test_a_classifier_doubts_far_rows(random):
    X, y = load_breast_cancer(return_X_y=True)
    model = PBPClassifier(random_state=int(random.integers(1000))).fit(X[:400], y[:400])
    near, far = (model.predict_distribution(factor * X[400:]).epistemic_entropy.mean() for factor in (1, 10))
    assert far > near


def test_one_pass_comes_close_to_a_fit(make, curved):
    X, y = curved(1000)
    new = curved(2000)
    assert streamed(make(), X, y).score(*new) > make().fit(X, y).score(*new) - 0.05


def test_a_stream_survives_a_start_of_zeros(make, random):
    X = random.standard_normal((3000, 5))
    y = (X[:, 0] > 1) * 1.0
    models = make(), make().partial_fit(random.standard_normal((100, 5)), np.zeros(100))
    fresh, misled = (streamed(model, X[:2000], y[:2000]).score(X[2000:], y[2000:]) for model in models)
    assert misled > fresh - 0.05


def test_a_stream_follows_a_change_of_sign(make, random):
    X = random.standard_normal((3000, 5))
    y = (X[:, 0] + np.sin(2 * X[:, 1])) * np.where(np.arange(len(X)) < 1000, 1, -1) + random.normal(0, 0.3, len(X))
    assert rmse(streamed(make(), X[:2000], y[:2000]), X[2000:], y[2000:]) < 2 * 0.3


def test_a_wild_value_on_one_side_leaves_the_doubt_on_the_other(make, random):
    X = random.standard_normal((500, 2))
    y = 2 * X[:, 0] + random.normal(0, 0.3, len(X))
    X[0, 0] = -9999
    assert coverage(make().fit(X, y), np.array([[10.0, 0], [20, 0]]), np.array([20, 40])) == 1


def test_nines_among_a_few_ratings_are_placeholders(make, random):
    y = np.r_[[-9999] * 6, random.integers(1, 6, 294)]
    with pytest.warns(UserWarning, match="Left out 6 of 300"):
        model = make().fit(random.standard_normal((300, 2)), y)
    assert model.predict([[0, 0]]) == pytest.approx(3, abs=0.4)


def test_equal_effects_are_equally_important_whatever_their_shape(make, random):
    X = np.c_[
        random.standard_normal(1000), random.random(1000) < 0.5, random.lognormal(0, 2, 1000), random.random(1000)
    ]
    y = X[:, 0] + 2 * X[:, 1] + np.log(X[:, 2]) / 2 + random.normal(0, 0.3, len(X))
    np.testing.assert_allclose(make().fit(X, y).feature_importances_, [1 / 3, 1 / 3, 1 / 3, 0], atol=0.1)


def test_separable_classes_stay_sure_up_to_the_edge_of_the_rows(random):
    X = random.standard_normal((600, 2))
    model = PBPClassifier(random_state=0).fit(X, X[:, 0] > 0)
    assert model.predict_proba([[2, 0], [X[:, 0].max(), 0]])[:, 1].min() > 0.9


def test_two_large_groups_do_not_widen_the_intervals_by_themselves(make, curved):
    model = make().fit(*curved(1500), groups=np.arange(1500) % 2)
    assert coverage(model, *curved(2000)) < 0.94


@pytest.mark.parametrize("how", ["warm_start", "partial_fit"])
def test_a_trend_is_followed_as_the_rows_grow(make, random, how):
    X = np.c_[np.arange(2050.0), random.standard_normal(2050)]
    y = X[:, 0] / 1000 + X[:, 1] + random.normal(0, 0.3, len(X))
    model = make().set_params(warm_start=True).fit(X[:400], y[:400])
    model = streamed(model, X[400:2000], y[400:2000]) if how == "partial_fit" else model.fit(X[:2000], y[:2000])
    assert rmse(model, X[2000:], y[2000:]) < 0.45
    assert model.predict(X[2000:], return_std=True)[1].max() < 0.6


def test_a_warm_start_learns_gaps_that_are_new(make, curved):
    X, y = curved(1200)
    X[600::2, 7] = np.nan
    model = make().set_params(warm_start=True).fit(X[:600], y[:600]).fit(X, y)
    assert model.model_.scaling.rows == 1200


@pytest.mark.parametrize("rows", [1, 100])
def test_a_stream_after_a_fit_keeps_a_skewed_targets_total(make, random, rows):
    X = random.standard_normal((2300, 3))
    y = (random.random(len(X)) < 0.1) * random.lognormal(X[:, 0] / 2, 1)
    model = make().fit(X[:2000], y[:2000])
    for start in range(2000, 2300, 100):
        for first in range(start, start + 100, rows):
            model.partial_fit(X[first : first + rows], y[first : first + rows])
        assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.4)
