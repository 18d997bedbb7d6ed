import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.nn import BatchNorm1d, BatchNorm2d, Conv2d, Dropout, Flatten, Linear, ReLU, Sequential, functional
from torch.testing import assert_close

from aebgpu import nn, optim
from bench.speed.resnet import resnet18
from tests.nn.checks import seeded  # noqa: F401


class Custom(torch.nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def residual(net, x):
    x = net.relu(net.norm(net.stem((x - 0.5) / 2)))
    out = net.second(net.relu(net.first(x)))
    out += x
    out = functional.max_pool2d(net.relu(out), 3, 2, 1)
    out = torch.cat([functional.adaptive_avg_pool2d(out, 1), functional.avg_pool2d(out, 3)], dim=1)
    out = functional.dropout(out.view(out.size(0), -1), 0.5, net.training)
    return net.head(net.relu(net.hidden(torch.flatten(out, 1).reshape(x.shape[0], -1))))


def shared(net, x):
    before = net.a(x)
    return torch.add(net.b(before.relu()), -before * 2) + net.b(x).relu()


def in_place(net, x):
    out = net.a(x)
    early = net.b(out)
    functional.relu(out, inplace=True)
    return out + early


def accumulating(net, x):
    out = kept = net.a(x)
    out += net.b(x)
    out *= 3
    return torch.cat([kept, net.b(kept)], axis=1)


def through_a_view(net, x):
    out = net.a(x)
    out.flatten().relu_()
    return out


def text(net, tokens):
    mask = (tokens != 0)[..., None].double()
    x = net.norm(net.words(tokens) + net.places(torch.arange(tokens.shape[1])))
    x = x + net.down(functional.gelu(net.up(x), approximate="tanh"))
    x = functional.silu(net.conv(x.transpose(1, 2)), inplace=True).transpose(1, 2)
    pooled = (x * mask).sum(1) / mask.sum(1) + x.mean(dim=1).tanh() + torch.sigmoid(x[:, 0])
    return net.head(functional.leaky_relu(functional.rms_norm(pooled, (4,)), 0.3))


def text_model():
    parts = {"up": Linear(4, 6), "down": Linear(6, 4), "conv": torch.nn.Conv1d(4, 4, 3, padding=1)}
    tables = {"words": torch.nn.Embedding(9, 4, padding_idx=0), "places": torch.nn.Embedding(5, 4)}
    return Custom(text, norm=torch.nn.LayerNorm(4), head=Linear(4, 2), **parts, **tables)


def smooth():
    kinds = [torch.nn.GELU, torch.nn.SiLU, torch.nn.Tanh, torch.nn.Sigmoid, torch.nn.LeakyReLU]
    return Sequential(*(part for kind in kinds for part in (Linear(3, 3), kind())), torch.nn.RMSNorm(3))


MODELS = {
    "text": (text_model, (4, 5)),
    "smooth": (smooth, (4, 3)),
    "one layer": (lambda: Linear(3, 2), (4, 3)),
    "perceptron": (
        lambda: Sequential(
            BatchNorm1d(3), Linear(3, 5, bias=False), BatchNorm1d(5), Dropout(), ReLU(), Sequential(Linear(5, 2))
        ),
        (4, 3),
    ),
    "convolutional": (
        lambda: Sequential(
            Conv2d(2, 4, (3, 2), padding=1, padding_mode="reflect", groups=2), BatchNorm2d(4, affine=False), ReLU(),
            BatchNorm2d(4), torch.nn.MaxPool2d([2]), torch.nn.AvgPool2d(3), Flatten(), Linear(4, 2),
        ),
        (4, 2, 6, 6),
    ),
    "residual": (
        lambda: Custom(
            residual, stem=Conv2d(2, 3, 1), norm=BatchNorm2d(3), relu=ReLU(inplace=True), hidden=Linear(6, 4),
            first=Conv2d(3, 3, 3, padding="same"), second=Conv2d(3, 3, 1), head=Linear(4, 2),
        ),
        (4, 2, 6, 6),
    ),
    "sequences": (lambda: Sequential(Linear(3, 5), BatchNorm1d(5), ReLU()), (4, 5, 3)),
    "accumulating": (lambda: Custom(accumulating, a=Linear(3, 3), b=Linear(3, 3)), (4, 3)),
    "shared": (lambda: Custom(shared, a=Linear(3, 3), b=Linear(3, 3)), (4, 3)),
    "in place": (lambda: Custom(in_place, a=Linear(3, 3), b=Linear(3, 3)), (4, 3)),
}  # fmt: skip


def used(name):
    """A model in evaluation mode whose batch statistics and parameters are no longer the defaults."""
    make, shape = MODELS[name]
    model, x = make().double(), torch.randn(shape, dtype=torch.float64)
    if name == "text":
        x = torch.randint(9, shape)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model(x)
    return model.eval(), x


@pytest.mark.parametrize("name", MODELS)
def test_reproduces_the_original_as_the_variance_vanishes(name):
    model, x = used(name)
    before, net = copy.deepcopy(model.state_dict()), nn.convert(model, init_var=1e-24)
    for clone in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        mean, var = clone(x)
        assert_close(mean, model(x))
        assert 0 < var.max() < 1e-15
    assert_close(model.state_dict(), before)
    assert not {p.data_ptr() for p in net.parameters()} & {p.data_ptr() for p in model.parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_the_defaults_keep_the_predictions(name):
    model, x = used(name)
    assert_close(nn.convert(model)(x).mean, model(x), rtol=1e-3, atol=1e-3)


def test_a_deep_network_keeps_its_top_classes():
    model = resnet18()
    x = torch.randn(8, 3, 32, 32)
    with torch.no_grad():
        for _ in range(10):
            model(x)
        assert torch.equal(nn.convert(model.eval())(x).mean.argmax(1), model(x).argmax(1))


def test_adf_starts_held_variances_from_the_prior_and_leaves_others():
    model = Sequential(Linear(3, 3), ReLU(), Linear(3, 3), ReLU(), Linear(3, 3), ReLU(), Linear(3, 1))
    net = nn.convert(model).double()
    net[1].set_variances(0.25)
    net[2].requires_grad_(False)
    optim.ADF(net)
    assert [layer.weight_var.mean().item() for layer in net] == pytest.approx([0.3 / 9, 0.25, 0, 0.3], abs=1e-6)

    net[0].set_variances(0.01, 0.01)
    resumed = nn.convert(model)
    resumed.load_state_dict(net.state_dict())
    optim.ADF(resumed)
    assert resumed[0].weight_var.mean().item() == pytest.approx(0.01)


def test_every_activation_fuses_with_its_linear():
    names = [layer.activation.name for layer in nn.convert(smooth())[:5]]
    assert names == ["gelu", "silu", "tanh", "sigmoid", "relu"]


def test_what_version_0_1_pickled_opens_and_predicts_as_it_did():
    saved = torch.load(Path(__file__).parents[1] / "reference" / "converted-v1.pt", weights_only=False)
    assert_close(tuple(saved["net"](saved["x"])), saved["out"])
    assert_close(saved["likelihood"](saved["net"](saved["x"]), saved["out"][0]), saved["log_z"])


def test_a_chain_is_fused_and_stays_a_sequential():
    net = nn.convert(Sequential(Linear(3, 5), Dropout(), ReLU(), Linear(5, 2)).eval())
    assert [type(layer) for layer in net.append(nn.ReLU())] == [nn.LinearReLU, nn.Linear, nn.ReLU]
    assert_close(net[1].weight_var, torch.full((2, 5), 1.2 / 6))


def test_batch_norm_folds_into_a_convolution():
    assert [type(layer) for layer in nn.convert(used("convolutional")[0])[:2]] == [nn.Conv2d, nn.ReLU]


def test_a_residual_sum_adds_the_variances():
    net = nn.convert(Custom(lambda net, x: net.a(x) + net.b(x).relu(), a=Linear(3, 2), b=Linear(3, 2)))
    x = torch.randn(4, 3)
    assert isinstance(net.b, nn.LinearReLU)
    assert_close(net(x).var, net.a(x).var + net.b(x).var)


def test_frozen_layers_stay_frozen_and_moment_layers_stay_as_they_are():
    net = nn.convert(Sequential(Linear(2, 2).requires_grad_(False), nn.Linear(2, 2, init_var=3.0), ReLU()))
    assert [layer.weight_log_var.requires_grad for layer in net[:2]] == [False, True]
    assert_close(net[1].weight_var, torch.full((2, 2), 3.0))


def tied():
    model = Sequential(Linear(2, 2), Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def after_a_layer(function):
    return Sequential(Linear(2, 2), Custom(lambda _, x: function(x)))


def hooked():
    model = Linear(2, 2)
    model.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sequential(Linear(2, 2), torch.nn.ELU(), torch.nn.GroupNorm(1, 2)), "'1', ELU.*'2', GroupNorm"),
        (lambda: after_a_layer(lambda x: torch.exp(x).softmax(1)), "exp in module '1'.*softmax"),
        (lambda: after_a_layer(lambda x: x * x.relu()), "mul"),
        (lambda: after_a_layer(lambda x: x + x), "add"),
        (lambda: after_a_layer(lambda x: 1 / x), "truediv"),
        (lambda: Sequential(torch.nn.GRUCell(2, 2), Linear(2, 2)), r"'0', GRUCell.*only=\['1'\]"),
        (lambda: torch.nn.Embedding(2, 2, max_norm=1), "Embedding"),
        (lambda: Custom(lambda _, x: x if x.sum() > 0 else -x), "cannot trace"),
        (lambda: Sequential(Linear(2, 2), BatchNorm1d(2)), r"BatchNorm1d.*model\.eval"),
        (lambda: after_a_layer(functional.dropout), r"dropout.*model\.eval"),
        (lambda: BatchNorm1d(2, track_running_stats=False).eval(), "BatchNorm1d"),
        (lambda: Custom(through_a_view, a=Linear(2, 2)), "relu_, in place"),
        (tied, "share a weight"),
        (hooked, "hooks"),
    ],
)
def test_names_what_it_cannot_convert(make, message):
    with pytest.raises(ValueError, match=message):
        nn.convert(make())
    with pytest.raises(ValueError, match=r"convert\(model, only="):
        nn.convert(make())
