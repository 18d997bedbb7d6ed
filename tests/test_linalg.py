import pytest
import torch

from aebgpu import linalg
from tests import densekron


@pytest.fixture(params=["torch", "cuda"])
def device(request, use_backend, poisoned_memory):
    torch.manual_seed(0)
    return use_backend(request.param)


@pytest.mark.parametrize("triangle", ["L", "U"])
@pytest.mark.parametrize("shape", [(5, 5), (2, 3, 7, 7), (0, 4, 4), (3, 0, 0)])
def test_eigh_has_torch_conventions(device, shape, triangle):
    a = torch.randn(shape, dtype=torch.float64, device=device)
    expected = torch.linalg.eigh(a, triangle)
    unread = torch.full_like(a, torch.nan).triu(1)
    a += unread if triangle == "L" else unread.mT
    kept = a.clone()
    result = linalg.eigh(a, triangle)
    torch.testing.assert_close(result.eigenvalues, expected.eigenvalues)
    torch.testing.assert_close(result.eigenvectors.abs(), expected.eigenvectors.abs())
    torch.testing.assert_close(a, kept, equal_nan=True)


@pytest.mark.parametrize("name", ["torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_hundred_thousand_matrices(use_backend, name):
    a = torch.randn(100_000, 2, 2, generator=torch.Generator().manual_seed(0)).to(use_backend(name))
    values, vectors = linalg.eigh(a)
    torch.testing.assert_close((vectors * values[:, None] @ vectors.mT).tril(), a.tril())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_matrix_that_is_not_finite_is_named(device, bad):
    a = torch.randn(2, 3, 4, 4, dtype=torch.float64, device=device)
    a[1, 0, 3, 1] = bad
    with pytest.raises(torch.linalg.LinAlgError, match=r"NaN or infinity in a\[1, 0\]"):
        linalg.eigh(a)
    with pytest.raises(torch.linalg.LinAlgError, match=r"NaN or infinity in a\[1\]\[1, 0\]"):
        linalg.inv_threshold([a[0], a], 1)
    values = linalg.eigh(a, check_errors=False).eigenvalues
    assert values[1, 0].isnan().all()
    assert values.isnan().sum() == 4


def test_eigh_is_differentiable(device):
    a = torch.randn(4, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: linalg.eigh(x + x.T).eigenvalues, a)


def test_inv_threshold_clips_on_both_sides(device):
    a = torch.tensor([-1e-17, -0.0, 0.0, 1e-9, 4.0, 1e9], dtype=torch.float64, device=device).diag()
    expected = torch.tensor([1e3, 1e3, 1e3, 1e3, 0.5, 1e-3], dtype=torch.float64, device=device).diag()
    torch.testing.assert_close(linalg.inv_threshold(a, 2), expected, rtol=1e-6, atol=0)
    assert linalg.inv_threshold([], 2) == []


def test_inv_threshold_of_float32_is_correctly_rounded(device):
    x = torch.randn(3, 9, 4, device=device)
    a = x @ x.mT
    result = linalg.inv_threshold(a, 4)
    assert result.dtype == torch.float32
    assert densekron.error(result, densekron.inv_threshold(a.double(), 4)) < 1e-7


def small_problem():
    torch.manual_seed(0)
    w, rows = torch.randn(3, 5, dtype=torch.float64, requires_grad=True), torch.randn(3, 3, dtype=torch.float64)
    columns = linalg.LowRank(*(torch.randn(shape, dtype=torch.float64) for shape in [(), (2, 5), (2,)]))
    return w, lambda x: linalg.kron_penalty([x], [rows + rows.T], [columns])


def test_kron_penalty_has_two_derivatives_and_works_under_torch_func():
    w, penalty = small_problem()
    assert torch.autograd.gradcheck(penalty, w)
    assert torch.autograd.gradgradcheck(penalty, w)
    [gradient] = torch.autograd.grad(penalty(w), w)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(penalty))(torch.stack([w, -w]))[1], -gradient)


def test_kron_penalty_of_half_precision_does_not_overflow():
    w = torch.full((2, 3), 200, dtype=torch.float16)
    assert linalg.kron_penalty([w], [torch.eye(2)], [torch.eye(3)]) == 240_000


W, I2, I3 = torch.ones(2, 3), torch.eye(2), torch.eye(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.eigh(W), "square"),
        (lambda: linalg.eigh(I2.numpy()), "torch tensor"),
        (lambda: linalg.eigh(I2.half()), "float32 or float64"),
        (lambda: linalg.eigh(I2, "X"), "UPLO"),
        (lambda: linalg.inv_threshold(I2.long(), 1), "floating-point"),
        (lambda: linalg.inv_threshold(I2, 0), "positive"),
        (lambda: linalg.inv_threshold([I2, I3], [1]), "one for each"),
        (lambda: linalg.inv_threshold(I2, 1, bounds=(2, 1)), "0 < u ≤ v"),
        (lambda: linalg.kron_penalty([], [], []), "three lists"),
        (lambda: linalg.kron_penalty(W, I2, I2), "three lists"),
        (lambda: linalg.kron_penalty([W[0]], [I3], [I3]), "two axes"),
        (lambda: linalg.kron_penalty([W], [I3], [I3]), r"row_precisions\[0\] has shapes"),
        (lambda: linalg.kron_penalty([W], [I2], [linalg.LowRank(W[0, 0], I2, I2[0])]), r"column_precisions\[0\]"),
        (lambda: linalg.kron_penalty([W], [I2.to("meta")], [I3]), "is on meta"),
        (lambda: linalg.kron_penalty([W], [I2.clone().requires_grad_()], [I3]), "detached"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
