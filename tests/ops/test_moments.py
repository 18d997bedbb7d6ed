import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from aebgpu.ops import moments
from tests.nn.checks import assert_matches_draws, draw, gaussian, seeded  # noqa: F401


def exact(m, v):
    """The textbook formulas, with enough digits that their cancellation does no harm."""
    s = mpmath.sqrt(v)
    first = m * mpmath.ncdf(m / s) + s * mpmath.npdf(m / s)
    return first, (m * m + v) * mpmath.ncdf(m / s) + m * s * mpmath.npdf(m / s) - first * first


@pytest.mark.parametrize("alpha", [-30, -8, -1, 0, 0.3, 5, 40])
@pytest.mark.parametrize("std", [1e-6, 1, 1e6])
def test_rectify_and_its_derivatives_equal_the_textbook_formulas(alpha, std):
    out = moments.rectify(*torch.tensor([alpha * std, std**2], dtype=torch.float64))
    with mpmath.workdps(60):
        point = mpmath.mpf(alpha * std), mpmath.mpf(std**2)
        assert [out.mean, out.var] == pytest.approx([float(value) for value in exact(*point)], rel=1e-7, abs=0)
        for k, seed in enumerate(torch.eye(2, dtype=torch.float64)):
            slopes = [mpmath.diff(lambda m, v, k=k: exact(m, v)[k], point, order) for order in [(1, 0), (0, 1)]]
            assert moments.rectify_backward(out, *seed) == pytest.approx(tuple(map(float, slopes)), rel=1e-7, abs=1e-50)


def test_rectify_without_variance_is_the_ordinary_relu():
    mean = torch.tensor([-2.0, 0.0, 3.0])
    out = moments.rectify(mean, torch.zeros(3))
    assert (out.mean.tolist(), out.var.tolist()) == ([0, 0, 3], [0, 0, 0])
    assert [d.tolist() for d in moments.rectify_backward(out, torch.ones(3), torch.ones(3))] == [[0, 0, 1]] * 2


@given(st.floats(-(2.0**40), 2.0**40, width=32), st.floats(0, 2.0**40, width=32))
def test_a_relu_raises_the_mean_and_lowers_the_variance(mean, var):
    out = moments.rectify(torch.tensor(mean), torch.tensor(var))
    assert out.mean >= max(mean, 0)
    assert 0 <= out.var <= var


def test_moments_match_monte_carlo():
    x, weight = gaussian(2, 5), gaussian(3, 5)
    out = moments.rectify(*x)
    assert_matches_draws((out.mean, out.var), draw(x, 100_000).relu())
    assert_matches_draws(moments.linear(*x, *weight), draw(x, 100_000) @ draw(weight, 100_000).mT)
    assert_matches_draws(moments.linear(x.mean, None, *weight), x.mean @ draw(weight, 100_000).mT)


@pytest.mark.parametrize("uncertain", [False, True])
def test_linear_derivatives_equal_autograd(uncertain):
    x, weight, deltas = gaussian(4, 5, requires_grad=True), gaussian(3, 5, requires_grad=True), gaussian(4, 3)
    var = x.var if uncertain else None
    torch.autograd.backward(moments.linear(x.mean, var, *weight), tuple(deltas))
    d_mean, d_var = moments.linear_backward(x.mean, *weight, *deltas)
    assert_close((d_mean, d_var if uncertain else None), (x.mean.grad, x.var.grad))
    assert_close(moments.linear_weight_backward(x.mean, var, weight.mean, *deltas), (weight.mean.grad, weight.var.grad))
