import pytest
import torch

from aebgpu.ops.pbp import scale
from tests.tritonaot import compile_launches


def arguments(rows, features, dtype, whiten, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shift, factor, *whitener = torch.randn(features + 2, features, dtype=torch.float64, generator=generator)
    shift *= 1e9 if dtype == torch.float64 else 100
    x = (shift + torch.randn(rows, features, dtype=torch.float64, generator=generator)).to(dtype)
    whitener = torch.stack(whitener) if whiten else shift.new_empty(0, 0)
    return [part.to(device) for part in (x, shift, factor, whitener)]


@pytest.mark.parametrize("backend", ["numba", "triton", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(("rows", "features"), [(1, 1), (67, 37), (33, 16)])
def test_scales_clips_and_checks(use_backend, poisoned_memory, backend, dtype, whiten, rows, features):
    x, *rest = arguments(rows, features, dtype, whiten, use_backend(backend))
    for value in (x[-1, -1].item(), -1e30):
        x[-1, -1] = value
        exact = scale.whitened(x, *rest)
        assert ((scale.scale(x, *rest) - exact).norm(dim=1) <= 1e-6 * exact.norm(dim=1)).all()
    for value in (torch.nan, -torch.inf, 1e200):
        x[-1, -1] = torch.tensor(value, dtype=torch.float64)
        assert scale.scale(x, *rest) is None


def test_compiles_for_gpus(use_backend):
    device = use_backend("triton")
    x, *rest = arguments(50, 90, torch.float32, False, device)
    assert len(compile_launches(lambda: [scale.scale(each, *rest) for each in (x, x.double())])) == 4
