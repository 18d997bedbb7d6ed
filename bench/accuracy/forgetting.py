"""Long training by `optim.ADF`, with and without forgetting between epochs."""

from argparse import Namespace

import torch

from aebgpu import datasets, nn, optim
from bench.report import Cell, Table

SETS = ("boston", "concrete", "energy", "wine", "kin8nm")
EPOCHS = (10, 200)


def run(options: Namespace) -> list[Table]:
    splits = 2 if options.quick else 4
    rows: list[dict[str, Cell]] = []
    for name in SETS:
        for forgets in (False, True):
            scores = torch.stack([_train(name, split, forgets, options.device) for split in range(splits)]).mean(0)
            rows += [
                {"Set": name, "Forgetting": "yes" if forgets else "no", "Epochs": epochs}
                | dict(zip(("RMSE", "Log-likelihood", "Coverage, %", "Model's share, %"), row.tolist(), strict=True))
                for epochs, row in zip(EPOCHS, scores, strict=True)
            ]
    method = (
        f"50 ReLU units, batches of 32, standardised targets, and the mean over {splits} splits. Coverage is that of "
        "the 90% interval on the test rows. The model's share is the part of the predictive variance that is not noise."
    )
    return [Table("Long training by ADF", method, rows)]


def _train(name: str, split: int, forgets: bool, device: torch.device) -> torch.Tensor:
    raw = [torch.tensor(array, device=device) for array in datasets.load(name, split)]
    x, y, x_test, y_test = (
        ((part - like.mean(0)) / like.std(0)).float() for part, like in zip(raw, raw[:2] * 2, strict=True)
    )
    torch.manual_seed(split)
    net = torch.nn.Sequential(nn.LinearReLU(x.shape[1], 50), nn.Linear(50, 1)).to(device)
    likelihood = nn.GaussianLikelihood(device=device)
    optimizer = optim.ADF(net, likelihood)
    scores = []
    for epoch in range(1, EPOCHS[-1] + 1):
        if forgets:
            optimizer.forget()
        for rows in torch.randperm(len(x), device=device).split(32):
            optimizer.zero_grad()
            (-likelihood(net(x[rows]), y[rows]).sum()).backward()
            optimizer.step()
        if epoch in EPOCHS:
            with torch.no_grad():
                out = net(x_test)[:, 0]
                total = likelihood.predictive(out)
                error = out.mean - y_test
                covered = 100 * (error.abs() < 1.645 * total.std).float()
                each = [error.square(), likelihood(out, y_test), covered, 100 * out.var / total.var]
                scores.append(torch.stack(each).mean(1))
                scores[-1][0].sqrt_()
    return torch.stack(scores)
