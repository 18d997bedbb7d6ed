"""The moments of torch's own activations, by brute force."""

import functools

import torch
from torch.nn import functional

from aebgpu import nn

ACTIVATIONS = {
    "leaky_relu": (nn.LeakyReLU(0.2), functools.partial(functional.leaky_relu, negative_slope=0.2)),
    "gelu": (nn.GELU(), functional.gelu),
    "gelu_tanh": (nn.GELU("tanh"), functools.partial(functional.gelu, approximate="tanh")),
    "silu": (nn.SiLU(), functional.silu),
    "tanh": (nn.Tanh(), torch.tanh),
    "sigmoid": (nn.Sigmoid(), torch.sigmoid),
}
STDS = (1e-6, 1e-3, 3e-3, 0.03, 0.1, 0.3, 0.59, 0.61, 0.66, 0.9, 1.29, 1.31, 2, 5, 30, 1e3, 1e6)


def inputs():
    """Each of `STDS`, with m/√v from −40 to 40, and again with m from −16 to 16 where that is within it."""
    std = torch.tensor(STDS, dtype=torch.float64)[:, None]
    near = torch.linspace(-16, 16, 65).double().clamp(-40 * std, 40 * std)
    mean = torch.cat([torch.linspace(-40, 40, 81) * std, near], 1)
    return mean.flatten().float(), std.square().expand_as(mean).flatten().float()


@functools.cache
def truth(name):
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


def worst_error(name, out):
    """As a share of the output's standard deviation, or of 1e-4 if that is more. The mean's own rounding is free."""
    mean, std = truth(name)
    mean_error = (out.mean.cpu() - mean).abs() - 2 * torch.finfo(out.dtype).eps * mean.abs()
    return (torch.maximum(mean_error, (out.std.cpu() - std).abs()) / std.clamp(min=1e-4)).max().item()
