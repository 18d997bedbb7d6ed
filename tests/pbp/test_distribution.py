import numpy as np
import pytest
import torch

from aebgpu import PBPRegressor


@pytest.fixture(params=["default", "paper", "two targets"])
def fitted(request, problem):
    X, y = problem(200)
    y = np.c_[y, X[:, 0] * 1e-3 + y * 1e-4] if request.param == "two targets" else y
    make = PBPRegressor.paper if request.param == "paper" else PBPRegressor
    return make(random_state=0, device="cpu").fit(X, y), problem(6, seed=1)[0], y[:6]


def test_density_moments_and_quantiles_agree(fitted):
    model, X, y = fitted
    d = model.predict_distribution(X)
    assert d.mean.shape == d.epistemic_var.shape == d.aleatoric_var.shape == d.log_prob(y).shape == y.shape
    np.testing.assert_allclose(d.std**2, d.epistemic_var + d.aleatoric_var)

    z = np.linspace(-25, 25, 2001).reshape(-1, *[1] * y.ndim)
    grid = d.mean + d.std * z
    mass = np.exp([d.log_prob(values) for values in grid]) * d.std * (z[1] - z[0])
    moments = [(mass * z**power).sum(0) for power in range(3)]
    np.testing.assert_allclose(moments, [np.full(y.shape, each) for each in (1, 0, 1)], atol=1e-4)
    levels = [1e-4, 0.05, 0.5, 0.99]
    for level, quantile in zip(levels, d.quantile(levels), strict=True):
        below = (mass * np.clip((quantile - grid) / (grid[1] - grid[0]) + 0.5, 0, 1)).sum(0)
        np.testing.assert_allclose(below, level, rtol=2e-3)
    np.testing.assert_allclose(d.interval(0.9)[0], d.quantile(0.05))


def test_predict_gives_the_distributions_moments(fitted):
    model, X, _ = fitted
    d = model.predict_distribution(X)
    np.testing.assert_array_equal(model.predict(X, return_std=True), (d.mean, d.std))


def test_samples_follow_the_mixture(fitted):
    model, X, y = fitted
    d = model.predict_distribution(X)
    draws = d.sample(20_000, random_state=0)
    assert draws.shape == (20_000, *y.shape)
    np.testing.assert_array_equal(draws, d.sample(20_000, random_state=0))
    for level in (0.05, 0.5, 0.8):
        np.testing.assert_allclose((draws < d.quantile(level)).mean(0), level, atol=0.012)


def test_functions_are_joint_and_match_the_models_own_variance(fitted):
    model, X, y = fitted
    f, d = model.sample_functions(4000, random_state=0), model.predict_distribution(X)
    values = f(X)
    assert values.shape == (4000, *y.shape)
    np.testing.assert_allclose(f(X[[2, 2]])[:, 1], values[:, 2], rtol=1e-5, atol=1e-8)
    assert (np.abs(values.mean(0) - d.mean) < 0.08 * np.sqrt(d.epistemic_var)).all()
    np.testing.assert_allclose(values.var(0), d.epistemic_var, rtol=0.12)


def test_module_and_functions_are_differentiable_in_raw_units(fitted):
    model, X, _ = fitted
    x, d = torch.tensor(X, requires_grad=True), model.predict_distribution(X)
    out = model.to_module()(x)
    np.testing.assert_allclose(out.mean.detach().reshape(d.mean.shape), d.mean, rtol=1e-4)
    np.testing.assert_allclose(out.var.detach().reshape(d.mean.shape), d.epistemic_var, rtol=1e-3)

    f, step = model.sample_functions(50, random_state=0), torch.tensor([0, 2.0, 0, 0])
    for function in (lambda x: model.to_module()(x).mean, f):
        (slope,) = torch.autograd.grad(function(x).sum(), x)
        differences = torch.stack([(function(row + step) - function(row - step)).sum() / 4 for row in x[:, None]])
        assert slope.isfinite().all()
        assert (slope[:, 1] / differences - 1).abs().median() < 0.01  # some row's step may span a kink


def test_bad_arguments(fitted):
    model, X, y = fitted
    d = model.predict_distribution(X)
    for call, message in [
        (lambda: d.quantile(1), "between 0 and 1"),
        (lambda: d.interval(90), "between 0 and 1"),
        (lambda: d.log_prob(y[1:]), "y has shape"),
        (lambda: d.sample(0), "n_samples"),
        (lambda: model.sample_functions(2)(X[:, 1:]), "has 3 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
