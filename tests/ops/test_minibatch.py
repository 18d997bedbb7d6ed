import numpy as np
import pytest
import torch
from hypothesis import given

from aebgpu.kernels.stack import GAUSSIAN, SOFTMAX, Batches, Shape
from aebgpu.ops.pbp import kronecker, minibatch, network, schedule, sweep
from tests.marks import exhaustive
from tests.networks import ODD_SHAPES, assert_same_state, batches, check_predictions, name, problem, shapes

BACKENDS = ["numba", "triton"]
BOUNDS = torch.tensor([[2, 3, 20, 70], [0, 16, 16, 49], [0, 0, 0, 0]])


def check_against_definition(shape, device, combine=None, bounds=BOUNDS):
    counts = bounds[:, -1].tolist()
    stack, visits = problem(shape, counts, device)
    exact, exact_visits = problem(shape, counts, dtype=torch.float64)
    minibatch.minibatch(stack, visits, 5, batches(bounds), combine)
    minibatch.definition(exact, exact_visits, 5, batches(bounds), combine)
    assert_same_state(stack, exact, 1e-4)


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=name)
@pytest.mark.parametrize("backend", BACKENDS)
def test_odd_shapes(use_backend, poisoned_memory, backend, shape):
    check_against_definition(shape, use_backend(backend))


@pytest.mark.parametrize("classes", [100, *exhaustive(1000)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_many_classes(use_backend, poisoned_memory, backend, classes):
    shape = Shape((5, 15, classes), SOFTMAX)
    device = use_backend(backend)
    check_against_definition(shape, device, bounds=torch.tensor([[0, 21]]))
    check_predictions(shape, [7], device)


@given(shape=shapes())
def test_any_shape(shape):
    check_against_definition(shape, "cpu", bounds=torch.tensor([[2, 3, 20, 170], [0, 16, 16, 49], [0, 0, 0, 0]]))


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
    slopes, curvatures = zip(*map(minibatch.batch_sums, seen.layers, seen.deltas, [1] * 3), strict=True)
    torch.testing.assert_close(list(slopes), shape.layers(g.sum(0)))
    torch.testing.assert_close(curvatures[0], shape.layers((g * g - 2 * h).sum(0))[0])  # where the inputs are certain


def test_the_move_solves_the_dense_kronecker_system():
    generator = torch.Generator().manual_seed(0)
    deltas, inputs, slope = (torch.randn(size, generator=generator).double() for size in [(90, 3), (90, 70), (3, 70)])
    var, learnt = torch.rand(2, 3, 70, generator=generator).double()

    def dense(values, learnt):
        unit = values / values.norm(dim=0) * (learnt * (1 - kronecker.RIDGE)).sqrt()
        block = torch.arange(len(learnt)) // kronecker.BLOCK
        return (unit.T @ unit * (block[:, None] == block)).fill_diagonal_(1)

    sides = (deltas + 1, learnt.mean(1)), (inputs + 1, learnt.mean(0))
    std = var.sqrt().flatten()
    precision = torch.kron(*(dense(*side) for side in sides)) / std / std[:, None]
    inverses = [kronecker.inverse_factor(kronecker.second_moments(values, 1), share) for values, share in sides]
    move = kronecker.move(var, slope, kronecker.Inverses(*inverses))
    torch.testing.assert_close(precision @ move.flatten(), slope.flatten())


@pytest.mark.parametrize("backend", BACKENDS)
def test_collinear_constant_and_duplicated_inputs(use_backend, poisoned_memory, backend):
    """So many rows are remembered that only the ridge keeps the factors from being singular."""
    shape = Shape((8, 5, 1), GAUSSIAN)
    steps = Batches(torch.tensor([[0, 20, 40]]), torch.tensor([40]), torch.tensor([[1e9, 0.5]]))
    states = problem(shape, [40], use_backend(backend)), problem(shape, [40], dtype=torch.float64)
    for stack, visits in states:
        x = visits.rows[0].x
        x[:, 1:3], x[:, 3], x[:, 4], x[:, 5:] = x[:, :1].clone(), -2 * x[:, 0], 0, 1
        minibatch.minibatch(stack, visits, 0, steps)
    assert_same_state(states[0][0], states[1][0], 1e-4)


def test_one_row_of_a_long_stream_takes_nearly_the_step_of_the_sweep():
    shape = Shape((20, 30, 1), GAUSSIAN)
    (batched, visits), (swept, _), (start, _) = (problem(shape, [1], dtype=torch.float64) for _ in range(3))
    for stack in (batched, swept, start):
        stack.var.div_(1000)
    one = np.ones(1, np.int64)
    minibatch.minibatch(batched, visits, 0, schedule.batches([schedule.Pass(np.arange(2), one, 1000, 1000)], [1], 256))
    sweep.sweep(swept, visits, 0, torch.tensor([1]), torch.zeros(1, dtype=torch.int64))
    assert (batched.mean - swept.mean).norm() < 0.02 * (swept.mean - start.mean).norm()


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=name)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("counts", [[37, 37], [130, 1, 0]], ids=["equal", "ragged"])
def test_predict(use_backend, poisoned_memory, backend, shape, counts):
    check_predictions(shape, counts, use_backend(backend))
