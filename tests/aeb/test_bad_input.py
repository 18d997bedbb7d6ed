import copy
import math

import pytest
import torch
from torch import nn

import aebgpu
from aebgpu import MatrixNormalPrior
from aebgpu.kernels.cuda import jacobi


def layers(device="cpu"):
    torch.manual_seed(0)
    shapes = {"wide": (7, 3), "tall": (3, 7), "square": (4, 4)}
    return nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()}).to(device)


def assert_refused(prior, call, error, message):
    before = copy.deepcopy(prior.state_dict())
    with pytest.raises(error, match=message):
        call()
    torch.testing.assert_close(prior.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("bounds", [(0, 1), (-1, 1), (2, 1), (1, math.inf), (math.nan, 1), (1,), 3])
def test_bounds(bounds):
    with pytest.raises(ValueError, match="0 < u ≤ v"):
        MatrixNormalPrior(layers(), bounds=bounds)


@pytest.mark.parametrize("strength", [-1, math.nan, math.inf])
def test_strength(strength):
    with pytest.raises(ValueError, match="strength"):
        MatrixNormalPrior(layers(), strength=strength)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([nn.Linear(2, 2), nn.ReLU()], "ReLU 1 has no weight matrix"),
        (nn.Sequential(nn.LayerNorm(3)), "Sequential has no weight matrix"),
        ({"norm": nn.LayerNorm(3)}, "LayerNorm norm has no weight matrix"),
        ([torch.ones(3)], r"shape \(3,\)"),
        ([torch.ones(3, 3).long()], "int64"),
        (nn.LazyLinear(3), "Run the model once"),
        ([], "at least one"),
        (["fc"], "modules and tensors"),
    ],
)
def test_layers_without_a_matrix(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MatrixNormalPrior(given)


def test_adf_takes_no_penalty():
    layer = aebgpu.nn.Linear(2, 2)
    with pytest.raises(TypeError, match="gradient optimizer"):
        MatrixNormalPrior(layer).attach(aebgpu.optim.ADF(layer))


def test_a_foreign_or_resized_layer():
    prior = MatrixNormalPrior(model := layers())
    assert_refused(prior, lambda: prior.covariances(nn.Linear(2, 2)), ValueError, "not under the prior")
    model["wide"].weight = nn.Parameter(torch.ones(3, 8))
    assert_refused(prior, prior.penalty, ValueError, r"'wide' is \(3, 8\)")


@pytest.mark.parametrize("others", [[nn.Linear(3, 8), nn.Linear(4, 4)], [nn.Linear(7, 3), nn.Linear(4, 4)], []])
def test_a_state_of_other_shapes(others):
    prior, source = MatrixNormalPrior(layers()), MatrixNormalPrior([nn.Linear(7, 3), *others])
    source.update()
    assert_refused(prior, lambda: prior.load_state_dict(source.state_dict()), RuntimeError, "other shapes: layers.1")


@pytest.mark.parametrize("backend", ["torch", "cuda"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["wide", "tall", "square"])
def test_weights_that_are_not_finite(use_backend, backend, name, bad):
    prior = MatrixNormalPrior(model := layers(use_backend(backend)))
    model[name].weight.data[1, 2] = bad
    assert_refused(prior, prior.update, ValueError, f"'{name}' has NaN or infinite weights")


@pytest.mark.parametrize("backend", ["torch", "cuda"])
def test_a_solver_that_does_not_converge(use_backend, monkeypatch, backend):
    def only_diagonal(a, solve=torch.linalg.eigh):
        if a.tril(-1).any():
            raise torch.linalg.LinAlgError
        return solve(a)

    monkeypatch.setattr(jacobi, "MAX_SWEEPS", 1)
    monkeypatch.setattr(torch.linalg, "eigh", only_diagonal)
    prior = MatrixNormalPrior(model := layers(use_backend(backend)))
    nn.init.zeros_(model["wide"].weight)
    assert_refused(prior, prior.update, torch.linalg.LinAlgError, "did not converge on layer 'tall'")
