import copy
import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from aebgpu import nn, optim
from bench.speed.layers import eager_layer, kept_bytes
from tests.nn.checks import gaussian, relative_error, scrambled, seeded  # noqa: F401


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.images = torch.nn.Sequential(
            nn.Conv2d(1, 2, (2, 3)), nn.ReLU(), nn.MaxPool2d((2, 1)), nn.AvgPool2d((1, 2)), nn.Flatten()
        )
        self.hidden, self.skip, self.head = nn.LinearReLU(4, 4), nn.Linear(20, 4), nn.Linear(4, 2)
        self.flatten = nn.Flatten()
        scrambled(self)

    def forward(self, x):
        features = self.images(x)
        return self.head(features + self.hidden(features) + self.skip(self.flatten(x)))


def images(rows, device="cpu"):
    return torch.randn(rows, 1, 5, 4, device=device)


def passes(net, x):
    out = net(x)
    return [*out, *torch.autograd.grad((out.mean.square() + out.var).sum(), list(net.parameters()))]


@pytest.fixture(params=["torch", "numba", "triton"])
def device(request, use_backend):
    return use_backend(request.param)


def test_compiles_as_one_graph_for_any_batch_size(device):
    torch.compiler.reset()
    net = Everything().to(device)
    compiled = torch.compile(net, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (images(3, device), images(7, device)):
        assert_close(passes(compiled, x), passes(net, x))


def test_arithmetic_with_tensors_compiles():
    def mix(t, g):
        return t - t * (t + g * 2) + (g - t) / t + (1 - g) * t + (-g + t)

    t, g = gaussian(3).var, gaussian(3)
    assert_close([*torch.compile(mix, fullgraph=True, backend="eager")(t, g)], [*mix(t, g)])


def test_operators_keep_their_declarations(device):
    mean, var = gaussian(3, 5, dtype=torch.float32, device=device)
    weights = [parameter.detach() for parameter in nn.Linear(5, 5, device=device).parameters()]
    weight, bias, log_var, bias_log_var = weights
    deltas = mean, var, None, None
    for operator, arguments in [
        (torch.ops.aebgpu.activate, (mean.T, var.T, "relu", 0.0)),
        (torch.ops.aebgpu.activate_backward, (mean.T, var.T, mean.T, var.T, "relu", 0.0)),
        (torch.ops.aebgpu.linear, (mean, var, weight, log_var, bias, bias_log_var, "relu", 0.0, True, None)),
        (torch.ops.aebgpu.linear, (mean, None, weight, log_var, None, None, "", 0.0, False, None)),
        (torch.ops.aebgpu.linear_backward, (*deltas, mean, None, weight, log_var, None, "", 0.0, True, False, None)),
        (torch.ops.aebgpu.linear_backward, (*deltas, mean, var, weight, log_var, bias, "", 0.0, False, True, None)),
        (torch.ops.aebgpu.write_tape, ([mean.T, var], [mean, None], 0)),
    ]:
        report = torch.library.opcheck(operator, arguments, test_utils="test_faketensor")
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("rows", [0, 1])
def test_batches_of_no_row_and_one(device, rows):
    net, x = Everything().to(device), images(2, device)
    mean, var, *gradients = passes(net, x[:rows])
    assert_close([mean, var], [moment[:rows] for moment in net(x)])
    assert all(bool(gradient.any()) == bool(rows) for gradient in gradients)


def test_copies_and_conversions_keep_the_function():
    net, x, loaded = Everything(), images(3), Everything()
    _optimizer = optim.ADF(net)
    assert net.head.tape_key()
    loaded.load_state_dict(net.state_dict())
    for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), loaded):
        assert not other.head.tape_key()
        assert_close(passes(other, x), passes(net, x))
    assert_close(passes(loaded.to(torch.float64), x.double()), passes(net, x), check_dtype=False, rtol=1e-4, atol=1e-5)
    assert loaded.to("meta")(x.double().to("meta")).var.shape == (3, 2)


@pytest.mark.parametrize(("dtype", "least", "most"), [(torch.bfloat16, 1e-4, 0.05), (torch.float16, 0, 1e-5)])
def test_autocast_on_the_cpu(dtype, least, most):
    net, x = Everything(), images(16).to(dtype)
    with torch.autocast("cpu", dtype):
        values = passes(net, x)
    assert {value.dtype for value in values} == {torch.float32}
    assert least <= max(relative_error(*pair) for pair in zip(values, passes(net, x.float()), strict=True)) < most


@pytest.mark.parametrize("layer", [nn.Linear(3, 3), nn.LinearReLU(3, 3), nn.ReLU()])
def test_unsupported_derivatives_raise(layer):
    mean, var = gaussian(2, 3, dtype=torch.float32, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(nn.Gaussian(mean, var)).mean.sum(), mean, create_graph=True)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        layer(nn.Gaussian(forward_ad.make_dual(mean, torch.ones(2, 3)), var))
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.jvp(lambda m: layer(nn.Gaussian(m, var)).mean, (mean,), (mean,))


@pytest.mark.parametrize("shape", [(256, 91, 100), (16, 256, 256)])
def test_keeps_at_most_half_of_eager_torchs_memory(shape):
    layer, x = nn.LinearReLU(*shape[1:]), gaussian(*shape[:2], dtype=torch.float32, requires_grad=True)
    assert_close(tuple(layer(x)), eager_layer(*x, *layer.parameters()))
    ours = kept_bytes(lambda: layer(x), layer.parameters())
    assert 0 < ours <= kept_bytes(lambda: eager_layer(*x, *layer.parameters()), layer.parameters()) / 2


@pytest.mark.gpu
def test_inductor():
    net, x = Everything().cuda(), images(8, "cuda")
    assert_close(passes(torch.compile(net, fullgraph=True), x), passes(net, x), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_side_streams_and_graph_capture():
    net, x, stream, graph = Everything().cuda(), images(8, "cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    expected = [value.detach() for value in passes(copy.deepcopy(net), x + 1)]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch on any other stream would then read its input too early
        on_the_side = [value.detach() for value in passes(net, x + 1)]
    with torch.cuda.graph(graph, stream=stream):
        captured = passes(net, x)
    x += 1
    graph.replay()
    assert_close(on_the_side, expected)
    assert_close(captured, expected)


def test_a_tracer_of_real_tensors_records_the_kernels(use_backend):
    device = use_backend("triton")
    layer, (traced, fresh) = nn.LinearReLU(3, 4, device=device), torch.randn(2, 5, 3, device=device)
    graph = make_fx(lambda x: tuple(layer(x)))(traced)
    assert_close(graph(fresh), tuple(layer(fresh)))
