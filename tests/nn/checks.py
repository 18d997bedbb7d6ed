"""Inputs and yardsticks that the moment layers' tests share."""

import pytest
import torch

from aebgpu import nn


@pytest.fixture(autouse=True)
def seeded():
    """Seeds every test of a module that imports it."""
    torch.manual_seed(0)


def gaussian(*shape, dtype=torch.float64, device="cpu", requires_grad=False):
    mean, var = torch.randn(shape, dtype=torch.float64), torch.rand(shape, dtype=torch.float64) + 0.1
    return nn.Gaussian(*(t.to(device, dtype).requires_grad_(requires_grad) for t in (mean, var)))


def scrambled(net):
    """`net` with means and variances that all differ, so that a mix-up shows."""
    with torch.no_grad():
        for layer in net.modules():
            for mean, log_var in layer.posteriors() if isinstance(layer, nn.MomentLayer) else []:
                mean.normal_(std=layer.prior_var**0.5)
                log_var.sub_(torch.rand_like(log_var) * 2)
    return net


def relative_error(value, truth):
    return float((value.detach().cpu().double() - truth.detach()).norm() / truth.detach().norm().clamp(min=1e-300))


def assert_as_accurate(values, definitions, truths):
    """Each float32 value is at most twice as far from float64 as the float32 definition, or within 1e-6."""
    for value, definition, truth in zip(values, definitions, truths, strict=True):
        assert value.shape == truth.shape
        error = relative_error(value, truth)
        assert error <= max(2 * relative_error(definition, truth), 1e-6), error


def assert_matches_draws(moments, draws):
    """Within five standard errors of Monte Carlo."""
    squares = (draws - draws.mean(0)).square()
    for value, samples in zip(moments, (draws, squares), strict=True):
        assert ((value - samples.mean(0)).abs() <= samples.std(0) * 5 / len(draws) ** 0.5 + 1e-12).all()


def draw(x, count):
    mean, var = x
    return mean + var.sqrt() * torch.randn(count, *mean.shape, dtype=mean.dtype)
