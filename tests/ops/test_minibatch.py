import pytest
import torch
from hypothesis import given

from aebgpu.kernels.stack import SOFTMAX, Shape
from aebgpu.ops.pbp import minibatch, network
from tests.networks import ODD_SHAPES, assert_same_state, check_predictions, name, problem, shapes

BACKENDS = ["numba", "triton"]
BOUNDS = torch.tensor([[2, 3, 20, 170], [0, 16, 16, 49], [0, 0, 0, 0]])


def check_against_definition(shape, device, combine=None, bounds=BOUNDS):
    counts = bounds[:, -1].tolist()
    stack, visits = problem(shape, counts, device)
    exact, exact_visits = problem(shape, counts, dtype=torch.float64)
    minibatch.minibatch(stack, visits, 5, bounds, combine)
    minibatch.definition(exact, exact_visits, 5, bounds, combine)
    assert_same_state(stack, exact, 1e-4)


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=name)
@pytest.mark.parametrize("backend", BACKENDS)
def test_odd_shapes(use_backend, poisoned_memory, backend, shape):
    check_against_definition(shape, use_backend(backend))


@pytest.mark.parametrize("classes", [100, 1000])
@pytest.mark.parametrize("backend", BACKENDS)
def test_many_classes(use_backend, poisoned_memory, backend, classes):
    shape = Shape((5, 15, classes), SOFTMAX)
    device = use_backend(backend)
    check_against_definition(shape, device, bounds=torch.tensor([[0, 21]]))
    check_predictions(shape, [7], device)


@given(shape=shapes())
def test_any_shape(shape):
    check_against_definition(shape, "cpu")


@pytest.mark.parametrize("backend", BACKENDS)
def test_sums_are_combined(use_backend, poisoned_memory, backend):
    """As if a second process held the same rows."""
    check_against_definition(ODD_SHAPES[2], use_backend(backend), combine=lambda sums: sums.mul_(2))


def test_sums_equal_per_row_gradients():
    shape = ODD_SHAPES[1]
    stack, visits = problem(shape, [9], dtype=torch.float64)
    rows, (a, b) = visits.rows[0], stack.noise[0].unbind(-1)

    def log_z(weight_mean, weight_var):
        mean, var, _ = network.forward(shape, weight_mean, weight_var, rows.x)
        return torch.distributions.Normal(mean, (var + b / (a - 1)).sqrt()).log_prob(rows.y).sum(-1)

    g, h = torch.autograd.functional.jacobian(log_z, (stack.mean[0], stack.var[0]))
    seen = network.observe(stack, 0, rows, torch.arange(len(rows.x)))
    torch.testing.assert_close(network.weight_sums(seen.layers, seen.deltas), (g.sum(0), (g * g - 2 * h).sum(0)))


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=name)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("counts", [[37, 37], [130, 1, 0]], ids=["equal", "ragged"])
def test_predict(use_backend, poisoned_memory, backend, shape, counts):
    check_predictions(shape, counts, use_backend(backend))
