import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from aebgpu import nn
from tests.nn.checks import draw, gaussian, scrambled, seeded  # noqa: F401


def test_log_z_is_the_predictive_density_of_each_row():
    likelihood, out, y = nn.GaussianLikelihood(3, noise_var=0.3).double(), gaussian(4, 2, 3), gaussian(4, 2, 3).mean
    predictive = likelihood.predictive(out)
    assert_close(predictive.var, out.var + 0.3)
    assert_close(likelihood(out, y), Normal(predictive.mean, predictive.std).log_prob(y).sum((1, 2)))


def test_expected_log_prob_matches_monte_carlo():
    likelihood, out, y = nn.GaussianLikelihood().double(), gaussian(4, 1), gaussian(4).mean
    sampled = Normal(draw(out, 200_000)[..., 0], 1.2**0.5).log_prob(y).mean(0)
    assert_close(likelihood.expected_log_prob(out, y), sampled, rtol=0, atol=0.02)


@pytest.mark.parametrize("prior_var", [None, 0.7])
def test_kl_equals_torchs(prior_var):
    layer = scrambled(nn.Conv2d(2, 3, 2).double())
    prior = Normal(0, torch.tensor(prior_var or 1.2 / 9, dtype=torch.float64).sqrt())
    parts = [kl_divergence(Normal(mean, (log_var / 2).exp()), prior).sum() for mean, log_var in layer.posteriors()]
    assert_close(nn.kl_divergence(torch.nn.Sequential(layer), prior_var=prior_var), sum(parts))


def test_variational_inference_finds_a_linear_models_posterior():
    x = torch.randn(20, 3, dtype=torch.float64)
    y, layer = x.sum(1) + torch.randn(20), nn.Linear(3, 1, bias=False).double()
    likelihood = nn.GaussianLikelihood(noise_var=1.0).double()
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = nn.kl_divergence(layer, prior_var=1.0) - likelihood.expected_log_prob(layer(x), y).sum()
        value.backward()
        return value

    optimizer.step(loss)
    precision = x.T @ x + torch.eye(3)
    assert_close(layer.weight[0], torch.linalg.solve(precision, x.T @ y), rtol=1e-3, atol=0)
    assert_close(layer.weight_var[0], 1 / precision.diag(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_variances_stay_positive_under_a_loss_that_wants_them_negative(optimizer):
    layer = nn.Linear(3, 2)
    optimizer = optimizer(layer.parameters(), lr=1.0)
    for _ in range(20):
        optimizer.zero_grad()
        layer(torch.ones(3)).var.sum().backward()
        optimizer.step()
    assert ((layer.weight_var > 0) & (layer.weight_var < 0.1)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f(gaussian(4, 1), gaussian(3).mean), ValueError, r"\(3,\).*\(4, 1\)"),
        (lambda f: f(gaussian(4, 4), gaussian(4).mean), ValueError, r"\(4,\).*\(4, 4\)"),
        (lambda f: f(gaussian(4, 1), torch.ones(4)), TypeError, "float32.*float64"),
        (lambda f: f(gaussian(4, 1), [1.0] * 4), TypeError, "list"),
        (lambda f: f(torch.ones(4), torch.ones(4)), TypeError, "Gaussian"),
        (lambda f: f.float().predictive(gaussian(4)), TypeError, "float64.*float32"),
        (lambda _: nn.GaussianLikelihood(3).double().predictive(gaussian(4, 2)), ValueError, r"\(4, 2\).*3"),
        (lambda _: nn.GaussianLikelihood(noise_var=0), ValueError, "noise_var"),
        (lambda _: nn.kl_divergence(torch.nn.Linear(1, 1)), ValueError, "no moment layers"),
        (lambda _: nn.kl_divergence(nn.Linear(1, 1), prior_var=-1), ValueError, "prior_var"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.GaussianLikelihood().double())
