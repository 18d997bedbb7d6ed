import doctest
import importlib
import pickle
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("botorch")

from botorch import acquisition
from botorch.acquisition.multi_objective import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.generation import MaxPosteriorSampling
from botorch.optim import optimize_acqf

import aebgpu.botorch
from aebgpu.botorch import PBPModel

pytestmark = [
    pytest.mark.filterwarnings("error::linear_operator.utils.warnings.NumericalWarning"),
    pytest.mark.filterwarnings("ignore:Optimization failed"),  # it starts again, as it does for a Gaussian process
]
BOUNDS = torch.tensor([[0.0, 100.0], [1.0, 300.0]], dtype=torch.float64)
PEAKS = torch.tensor([[0.3, 0.6], [0.7, 0.4]], dtype=torch.float64)


def points(*shape):
    return BOUNDS[0] + (BOUNDS[1] - BOUNDS[0]) * torch.rand(*shape, 2, dtype=torch.float64)


def hills(X):
    """Two outputs, each with a maximum of 5."""
    unit = (X - BOUNDS[0]) / (BOUNDS[1] - BOUNDS[0])
    return 5 - 10 * (unit[..., None, :] - PEAKS).square().sum(-1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.fixture(scope="module")
def data():
    torch.manual_seed(0)
    X = points(25)
    return X, hills(X) + 0.05 * torch.randn(25, 2)


@pytest.fixture(scope="module")
def model(data):
    return PBPModel(*data, random_state=0)


@pytest.mark.parametrize("shape", [(1,), (4,), (3, 1), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_marginals_are_the_estimators(model, shape, dtype):
    X = (1.5 * points(*shape)).to(dtype)
    posterior = model.posterior(X)
    noisy = model.posterior(X, observation_noise=True)
    assert posterior.rsample(torch.Size([5])).shape == (5, *shape, 2)
    for index, estimator in enumerate(model.estimators):
        d = estimator.predict_distribution(X.view(-1, 2))
        for found, expected in (
            (posterior.mean, d.mean),
            (posterior.variance, d.epistemic_var),
            (noisy.variance, d.std**2),
        ):
            assert_close(found[..., index].flatten(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("parameters", [{}, {"head": False}, {"ramps": False}], ids=str)
def test_the_correlations_are_those_of_drawn_functions(data, parameters):
    model = PBPModel(data[0], data[1][:, :1], **parameters)
    X = torch.cat([points(3), 2 * points(3)])
    covariance = model.posterior(X).distribution.covariance_matrix
    std = covariance.diagonal().sqrt()
    draws = model.estimators[0].sample_functions(20_000, model.estimators[0].model_.seed)(X)
    assert_close(covariance / std / std[:, None], draws.T.corrcoef(), rtol=0, atol=0.03)


def test_repeated_candidates_move_together_and_batches_stand_alone(model):
    X = points(3, 4)
    X[:, 1] = X[:, 0]
    posterior = model.posterior(X)
    draws = posterior.rsample(torch.Size([50]))
    assert ((draws[:, :, 0] - draws[:, :, 1]).abs() < 2e-3 * posterior.variance[:, 0].sqrt()).all()
    assert_close(posterior.distribution.covariance_matrix[1], model.posterior(X[1]).distribution.covariance_matrix)


@pytest.mark.parametrize("parameters", [{}, {"head": False}, {"ramps": False}], ids=str)
def test_the_gradients_are_exact(data, parameters):
    model = PBPModel(data[0], data[1][:, :1], **parameters)

    def moments(X):
        posterior = model.posterior(X)
        return posterior.mean, posterior.distribution.covariance_matrix

    X = torch.cat([points(2), 2 * points(1)]).requires_grad_()
    assert torch.autograd.gradcheck(moments, X, atol=1e-6, rtol=1e-4)


def test_gradients_are_finite_on_the_training_rows_and_with_flat_data(model, data):
    flat = PBPModel(data[0] * torch.tensor([1, 0]), torch.ones(25, 1))
    for each in (model, flat):
        X = torch.cat([data[0], BOUNDS, data[0].mean(0, keepdim=True)]).requires_grad_()
        (gradient,) = torch.autograd.grad(each.posterior(X, observation_noise=True).rsample().sum(), X)
        assert gradient.isfinite().all()


def test_outputs_are_chosen_transformed_and_given_their_noise(model):
    X = points(3, 2)
    whole = model.posterior(X)
    for second in (model.posterior(X, output_indices=[1]), model.subset_output([1]).posterior(X)):
        assert_close(second.mean, whole.mean[..., 1:])
    assert (model.num_outputs, model.subset_output([1]).num_outputs, model.batch_shape) == (2, 1, ())

    weights = torch.tensor([2.0, -1.0], dtype=torch.float64)
    summed = model.posterior(X, posterior_transform=ScalarizedPosteriorTransform(weights))
    assert_close(summed.mean[..., 0], whole.mean @ weights)
    assert_close(summed.variance[..., 0], whole.variance @ weights**2)

    noise = torch.tensor([[0.5, 2.0]], dtype=torch.float64)
    assert_close(model.posterior(X, observation_noise=noise).variance, whole.variance + noise)


@pytest.mark.parametrize(("seed", "q"), [(0, 1), (1, 1), (2, 2)])
def test_expected_improvement_finds_the_maximum(seed, q):
    torch.manual_seed(seed)
    X = points(6)
    for _ in range(8):
        Y = hills(X)[:, :1]
        improvement = acquisition.qLogExpectedImprovement(PBPModel(X, Y), Y.max())
        X = torch.cat([X, optimize_acqf(improvement, BOUNDS, q, 3, 64, options={"maxiter": 20})[0]])
    assert hills(X)[:, 0].max() > 4.99  # one random point in 318 gets this far


def test_several_outputs_are_optimised_together(model, data):
    mean_of_both = ScalarizedPosteriorTransform(torch.tensor([0.5, 0.5], dtype=torch.float64))
    improvement = acquisition.qLogExpectedImprovement(model, 4.0, posterior_transform=mean_of_both)
    best, _ = optimize_acqf(improvement, BOUNDS, 1, 3, 64)
    assert hills(best).mean() > 4.45  # of at most 4.5

    noisy = acquisition.qLogNoisyExpectedImprovement(model, data[0], posterior_transform=mean_of_both)
    assert noisy(best) > noisy(BOUNDS[:1])


@pytest.mark.filterwarnings("ignore")
def test_hypervolume_and_thompson_sampling_prefer_the_ridge(model, data, monkeypatch):
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._try_load_fused_kernel", lambda: None, raising=False)
    candidates = torch.cat([BOUNDS, BOUNDS.mean(0, keepdim=True)])
    volume = qLogNoisyExpectedHypervolumeImprovement(model, [0.0, 0.0], data[0])
    assert volume(candidates[:, None]).argmax() == 2

    many = points(600)  # more than the covariance's factor has terms
    chosen = MaxPosteriorSampling(model.subset_output([0]))(many, num_samples=5)
    assert hills(chosen)[:, 0].min() > 4.7


def test_one_point_far_above_the_others_is_kept():
    X = points(30)
    Y = X[:, :1].clone()
    Y[0] = 30
    assert PBPModel(X, Y).estimators[0].model_.mass.rows == 30


def test_conditioning_gives_a_new_model_that_is_surer_there(model):
    X = torch.tensor([[1.5, 400.0]], dtype=torch.float64)
    before = model.posterior(X)
    Y = before.mean + before.variance.sqrt()
    after = model.condition_on_observations(X, Y).posterior(X)
    assert ((after.mean - Y).abs() < 0.5 * (before.mean - Y).abs()).all()
    assert (after.variance < 0.5 * before.variance).all()
    assert_close(model.posterior(X).mean, before.mean)


def test_torchs_seed_and_a_pickle_give_the_same_model(data):
    X = points(3)
    means = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        model = PBPModel(*data)
        means.append(model.posterior(X).mean)
    assert torch.equal(means[0], means[1])
    assert not torch.equal(means[1], means[2])
    assert torch.equal(pickle.loads(pickle.dumps(model)).posterior(X).mean, means[2])


def test_inference_mode_does_not_spoil_later_gradients(data):
    model = PBPModel(*data)
    with torch.inference_mode():
        assert not model.posterior(points(2), observation_noise=True).mean.requires_grad
    X = points(2).requires_grad_()
    model.posterior(X, observation_noise=True).variance.sum().backward()
    assert X.grad.abs().sum() > 0


def test_bad_input_names_the_cure(model, data):
    X, Y = data
    for arguments in ((X, Y[:, 0]), (X[None], Y[None]), (X, Y[:5]), (X, Y[:, :0])):
        with pytest.raises(ValueError, match=r"inputs \(n, d\) and outputs \(n, m\)"):
            PBPModel(*arguments)
    with pytest.raises(TypeError, match=r"torch\.as_tensor"):
        PBPModel(X.numpy(), Y)
    with pytest.raises(ValueError, match="NaN in row 0"):
        PBPModel(X, Y * np.nan)
    with pytest.raises(ValueError, match="Leave out target and train_Yvar"):
        PBPModel(X, Y, train_Yvar=Y)
    for candidates in (X[0], X[:, :1], X.long()):
        with pytest.raises(ValueError, match=r"\(\.\.\., q, 2\)"):
            model.posterior(candidates)
    with pytest.raises(ValueError, match="the model has 2"):
        model.condition_on_observations(X, Y[:, :1])


def test_without_the_extra_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "botorch.posteriors", None)
    monkeypatch.delitem(sys.modules, "aebgpu.botorch")
    with pytest.raises(ImportError, match=r"pip install 'aebgpu\[botorch\]'"):
        importlib.import_module("aebgpu.botorch")


def test_the_docstrings_example_runs():
    assert doctest.testmod(aebgpu.botorch) == (0, 9)
