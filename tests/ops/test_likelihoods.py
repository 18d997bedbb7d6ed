"""The hand-derived updates against autograd, quadrature and the published formulas."""

import pytest
import torch
from torch.distributions import Normal

from aebgpu.kernels import constants
from aebgpu.ops.pbp import adf, likelihoods

MEAN = torch.tensor([[-3.0, 0.2], [0.4, -1.0], [2.0, 1.0]], dtype=torch.float64)
VAR = torch.tensor([[0.1, 0.02], [1.5, 0.1], [0.01, 0.05]], dtype=torch.float64)
NOISE = torch.tensor([0.7], dtype=torch.float64)


def derivatives(log_z, mean):
    """The first derivative, and minus the second, of each row's log Z by each of its outputs."""
    flat = mean.flatten()

    def total(values):
        return log_z(values.view_as(mean)).sum()

    return torch.func.grad(total)(flat).view_as(mean), -torch.func.hessian(total)(flat).diagonal().view_as(mean)


def test_probit():
    y = torch.tensor([[1.0], [0.0], [1.0]], dtype=torch.float64)
    mean, var = MEAN[:, :1] * 10, VAR[:, :1]
    expected = derivatives(lambda m: torch.special.log_ndtr((2 * y - 1) * m / (1 + var).sqrt()), mean)
    torch.testing.assert_close(likelihoods.probit(y, mean, var, NOISE)[:2], expected)


def test_softmax():
    y = torch.tensor([[2], [0]])
    mean, var = MEAN.T.contiguous(), VAR.T.contiguous()
    scale = (1 + torch.pi / 8 * (var + var.gather(1, y))).rsqrt()
    expected = derivatives(lambda m: -((m - m.gather(1, y)) * scale).logsumexp(1), mean)
    torch.testing.assert_close(likelihoods.softmax(y, mean, var, NOISE)[:2], expected)


def test_heteroscedastic():
    y = MEAN[:, :1] + torch.tensor([[0.1], [-2.0], [25.0]])

    def log_z(m):
        evidence = Normal(m[:, 0], (VAR[:, 0] + NOISE * m[:, 1].exp()).sqrt(), validate_args=False).log_prob(y[:, 0])
        return evidence - 0.5 * constants.LOG_NOISE_PULL * m[:, 1] ** 2

    slope, curvature = derivatives(log_z, MEAN)
    got = likelihoods.heteroscedastic(y, MEAN, VAR * torch.tensor([1, 0]), NOISE)
    torch.testing.assert_close((got[0], got[1][:, 0]), (slope, curvature[:, 0]))

    log_slope, log_curvature = (part[:, 1] for part in likelihoods.heteroscedastic(y, MEAN, VAR, NOISE)[:2])
    assert (VAR[:, 1] * log_slope).abs().max() < 1.1
    assert ((log_curvature > 0) & (VAR[:, 1] * log_curvature < 1)).all()


def test_repeats_are_exact_for_a_linear_model():
    y, mean, var = torch.ones(3, 1), MEAN[:, :1], VAR[:, :1]
    slope, curvature, _ = likelihoods.gaussian(y, mean, var, NOISE)
    times = likelihoods.repeats(torch.tensor(2.5), var, curvature)
    torch.testing.assert_close((times * slope, times * curvature), likelihoods.gaussian(y, mean, var, NOISE / 2.5)[:2])


@pytest.mark.parametrize(("var", "error"), [(0.0, 0.0), (0.3, 1.0), (2.0, -3.5)])
def test_gamma_update_is_the_published_one(var, error):
    a, b, var, error = torch.tensor([6.0, 6.0, var, error], dtype=torch.float64)
    z0, z1, z2 = (Normal(0, (var + b / (a - 1 + k)).sqrt()).log_prob(error).exp() for k in range(3))
    expected = 1 / (z0 * z2 / z1**2 * (a + 1) / a - 1), b / (z2 / z1 * (a + 1) - z1 / z0 * a)
    torch.testing.assert_close(adf.absorb_precision(a, b, var, error), expected)


def test_outliers_cannot_break_the_gamma():
    a, b, var = torch.tensor([6.0, 6.0, 1.0], dtype=torch.float64)
    for error in [22.0, 1e3, 1e9] * 5:
        before = b
        a, b = adf.absorb_precision(a, b, var, torch.tensor(error, dtype=torch.float64))
        assert a >= 2 - 1e-12
        assert 0 < b < 3 * before
