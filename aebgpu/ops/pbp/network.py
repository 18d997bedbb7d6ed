"""The forward pass and the delta recursion of a whole network, in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aebgpu.kernels.stack import Rows, Shape, Stack
from aebgpu.ops import moments
from aebgpu.ops.pbp import likelihoods


class Layer(NamedTuple):
    """What the forward pass leaves of a layer. Its inputs have the bias input, and the 1/√n scale, folded in."""

    weight_mean: Tensor
    weight_var: Tensor
    mean: Tensor
    var: Tensor
    source: moments.Rectified | None


class Observation(NamedTuple):
    """What some rows say to one network."""

    layers: list[Layer]
    deltas: list[tuple[Tensor, Tensor]]
    out_var: Tensor
    repeats: Tensor
    """(rows, 1)"""
    total_weight: Tensor
    d_log_noise: Tensor
    """∂log Z/∂log(noise variance) for each noise, summed over the rows by weight."""


def observe(stack: Stack, index: int, rows: Rows, chosen: Tensor) -> Observation:
    """The forward and backward pass of network `index` on the `chosen` rows."""
    x, y, (a, b) = rows.x[chosen], rows.y[chosen], stack.noise[index].unbind(-1)
    weight = x.new_ones(len(x), 1) if rows.weight is None else rows.weight[chosen, None]
    mean, var, layers = forward(stack.shape, stack.mean[index], stack.var[index], x)
    differentiate = likelihoods.LIKELIHOODS[stack.shape.likelihood.name]
    slope, curvature, d_noise = differentiate(y, mean, var, (b / (a - 1)).to(x.dtype))
    deltas = backward(layers, slope, 0.5 * (slope.square() - curvature))
    return Observation(
        layers, deltas, var, likelihoods.repeats(weight, var, curvature), weight.sum(), (weight * d_noise).sum(0)
    )


def forward(shape: Shape, weight_mean: Tensor, weight_var: Tensor, x: Tensor) -> tuple[Tensor, Tensor, list[Layer]]:
    """The means and variances of the outputs for rows `x`, and the layers that `backward` needs."""
    mean, var, layers = x, torch.zeros_like(x), list[Layer]()
    for weights in zip(shape.layers(weight_mean), shape.layers(weight_var), strict=True):
        source = moments.rectify(mean, var) if layers else None
        mean, var = (mean, var) if source is None else (source.mean, source.var)
        inputs = mean.shape[-1] + 1
        layers.append(Layer(*weights, pad(mean, (0, 1), value=1) * inputs**-0.5, pad(var, (0, 1)) / inputs, source))
        mean, var = moments.linear(layers[-1].mean, layers[-1].var, *weights)
    return mean, var, layers


def backward(layers: list[Layer], d_mean: Tensor, d_var: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The derivatives of log Z by each layer's output means and variances, from those of the last layer."""
    deltas = [(d_mean, d_var)]
    for layer in reversed(layers):
        if layer.source is not None:
            inputs = layer.mean.shape[-1]
            d_mean, d_var = moments.linear_backward(layer.mean, layer.weight_mean, layer.weight_var, *deltas[0])
            deltas.insert(
                0, moments.rectify_backward(layer.source, d_mean[:, :-1] * inputs**-0.5, d_var[:, :-1] / inputs)
            )
    return deltas


def weight_sums(
    layers: list[Layer], deltas: list[tuple[Tensor, Tensor]], repeats: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    """Σ g and Σ (g² − 2h) over the rows for each weight, flat, where g = δm z + 2 δv M vz and h = δv (z² + vz)."""

    def total(by_unit: Tensor, by_input: Tensor) -> Tensor:
        return (repeats * by_unit).T @ by_input

    slopes, curvatures = [], []
    for (mean, _, z, z_var, _), (d_mean, d_var) in zip(layers, deltas, strict=True):
        slopes.append(total(d_mean, z) + 2 * mean * total(d_var, z_var))
        curvatures.append(
            total(d_mean.square() - 2 * d_var, z.square())
            - 2 * total(d_var, z_var)
            + 4 * mean * (total(d_mean * d_var, z * z_var) + mean * total(d_var.square(), z_var.square()))
        )
    return torch.cat([each.flatten() for each in slopes]), torch.cat([each.flatten() for each in curvatures])
