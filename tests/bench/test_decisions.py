from argparse import Namespace

import numpy as np
import pytest
import torch

pytest.importorskip("botorch")

from aebgpu import datasets
from bench.accuracy import active_learning, bandit, decisions, gaps, optimisation, surrogates


@pytest.mark.parametrize("name", ["Branin", "Hartmann-6 in 20"])
def test_the_regret_falls_to_zero_at_the_optimum(name):
    problem = (optimisation.SMALL | optimisation.LARGE)[name]
    low, high = problem.function.bounds
    best = torch.rand(1, problem.width, dtype=torch.float64)
    best[0, : len(low)] = (problem.function.optimizers[0] - low) / (high - low)
    proposals = iter([torch.zeros_like(best), best, torch.ones_like(best)])
    regrets = optimisation.optimise(problem, lambda X, Y: next(proposals), start=5, steps=3, seed=0).regrets
    assert regrets[0] == regrets[1] > 0.1
    assert regrets[2:] == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize("search", [optimisation.among_candidates, optimisation.by_gradient])
@pytest.mark.parametrize("method", surrogates.SURROGATES)
def test_a_proposal_goes_uphill(search, method):
    torch.manual_seed(0)
    X = torch.linspace(0, 1, 8, dtype=torch.float64)[:, None]
    assert optimisation.proposers(search)[method](X, -((X - 0.35) ** 2)).item() == pytest.approx(0.35, abs=0.05)


@pytest.mark.parametrize(("is_active", "sizes"), [(True, [3, 4, 5, 6, 7]), (False, [3, 5, 7])])
def test_active_learning_labels_the_most_doubtful_rows_once_each(is_active, sizes):
    labelled = []

    class Sure:
        """It predicts zero, with a variance that is the input."""

        def __init__(self, X, Y):
            assert torch.equal(Y, 2 * X)
            labelled.append(X.flatten().tolist())

        def posterior(self, X):
            return Namespace(mean=torch.zeros_like(X), variance=X)

    X = np.arange(30.0)[:, None]
    split = datasets.Split(X, 2 * X[:, 0], X[:2], np.array([3.0, -3.0]))
    assert active_learning.errors(Sure, split, range(3, 8, 2), is_active, seed=0).tolist() == [3, 3, 3]
    assert [len(set(rows)) for rows in labelled] == sizes
    largest = sorted(set(range(30)) - set(labelled[0]), reverse=True)[:4]
    assert (labelled[-1][3:] == largest) == is_active


@pytest.mark.parametrize(("name", "least", "most"), [("Random", 0.05, 0.15), ("Linear", 0.4, 1)])
def test_the_bandit_pays_for_learning(name, least, most):
    assert least < bandit.rewards(bandit.ARMS[name], 80, seed=0)[40:].mean() / bandit.BATCH < most


def test_the_gaussian_process_arm_learns_where_it_is_paid():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 16))
    arm = bandit.ARMS[surrogates.GP](random)
    arm.learn(x[:100], 1.0 * (x[:100, 0] > 0))
    assert np.corrcoef(arm.draw(x[100:]), x[100:, 0])[0, 1] > 0.5


def test_a_part_gives_its_table_and_its_picture(tmp_path):
    (table,) = decisions.run(Namespace(parts=["bandit"], quick=True, seeds=None, figures=tmp_path))
    assert list(table.rows[0]) == list(bandit.ARMS)
    assert (tmp_path / table.figure).read_bytes().startswith(b"\x89PNG")


def test_a_gap_is_the_middle_third_of_each_column_that_varies():
    X = np.c_[np.random.default_rng(0).permutation(9), np.ones(9), np.arange(9)]
    first, last = gaps.gap_splits(X, X[:, 0] + 10)
    assert sorted(first.X_test[:, 0]) == sorted(last.X_test[:, 2]) == [3, 4, 5]
    assert sorted(first.y) == [10, 11, 12, 16, 17, 18]


def test_both_models_score_a_line_with_a_gap_in_the_targets_units():
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (300, 1))
    scores = gaps.compare(list(gaps.gap_splits(X, 1000 + 30 * X[:, 0] + random.normal(0, 10, 300))), "cpu")
    of_the_noise = -np.log(10 * np.sqrt(2 * np.pi * np.e))
    assert scores["The process's"] == pytest.approx(of_the_noise, abs=0.2)
    assert scores["Log-likelihood"] == pytest.approx(of_the_noise, abs=0.3)
    assert scores["Coverage"] > 0.8
