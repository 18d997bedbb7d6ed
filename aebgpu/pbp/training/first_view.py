"""A view's weights and prior before any row."""

import dataclasses

import numpy as np
import torch

from aebgpu.kernels.stack import Shape
from aebgpu.pbp.inputs.scaling import Scaling
from aebgpu.pbp.networks.view import GAMMA_START, View, log_noise_weights, start_noise
from aebgpu.pbp.training.recipe import Design
from aebgpu.pbp.training.settings import Settings

_FIRST_STD = 0.4
_HIDDEN_STD = 1.35  # keeps the signal's size from layer to layer
_LAST_STD = 1.2


def first_view(
    shape: Shape,
    design: Design,
    members: int,
    scaling: Scaling,
    settings: Settings,
    random: np.random.Generator,
) -> View:
    """`init_scale` starts it as published. "auto" starts it so that any depth can learn, from sparse inputs too."""
    width = shape.sizes[0]
    is_automatic = settings.init_scale is None
    gain = scaling.gain(width).item() if is_automatic and not settings.refine_prior else 1.0
    means = torch.from_numpy(random.standard_normal((members, shape.weights), np.float32))
    first, *hidden, last = layers = shape.layers(means)
    if settings.init_scale is not None:
        for layer in layers:
            layer *= settings.init_scale / layer.shape[-1] ** 0.5
    else:
        first *= _FIRST_STD * gain**0.5
        last *= _LAST_STD
        for layer in hidden:
            layer *= _HIDDEN_STD
    is_unset_flag = ~scaling.encoding.level.isnan() & (scaling.variance[: scaling.encoding.plain] == 0)
    first[..., is_unset_flag.nonzero()[:, 0]] = 0
    log_noise_weights(shape, means).zero_()

    factors = torch.zeros(members, 3, shape.weights if settings.refine_prior else 0, dtype=torch.float64)
    factors[:, 0] = 1 / settings.prior_var
    prior = torch.tensor([GAMMA_START, (GAMMA_START - 1) * settings.prior_var], dtype=torch.float64)
    view = View(
        shape=shape,
        mean=means,
        var=means,
        noise=start_noise(shape, members),
        column_var=means.new_full((members, width), gain),
        later_var=1 / len(design.hidden) if is_automatic else 1.0,
        prior=prior.repeat(members, 1),
        factors=factors,
        power=design.power,
        absorbed=0,
    )
    return dataclasses.replace(view, var=(1 / view.prior_precision(settings.prior_var)).float())
