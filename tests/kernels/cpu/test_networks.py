"""What the CPU's sweep, minibatch step and prediction do in ways of their own."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aebgpu.kernels.cpu import likelihoods
from aebgpu.kernels.cpu.simd import LANES, exp, load, store
from aebgpu.kernels.stack import GAUSSIAN, HETEROSCEDASTIC, SOFTMAX, LikelihoodKind, Shape
from aebgpu.ops.pbp import likelihoods as definitions
from aebgpu.ops.pbp import minibatch, predict, sweep
from tests.networks import ODD_SHAPES, assert_same_state, batches, name, problem, shapes

COUNTS = [21, 150]


def swept(stack, visits):
    skipped = torch.zeros(len(COUNTS), dtype=torch.int64)
    sweep.sweep(stack, visits, 1, torch.tensor([21, 12]), skipped)
    return skipped.tolist()


def stepped(stack, visits):
    minibatch.minibatch(stack, visits, 1, batches([[0, 4, 21], [0, 16, 150]]))


def check_against_definition(train, shape, alter=lambda _rows: None):
    """The definitions serve float64."""
    states = [problem(shape, COUNTS, dtype=dtype) for dtype in (torch.float32, torch.float64)]
    skipped = []
    for stack, visits in states:
        for rows in visits.rows:
            alter(rows)
        skipped.append(train(stack, visits))
    assert_same_state(states[0][0], states[1][0], 1e-4)
    assert skipped[0] == skipped[1]


@given(shape=shapes(), zeros=st.sampled_from([0.3, 0.6, 0.95, 1.0]))
def test_sweep_of_rows_with_zeros(shape, zeros):
    def thin(rows):
        dropped = torch.rand(rows.x.shape, generator=torch.Generator().manual_seed(0)) < zeros
        dropped[::5] = False
        rows.x[dropped] = 0

    check_against_definition(swept, shape, thin)


@pytest.mark.parametrize("train", [swept, stepped])
@pytest.mark.parametrize(
    "shape",
    [
        Shape((600, 64, 32, 16), GAUSSIAN),
        Shape((3, 9, 17), GAUSSIAN),
        Shape((4, 2), HETEROSCEDASTIC),
        Shape((3, 9, 2 * 19), HETEROSCEDASTIC),
        Shape((3, 9, 2 * 16), HETEROSCEDASTIC),
        Shape((3, 9, 32), SOFTMAX),
        Shape((3, 9, 51), SOFTMAX),
    ],
    ids=name,
)
def test_outputs_that_fill_or_outgrow_a_vector(poisoned_memory, train, shape):
    check_against_definition(train, shape)


@pytest.mark.parametrize("sizes", [(4, 3, 1), (9, 20, 2), (9, 6, 5, 1), (40, 33, 18, 3)])
def test_the_bound_on_a_unit_misses_no_negative_variance(sizes):
    """Rows grow more surprising, until updates are skipped."""
    total = 0
    for seed in range(40):
        stack, visits = problem(Shape(sizes, GAUSSIAN), [1], seed=seed)
        stack.noise[..., 1] = 0.01
        visits.rows[0].y.mul_(seed)
        skipped = torch.zeros(1, dtype=torch.int64)
        sweep.sweep(stack, visits, 0, torch.tensor([1]), skipped)
        assert (stack.var > 0).all()
        total += int(skipped)
    assert total > 0


@pytest.mark.parametrize("shape", [*ODD_SHAPES, Shape((600, 520, 1), GAUSSIAN)], ids=name)
def test_a_prediction_does_not_depend_on_the_other_rows(poisoned_memory, shape):
    stack, visits = problem(shape, [2 * LANES, 0])
    x = visits.rows[0].x[: 2 * LANES]
    together = predict.predict_all(stack, x)
    for size in (1, 3, 5, LANES + 2):
        apart = torch.cat([predict.predict_all(stack, part) for part in x.split(size)], dim=2)
        assert torch.equal(apart, together)


def poisson_definition(y, mean, var, _noise):
    """A Newton step on the log rate."""
    rate = (mean + var / 2).exp()
    damping = 1 / (1 + var * rate)
    return (y - rate) * damping, rate * damping, y[:, :0]


def poisson(outputs):
    var = load(outputs.var)
    rate = exp(load(outputs.mean) + var / 2)
    damping = 1 / (1 + var * rate)
    store(outputs.slope, (load(outputs.y) - rate) * damping)
    store(outputs.curvature, rate * damping)


@pytest.mark.parametrize("train", [swept, stepped])
def test_a_new_likelihood_takes_one_function(monkeypatch, train):
    monkeypatch.setitem(definitions.LIKELIHOODS, "poisson", poisson_definition)
    monkeypatch.setattr(likelihoods, "LIKELIHOODS", {})
    likelihoods.likelihood(poisson)

    def count(rows):
        rows.y[:] = (3 * rows.x[:, :1].abs()).floor()

    check_against_definition(train, Shape((6, 20, 9, 1), LikelihoodKind("poisson")), count)


@pytest.mark.parametrize("train", [swept, stepped])
def test_an_unknown_likelihood_is_refused(train):
    stack, visits = problem(Shape((2, 3, 1), LikelihoodKind("cauchy")), COUNTS)
    with pytest.raises(NotImplementedError, match=r"no likelihood 'cauchy'.*@likelihood"):
        train(stack, visits)


@pytest.mark.exhaustive
@pytest.mark.skipif(LANES == 8, reason="the other tests already run on eight lanes")
def test_eight_lanes():
    avx2 = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--exhaustive", __file__], env=avx2, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert "already run on eight lanes" in run.stdout
