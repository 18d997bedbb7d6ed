"""`convert(model, only=[...])`."""

import copy
import pickle

import pytest
import torch
from torch.nn import Linear, Sequential
from torch.testing import assert_close

from aebgpu import nn, optim
from tests.nn.checks import seeded  # noqa: F401


class Classifier(torch.nn.Module):
    """Its body cannot be traced, and torch's own modules run between and after the layers of its head."""

    def __init__(self, finish=torch.nn.Identity):
        super().__init__()
        self.body = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.hidden = Linear(8, 8)
        self.between = Sequential(torch.nn.BatchNorm1d(8), torch.nn.GELU(), torch.nn.LayerNorm(8), torch.nn.Dropout())
        self.head = Sequential(Linear(8, 8), torch.nn.Tanh(), Linear(8, 3))
        self.finish = finish()

    def forward(self, x):
        x = self.body(x if x.sum() > -1e9 else -x)[:, 0]
        return self.finish(self.head(self.between(self.hidden(x))).view(len(x), -1))


class Pool(torch.nn.Module):
    def forward(self, x):
        return x.mean(dim=1)


def batch():
    x = torch.randn(64, 4, 8)
    return x, x[:, 0, :3].argmax(1)


def test_the_rest_runs_as_it_did():
    model = Classifier().eval()
    x, _ = batch()
    net = nn.convert(model, only=["hidden", "head", "head.0"])
    assert type(net) is Classifier
    assert type(net.hidden) is nn.Linear
    assert type(model.hidden) is Linear
    assert_close(net.body.state_dict(), model.body.state_dict())
    for clone in (net, pickle.loads(pickle.dumps(net)), nn.convert(nn.convert(model, only=["hidden"]), only="head")):
        assert_close(clone(x).mean, model(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("beside_adam", [False, True])
def test_adf_trains_them_with_the_rest_frozen_or_beside_another_optimizer(beside_adam):
    net = nn.convert(Classifier().eval(), only=["head"])
    x, y = batch()
    before = copy.deepcopy(net.hidden.weight)
    likelihood = nn.CategoricalLikelihood()
    optimizers = [optim.ADF(net, likelihood), *[torch.optim.Adam(net.hidden.parameters(), 0.02)] * beside_adam]
    for _ in range(30):
        net.zero_grad()
        (-likelihood(net(x), y).sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(net.hidden.weight, before) != beside_adam
    assert (net(x).mean.argmax(1) == y).float().mean() > 0.7


def test_a_module_with_two_names_is_converted_under_both():
    model = Sequential(Linear(2, 2))
    model.append(model[0])
    net = nn.convert(model, only=["1"])
    assert net[0] is net[1]
    assert isinstance(net[0], nn.Linear)


@pytest.mark.parametrize(
    ("only", "message"),
    [
        (["haed"], "no module 'haed'.*'head'"),
        ([], "must list"),
        ([Linear(1, 1)], "must list"),
        (["body"], "module 'body', TransformerEncoderLayer"),
        (["body.self_attn.out_proj"], "'body.self_attn.out_proj'.*MultiheadAttention"),
        (["body.linear1"], "'body.linear1'.*TransformerEncoderLayer"),
        (["between"], r"'between.0', BatchNorm1d, in training mode"),
    ],
)
def test_bad_names_are_named(only, message):
    with pytest.raises(ValueError, match=message):
        nn.convert(Classifier(), only=only)


@pytest.mark.parametrize("finish", [lambda: torch.nn.Softmax(1), lambda: torch.nn.GRU(3, 3), Pool])
def test_a_module_that_cannot_take_a_gaussian_is_named(finish):
    net = nn.convert(Classifier(finish).eval(), only=["head"])
    with pytest.raises((TypeError, AttributeError), match=f"reached module 'finish', {type(net.finish).__name__}"):
        net(batch()[0])


def test_it_compiles_whole_and_exports():
    model = Sequential(Linear(3, 4), torch.nn.Softmax(1), Linear(4, 4), torch.nn.GELU(), torch.nn.LayerNorm(4))
    net = nn.convert(model, only=["2"], init_var=0.1)
    x = torch.randn(5, 3)
    torch.compiler.reset()
    for graph in (torch.compile(net, fullgraph=True, backend="eager"), torch.export.export(net, (x,)).module()):
        assert_close(tuple(graph(x)), tuple(net(x)), rtol=1e-4, atol=1e-5)
