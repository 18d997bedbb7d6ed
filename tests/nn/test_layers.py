import copy
import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from aebgpu import nn
from aebgpu.ops import moments
from tests.nn.checks import assert_matches_draws, draw, gaussian, scrambled, seeded  # noqa: F401

EXACT = {
    "linear": (lambda: nn.Linear(4, 3), (2, 4)),
    "linear without bias": (lambda: nn.Linear(4, 3, bias=False), (2, 2, 4)),
    "relu": (nn.ReLU, (2, 4)),
    "conv": (lambda: nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2), (1, 2, 3, 4)),
    "average": (lambda: nn.AvgPool2d((3, 2), 2, (1, 0), ceil_mode=True, count_include_pad=False), (1, 1, 4, 5)),
    "average by a divisor": (lambda: nn.AvgPool2d(2, divisor_override=3), (2, 1, 1, 2, 4)),
    "adaptive average": (lambda: nn.AdaptiveAvgPool2d((2, 3)), (1, 1, 5, 4)),
    "maximum of two": (lambda: nn.MaxPool2d((1, 2)), (1, 1, 2, 4)),
    "conv1d": (lambda: nn.Conv1d(2, 4, 3, stride=2, padding=1, groups=2), (2, 1, 2, 5)),
    "leaky relu": (lambda: nn.LeakyReLU(0.3), (2, 4)),
    "gelu": (nn.GELU, (2, 4)),
    "flatten": (nn.Flatten, (2, 2, 2)),
}
ALL = EXACT | {
    "linear relu": (lambda: nn.LinearReLU(4, 3), (4,)),
    "linear tanh": (lambda: nn.Linear(4, 3, activation=nn.Tanh()), (2, 4)),
    "layer norm": (lambda: nn.LayerNorm((2, 4)), (3, 2, 4)),
    "rms norm": (lambda: nn.RMSNorm(5), (3, 5)),
    "mean": (lambda: nn.Mean((0, 2)), (2, 3, 2)),
    "sum": (lambda: nn.Sum(1, keepdim=True), (2, 3)),
    "maximum": (lambda: nn.MaxPool2d(3, 2, 1), (1, 1, 3, 4)),
}


def ordinary(layer, x):
    """One draw of the weights for each x, through torch's own layer."""
    if not isinstance(layer, nn.MomentLayer):
        namesake = getattr(torch.nn, type(layer).__name__)
        return torch.vmap(lambda one: namesake.forward(layer, one.flatten(0, -4) if one.ndim > 4 else one))(x)
    return torch.vmap(layer.transform)(
        x, *(draw((mean, log_var.exp()), len(x)) for mean, log_var in layer.posteriors())
    )


@pytest.mark.parametrize("name", EXACT)
@torch.no_grad()
def test_moments_match_monte_carlo(name):
    make, shape = EXACT[name]
    layer, x = scrambled(make().double()), gaussian(*shape)
    out = layer(x)
    assert_matches_draws(out, ordinary(layer, draw(x, 20_000)).view(-1, *out.mean.shape))


def test_max_pooling_of_many_gets_the_mean_and_understates_the_variance():
    layer, x = nn.MaxPool2d(3, 2, 1), gaussian(1, 1, 4, 5)
    out, draws = layer(x), ordinary(layer, draw(x, 50_000))
    assert ((out.mean - draws.mean(0)).abs() < 0.03 * draws.std(0)).all()
    assert ((out.var > 0.7 * draws.var(0)) & (out.var < 1.03 * draws.var(0))).all()


@given(st.tuples(*[st.integers(1, 3)] * 2), st.integers(1, 3), st.integers(0, 1), st.integers(1, 2), st.booleans())
def test_max_pooling_without_variance_is_torchs(size, stride, padding, dilation, ceil_mode):
    assume(2 * padding <= min(size))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    x = nn.Gaussian(torch.randn(2, 6, 7).relu().requires_grad_(), torch.zeros(2, 6, 7, requires_grad=True))
    out = nn.MaxPool2d(size, **options)(x)
    assert_close(out.mean, torch.nn.MaxPool2d(size, **options)(x.mean))
    assert not out.var.any()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad((out.mean + out.var).sum(), tuple(x)))


@pytest.mark.parametrize("uncertain", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_gradcheck(name, uncertain):
    make, shape = ALL[name]
    layer, x = scrambled(make().double()), gaussian(*shape, requires_grad=True)

    def call(mean, var, *_parameters):  # gradcheck perturbs the parameters in place
        return tuple(layer(nn.Gaussian(mean, var) if uncertain else mean))

    assert torch.autograd.gradcheck(call, (*x, *layer.parameters()), fast_mode=True)


@pytest.mark.parametrize("name", ALL)
def test_a_tensor_is_a_gaussian_without_variance(name):
    make, shape = ALL[name]
    layer, x = scrambled(make()), torch.randn(shape)
    assert_close(tuple(layer(x)), tuple(layer(nn.Gaussian(x, torch.zeros(shape)))))


def test_certainty_survives_layers_without_weights(monkeypatch, use_backend):
    use_backend("torch")
    seen, linear = [], moments.linear
    monkeypatch.setattr(moments, "linear", lambda mean, var, *rest: seen.append(var) or linear(mean, var, *rest))
    torch.nn.Sequential(nn.AvgPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(4, 1))(torch.ones(3, 1, 4, 4))
    assert seen == [None]


def test_the_fused_layer_equals_the_pair():
    fused, x = scrambled(nn.LinearReLU(4, 3).double()), gaussian(5, 4)
    linear = nn.Linear(4, 3, dtype=torch.float64)
    linear.load_state_dict(fused.state_dict())
    assert_close(tuple(fused(x)), tuple(nn.ReLU()(linear(x))))


@pytest.mark.parametrize(("layer", "row"), [(nn.LinearReLU(4, 3), (4,)), (nn.Conv2d(2, 3, (1, 2)), (2, 3, 3))])
def test_any_leading_dimensions(layer, row):
    mean, var = gaussian(2, 3, *row, dtype=torch.float32)
    assert_close([part[1, 2] for part in layer(nn.Gaussian(mean, var))], [*layer(nn.Gaussian(mean[1, 2], var[1, 2]))])


def test_initial_values_are_the_published_ones():
    layer = nn.Linear(99, 400)
    assert layer.weight.std().item() == pytest.approx(1 / 100, rel=0.02)
    assert_close(layer.weight_var, torch.full((400, 99), 1.2 / 100))
    assert_close(nn.Conv2d(2, 3, 2, init_var=0.5).bias_var, torch.full((3,), 0.5))


def test_variances_are_set_whole_or_not_at_all():
    layer = nn.Linear(2, 3)
    layer.set_variances(torch.full((3, 2), 0.25), 4.0)
    for bad, message in [(0.0, "positive"), (math.nan, "positive"), (torch.ones(2), r"\(2,\).*\(3,\)")]:
        with pytest.raises(ValueError, match=message):
            layer.set_variances(1.0, bad)
    assert_close((layer.weight_var, layer.bias_var), (torch.full((3, 2), 0.25), torch.full((3,), 4.0)))
    with pytest.raises(ValueError, match="no bias"):
        nn.Linear(2, 3, bias=False).set_variances(1.0, 1.0)


def test_an_ordinary_state_dict_sets_the_means():
    layer, source = nn.Linear(2, 3), torch.nn.Linear(2, 3)
    before = copy.deepcopy(layer)
    layer.load_state_dict(source.state_dict())
    assert_close((layer.weight, layer.bias, layer.weight_var), (source.weight, source.bias, before.weight_var))
    with pytest.raises(RuntimeError, match="bias_log_var"):
        layer.load_state_dict({name: value for name, value in layer.state_dict().items() if name != "bias_log_var"})


def test_gaussians_add_and_scale():
    a, b = gaussian(2, 3), gaussian(2, 3)
    assert_close([*(a + b)], [a.mean + b.mean, a.var + b.var])
    assert_close([*(a - b)], [a.mean - b.mean, a.var + b.var])
    assert_close([*(b.mean + a)], [a.mean + b.mean, a.var])
    assert_close([*(1 - 3 * a / 2)], [1 - 1.5 * a.mean, 2.25 * a.var])
    assert_close([*sum([a, b])], [(a + b).mean, (a + b).std.square()])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Linear(4, 3)(torch.ones(2, 5)), ValueError, r"\(2, 5\).*\(3, 4\)"),
        (lambda: nn.Conv2d(2, 3, 1)(torch.ones(2, 5)), ValueError, r"\(2, 5\).*\(3, 2, 1, 1\)"),
        (lambda: nn.Linear(4, 3)(torch.ones(2, 4).double()), TypeError, "float64.*float32"),
        (lambda: nn.Linear(4, 3)(torch.ones(2, 4, device="meta")), ValueError, "meta.*cpu"),
        (lambda: nn.Linear(4, 3)((torch.ones(4), torch.ones(4))), TypeError, "Gaussian.*tuple"),
        (lambda: nn.Linear(4, 3, init_var=0), ValueError, "init_var"),
        (lambda: nn.Gaussian(torch.ones(2), torch.ones(3)), ValueError, r"\(2,\).*\(3,\)"),
        (lambda: nn.Gaussian(torch.ones(2), torch.ones(2).double()), TypeError, "float32.*float64"),
        (lambda: nn.Gaussian(torch.ones(2), 1.0), TypeError, "two tensors"),
        (lambda: torch.nn.ELU()(gaussian(2)), TypeError, "elu does not take a Gaussian.*module ELU"),
        (lambda: gaussian(2) * gaussian(2), TypeError, "another Gaussian"),
        (lambda: nn.MaxPool2d(2, return_indices=True)(torch.ones(1, 2, 2)), ValueError, "return_indices"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_large_strided_relu_equals_its_rows_one_by_one():
    def passes(mean, var):
        out = nn.ReLU()(nn.Gaussian(mean, var))
        return [*out, *torch.autograd.grad(tuple(out), (mean, var), (mean, var))]

    mean, var = (t.T for t in gaussian(30_001, 3, requires_grad=True))
    by_row = [torch.stack(rows) for rows in zip(*map(passes, mean, var), strict=True)]
    assert_close(passes(mean, var), by_row)
