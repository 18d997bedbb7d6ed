"""Choosing which rows to label."""

import numpy as np
import torch

from aebgpu.datasets import Split
from bench.accuracy.surrogates import Surrogate


def errors(surrogate: Surrogate, split: Split, counts: range, is_active: bool, seed: int) -> np.ndarray:
    """The test RMSE with each of the `counts` of labels, of which the first so many are always random."""
    torch.manual_seed(seed)
    X, y, X_test, y_test = (torch.tensor(each, dtype=torch.float64) for each in split)
    order = torch.randperm(len(X))  # the labelled rows come first
    found = []
    for count in range(counts[0], counts[-1] + 1, 1 if is_active else counts.step):
        model = surrogate(X[order[:count]], y[order[:count], None])
        with torch.no_grad():
            if count in counts:
                predicted = model.posterior(X_test[:, None]).mean.flatten()
                found.append((predicted - y_test).square().mean().sqrt().item())
            if is_active:
                chosen = count + int(model.posterior(X[order[count:], None]).variance.argmax())
                order[[count, chosen]] = order[[chosen, count]]
    return np.array(found)
