"""The hand-derived updates against autograd, quadrature and the published formulas."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from aebgpu.kernels import constants
from aebgpu.ops import adf, likelihoods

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


def test_heteroscedastic_is_close_to_fine_quadrature():
    y = MEAN[:, :1] + torch.tensor([[0.1], [-2.0], [2.5]])
    nodes, weights = (torch.tensor(each)[:, None] for each in np.polynomial.hermite_e.hermegauss(60))

    def log_z(m):
        noise = NOISE * (m[:, 1] + (VAR[:, 1] + constants.LOG_NOISE_SPREAD).sqrt() * nodes).exp()
        evidence = Normal(m[:, 0], (VAR[:, 0] + noise).sqrt(), validate_args=False).log_prob(y[:, 0]) + weights.log()
        return evidence.logsumexp(0) - 0.5 * constants.LOG_NOISE_PULL * m[:, 1] ** 2

    got = likelihoods.heteroscedastic(y, MEAN, VAR, NOISE)[:2]
    torch.testing.assert_close(got, derivatives(log_z, MEAN), rtol=0.02, atol=1e-3)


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
