from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given

from aebgpu.kernels.cuda import runtime
from aebgpu.kernels.cuda import sweep as cuda_sweep
from aebgpu.kernels.stack import (
    GAUSSIAN,
    HETEROSCEDASTIC,
    SOFTMAX,
    Rows,
    Shape,
    Stack,
    Visits,
)
from aebgpu.ops.pbp import refine, sweep
from aebgpu.ops.pbp.predict import predict
from tests.networks import ODD_SHAPES, assert_same_state, name, problem, shapes


def run(operation, shape, counts, **options):
    stack, visits = problem(shape, counts, **options)
    skipped = torch.zeros(len(counts), dtype=torch.int64, device=stack.mean.device)
    operation(stack, visits, 3, torch.tensor(counts), skipped)
    return stack, skipped.tolist()


def check_against_definition(shape, counts, device, **options):
    stack, skipped = run(sweep.sweep, shape, counts, device=device, **options)
    exact, exactly_skipped = run(sweep.definition, shape, counts, dtype=torch.float64, **options)
    assert_same_state(stack, exact, 1e-4)
    assert skipped == exactly_skipped
    return skipped


@pytest.mark.parametrize("sizes", [(13, 50, 1), (6, 12, 9, 8, 1)])
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        ("torch", torch.float64, 1e-9),
        ("torch", torch.float32, 1e-4),
        ("numba", torch.float32, 1e-4),
        ("cuda", torch.float32, 1e-4),
    ],
)
def test_reproduces_the_authors_program(use_backend, sizes, backend, dtype, tolerance):
    device = use_backend(backend)
    saved = np.load(Path(__file__).parents[1] / "reference" / f"pbp-{'-'.join(map(str, sizes))}.npz")

    def tensor(key, dtype=dtype):
        if key in saved:
            return torch.tensor(saved[key], dtype=dtype, device=device)
        return torch.cat([tensor(f"{key}_{layer}", dtype).flatten() for layer in range(len(sizes) - 1)])

    def check(**states):
        for key, state in states.items():
            expected = tensor(key, torch.float64)
            error = float((state.flatten() - expected).norm() / expected.norm())
            assert error <= tolerance, key

    noise, prior = tensor("initial_noise_gamma", torch.float64), tensor("initial_prior_gamma", torch.float64)
    shape = Shape(sizes, GAUSSIAN)
    stack = Stack(shape, tensor("initial_mean")[None], tensor("initial_var")[None], noise[None, None])
    x, y = tensor("x"), tensor("y")[:, None]
    skipped = torch.zeros(1, dtype=torch.int64, device=device)
    sweep.sweep(stack, Visits([Rows(x, y, None, 0, len(x), -1)]), 0, torch.tensor([len(x)]), skipped)
    check(swept_mean=stack.mean, swept_var=stack.var, swept_noise_gamma=noise)

    factors = torch.zeros(1, 3, shape.weights, dtype=torch.float64, device=device)
    factors[:, 0] = 1 / 1.2
    refine.refine(stack.mean, stack.var, prior[None], factors)
    check(refined_mean=stack.mean, refined_var=stack.var, refined_prior_gamma=prior)

    x = tensor("x_test")
    mean, var = predict(stack, Visits([Rows(x, x, None, 0, len(x), -1)]))
    check(test_mean=mean, test_var=var)


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=name)
@pytest.mark.parametrize("backend", ["numba", "cuda"])
def test_odd_shapes(use_backend, poisoned_memory, backend, shape):
    check_against_definition(shape, [70, 33, 0, 1], use_backend(backend))


@given(shape=shapes())
def test_any_shape(shape):
    check_against_definition(shape, [9, 6], "cpu")


@pytest.mark.parametrize("backend", ["numba", "cuda"])
def test_outliers_skip_the_same_updates(use_backend, backend):
    """No variance of this problem falls almost to zero, where the last bit of a GPU's fast math would decide it."""
    skipped = check_against_definition(ODD_SHAPES[1], [1, 2, 3, 3], use_backend(backend), outlier=1000.0, seed=5)
    assert sum(skipped) > 0


@pytest.mark.parametrize("classes", [7, 26, 100, 1000])
@pytest.mark.parametrize("backend", ["numba", "cuda"])
def test_many_classes(use_backend, poisoned_memory, backend, classes):
    check_against_definition(Shape((16, 50, classes), SOFTMAX), [9, 9], use_backend(backend))


@pytest.mark.parametrize(
    ("shape", "shared_bytes", "homes", "thin_output"),
    [
        (Shape((784, 50, 1), GAUSSIAN), 64_000, "REGISTERS+SHARED+GLOBAL REGISTERS", True),
        (Shape((90, 100, 100, 100, 2), HETEROSCEDASTIC), 64_000, "REGISTERS REGISTERS GLOBAL REGISTERS", True),
        (Shape((138, 55, 28, 590, 5), GAUSSIAN), 99_000, "REGISTERS SHARED GLOBAL REGISTERS", True),
        (Shape((3, 500, 33), GAUSSIAN), 64_000, "REGISTERS GLOBAL", False),
        (Shape((5, 2500, 2), HETEROSCEDASTIC), 64_000, "GLOBAL REGISTERS", True),
        (Shape((3, 60, 66), HETEROSCEDASTIC), 64_000, "REGISTERS REGISTERS", False),
        (Shape((9, 60, 8, 40), SOFTMAX), 256, "REGISTERS REGISTERS REGISTERS", False),
    ],
    ids=lambda value: name(value) if isinstance(value, Shape) else "",
)
def test_every_layout_of_the_cuda_sweep(
    use_backend, poisoned_memory, monkeypatch, shape, shared_bytes, homes, thin_output
):
    device = use_backend("cuda")
    monkeypatch.setattr(runtime, "shared_memory_limit", lambda _device: shared_bytes)
    plan = cuda_sweep.plan(shape, True, shared_bytes)
    assert " ".join("+".join(home.name for home in each if each[home]) for each in plan.homes.columns) == homes
    assert plan.team.thin_output == thin_output
    check_against_definition(shape, [5, 3], device)


@pytest.mark.parametrize("backend", ["numba", "cuda"])
def test_repeated_refinement(use_backend, backend):
    def refined(operation, **options):
        stack, _ = problem(ODD_SHAPES[0], [0, 0, 0], **options)
        stack.var[:, ::5] = 1.5  # wider than the prior, so skipped
        prior = stack.noise[:, 0]
        factors = prior.new_tensor([1 / 1.2, 0, 0])[:, None].repeat(3, 1, stack.shape.weights)
        for _ in range(3):
            operation(stack.mean, stack.var, prior, factors, 0.7)
        return stack

    stack = refined(refine.refine, device=use_backend(backend))
    assert_same_state(stack, refined(refine.definition, dtype=torch.float64), 1e-5)
    assert (stack.var[:, ::5] == 1.5).all()


@pytest.mark.parametrize("backend", ["numba", "cuda"])
def test_noise_stays_accurate_after_millions_of_rows(use_backend, backend):
    def gained(operation, **options):
        stack, visits = problem(ODD_SHAPES[0], [200], **options)
        start = stack.noise.mul_(1.5e6).clone()
        operation(stack, visits, 0, torch.tensor([200]), torch.zeros(1, dtype=torch.int64, device=start.device))
        return (stack.noise - start).cpu()

    exact = gained(sweep.definition, dtype=torch.float64)
    torch.testing.assert_close(gained(sweep.sweep, device=use_backend(backend)), exact, rtol=1e-4, atol=0)
