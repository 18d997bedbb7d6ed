"""The prior against the dense definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aebgpu
from aebgpu import MatrixNormalPrior
from aebgpu.ops.linalg.lowrank import dense
from tests import densekron
from tests.densekron import error


@pytest.fixture(params=[("torch",), ("numba",), ("cuda", "triton")], ids=["torch", "cpu", "gpu"])
def device(request, use_backend, poisoned_memory):
    torch.manual_seed(0)
    return use_backend(*request.param)


def dense_precisions(prior, layer):
    return [dense(matrix) for matrix in prior.precisions(layer)]


def identity(w):
    return torch.eye(w.shape[1], dtype=w.dtype, device=w.device)


def test_float64_follows_algorithm_1(device):
    weights = [densekron.weight(kind).to(device).requires_grad_() for kind in densekron.KINDS]
    prior = MatrixNormalPrior(weights, strength=0.5)
    expected = [(None, identity(w)) for w in weights]
    for _ in range(3):
        prior.update()
        expected = [densekron.update(w.detach(), columns) for w, (_, columns) in zip(weights, expected, strict=True)]
        penalty, trace, logs = prior.penalty(), 0, 0
        for w, gradient, matrices in zip(weights, torch.autograd.grad(penalty, weights), expected, strict=True):
            rows, columns = dense_precisions(prior, w)
            assert max(error(rows, matrices[0]), error(columns, matrices[1])) < 1e-8
            value, dense_gradient = densekron.penalty(w, rows, columns)
            assert error(gradient, 0.5 * dense_gradient) < 1e-8
            trace, logs = trace + value, logs + w.shape[1] * rows.logdet() + w.shape[0] * columns.logdet()
        assert error(penalty, 0.5 * trace) < 1e-8
        assert error(prior.objective(), 0.5 * (trace - logs)) < 1e-8


@pytest.mark.parametrize("kind", densekron.KINDS)
def test_float32_is_no_worse_than_dense_torch_under_autocast_and_tf32(device, kind):
    w = densekron.weight(kind, torch.float32).to(device)
    exact, rough = densekron.update(w.double(), identity(w.double())), densekron.update(w, identity(w))
    exact += densekron.penalty(w.double(), *exact)
    rough += (torch.trace(rough[0] @ w @ rough[1] @ w.T), 2 * rough[0] @ w @ rough[1])
    prior, before = MatrixNormalPrior(w.requires_grad_(), strength=1), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            prior.update()
            penalty = prior.penalty()
    finally:
        torch.set_float32_matmul_precision(before)
    ours = (*dense_precisions(prior, w), penalty, *torch.autograd.grad(penalty, w))
    for actual, theirs, expected in zip(ours, rough, exact, strict=True):
        assert error(actual, expected) <= 2 * error(theirs, expected)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 12), st.integers(-4, 2), st.integers(0, 2**16))
def test_updates_stay_in_bounds_and_never_raise_the_objective(use_backend, p, d, rank, power, seed):
    device = use_backend(("cuda", "torch", "numba")[seed % 3])
    torch.manual_seed(seed)
    w = torch.randn(p, rank).double() * 0.1 ** torch.arange(rank) @ torch.randn(rank, d).double()
    prior = MatrixNormalPrior((w * 10.0**power).to(device), strength=1)
    for _ in range(4):
        before = prior.objective()
        prior.update()
        assert prior.objective() <= before + 1e-9 * before.abs()
        for matrix in dense_precisions(prior, "Tensor"):
            values = torch.linalg.eigvalsh(matrix)
            assert 1e-3 - 1e-10 <= values.min() <= values.max() <= 1e3 + 1e-10


@pytest.mark.parametrize(("bounds", "start"), [((2, 5), 2), ((0.1, 0.5), 0.5), ((3, 3), 3), ((0.5, 2), 1)])
def test_starts_at_the_identity_clipped_into_the_bounds(bounds, start):
    w = densekron.weight("wide")
    prior = MatrixNormalPrior([w], strength=1, bounds=bounds)
    torch.testing.assert_close(prior.penalty(), start**2 * w.square().sum())
    prior.update()
    expected = densekron.update(w, start * identity(w), bounds=bounds)
    torch.testing.assert_close(dense_precisions(prior, w), expected)
    torch.testing.assert_close(prior.covariances(w), [matrix.inverse() for matrix in expected])


def test_layers_of_one_shape_keep_their_own_precisions():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(2, 3, (2, 3)), torch.nn.Linear(2, 5), torch.nn.Conv2d(2, 3, (2, 3))]
    prior = MatrixNormalPrior(layers)
    prior.update()
    for layer in layers:
        w = layer.weight.detach().flatten(1).double()
        torch.testing.assert_close(dense_precisions(prior, layer), densekron.update(w, identity(w)))


def test_a_very_long_weight_needs_no_square_of_its_length():
    w = torch.randn(10, 100_000, generator=torch.Generator().manual_seed(0), requires_grad=True)
    prior = MatrixNormalPrior(w, strength=1)
    prior.update()
    penalty = prior.penalty()
    penalty.backward()
    assert penalty.item() == pytest.approx(1e-3 * w.numel())  # Ω_r whitens W, and then Ω_c is clipped to u on its rows
    assert (w.grad * w).sum().item() == pytest.approx(2e-3 * w.numel())
    assert sum(tensor.numel() for tensor in prior.buffers()) < 1.01 * w.numel()
    assert prior.plot(w, max_size=20).axes[1].images[0].get_array().shape == (20, 20)


def test_moment_layers_use_the_posterior_expectation(device):
    layer = aebgpu.nn.Linear(6, 4).to(device, torch.float64)
    layer.set_variances(torch.rand(4, 6) / 100)
    mean, var = layer.weight, layer.weight_var
    prior = MatrixNormalPrior(torch.nn.Sequential(layer), strength=1)
    before = prior.objective()
    prior.update()
    assert prior.objective() < before
    rows, columns = densekron.update(mean.detach(), identity(mean), var.detach())
    torch.testing.assert_close(prior.precisions(layer), (rows, columns))
    second_moment = mean.flatten().outer(mean.flatten()) + var.flatten().diag()
    values = prior.penalty(), torch.trace(torch.kron(rows, columns) @ second_moment)
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, [mean, layer.weight_log_var]) for value in values))
