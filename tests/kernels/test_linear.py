import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aebgpu import nn
from aebgpu.kernels.cpu import team
from bench.accuracy.moments import ACTIVATIONS
from tests.marks import exhaustive
from tests.nn.checks import assert_as_accurate, gaussian, relative_error, scrambled, seeded  # noqa: F401
from tests.tritonaot import SHARED_MEMORY_LIMITS, compile_launches

tiles = pytest.importorskip("aebgpu.kernels.triton.tiles")
pytestmark = pytest.mark.usefixtures("poisoned_memory")

H100 = tiles.Card(132, SHARED_MEMORY_LIMITS[90])


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def passes(layer, x, seeds, device, dtype, input_grad=True):
    """The outputs and every gradient."""
    layer = copy.deepcopy(layer).to(device, dtype)
    x = [t.to(device, dtype, copy=True).requires_grad_(input_grad) for t in x]
    out = tuple(layer(nn.Gaussian(*x) if len(x) == 2 else x[0]))
    leaves = [t for t in (*x, *layer.parameters()) if t.requires_grad]
    return [*out, *torch.autograd.grad(out, leaves, [seed.to(device, dtype) for seed in seeds])]


def case(rows, inputs, units, kind=nn.LinearReLU, uncertain=True, bias=True):
    x = tuple(gaussian(rows, inputs, dtype=torch.float32))[: 1 + uncertain]
    return scrambled(kind(inputs, units, bias)), x, torch.randn(2, rows, units)


def check(use_backend, problem, backends=("triton", "numba"), **options):
    use_backend("torch")
    definitions, truths = (passes(*problem, "cpu", dtype, **options) for dtype in (torch.float32, torch.float64))
    for backend in backends:
        assert_as_accurate(passes(*problem, use_backend(backend), torch.float32, **options), definitions, truths)


@pytest.mark.parametrize("backend", ["triton", "numba"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_fused_activations(use_backend, backend, name):
    layer, (mean, var), seeds = case(33, 5, 19, functools.partial(nn.Linear, activation=ACTIVATIONS[name][0]))
    scale = torch.logspace(-2, 1, 33)[:, None]
    problem = layer, (mean * scale, var * scale**2), seeds
    truths = passes(*problem, "cpu", torch.float64)
    values = passes(*problem, use_backend(backend), torch.float32)
    assert max(map(relative_error, values, truths)) < 1e-5


@pytest.mark.parametrize("shape", [(385, 129, 65), (17, 400, 390), (1, 257, 1), (1000, 1, 49)])
def test_the_cpu_kernel_across_its_blocks_and_threads(use_backend, monkeypatch, shape):
    monkeypatch.setattr(team, "_WORK_PER_SHARE", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check(use_backend, case(*shape), ["numba"])


@pytest.mark.parametrize("uncertain", [False, True])
@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((1, 1, 1), nn.Linear),
        ((70, 91, 67), nn.LinearReLU),
        ((64, 32, 16), nn.Linear),
        ((800, 5, 3), nn.LinearReLU),  # splits the sum over rows
        ((2, 3, 530), nn.LinearReLU),  # splits the sum over units
    ],
)
def test_odd_shapes(use_backend, shape, kind, uncertain):
    check(use_backend, case(*shape, kind, uncertain))


@given(st.tuples(*[st.integers(2, 40)] * 3), st.sampled_from([nn.Linear, nn.LinearReLU]), st.booleans(), st.booleans())
def test_any_small_layer(use_backend, shape, kind, uncertain, bias):
    torch.manual_seed(0)
    check(use_backend, case(*shape, kind, uncertain, bias))


def test_only_the_wanted_gradients(use_backend):
    layer, x, seeds = case(9, 5, 7)
    check(use_backend, (layer, x, seeds), input_grad=False)
    check(use_backend, (layer.requires_grad_(False), x, seeds))


def test_strided_operands(use_backend):
    layer, (mean, var), _ = case(9, 5, 7)
    layer.weight.data = layer.weight.data.T.contiguous().T
    check(use_backend, (layer, (mean.T.contiguous().T, var), torch.ones(()).expand(2, 9, 7)))


@pytest.mark.parametrize("var", [1e-12, 1, 1e12])
def test_accuracy_from_tail_to_tail(use_backend, var):
    layer = nn.LinearReLU(1, 1, bias=False, init_var=1e-30)
    torch.nn.init.ones_(layer.weight)
    mean = torch.linspace(-40, 40, 321)[:, None] * var**0.5
    check(use_backend, (layer, (mean, torch.full_like(mean, var)), torch.rand(2, 321, 1)))


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("shape", [(70, 91, 67), (800, 5, 3), (130, 131, 140)])
def test_tf32_is_rounded_without_bias(use_backend, monkeypatch, shape):
    problem, device = case(*shape), use_backend("triton")
    if device.type == "cpu":  # the last shape then takes the large tiles
        monkeypatch.setattr(tiles, "card", lambda _device: H100._replace(multiprocessors=4))
    values, truths = passes(*problem, device, torch.float32), passes(*problem, "cpu", torch.float64)
    assert all(1e-6 < relative_error(value, truth) < 2**-10 for value, truth in zip(values, truths, strict=True))
    assert abs(values[1].sum().item() / truths[1].sum().item() - 1) < 2**-12


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float16, 2**-10), pytest.param(torch.bfloat16, 2**-7, marks=pytest.mark.gpu)]
)
def test_autocast_rounds_operands_and_keeps_their_range(use_backend, dtype, error):
    layer, (mean, var), seeds = case(33, 20, 17)
    problem, device = (layer, (mean * 1e4, var * 1e8), seeds), use_backend("triton")
    with torch.autocast(device.type, dtype):
        values = passes(*problem, device, torch.float32)
    for value, truth in zip(values, passes(*problem, "cpu", torch.float64), strict=True):
        assert value.dtype == torch.float32
        assert 1e-6 < relative_error(value, truth) < error


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.usefixtures("tf32")
def test_a_nan_stays_in_its_row(use_backend):
    x = torch.ones(3, 4, device=use_backend("triton"))
    x.view(torch.int32)[1, 2] = 0x7FFFFFFF  # the NaN that a GPU makes
    assert nn.LinearReLU(4, 2).to(x.device)(x).mean.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("capability", [90, *exhaustive(80)])
def test_compiles_and_fits(use_backend, monkeypatch, capability):
    device = use_backend("triton")
    monkeypatch.setattr(tiles, "card", lambda _device: tiles.Card(132, SHARED_MEMORY_LIMITS[capability]))
    half = torch.bfloat16 if capability == 80 else torch.float16

    def call():
        with torch.autocast(device.type, half):
            passes(*case(2048, 768, 768), device, torch.float32)
        passes(*case(1, 13, 1, nn.Linear, uncertain=False, bias=False), device, torch.float32)

    kernels = compile_launches(call, [capability])
    assert len(kernels) == 10
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY_LIMITS[capability]
        assert kernel.spilled <= 256
    assert sum(("wgmma" if capability == 90 else "mma.sync") in kernel.ptx for kernel in kernels) == 3


@pytest.mark.usefixtures("tf32")
@pytest.mark.exhaustive
def test_a_smooth_activation_compiles_into_the_large_tiles(use_backend, monkeypatch):
    device = use_backend("triton")
    monkeypatch.setattr(tiles, "card", lambda _device: H100)
    problem = case(2048, 768, 768, functools.partial(nn.Linear, activation=nn.GELU()))
    kernels = compile_launches(lambda: passes(*problem, device, torch.float32), [90])
    assert max(kernel.spilled for kernel in kernels) <= 256


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "units"), [(512, 16), (16, 512)])
def test_more_than_two_billion_elements(inputs, units):
    if torch.cuda.mem_get_info()[0] < 72e9:
        pytest.skip("needs 72 GB of GPU memory")
    layer, x = scrambled(nn.Linear(inputs, units)).cuda(), torch.zeros(2**22 + 64, inputs, device="cuda")
    x[-64:].normal_()

    def last_rows(x):
        out = [moment[-64:] for moment in layer(x.requires_grad_())]
        d_x, *d_weights = torch.autograd.grad(out[0].sum() + out[1].sum(), [x, *layer.parameters()])
        return [part.detach().clone() for part in (*out, d_x[-64:], *d_weights)]

    torch.testing.assert_close(last_rows(x[-64:].clone()), last_rows(x), rtol=1e-4, atol=1e-4)
