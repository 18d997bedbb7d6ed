import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aebgpu import linalg
from aebgpu.ops.linalg.lowrank import dense
from tests import densekron, tritonaot


@pytest.fixture(params=["triton", "numba"])
def device(request, use_backend, poisoned_memory):
    torch.manual_seed(0)
    return use_backend(request.param)


def precision(size, rank, **like):
    if rank is None:
        a = torch.randn(size, size, **like)
        return a + a.T
    return linalg.LowRank(*(torch.randn(shape, **like) for shape in [(), (rank, size), (rank,)]))


def problem(layers, device, weight_dtype=torch.float64, dtype=torch.float64):
    weights = [torch.randn(shape, dtype=weight_dtype, device=device, requires_grad=True) for shape, _, _ in layers]
    rows = [precision(shape[0], rank, dtype=dtype, device=device) for shape, rank, _ in layers]
    columns = [precision(torch.Size(shape[1:]).numel(), rank, dtype=dtype, device=device) for shape, _, rank in layers]
    return weights, rows, columns


def check(weights, rows, columns):
    value = linalg.kron_penalty(weights, rows, columns)
    tolerance, traces = 1e-13 if value.dtype == torch.float64 else 2e-7, []
    for w, gradient, *sides in zip(weights, torch.autograd.grad(value, weights), rows, columns, strict=True):
        left, right = (dense(linalg.LowRank(*(x.double() for x in s)) if isinstance(s, tuple) else s) for s in sides)
        product = left.double() @ w.detach().flatten(1).double() @ right.double()
        assert densekron.error(gradient.flatten(1), 2 * product) < tolerance
        traces.append((product * w.detach().flatten(1)).flatten())
    assert abs(value.detach() - torch.cat(traces).sum()) <= tolerance * torch.cat(traces).abs().sum()


# A weight's shape, and the ranks of its precisions; None is dense.
LAYERS = [((5, 70), None, 5), ((67, 3), 3, None), ((65, 66), None, None), ((4, 3, 2, 3), 2, 4), ((1, 1), None, 0)]
DTYPES = [(torch.float32, torch.float64), (torch.float32, torch.float32), (torch.float64, torch.float64)]


@pytest.mark.parametrize("dtypes", DTYPES)
def test_matches_dense_float64_products(device, dtypes):
    check(*problem(LAYERS, device, *dtypes))


def test_a_rank_of_several_tiles(device):
    check(*problem([((70, 66), 65, None)], device))


sizes, ranks = st.integers(1, 20), st.none() | st.integers(0, 4)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.tuples(sizes, sizes), ranks, ranks), min_size=1, max_size=3))
def test_any_mix_of_layers(device, layers):
    torch.manual_seed(0)
    check(*problem(layers, device))


def test_strided_tensors_and_changes_in_place(device):
    weights, rows, columns = problem([((4, 3, 2, 3), None, 4)], device)
    weights = [weights[0].detach().to(memory_format=torch.channels_last).requires_grad_()]
    columns = [columns[0]._replace(basis=columns[0].basis.T.contiguous().T)]
    check(weights, rows, columns)
    rows[0].mul_(3)
    check(weights, rows, columns)


def test_the_cpu_kernel_across_its_blocks_and_threads(use_backend, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    layers = [((400, 131), 130, None), ((133, 390), None, 133), ((3, 400), 2, None), ((385, 385), None, None)]
    check(*problem(layers, use_backend("numba"), torch.float32))


def test_three_kernels_compile_for_tensor_cores(use_backend):
    device = use_backend("triton")
    compiled = tritonaot.compile_launches(lambda: linalg.kron_penalty(*problem(LAYERS * 4, device, *DTYPES[0])))
    assert len(compiled) == 3 * 2
    for kernel in compiled:
        assert kernel.spilled == 0
        assert kernel.shared <= tritonaot.SHARED_MEMORY_LIMITS[kernel.capability]
        assert ".f64.f64.f64.f64" in kernel.ptx
        assert "tf32" not in kernel.ptx
