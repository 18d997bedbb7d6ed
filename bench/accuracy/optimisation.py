"""Bayesian optimisation, from 10 points among fixed candidates, and from thousands by `optimize_acqf`."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Ackley, Branin, Hartmann, Levy, SyntheticTestFunction
from botorch.utils.transforms import unnormalize
from torch import Tensor

from bench.accuracy.surrogates import RANDOM, SURROGATES, Surrogate

Proposer = Callable[[Tensor, Tensor], Tensor]
"""From the points so far in the unit cube, and their values (n, 1), to the next point (1, d)."""
RESTARTS = 10
RAW_SAMPLES = 512


class Problem(NamedTuple):
    function: SyntheticTestFunction
    width: int
    """Any inputs beyond the function's own have no effect."""

    def __call__(self, X: Tensor) -> Tensor:
        """Negated, since BoTorch maximises."""
        own = unnormalize(X[:, : self.function.dim], self.function.bounds)
        return -self.function(own)[:, None]


class Course(NamedTuple):
    regrets: np.ndarray
    """Of the best point: at the start, and after each proposal."""
    seconds: float
    """Of a refit and its proposal, on average."""


SMALL = {"Branin": Problem(Branin(), 2), "Hartmann-6": Problem(Hartmann(6), 6)}
LARGE = {
    "Levy-20": Problem(Levy(20), 20),
    "Ackley-20": Problem(Ackley(20), 20),
    "Hartmann-6 in 20": Problem(Hartmann(6), 20),
}


def optimise(problem: Problem, propose: Proposer, start: int, steps: int, seed: int) -> Course:
    torch.manual_seed(seed)
    X = torch.rand(start, problem.width, dtype=torch.float64)
    began = time.perf_counter()
    for _ in range(steps):
        X = torch.cat([X, propose(X, problem(X))])
    seconds = (time.perf_counter() - began) / steps
    best = problem(X)[:, 0].cummax(0).values[start - 1 :]
    return Course(-best.numpy() - problem.function.optimal_value, seconds)


def proposers(search: Callable[[Surrogate, Tensor, Tensor], Tensor]) -> dict[str, Proposer]:
    by_surrogate: dict[str, Proposer] = {name: functools.partial(search, each) for name, each in SURROGATES.items()}
    return by_surrogate | {RANDOM: lambda X, _: torch.rand_like(X[:1])}


def among_candidates(surrogate: Surrogate, X: Tensor, Y: Tensor) -> Tensor:
    """By expected improvement, among 700 uniform points and 300 near the best one."""
    width = X.shape[1]
    steps = torch.cat([0.1 * torch.randn(200, width), 0.02 * torch.randn(100, width)])
    candidates = torch.cat([torch.rand(700, width), X[Y.argmax()] + steps]).clamp(0, 1)
    improvement = LogExpectedImprovement(surrogate(X, Y), Y.max())
    with torch.no_grad():
        return candidates[improvement(candidates[:, None]).argmax(), None]


def by_gradient(surrogate: Surrogate, X: Tensor, Y: Tensor) -> Tensor:
    cube = X.new_tensor([[0], [1]]).expand(2, X.shape[1])
    return optimize_acqf(qLogExpectedImprovement(surrogate(X, Y), Y.max()), cube, 1, RESTARTS, RAW_SAMPLES)[0]
