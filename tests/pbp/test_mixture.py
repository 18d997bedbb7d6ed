"""Every method of a `Mixture` against sums and integrals of its `cdf`, for each kind of target."""

import functools

import numpy as np
import pytest
import torch
from scipy.special import expit

from aebgpu import PBPRegressor

PLACES = np.array([[-2.0, 0], [-1, 1], [0, -1], [0.5, 0], [2, 1], [6, -6]])
SAMPLERS = {
    "real": lambda x, random: x + np.exp(x / 3) * random.standard_t(4, len(x)),
    "positive": lambda x, random: (random.random(len(x)) < expit(2 * x)) * random.gamma(2, np.exp(x / 2)),
    "count": lambda x, random: random.poisson(np.exp(1.2 * x)),
    "share": lambda x, random: (expit(2 * x) + 0.15 * random.standard_normal(len(x))).clip(0, 1),
}
CASES = [*((name, name) for name in SAMPLERS), *(("auto", name) for name in SAMPLERS)]
pytestmark = pytest.mark.parametrize(("target", "data"), CASES)


@functools.cache
def fitted(target, data):
    random = np.random.default_rng(0)
    X = random.standard_normal((600, 2))
    model = PBPRegressor(20, n_epochs=15, n_estimators=3, target=target, random_state=0, device="cpu")
    return model.fit(X, SAMPLERS[data](X[:, 0], random))


def along(model, method, grid):
    """`method` at a `grid` (points, places) of values."""
    d = model.predict_distribution(np.tile(PLACES, (len(grid), 1)))
    return getattr(d, method)(grid.ravel()).reshape(grid.shape)


@functools.cache
def cells(target, data):
    """Edges (points, places) that hold all the mass, and the cdf at them. A bound has an edge on each side."""
    model = fitted(target, data)
    d = model.predict_distribution(PLACES)
    if target == "count":
        edges = np.tile(np.arange(-1.0, 3000)[:, None], len(PLACES))
    else:
        edges = d.mean + 0.05 * d.std * np.sinh(np.linspace(-10, 10, 6001))[:, None]
        edges = np.sort(np.r_[edges, np.tile([[-1e-12], [0], [1 - 1e-12], [1]], len(PLACES))], axis=0)
    cdf = along(model, "cdf", edges)
    np.testing.assert_allclose(cdf[[0, -1]].T, [[0, 1]] * len(PLACES), atol=1e-6)
    assert (np.diff(cdf, axis=0) > -1e-7).all()
    return edges, cdf


def middles(edges):
    return (edges[1:] + edges[:-1]) / 2


def test_the_mean_and_the_std_are_those_of_the_cdf(target, data):
    d = fitted(target, data).predict_distribution(PLACES)
    edges, cdf = cells(target, data)
    values = edges[1:] if target == "count" else middles(edges)
    mass = np.diff(cdf, axis=0)
    mean = (mass * values).sum(0)
    std = np.sqrt((mass * (values - mean) ** 2).sum(0))
    np.testing.assert_allclose((mean - d.mean) / d.std, 0, atol=0.01)
    np.testing.assert_allclose(std, d.std, rtol=0.02)


def test_quantiles_invert_the_cdf_within_the_support(target, data):
    d = fitted(target, data).predict_distribution(PLACES)
    levels = [1e-4, 0.05, 0.3, 0.5, 0.9, 0.999]
    quantiles = d.quantile(levels)
    for level, quantile in zip(levels, quantiles, strict=True):
        assert (d.cdf(quantile) >= level - 1e-6).all()
        assert (d.cdf(quantile - 1e-7 * d.std) <= level + 1e-6).all()
    assert (quantiles.min() >= 0) == (data != "real")
    assert (quantiles.max() <= 1) == (data == "share")
    assert (quantiles == quantiles.round()).all() == (target == "count")


def test_samples_follow_the_cdf(target, data):
    draws = fitted(target, data).predict_distribution(PLACES).sample(40_000, random_state=0)
    edges, cdf = cells(target, data)
    for place, own in enumerate(np.sort(draws.T)):
        below = own.searchsorted(edges[:, place], "right") / len(own)
        assert np.abs(below - cdf[:, place]).max() < 0.01  # Kolmogorov's bound at a level of 0.001


def test_crps_is_its_integral(target, data):
    d = fitted(target, data).predict_distribution(PLACES)
    edges, cdf = cells(target, data)
    heights = cdf[:-1] if target == "count" else middles(cdf)
    for y in (*d.quantile([0.02, 0.5, 0.97]), d.mean + 0.3 * d.std, np.full(len(PLACES), -0.5), d.mean + 30 * d.std):
        before = np.diff(np.minimum(edges, y), axis=0)
        after = np.diff(np.maximum(edges, y), axis=0)
        outside = np.maximum(edges[0] - y, 0) + np.maximum(y - edges[-1], 0)
        exact = (before * heights**2 + after * (1 - heights) ** 2).sum(0) + outside
        np.testing.assert_allclose(d.crps(y), exact, rtol=0.005, atol=1e-5 * d.std.min())


def test_log_prob_is_what_it_says(target, data):
    model = fitted(target, data)
    d = model.predict_distribution(PLACES)
    edges, cdf = cells(target, data)
    mass = np.diff(cdf, axis=0)
    if target == "count":
        np.testing.assert_allclose(np.exp(along(model, "log_prob", edges[1:])), mass, atol=1e-7)
        return
    values = middles(edges)
    low, high = {"positive": (0, np.inf), "share": (0, 1)}.get(target, (-np.inf, np.inf))
    found = np.exp(along(model, "log_prob", values.clip(low, high))) * np.diff(edges, axis=0)
    if target == "auto":  # a density without bounds, of the same mean and variance
        z = (values - d.mean) / d.std
        total, mean, var = ((found * z**power).sum(0) for power in range(3))
        np.testing.assert_allclose([total - 1, mean, (var - 1).clip(max=0 if data == "share" else None)], 0, atol=1e-3)
        return
    is_inside = (edges[:-1] >= low) & (edges[1:] < high)
    np.testing.assert_allclose(found[is_inside], mass[is_inside], rtol=1e-3, atol=1e-7)
    ones = np.ones(len(PLACES))
    if low == 0:
        np.testing.assert_allclose(np.exp(d.log_prob(0 * ones)), d.cdf(0 * ones), atol=1e-7)
    if high == 1:
        np.testing.assert_allclose(np.exp(d.log_prob(ones)), 1 - d.cdf(ones - 1e-12), atol=1e-7)


def test_far_values_get_finite_scores(target, data):
    d = fitted(target, data).predict_distribution(PLACES)
    for value in [0, 1] if target == "share" else [0, 1e6, 1e12]:
        y = np.full(len(PLACES), value)
        assert np.isfinite([d.log_prob(y), d.cdf(y), d.crps(y)]).all()


def test_a_tensor_gets_tensors(target, data):
    model = fitted(target, data)
    ours, expected = (model.predict_distribution(X) for X in (torch.tensor(PLACES), PLACES))
    y = expected.quantile(0.6)
    for method, argument in [("log_prob", y), ("cdf", y), ("crps", y), ("quantile", np.array([0.1, 0.2]))]:
        found = getattr(ours, method)(torch.tensor(argument))
        torch.testing.assert_close(found, torch.tensor(getattr(expected, method)(argument)))
