"""How far the layers' moments are from those of torch's own layers, found by brute force."""

import functools
from argparse import Namespace
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from aebgpu import nn
from bench.report import Cell, Table, Target, column

ACTIVATIONS: dict[str, tuple[torch.nn.Module, Callable[[Tensor], Tensor]]] = {
    "leaky_relu": (nn.LeakyReLU(0.2), functools.partial(functional.leaky_relu, negative_slope=0.2)),
    "gelu": (nn.GELU(), functional.gelu),
    "gelu_tanh": (nn.GELU("tanh"), functools.partial(functional.gelu, approximate="tanh")),
    "silu": (nn.SiLU(), functional.silu),
    "tanh": (nn.Tanh(), torch.tanh),
    "sigmoid": (nn.Sigmoid(), torch.sigmoid),
}
STDS = (1e-6, 1e-3, 3e-3, 0.03, 0.1, 0.3, 0.59, 0.61, 0.66, 0.9, 1.29, 1.31, 2, 5, 30, 1e3, 1e6)
RATIOS = (-40, -1, 0, 0.3, 3, 40)
PATTERNS = {"equal": torch.ones(64), "spread": torch.linspace(-1, 1, 64), "one outlier": torch.eye(64)[0]}


def run(options: Namespace) -> list[Table]:
    torch.manual_seed(0)
    x = nn.Gaussian(*inputs()).to(options.device)
    activations: list[dict[str, Cell]] = [
        {
            "Activation": name,
            "float32, %": 100 * worst_error(name, layer(x)),
            "float64, %": 100 * worst_error(name, layer(x.double())),
        }
        for name, (layer, _) in ACTIVATIONS.items()
    ]
    normalisations: list[dict[str, Cell]] = []
    for factor in (1, 10, 100, 1000):
        cases = [normalisation_input(ratio, pattern, factor) for ratio in RATIOS for pattern in PATTERNS]
        errors = {
            f"{kind}, %": 100 * max(normalisation_error(kind, case, 200_000) for case in cases)
            for kind in ("LayerNorm", "RMSNorm")
        }
        normalisations.append({"Variances differ by up to": factor, **errors})
    return [
        Table(
            "Activations against quadrature",
            "The worst error of a mean or a standard deviation, as a share of the output's standard deviation, or of "
            "1e-4 where that is less. m/√v goes from −40 to 40, and √v from 1e-6 to 1e6.",
            activations,
            targets=[Target(error, column(activations, error), most=1) for error in ("float32, %", "float64, %")],
        ),
        Table(
            "Normalisation against Monte Carlo",
            "The same error at a width of 64, against 200,000 draws. m/√v goes from −40 to 40: equal in all elements, "
            "spread evenly, or in one element alone.",
            normalisations,
            targets=[Target(error, column(normalisations, error), most=5) for error in errors],
        ),
    ]


def inputs() -> tuple[Tensor, Tensor]:
    """Each of `STDS`, with m/√v from −40 to 40, and again with m from −16 to 16 where that is within it."""
    std = torch.tensor(STDS, dtype=torch.float64)[:, None]
    near = torch.linspace(-16, 16, 65).double().clamp(-40 * std, 40 * std)
    mean = torch.cat([torch.linspace(-40, 40, 81) * std, near], 1)
    return mean.flatten().float(), std.square().expand_as(mean).flatten().float()


@functools.cache
def truth(name: str) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation, by two-point Gauss rules on cells that are fine both in z and in x."""
    mean, var = (moment.double()[:, None] for moment in inputs())
    around_zero = ((torch.linspace(-30, 30, 241).double() - mean) / var.sqrt()).clamp(-10, 10)
    edges = torch.cat([torch.linspace(-10, 10, 161).double().expand(len(mean), -1), around_zero], 1).sort().values
    width = edges.diff()
    z = torch.cat([edges[:, :-1] + width * (0.5 + side / 12**0.5) for side in (-1, 1)], 1)
    weight = width.repeat(1, 2) * torch.exp(-z * z / 2)
    weight /= weight.sum(1, keepdim=True)
    values = ACTIVATIONS[name][1](mean + var.sqrt() * z)
    out_mean = (weight * values).sum(1, keepdim=True)
    return out_mean[:, 0], (weight * (values - out_mean).square()).sum(1).sqrt()


def worst_error(name: str, out: nn.Gaussian) -> float:
    """As a share of the output's standard deviation, or of 1e-4 if that is more. The mean's own rounding is free."""
    mean, std = truth(name)
    mean_error = (out.mean.cpu() - mean).abs() - 2 * torch.finfo(out.dtype).eps * mean.abs()
    return (torch.maximum(mean_error, (out.std.cpu() - std).abs()) / std.clamp(min=1e-4)).max().item()


def normalisation_input(ratio: float, pattern: str, factor: float) -> nn.Gaussian:
    var = factor ** torch.rand(64, dtype=torch.float64)
    return nn.Gaussian(ratio * PATTERNS[pattern] * var.sqrt(), var)


@torch.no_grad()
def normalisation_error(kind: str, x: nn.Gaussian, count: int) -> float:
    out = getattr(nn, kind)(64, dtype=torch.float64)(x)
    draws = getattr(torch.nn, kind)(64, dtype=torch.float64)(x.mean + x.std * torch.randn(count, 64))
    std, mean = torch.std_mean(draws, 0)
    return (torch.maximum((out.mean - mean).abs(), (out.std - std).abs()) / std).max().item()
