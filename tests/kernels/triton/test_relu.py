import pytest
import torch

from aebgpu.ops.layers.relu import relu
from tests.nn.checks import assert_as_accurate, gaussian, seeded  # noqa: F401
from tests.tritonaot import compile_launches


def passes(mean, var, seeds):
    mean, var = mean.clone().requires_grad_(), var.clone().requires_grad_()
    out = relu(mean, var)
    return [*out, *torch.autograd.grad(out, (mean, var), [seed.to(mean) for seed in seeds])]


def check(use_backend, mean, var):
    seeds = torch.randn(2, *mean.shape)
    use_backend("torch")
    definitions, truths = passes(mean, var, seeds), passes(mean.double(), var.double(), seeds)
    device = use_backend("triton")
    values = passes(mean.to(device), var.to(device), seeds)
    assert_as_accurate(values, definitions, truths)
    for results in (values, definitions):
        assert all(result.isfinite().all() for result in results)
        assert (results[1] >= 0).all()


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("var", [0, 1e-30, 1e-12, 1e-3, 1, 1e6, 1e12])
@pytest.mark.parametrize(("low", "high"), [(-40, 40), (-40, -4), (-1, 1), (4, 40)])
def test_accuracy_from_tail_to_tail(use_backend, var, low, high):
    mean = torch.linspace(low, high, 1281) * (var**0.5 or 1)
    check(use_backend, mean, torch.full_like(mean, var))


@pytest.mark.usefixtures("poisoned_memory")
def test_strided_input(use_backend):
    mean, var = gaussian(3, 5, 7, dtype=torch.float32)
    check(use_backend, mean.permute(2, 0, 1), var.permute(2, 0, 1))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_is_passed_on(use_backend):
    mean, var = torch.tensor([[torch.nan, 1, 1], [1, torch.nan, -1]], device=use_backend("triton"))
    assert relu(mean, var)[0].isnan().all()


def test_compiles_without_spills(use_backend):
    x = gaussian(64, dtype=torch.float32, device=use_backend("triton"))
    kernels = compile_launches(lambda: passes(*x, x))
    assert [kernel.spilled for kernel in kernels] == [0] * 4
