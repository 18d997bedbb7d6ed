import pytest
import torch
from torch.testing import assert_close

from aebgpu import nn, optim
from tests.marks import exhaustive
from tests.nn.checks import scrambled, seeded  # noqa: F401


def words():
    layers = [nn.Embedding(9, 6, padding_idx=0), nn.LayerNorm(6), nn.Linear(6, 6, activation=nn.GELU())]
    layers += [nn.Conv1d(5, 4, 3), nn.Tanh(), nn.Mean(1), nn.RMSNorm(4), nn.LeakyReLU(), nn.Linear(4, 2)]
    return layers, lambda rows: torch.randint(9, (rows, 5))


def images():
    layers = [nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d((1, 2)), nn.Flatten(), nn.LinearReLU(4, 2)]
    return layers, lambda rows: torch.randn(rows, 1, 5, 5)


@pytest.mark.parametrize("make", [words, *exhaustive(images)])
def test_exports_as_ordinary_operators_for_any_number_of_rows(make, tmp_path):
    layers, inputs = make()
    net = scrambled(torch.nn.Sequential(*layers)).eval()
    _optimizer = optim.ADF(net)
    program = torch.export.export(net, (inputs(3),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert "aebgpu" not in {getattr(node.target, "namespace", None) for node in program.graph.nodes}
    x = inputs(7)
    expected = tuple(net(x))
    assert_close(tuple(program.module()(x)), expected, rtol=1e-4, atol=1e-5)

    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(program, f=tmp_path / "net.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "net.onnx")
    results = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(tuple(map(torch.from_numpy, results)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch no longer has the old tracer")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_old_tracer_records_the_arithmetic_too():
    layer = nn.LinearReLU(3, 2).requires_grad_(False)
    traced = torch.jit.trace(lambda x: tuple(layer(x)), torch.randn(4, 3))
    x = torch.randn(4, 3)
    assert_close(traced(x), tuple(layer(x)))
