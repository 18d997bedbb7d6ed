"""Public calls on real rows, down to the GPU's kernels. Without a GPU, that is their PTX and Triton's interpreter."""

import copy

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_wine

from aebgpu import MatrixNormalPrior, PBPClassifier, PBPRegressor, nn, optim

# The interpreter takes a twentieth of a second for each launch and network, so the fits are short and small.
THROUGH_THE_SWEEP = {"n_epochs": 2, "n_estimators": 2, "batch_size": 1}
THROUGH_TRITON = {"hidden_layer_sizes": (20, 20), "n_epochs": 1, "n_estimators": 2, "batch_size": 64}
ROUTES = pytest.mark.parametrize("options", [THROUGH_THE_SWEEP, THROUGH_TRITON], ids=["sweep", "minibatches"])


def on_both(estimator, gpu, x, y, **options):
    models = [estimator(device=device, random_state=0, **options).fit(x, y) for device in (gpu, "cpu")]
    assert models[0].device_ == gpu
    return models


@ROUTES
def test_a_regression_agrees_with_the_cpu(gpu, options):
    x, y = load_diabetes(return_X_y=True)
    models = on_both(PBPRegressor, gpu, x[:100], y[:100], **options)
    ours, expected = (model.predict(x[100:130], return_std=True) for model in models)
    np.testing.assert_allclose(ours, expected, rtol=1e-3)
    assert np.corrcoef(ours[0], y[100:130])[0, 1] > 0.4


@ROUTES
@pytest.mark.exhaustive
def test_a_classification_agrees_with_the_cpu(gpu, options):
    x, y = load_wine(return_X_y=True)
    models = on_both(PBPClassifier, gpu, x[::2], y[::2], **options)
    ours, expected = (model.predict_proba(x[1::6]) for model in models)
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert (ours.argmax(1) == y[1::6]).mean() > 0.8


@pytest.mark.exhaustive
def test_the_default_agrees_with_batch_size_4096_on_the_cpu(gpu):
    x, y = load_diabetes(return_X_y=True)
    options = {"n_epochs": 2, "n_estimators": 2, "random_state": 0}
    models = PBPRegressor(device=gpu, **options), PBPRegressor(device="cpu", batch_size=4096, **options)
    ours, expected = (model.fit(x[:70], y[:70]).predict(x[100:130], return_std=True) for model in models)
    np.testing.assert_allclose(ours, expected, rtol=1e-3)


def diabetes_rows():
    x, y = (torch.tensor(part[:32], dtype=torch.float32) for part in load_diabetes(return_X_y=True))
    return x / x.std(0), ((y - y.mean()) / y.std())[:, None]


def assert_same_parameters(model, expected):
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-3, atol=1e-4)


def test_layers_trained_by_adf_agree_with_the_cpu(gpu):
    torch.manual_seed(0)
    start = torch.nn.Sequential(nn.LinearReLU(10, 20), nn.Linear(20, 1))

    def trained(device):
        model = copy.deepcopy(start).to(device)
        likelihood = nn.GaussianLikelihood().to(device)
        optimizer = optim.ADF(model, likelihood)
        for x, y in zip(*(part.to(device).split(16) for part in diabetes_rows()), strict=True):
            optimizer.zero_grad()
            (-likelihood(model(x), y).sum()).backward()
            optimizer.step()
        return model

    assert_same_parameters(trained(gpu), trained("cpu"))


def test_the_matrix_normal_prior_agrees_with_the_cpu(gpu):
    torch.manual_seed(0)
    start = torch.nn.Sequential(torch.nn.Linear(10, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))

    def trained(device):
        model = copy.deepcopy(start).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        MatrixNormalPrior(model, strength=1e-3).attach(optimizer, update_every=1)
        x, y = (part.to(device) for part in diabetes_rows())
        for _ in range(3):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
        return model

    assert_same_parameters(trained(gpu), trained("cpu"))
