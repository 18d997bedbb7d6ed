import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aebgpu import linalg
from aebgpu.kernels.cuda import jacobi, runtime
from aebgpu.ops import cost
from aebgpu.ops.linalg import eigh
from bench.speed.eigh import SPECTRA, errors, with_spectrum
from tests import densekron
from tests.emulation import cards, nvrtc
from tests.marks import exhaustive


@pytest.fixture
def device(use_backend, poisoned_memory, monkeypatch):
    monkeypatch.setattr(cost, "lapack_is_quicker", lambda *_: False)
    torch.manual_seed(0)
    return use_backend("cuda")


def symmetric(*shape, dtype=torch.float64):
    a = torch.randn(*shape, shape[-1], dtype=dtype)
    return a + a.mT


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [1, 2, 13, 31, 50, *exhaustive(67, 128)])
def test_as_accurate_as_the_library_within_ten_times(device, n, dtype):
    for name in SPECTRA:
        a = with_spectrum(name, n).to(device, dtype)
        if not jacobi.fits(n, dtype, device):
            pytest.skip("this card has too little shared memory for the kernel")
        assert eigh.uses_kernel(eigh.OPERATION, a[None])
        values, vectors = linalg.eigh(a)
        theirs = errors(a, *torch.linalg.eigh(a)).clamp(min=torch.finfo(dtype).eps)
        assert (errors(a, values, vectors) <= 10 * theirs).all(), name
        assert (values.diff() >= 0).all()


@pytest.mark.parametrize(
    ("dtype", "power"), [(torch.float32, 67), (torch.float32, -67), (torch.float64, 1000), (torch.float64, -1000)]
)
def test_scale_changes_only_the_eigenvalues(device, dtype, power):
    a = symmetric(2, 11, dtype=dtype).to(device)
    values, vectors = linalg.eigh(a)
    scaled = linalg.eigh(a * 2.0**power)  # 2**67 is 1.5e20
    assert torch.equal(scaled.eigenvalues, values * 2.0**power)
    assert torch.equal(scaled.eigenvectors, vectors)


@given(st.integers(1, 16), st.integers(0, 2**16), st.sampled_from([0.1, 0.5, 1.0]))
def test_small_integer_matrices_with_ties_and_zeros(device, n, seed, density):
    torch.manual_seed(seed)
    a = (torch.randint(-1, 2, (n, n)) * (torch.rand(n, n) < density)).double()
    a = (a + a.T).to(device)
    assert errors(a, *linalg.eigh(a)).max() < 1e-14


def test_differing_sizes_share_one_launch(device, monkeypatch):
    launches, launch = [], runtime.launch
    monkeypatch.setattr(runtime, "launch", lambda *args, **kwargs: launches.append(launch(*args, **kwargs)))
    stacks = [symmetric(*shape).to(device) for shape in [(2, 5), (1, 33), (0, 4), (3, 1), (1, 130), (2, 18)]]
    scales = [3, 0.5, 1, 2, 7, 40]
    for result, stack, scale in zip(linalg.inv_threshold(stacks, scales, bounds=(0.3, 9)), stacks, scales, strict=True):
        torch.testing.assert_close(result, densekron.inv_threshold(stack, scale, (0.3, 9)), rtol=0, atol=1e-11)
        assert torch.equal(result, result.mT)
    for (values, vectors), stack in zip(eigh.eigh(stacks), stacks, strict=True):
        torch.testing.assert_close(vectors * values[:, None] @ vectors.mT, stack, rtol=0, atol=1e-12)
    assert len(launches) == 2


def test_no_convergence_is_an_error(device, monkeypatch):
    monkeypatch.setattr(jacobi, "MAX_SWEEPS", 1)
    a = torch.stack([torch.eye(9).double(), symmetric(9)]).to(device)
    with pytest.raises(torch.linalg.LinAlgError, match=r"did not converge on a\[1\]"):
        linalg.eigh(a)


def test_a_card_with_little_shared_memory_uses_the_library(device, monkeypatch):
    monkeypatch.setattr(runtime, "shared_memory_limit", lambda _device: 99 * 1024)
    assert eigh.uses_kernel(eigh.OPERATION, torch.zeros(1, 128, 128, device=device))
    assert not eigh.uses_kernel(eigh.OPERATION, torch.zeros(1, 128, 128, device=device).double())


@pytest.mark.parametrize(
    ("card", "batch", "n", "dtype", "uses_kernel"),
    [
        (cards.RTX_3090, 1, 48, torch.float64, False),
        (cards.RTX_3090, 1, 48, torch.float32, True),
        (cards.RTX_3090, 1, 8, torch.float64, True),
        (cards.RTX_3090, 20, 32, torch.float64, True),
        (cards.H100, 1, 48, torch.float64, True),
    ],
)
def test_a_card_with_slow_float64_leaves_a_few_large_matrices_to_the_cpu(
    pretend_gpu, card, batch, n, dtype, uses_kernel
):
    pretend_gpu.card = card
    a = symmetric(batch, n, dtype=dtype).cuda()
    values, vectors = linalg.eigh(a)
    assert pretend_gpu.launches["eigh"] == uses_kernel
    assert errors(a[0], values[0], vectors[0]).max() < 100 * torch.finfo(dtype).eps


@cards.EACH_CARD
@pytest.mark.parametrize(
    ("name", "layout", "dtype"),
    [("eigh", jacobi.LAYOUTS[-1], torch.float32), ("inv_threshold", jacobi.LAYOUTS[2], torch.float64)],
)
def test_compiles_with_the_columns_in_registers(name, layout, dtype, card):
    assert nvrtc.usage(jacobi.kernel(name, layout, dtype, jacobi.MAX_SWEEPS), card.architecture).stack == 0
