"""The activations' definitions against brute force, and their Numba and Triton kernels against both."""

import pytest
import torch

from aebgpu import nn
from bench.accuracy import moments
from bench.accuracy.moments import ACTIVATIONS
from tests.nn.checks import assert_as_accurate, gaussian, seeded  # noqa: F401
from tests.tritonaot import compile_launches

pytestmark = pytest.mark.usefixtures("poisoned_memory")
KERNELS = pytest.mark.parametrize("backend", ["numba", "triton"])


def passes(layer, mean, var, seeds):
    leaves = mean.clone().requires_grad_(), var.clone().requires_grad_()
    out = tuple(layer(nn.Gaussian(*leaves)))
    return [*out, *torch.autograd.grad(out, leaves, [seed.to(mean) for seed in seeds])]


def check_relu(use_backend, backend, mean, var):
    seeds = torch.randn(2, *mean.shape)
    use_backend("torch")
    definitions = passes(nn.ReLU(), mean, var, seeds)
    truths = passes(nn.ReLU(), mean.double(), var.double(), seeds)
    device = use_backend(backend)
    values = passes(nn.ReLU(), mean.to(device), var.to(device), seeds)
    assert_as_accurate(values, definitions, truths)
    for results in (values, definitions):
        assert all(result.isfinite().all() for result in results)
        assert (results[1] >= 0).all()


@KERNELS
@pytest.mark.parametrize("var", [0, 1e-30, 1e-12, 1e-3, 1, 1e6, 1e12])
@pytest.mark.parametrize(("low", "high"), [(-40, 40), (-40, -4), (-1, 1), (4, 40)])
def test_relu_from_tail_to_tail(use_backend, backend, var, low, high):
    if (backend, var, high) == ("numba", 1e-30, -4):
        pytest.skip("these variances are subnormal, and the CPU's kernels flush them to zero")
    mean = torch.linspace(low, high, 1281) * (var**0.5 or 1)
    check_relu(use_backend, backend, mean, torch.full_like(mean, var))


@KERNELS
def test_strided_input(use_backend, backend):
    mean, var = gaussian(3, 5, 7, dtype=torch.float32)
    check_relu(use_backend, backend, mean.permute(2, 0, 1), var.permute(2, 0, 1))


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("torch", torch.float64), ("torch", torch.float32), ("numba", torch.float32), ("triton", torch.float32)],
)
def test_moments_are_within_a_hundredth_of_the_standard_deviation(use_backend, backend, dtype, name):
    x = nn.Gaussian(*moments.inputs()).to(use_backend(backend), dtype)
    assert moments.worst_error(name, ACTIVATIONS[name][0](x)) < 0.01


@KERNELS
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_derivatives_follow_the_float64_definition(use_backend, backend, name):
    layer = ACTIVATIONS[name][0]
    mean, var = moments.inputs()
    seeds = torch.randn(2, len(mean))
    use_backend("torch")
    truths = passes(layer, mean.double(), var.double(), seeds)
    device = use_backend(backend)
    values = passes(layer, mean.to(device), var.to(device), seeds)
    for value, truth in zip(values[2:], truths[2:], strict=True):
        value, truth = (each.cpu().double().view(len(moments.STDS), -1) for each in (value, truth))
        assert ((value - truth).norm(dim=1) <= 1e-3 * truth.norm(dim=1)).all()


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("std", [1e-3, 0.2, 1, 3, 50])
def test_gradcheck_in_each_rule(name, std):
    def call(z, scale):
        return tuple(ACTIVATIONS[name][0](nn.Gaussian(z * max(std, 1), scale * std**2)))

    z = torch.linspace(-4, 4, 9, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(call, (z, torch.ones_like(z, requires_grad=True)))


@pytest.mark.filterwarnings("ignore:overflow", "ignore:divide by zero", "ignore:invalid value")
@pytest.mark.parametrize("backend", ["torch", "numba", "triton"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_without_variance_it_is_torchs_own(use_backend, backend, name):
    layer, function = ACTIVATIONS[name]
    x = torch.tensor([-1e12, -50, -3, -0.5, 1e-3, 2, 50, 1e12], device=use_backend(backend), requires_grad=True)
    mean, var, by_mean, by_var = passes(layer, x.detach(), torch.zeros_like(x), torch.ones(2, 8))
    torch.testing.assert_close([mean, by_mean], [function(x), *torch.autograd.grad(function(x).sum(), x)])
    assert not var.any()
    assert by_var.isfinite().all()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("backend", ["torch", "numba", "triton"])
@pytest.mark.parametrize("layer", [nn.ReLU(), nn.LeakyReLU(), nn.GELU(), nn.Tanh()])
def test_nan_is_passed_on(use_backend, backend, layer):
    mean, var = torch.tensor([[torch.nan, torch.nan, 1, 1], [0.1, 9, torch.nan, -1]], device=use_backend(backend))
    assert layer(nn.Gaussian(mean, var)).mean.isnan().all()


@pytest.mark.exhaustive
def test_triton_compiles_without_spills(use_backend):
    x = gaussian(64, dtype=torch.float32, device=use_backend("triton"))
    layers = [nn.ReLU(), *(layer for layer, _ in ACTIVATIONS.values())]
    kernels = compile_launches(lambda: [passes(layer, *x, x) for layer in layers], [90])
    assert [kernel.spilled for kernel in kernels] == [0] * 2 * len(layers)
