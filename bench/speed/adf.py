"""A whole training step by ADF, beside one of an ordinary network by Adam."""

from argparse import Namespace
from collections.abc import Callable
from itertools import pairwise

import torch

from aebgpu import nn, optim
from bench.report import Cell, Table, Target, column
from bench.timing import graphed, seconds

CASES = [((10, 50, 1), 32), ((90, 100, 1), 256), ((784, 400, 400, 1), 128)]


def run(options: Namespace) -> list[Table]:
    rows = [_time(sizes, count, options.device, options.quick) for sizes, count in CASES]
    method = (
        "Wall time of `zero_grad`, forward, backward and `step` for a ReLU network and a Gaussian likelihood. The "
        "compiled step has the loss and `step` each under `torch.compile(fullgraph=True)`."
    )
    first = column(rows, "ADF")["10-50-1"]
    target = Target("10-50-1, ms: a third of version 0.1.0's on one core of an AMD EPYC", first, most=1.12 / 3)
    return [Table("A step of ADF, ms", method, rows, targets=[target] if options.device.type == "cpu" else [])]


def _time(sizes: tuple[int, ...], count: int, device: torch.device, quick: bool) -> dict[str, Cell]:
    torch.manual_seed(0)
    x = torch.randn(count, sizes[0], device=device)
    y = torch.randn(count, 1, device=device)
    layers = [part for pair in pairwise(sizes) for part in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers[:-1]).to(device)
    net = nn.convert(model)
    likelihood = nn.GaussianLikelihood(device=device)
    adf = optim.ADF(net, likelihood)
    adam = torch.optim.Adam(model.parameters(), fused=True)

    def loss() -> torch.Tensor:
        return -likelihood(net(x), y).sum()

    steps = {"ADF": _stepper(adf, loss, adf.step)}
    if device.type == "cuda":
        steps["ADF in a CUDA graph"] = graphed(steps["ADF"])
    if not quick:
        torch.compiler.reset()
        steps["ADF, compiled"] = _stepper(adf, *(torch.compile(call, fullgraph=True) for call in (loss, adf.step)))
    steps["Adam, ordinary network"] = _stepper(adam, lambda: torch.nn.functional.mse_loss(model(x), y), adam.step)
    times = {name: 1e3 * seconds(step, device) for name, step in steps.items()}
    if adf.skipped_steps:
        raise RuntimeError("ADF skipped steps, so their time means nothing.")
    return {"Network": "-".join(map(str, sizes)), "Rows": count, **times}


def _stepper(optimizer: torch.optim.Optimizer, loss: Callable, step: Callable) -> Callable[[], None]:
    def call() -> None:
        optimizer.zero_grad()
        loss().backward()
        step()

    return call
