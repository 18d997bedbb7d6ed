"""Ways to give a trained classifier uncertainty, and their scores."""

import copy
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn import Module, functional
from torch.utils.data import DataLoader, TensorDataset

from aebgpu import nn, optim
from bench.report import Cell

Predictor = Callable[[Tensor], Tensor]
"""From rows to class probabilities."""


class Data(NamedTuple):
    x: Tensor
    y: Tensor
    x_held_out: Tensor
    y_held_out: Tensor
    """For the rivals' tuning. ADF tunes nothing, and does not see them."""
    batch_size: int


Method = Callable[[Module, Data], Predictor]


def plain(model: Module, _data: Data) -> Predictor:
    return lambda x: model(x).softmax(1)


def temperature_scaling(model: Module, data: Data) -> Predictor:
    logits = model(data.x_held_out).detach()
    temperature = minimize_scalar(
        lambda t: functional.cross_entropy(logits / t, data.y_held_out).item(), bounds=(0.05, 20)
    ).x
    return lambda x: (model(x) / temperature).softmax(1)


def tuned_then_scaled(model: Module, data: Data) -> Predictor:
    """ADF moves the means too, so this control gives the plain network the same further epoch."""
    model = copy.deepcopy(model)
    train_by_adam(model, data, epochs=1, rate=1e-4)
    return temperature_scaling(model, data)


def laplace(method: str) -> Method:
    """laplace-torch's default: the last layer with Kronecker factors, and a prior precision chosen by `method`."""

    def fit(model: Module, data: Data) -> Predictor:
        try:
            from laplace import Laplace
        except ImportError as error:
            raise ImportError("This benchmark needs its rivals. Run `pip install '.[pretrained]'`.") from error
        posterior = Laplace(copy.deepcopy(model), "classification")
        posterior.fit(DataLoader(TensorDataset(data.x, data.y), 512))
        held_out = DataLoader(TensorDataset(data.x_held_out, data.y_held_out), 512)
        posterior.optimize_prior_precision(pred_type="glm", method=method, val_loader=held_out, grid_size=33)
        return posterior

    return fit


def adf(**options: Any) -> Method:
    """One epoch on `nn.convert(model, **options)`."""

    def fit(model: Module, data: Data) -> Predictor:
        net = nn.convert(model, **options)
        likelihood = nn.CategoricalLikelihood()
        optimizer = optim.ADF(net, likelihood)
        for rows in torch.randperm(len(data.x)).split(data.batch_size):
            optimizer.zero_grad()
            (-likelihood(net(data.x[rows]), data.y[rows]).sum()).backward()
            optimizer.step()
        return lambda x: likelihood.predictive(net(x)).probs

    return fit


RIVALS = {
    "The plain network": plain,
    "Temperature scaling": temperature_scaling,
    "laplace-torch, by the evidence": laplace("marglik"),
    "laplace-torch, by held-out rows": laplace("gridsearch"),
    "Control: an epoch of Adam at 1e-4, then a temperature": tuned_then_scaled,
}


def train_by_adam(model: Module, data: Data, epochs: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(len(data.x)).split(data.batch_size):
            optimizer.zero_grad()
            functional.cross_entropy(model(data.x[rows]), data.y[rows]).backward()
            optimizer.step()


def score(
    method: Method, model: Module, data: Data, x: Tensor, y: Tensor, unfamiliar: Tensor | None
) -> dict[str, float]:
    """On the test rows `x` and `y`. An AUROC is that of the entropy, which every method has."""
    start = time.process_time()
    predict = method(model, data)
    seconds = time.process_time() - start
    with torch.no_grad():
        probs = predict(x)
        others = probs[:0] if unfamiliar is None else predict(unfamiliar)
    is_wrong = probs.argmax(1) != y
    entropies = torch.special.entr(torch.cat([probs, others])).sum(1).cpu()
    scores = {
        "Correct, %": 100 * (1 - is_wrong.float().mean().item()),
        "Log-loss": functional.nll_loss(probs.log(), y).item(),
        "AUROC, mistakes": roc_auc_score(is_wrong.cpu(), entropies[: len(x)]),
    }
    if unfamiliar is not None:
        scores["AUROC, unfamiliar"] = roc_auc_score(torch.arange(len(entropies)) >= len(x), entropies)
    return scores | {"CPU seconds": seconds}


def summary(name: str, runs: list[dict[str, float]]) -> dict[str, Cell]:
    """The mean and its standard error."""
    row: dict[str, Cell] = {"Method": name}
    for column in runs[0]:
        std, mean = torch.std_mean(torch.tensor([run[column] for run in runs]))
        digits = 2 if "%" in column else 4
        row[column] = (
            f"{mean:.1f}" if "seconds" in column else f"{mean:.{digits}f} ± {std / len(runs) ** 0.5:.{digits}f}"
        )
    return row
