import pytest
import torch
from sklearn.datasets import load_wine
from torch.testing import assert_close

from aebgpu import nn, optim
from aebgpu.ops.pbp import likelihoods
from tests.nn.checks import draw, gaussian, seeded  # noqa: F401

OUTPUTS = pytest.mark.parametrize("outputs", [1, 2, 5])


def case(outputs, *shape):
    return gaussian(*shape, outputs, requires_grad=True), torch.randint(max(outputs, 2), shape)


@OUTPUTS
def test_log_z_is_the_log_of_the_predicted_probability(outputs):
    logits, y = case(outputs, 4, 3)
    likelihood = nn.CategoricalLikelihood()
    prediction = likelihood.predictive(logits)
    assert_close(prediction.probs.sum(-1), torch.ones(4, 3).double())
    assert_close(likelihood(logits, y), prediction.probs.gather(-1, y[..., None]).log().sum((1, 2)))
    assert torch.autograd.gradcheck(lambda *moments: likelihood(nn.Gaussian(*moments), y), tuple(logits))


@OUTPUTS
@torch.no_grad()
def test_predictions_are_near_monte_carlo(outputs):
    logits, y = case(outputs, 20)
    likelihood = nn.CategoricalLikelihood()
    draws = draw(logits, 20_000)
    each = likelihood.predictive(nn.Gaussian(draws, torch.zeros_like(draws)))
    prediction = likelihood.predictive(logits)
    assert_close(prediction.probs, each.probs.mean(0), rtol=0, atol=0.06)
    assert_close(prediction.aleatoric_entropy, each.entropy.mean(0), rtol=0, atol=0.1)
    assert_close(prediction.aleatoric_entropy + prediction.epistemic_entropy, prediction.entropy)
    sampled = each.log_probs.mean(0).gather(-1, y[:, None])[:, 0]
    gap = sampled - likelihood.expected_log_prob(logits, y)
    assert (gap > -0.03).all()
    assert gap.max() < (0.03 if outputs == 1 else 0.1)


@OUTPUTS
def test_adf_gets_the_estimators_derivatives(outputs):
    logits, y = case(outputs, 6)
    likelihood = nn.CategoricalLikelihood()
    untaped = likelihood(logits, y)
    _optimizer = optim.ADF(nn.Linear(1, 1), likelihood)
    log_z = likelihood(logits, y)
    rule = likelihoods.probit if outputs == 1 else likelihoods.softmax
    slope, curvature, _ = rule(y[:, None].double(), *logits, None)
    assert_close(log_z, untaped)
    assert_close(torch.autograd.grad(log_z.sum(), tuple(logits)), (slope, (slope.square() - curvature) / 2))


@pytest.mark.parametrize("seed", range(3))
def test_adf_learns_real_classes(seed):
    torch.manual_seed(seed)
    x, y = (torch.tensor(array) for array in load_wine(return_X_y=True))
    x = ((x - x.mean(0)) / x.std(0)).float()
    train, test = torch.randperm(len(x)).split(128)
    net = torch.nn.Sequential(nn.Linear(13, 20, activation=nn.SiLU()), nn.Linear(20, 3))
    likelihood = nn.CategoricalLikelihood()
    optimizer = optim.ADF(net, likelihood)
    for rows in train.split(8) * 5:
        optimizer.zero_grad()
        (-likelihood(net(x[rows]), y[rows]).sum()).backward()
        optimizer.step()
    assert -likelihood(net(x[test]), y[test]).mean() < 0.25


@pytest.mark.parametrize(
    ("outputs", "y", "error", "message"),
    [
        (3, torch.tensor([0, 3]), ValueError, "label 3.*0 to 2"),
        (3, torch.tensor([-100, 0]), ValueError, "label -100"),
        (1, torch.tensor([1, 2]), ValueError, "label 2.*0 to 1"),
        (3, torch.tensor([0.5, 1]), ValueError, "label 0.5"),
        (3, torch.tensor([torch.nan, 1]), ValueError, "label nan"),
        (3, torch.eye(3)[:2], ValueError, r"\(2, 3\).*numbers"),
        (3, torch.zeros(2, device="meta"), ValueError, "meta.*cpu"),
        (3, [0, 1], TypeError, "list"),
    ],
)
def test_bad_labels_are_named(outputs, y, error, message):
    likelihood = nn.CategoricalLikelihood()
    for call in (likelihood, likelihood.expected_log_prob):
        with pytest.raises(error, match=message):
            call(gaussian(2, outputs), y)
