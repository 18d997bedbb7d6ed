"""Gaussians in the hands of torch's own functions, and the layers that are not in test_layers.py's tables."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from aebgpu import nn
from bench.accuracy import moments
from bench.accuracy.moments import ACTIVATIONS
from tests.nn.checks import assert_matches_draws, draw, gaussian, scrambled, seeded  # noqa: F401


@pytest.mark.parametrize(
    "index", [0, -1, (slice(None), 0), (..., None), slice(1, 3), [2, 0], torch.tensor([True, False, True])]
)
def test_indexes_like_a_tensor_and_unpacks_like_a_pair(index):
    x = gaussian(3, 4)
    mean, var = x[index]
    assert_close((mean, var), (x.mean[index], x.var[index]))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activations_call_equals_its_module_and_its_fused_form(name):
    layer, function = ACTIVATIONS[name]
    x = gaussian(3, 4)
    fused = scrambled(nn.Linear(4, 2, dtype=torch.float64, activation=layer))
    assert_close(tuple(function(x)), tuple(layer(x)))
    assert_close(tuple(fused(x)), tuple(layer(fused.affine(*x))))


WEIGHT = torch.linspace(-1, 2, 12, dtype=torch.float64).view(2, 3, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.mean(x, (0, 2), keepdim=True),
        lambda x: torch.mean(x),
        lambda x: x.sum(dim=-1),
        lambda x: functional.linear(x, WEIGHT.view(3, 4), WEIGHT[0, :, 0]),
        lambda x: functional.conv1d(x, WEIGHT, stride=2),
        lambda x: functional.batch_norm(x, WEIGHT[0, :, 0], WEIGHT[1, :, 1]),
        lambda x: functional.avg_pool2d(x, 2),
        lambda x: torch.cat([x.permute(2, 0, 1).reshape(-1, 3)[:2], WEIGHT[0].T]),
    ],
)
def test_linear_functions_match_monte_carlo(function):
    x = gaussian(2, 3, 4)
    assert_matches_draws(function(x), torch.vmap(function)(draw(x, 20_000)))


def test_the_weight_of_a_call_may_be_the_gaussian():
    conv = scrambled(nn.Conv1d(3, 2, 2).double())
    x = gaussian(2, 3, 4)
    weight, bias = (nn.Gaussian(mean, log_var.exp()) for mean, log_var in conv.posteriors())
    assert_close(tuple(functional.conv1d(x, weight, bias)), tuple(conv(x)))
    table = gaussian(5, 2)
    assert_close(tuple(functional.embedding(torch.tensor([3, 1]), table)), tuple(table[[3, 1]]))


def test_dropout_in_training_drops_the_mean_and_the_variance_together():
    mean, var = functional.dropout(nn.Gaussian(torch.ones(100), torch.ones(100)))
    assert mean.unique().tolist() == [0, 2]
    assert_close(var, mean.square())


def test_an_embedding_looks_up_both_moments_and_its_padding_is_certain():
    layer = nn.Embedding(5, 3, padding_idx=1)
    layer.set_variances(torch.rand(5, 3) + 0.1)
    out = layer(torch.tensor([[4, 1, 4]]))
    assert_close(tuple(out[0, 0]), (layer.weight[4], layer.weight_var[4]))
    assert not torch.cat([*out[0, 1]]).any()
    assert torch.autograd.gradcheck(
        lambda *_: tuple(layer(torch.tensor([0, 2, 0]))), tuple(layer.double().parameters())
    )


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("ratio", moments.RATIOS)
@pytest.mark.parametrize("pattern", moments.PATTERNS)
def test_normalisation_is_within_a_twentieth_of_monte_carlo(kind, ratio, pattern):
    assert moments.normalisation_error(kind, moments.normalisation_input(ratio, pattern, 10), 30_000) < 0.05


@given(st.sampled_from([nn.LayerNorm, nn.RMSNorm]), st.integers(1, 9), st.integers(-12, 12), st.integers(-12, 12))
def test_normalisation_is_finite_at_any_width_and_scale(kind, width, mean_power, var_power):
    mean = (torch.randn(5, width) * 10.0**mean_power).requires_grad_()
    var = (torch.rand(5, width) ** 8 * 10.0**var_power).requires_grad_()
    out = kind(width)(nn.Gaussian(mean, var))
    assert (out.var >= 0).all()
    assert all(each.isfinite().all() for each in (*out, *torch.autograd.grad((out.mean + out.var).sum(), (mean, var))))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Embedding(3, 2)(torch.ones(2)), TypeError, "int64.*float32"),
        (lambda: nn.Embedding(3, 2, sparse=True), ValueError, "sparse"),
        (lambda: nn.LayerNorm(3)(gaussian(2, 4)), ValueError, r"\(2, 4\).*\(3,\)"),
        (lambda: nn.Conv1d(2, 3, 1)(torch.ones(3, 5)), ValueError, r"\(3, 5\).*\(3, 2, 1\)"),
        (lambda: nn.GELU("fast")(gaussian(2)), ValueError, "approximate"),
        (lambda: nn.Linear(2, 2, activation="gelu"), TypeError, r"nn\.GELU"),
        (lambda: gaussian(2).softmax(0), AttributeError, "no attribute 'softmax'"),
        (lambda: torch.nn.BatchNorm1d(2)(gaussian(3, 2)), TypeError, "evaluation mode.*BatchNorm1d"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_weight_replaced_without_its_variances_is_refused():
    layer = nn.Linear(2, 3)
    layer.weight = torch.nn.Parameter(torch.ones(5, 2))
    with pytest.raises(ValueError, match=r"weight_log_var is \(3, 2\).*\(5, 2\)"):
        layer(torch.ones(1, 2))
